//! Which addresses to dial, listen on and advertise, given `MASTER_ADDR`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::Job;
use crate::link::tcp;

/// An address that swallows packets must not keep a rank from trying the next.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Master {
    addresses: Vec<SocketAddr>,
    /// Whether the whole job is on this machine's loopback interface.
    confined: bool,
}

impl Master {
    pub async fn resolve(job: &Job) -> io::Result<Self> {
        let addresses = lookup_host((&*job.master_host, job.master_port)).await?.collect();
        Ok(Self::new(job, addresses))
    }

    pub(super) fn new(job: &Job, addresses: Vec<SocketAddr>) -> Self {
        // Many machines map their own name to 127.0.1.1, though others reach them by it.
        let host = &job.master_host;
        let same_everywhere =
            host.parse::<IpAddr>().is_ok() || host.eq_ignore_ascii_case("localhost");
        let confined = addresses.iter().all(|address| address.ip().is_loopback())
            && (same_everywhere || job.local_size == job.size);
        Self { addresses, confined }
    }

    pub async fn dial(&self) -> io::Result<TcpStream> {
        let mut outcome = Err(no_address());
        for &address in &self.addresses {
            outcome = dial(address).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Listens at the master's port.
    pub fn listen(&self) -> io::Result<TcpListener> {
        let mut outcome = Err(no_address());
        for &address in &self.addresses {
            let ip = if self.confined { address.ip() } else { any_interface(address.ip()) };
            outcome = tcp::listen(SocketAddr::new(ip, address.port()));
            // Moving on from a port in use would leave this job's ranks dialling its holder.
            if !outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome
    }

    /// Listens on a free port of the interface by which `connection` reaches the master, and gives
    /// the address to advertise.
    pub fn listen_beside(&self, connection: &TcpStream) -> io::Result<(TcpListener, SocketAddr)> {
        let mut advertised = connection.local_addr()?;
        advertised.set_port(0);
        let mut bound = advertised;
        if advertised.ip().is_loopback() && !self.confined {
            bound.set_ip(any_interface(advertised.ip()));
        }
        let listener = tcp::listen(bound)?;
        advertised.set_port(listener.local_addr()?.port());
        Ok((listener, advertised))
    }
}

pub(super) async fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    timeout(DIAL_TIMEOUT, tcp::dial(address)).await?
}

/// Where a rank that reaches the master at `master` finds `advertised`. A rank that advertises
/// loopback is on the master's machine.
pub(super) fn seen_from(master: IpAddr, advertised: SocketAddr) -> SocketAddr {
    if advertised.ip().is_loopback() && !master.is_loopback() {
        SocketAddr::new(master, advertised.port())
    } else {
        advertised
    }
}

fn any_interface(family: IpAddr) -> IpAddr {
    if family.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn no_address() -> io::Error {
    io::Error::other("the name has no address")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rendezvous::tests::job;

    #[test]
    fn only_a_job_on_one_machine_is_confined_to_loopback() {
        let confined = |host, local_size| {
            let job = Job { local_size, ..job(0, 2, host, 1) };
            Master::new(&job, vec!["127.0.1.1:1".parse().unwrap()]).confined
        };
        assert!(confined("127.0.1.1", 1) && confined("localhost", 1) && confined("trainer", 2));
        assert!(!confined("trainer", 1));
    }

    #[test]
    fn loopback_on_the_master_is_reached_by_the_masters_address() {
        let seen = |master: &str, advertised: &str| {
            seen_from(master.parse().unwrap(), advertised.parse().unwrap()).to_string()
        };
        assert_eq!(seen("192.0.2.1", "127.0.0.1:7"), "192.0.2.1:7");
        assert_eq!(seen("192.0.2.1", "192.0.2.2:7"), "192.0.2.2:7");
        assert_eq!(seen("127.0.1.1", "127.0.0.1:7"), "127.0.0.1:7");
    }
}
