//! The datagrams on loopback by which ranks tell their launcher what an exit status cannot.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use crate::Job;

// Any other word is the number of a rank that was lost.
const LEFT_OUT: u64 = u64::MAX;
const LAST_SAVE: u64 = u64::MAX - 1;
const BROKEN_LINK: u64 = u64::MAX - 2;
const NEEDS_MACHINE: u64 = u64::MAX - 3;

pub(super) struct Inbox {
    socket: UdpSocket,
    pub address: SocketAddr,
    /// The rank that was first said to be lost.
    pub blamed: Option<usize>,
    pub is_left_out: bool,
    pub is_saving: bool,
    pub has_broken_link: bool,
    pub needs_machine: bool,
}

impl Inbox {
    pub fn open() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            address: socket.local_addr()?,
            socket,
            blamed: None,
            is_left_out: false,
            is_saving: false,
            has_broken_link: false,
            needs_machine: false,
        })
    }

    /// Takes in what has arrived.
    pub fn read(&mut self) {
        let mut word = [0; 8];
        while self.socket.recv(&mut word).is_ok() {
            match u64::from_le_bytes(word) {
                LEFT_OUT => self.is_left_out = true,
                LAST_SAVE => self.is_saving = true,
                BROKEN_LINK => self.has_broken_link = true,
                NEEDS_MACHINE => self.needs_machine = true,
                rank => self.blamed = self.blamed.or(rank.try_into().ok()),
            }
        }
    }
}

impl Job {
    /// Says that the job goes on without this machine, whose ranks will now exit with status 0.
    /// Its [`Cluster::launch`](crate::Cluster::launch) then ends too, unless a restart could need it.
    /// Under any other launcher this does nothing.
    pub fn leave_machine_out(&self) {
        self.launcher.into_iter().for_each(|launcher| tell(launcher, LEFT_OUT));
    }

    /// Before this rank fails, asks our launcher to wait for a further machine, if the job is elastic.
    #[doc(hidden)]
    pub fn ask_for_machine(&self) {
        self.launcher.into_iter().for_each(|launcher| tell(launcher, NEEDS_MACHINE));
    }

    /// After a failure, asks our launcher not to end this rank while it saves its work.
    #[doc(hidden)]
    pub fn announce_last_save(&self) {
        self.launcher.into_iter().for_each(|launcher| tell(launcher, LAST_SAVE));
    }
}

/// Tells the launcher that `rank` was lost. Its exit may come after those of the ranks that missed
/// it, and it is still the first to have failed.
pub(crate) fn blame(launcher: SocketAddr, rank: usize) {
    tell(launcher, rank as u64);
}

/// Tells the launcher that a link broke while both its ends lived, so that a restart may help.
pub(crate) fn report_broken_link(launcher: SocketAddr) {
    tell(launcher, BROKEN_LINK);
}

fn tell(launcher: SocketAddr, word: u64) {
    // Without it, the launcher goes by the ranks' exits alone.
    let _ = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))
        .and_then(|socket| socket.send_to(&word.to_le_bytes(), launcher));
}
