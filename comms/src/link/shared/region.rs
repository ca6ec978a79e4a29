//! A circle of bytes in memory that two processes share. One only writes it, and one only reads.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use memmap2::MmapRaw;

/// Small enough to stay in the last-level cache.
pub(super) const CAPACITY: usize = 2 << 20;
const HEAD_BYTES: usize = 4096;

/// What one side tells the other, on cache lines of its own.
#[repr(C, align(128))]
pub(super) struct Side {
    /// The bytes that it has written or read so far. It wraps around.
    pub count: AtomicUsize,
    /// Set while it sleeps, or is about to.
    pub waits: AtomicBool,
}

pub(super) struct Region(MmapRaw);

/// The name of a region that this process made. Dropping it frees the name, and the memory then
/// goes with the last process that has it.
pub(crate) struct Name(pub u64);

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

impl Region {
    pub fn create() -> io::Result<(Self, Name)> {
        let name = u64::from_le_bytes(crate::token::random_bytes()?);
        let (file, name) = (open(name, libc::O_CREAT | libc::O_EXCL)?, Name(name));
        file.set_len((HEAD_BYTES + CAPACITY) as u64)?;
        #[cfg(target_os = "linux")]
        reserve(&file)?;
        Ok((Self(MmapRaw::map_raw(&file)?), name))
    }

    pub fn open(name: u64) -> io::Result<Self> {
        let mapping = MmapRaw::map_raw(&open(name, 0)?)?;
        // At once, so that nothing stays behind if its maker is killed.
        drop(Name(name));
        let is_whole = mapping.len() >= HEAD_BYTES + CAPACITY;
        if is_whole { Ok(Self(mapping)) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    /// The writer's and the reader's.
    pub fn sides(&self) -> &[Side; 2] {
        // SAFETY: the mapping starts on a page and outlives the result. It starts as zeros, and
        // both processes reach these bytes only through the atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The start and the length of up to `most` bytes from `count` on, as far as the circle's end.
    pub fn stretch(&self, count: usize, most: usize) -> (*mut u8, usize) {
        let start = count % CAPACITY;
        (self.0.as_mut_ptr().wrapping_add(HEAD_BYTES + start), most.min(CAPACITY - start))
    }
}

/// On a full `/dev/shm`, touching a page that was not reserved would kill the process.
#[cfg(target_os = "linux")]
fn reserve(file: &File) -> io::Result<()> {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: the descriptor is open.
    let code = unsafe { libc::posix_fallocate(descriptor, 0, (HEAD_BYTES + CAPACITY) as _) };
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}
