//! Ends a rank whose launcher was killed.
//!
//! Linux has the kernel do that, but only for the launcher's own children. This works on every
//! system, and behind a script too. A launcher holds the port of its inbox until its ranks have
//! ended, so if a rank can bind that port, the launcher is gone.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::os;
use crate::{Error, Result};

const PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// Holds for the rest of the process's life, so only the first call does anything.
pub(crate) fn end_with_launcher(inbox: SocketAddr) -> Result<()> {
    static IS_WATCHED: AtomicBool = AtomicBool::new(false);
    let is_held =
        || UdpSocket::bind(inbox).is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    // A rank in a container may have a loopback of its own, on which the port was never held.
    if IS_WATCHED.swap(true, SeqCst) || !is_held() {
        return Ok(());
    }
    let watch = move || {
        while UdpSocket::bind(inbox).is_err() {
            thread::sleep(PROBE_INTERVAL);
        }
        os::die();
    };
    let watcher = thread::Builder::new().name("gradmesh-lifeline".into()).spawn(watch);
    watcher.map(drop).map_err(|cause| Error::system("start a thread", cause))
}
