//! The ports on which a launcher listens for the others.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use crate::link::tcp;
use crate::{Error, Job, Result};

/// The first is the one that the launcher tells the others of.
pub(super) fn open_listeners(job: &Job) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    if let Some(port) = job.port {
        listeners.push(listen(job, port).map_err(|cause| {
            Error::Config(format!("cannot listen on --port {port}: {cause}; choose another"))
        })?);
    }
    // With a range, any machine may be the one whose address a new machine is given.
    let is_wanted = job.rank == 0 || job.is_elastic && !job.names_loopback();
    if is_wanted && job.port != Some(job.master_port) {
        match listen(job, job.master_port) {
            Ok(listener) => listeners.push(listener),
            // Another launcher of the job may be on this machine.
            Err(_) if job.is_elastic => {}
            Err(cause) => {
                return Err(Error::Rendezvous(format!(
                    "machine 0 cannot listen on port {} of {}: {cause}; if no other process has \
                     --node-rank=0, choose another with --master-port or MASTER_PORT",
                    job.master_port, job.master_host
                )));
            }
        }
    }
    if listeners.is_empty() {
        listeners.push(listen(job, 0).map_err(|cause| Error::system("open a socket", cause))?);
    }
    Ok(listeners)
}

fn listen(job: &Job, port: u16) -> io::Result<TcpListener> {
    let on = |ip: IpAddr| tcp::listen(SocketAddr::new(ip, port));
    if job.names_loopback() {
        let master = job.master_host.parse().unwrap_or(Ipv4Addr::LOCALHOST.into());
        // A launcher's calls come from 127.0.0.1, whichever loopback address the master has.
        let is_master = port == job.master_port || matches!(master, IpAddr::V6(_));
        return on(if is_master { master } else { Ipv4Addr::LOCALHOST.into() });
    }
    match on(Ipv6Addr::UNSPECIFIED.into()) {
        // The system has no IPv6.
        Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => on(Ipv4Addr::UNSPECIFIED.into()),
        outcome => outcome,
    }
}
