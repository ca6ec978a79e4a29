//! Hands memory that has no name to another process, so that no signal can leave any behind.
//!
//! Its descriptor travels over a Unix socket in Linux's abstract namespace, which is no file either.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

const SPACE_FOR_A_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

/// Memory that this process has made, until the other has it too.
pub(super) struct Handover {
    pub memory: File,
    listener: UnixListener,
}

fn address(name: u64) -> String {
    format!("\0gradmesh-{name:016x}")
}

impl Handover {
    pub fn new(name: u64, len: u64) -> io::Result<Self> {
        let memory = File::from(memfd_create("gradmesh-link", MemfdFlags::CLOEXEC)?);
        // With memory short, touching a page that was not reserved would kill the process.
        fallocate(&memory, FallocateFlags::empty(), 0, len)?;
        Ok(Self { memory, listener: UnixListener::bind(address(name))? })
    }

    /// Gives the memory to whichever of this user's processes asks. Any user can see the socket.
    pub async fn serve(&self) -> io::Result<Infallible> {
        // SAFETY: the call has no arguments, and cannot fail.
        let user = unsafe { libc::geteuid() };
        loop {
            let (taker, _) = self.listener.accept().await?;
            if taker.peer_cred().is_ok_and(|taker| taker.uid() == user) {
                let memory = [self.memory.as_fd()];
                let mut space = [MaybeUninit::uninit(); SPACE_FOR_A_DESCRIPTOR];
                let mut rights = SendAncillaryBuffer::new(&mut space);
                rights.push(SendAncillaryMessage::ScmRights(&memory));
                // A new connection has room, and a taker that gets nothing reports it.
                let _ = sendmsg(&taker, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL);
            }
        }
    }
}

/// The memory that another process serves under `name`.
pub(super) async fn take(name: u64) -> io::Result<File> {
    let maker = UnixStream::connect(address(name)).await?;
    let receive = || {
        let mut space = [MaybeUninit::uninit(); SPACE_FOR_A_DESCRIPTOR];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&maker, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
        let memory = rights.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        memory.map(File::from).ok_or_else(|| io::Error::other("no memory was handed over"))
    };
    maker.async_io(Interest::READABLE, receive).await
}
