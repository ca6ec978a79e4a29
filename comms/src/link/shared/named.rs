//! Hands POSIX shared memory to another process by name, on systems other than Linux.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

/// Memory that this process has made, until the other has it too.
pub(super) struct Handover {
    pub memory: File,
    _name: Name,
}

/// Dropping it frees the name, and the memory then goes with the last process that has it.
struct Name(u64);

fn path(name: u64) -> CString {
    CString::new(format!("/gradmesh-{name:016x}")).unwrap_or_default()
}

fn open(name: u64, flags: libc::c_int) -> io::Result<File> {
    // SAFETY: the path ends in a zero, and outlives the call.
    match unsafe { libc::shm_open(path(name).as_ptr(), libc::O_RDWR | flags, 0o600) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        // SAFETY: the path ends in a zero, and outlives the call.
        unsafe { libc::shm_unlink(path(self.0).as_ptr()) };
    }
}

impl Handover {
    pub fn new(name: u64, len: u64) -> io::Result<Self> {
        let (memory, _name) = (open(name, libc::O_CREAT | libc::O_EXCL)?, Name(name));
        memory.set_len(len).map(|()| Self { memory, _name })
    }

    /// The other process helps itself.
    pub async fn serve(&self) -> io::Result<Infallible> {
        std::future::pending().await
    }
}

/// The memory that another process has made under `name`.
pub(super) async fn take(name: u64) -> io::Result<File> {
    // Freed at once, so that nothing stays behind if its maker is killed.
    open(name, 0).inspect(|_| drop(Name(name)))
}
