//! Which addresses to dial, listen on and advertise, given `MASTER_ADDR`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::Job;
use crate::link::{Protocol, Sockets, tcp};

/// An address that swallows packets must not keep a rank from trying the next.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Master {
    addresses: Vec<SocketAddr>,
    /// Whether the whole job is on this machine's loopback interface.
    confined: bool,
}

impl Master {
    pub async fn resolve(job: &Job) -> io::Result<Self> {
        // Whatever names this machine, a job that is all on it stays off the network.
        let is_renamed = job.is_local() && !job.names_loopback() && !job.agent_store;
        let host = if is_renamed { "127.0.0.1" } else { &job.master_host };
        let addresses = lookup_host((host, job.master_port)).await?.collect();
        Ok(Self { addresses, confined: job.is_local() })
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
    pub fn listen(&self, protocol: Protocol) -> io::Result<Sockets> {
        let mut outcome = Err(no_address());
        for &address in &self.addresses {
            let ip = if self.confined { address.ip() } else { any_interface(address.ip()) };
            outcome = Sockets::open(SocketAddr::new(ip, address.port()), protocol);
            // Moving on from a port in use would leave this job's ranks dialling its holder.
            if !outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome
    }

    /// The address to listen on and the one to advertise, with `port` on the interface by which
    /// `connection` reaches the master.
    pub fn beside(
        &self,
        connection: &TcpStream,
        port: u16,
    ) -> io::Result<(SocketAddr, SocketAddr)> {
        let mut advertised = connection.local_addr()?;
        advertised.set_port(port);
        if self.confined && !advertised.ip().is_loopback() {
            advertised = (Ipv4Addr::LOCALHOST, port).into();
        }
        let mut bound = advertised;
        if advertised.ip().is_loopback() && !self.confined {
            bound.set_ip(any_interface(advertised.ip()));
        }
        Ok((bound, advertised))
    }

    /// Where this rank, which reaches the master at `master`, finds `advertised`. A rank that
    /// advertises loopback is on the master's machine.
    pub fn locate(&self, master: IpAddr, advertised: SocketAddr) -> SocketAddr {
        if advertised.ip().is_loopback() && !master.is_loopback() && !self.confined {
            SocketAddr::new(master, advertised.port())
        } else {
            advertised
        }
    }
}

pub(super) async fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    timeout(DIAL_TIMEOUT, tcp::dial(address)).await.unwrap_or_else(|_| Err(no_answer()))
}

fn any_interface(family: IpAddr) -> IpAddr {
    if family.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

pub(super) fn no_answer() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "no answer")
}

fn no_address() -> io::Error {
    io::Error::other("the name has no address")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_on_the_master_is_reached_by_the_masters_address() {
        let seen = |master: &str, advertised: &str| {
            let seen_from = Master { addresses: Vec::new(), confined: false };
            seen_from.locate(master.parse().unwrap(), advertised.parse().unwrap()).to_string()
        };
        assert_eq!(seen("192.0.2.1", "127.0.0.1:7"), "192.0.2.1:7");
        assert_eq!(seen("192.0.2.1", "192.0.2.2:7"), "192.0.2.2:7");
        assert_eq!(seen("127.0.1.1", "127.0.0.1:7"), "127.0.0.1:7");
    }
}
