//! The last step of a rendezvous across machines: each tries the ports of the others' ranks.
//!
//! A closed port would later look like a dead rank, and the rank behind it would blame the others.
//! Here all still have their connections to the coordinator, so all hear the same finding.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::patience::patiently;
use crate::gate::Pass;
use crate::link::tcp;
use crate::message::{Miss, Obstacle};
use crate::open_files;

/// How many other machines try each rank. Their connections wait in its listener's backlog.
const MOST_PROBERS: usize = 16;
const MOST_MACHINES_NAMED: usize = 4;
const RETRY: Duration = Duration::from_millis(50);

/// Who tries whose port, as `(from, to)`. It is empty for a job on one machine.
pub(super) fn plan(advertised: &[SocketAddr]) -> Vec<(usize, usize)> {
    let mut machines = BTreeMap::<IpAddr, Vec<usize>>::new();
    for (rank, address) in advertised.iter().enumerate() {
        machines.entry(address.ip()).or_default().push(rank);
    }
    let (machines, mut probes) = (Vec::from_iter(machines.into_values()), Vec::new());
    for (place, ranks) in machines.iter().enumerate() {
        let others = machines[place + 1..].iter().chain(&machines[..place]);
        for probers in others.take(MOST_PROBERS) {
            probes.extend(probers.iter().copied().cycle().zip(ranks.iter().copied()));
        }
    }
    probes
}

/// One rank's part in a [`plan`].
pub(super) struct Prober<'a> {
    pub rank: usize,
    pub plan: &'a [(usize, usize)],
    pub addresses: &'a [SocketAddr],
    pub pass: Pass,
    /// QUIC's socket, if the job uses it.
    pub udp: Option<UdpSocket>,
}

impl Prober<'_> {
    /// The ports that this rank does not reach in `patience`, and the datagrams that it misses.
    pub async fn find_misses(&self, patience: Duration) -> io::Result<Vec<Miss>> {
        let (from, mut dials) = (self.rank, JoinSet::new());
        for to in self.targets() {
            let dialling = dial(self.addresses[to], patience);
            dials.spawn(async move {
                io::Result::Ok(dialling.await?.map(|obstacle| Miss { from, to, obstacle }))
            });
        }
        let unheard = self.await_datagrams(patience).await;
        let dialled = dials.join_all().await.into_iter().filter_map(Result::transpose);
        dialled.chain(unheard.into_iter().map(Ok)).collect()
    }

    /// Nothing answers them: a lost answer would lay the fault on the wrong machine.
    pub async fn keep_sending_datagrams(&self) -> std::convert::Infallible {
        let Some(udp) = &self.udp else { return std::future::pending().await };
        let is_dual_stack = udp.local_addr().is_ok_and(|own| own.is_ipv6());
        loop {
            for to in self.targets() {
                let mut address = self.addresses[to];
                if let (IpAddr::V4(ip), true) = (address.ip(), is_dual_stack) {
                    address.set_ip(ip.to_ipv6_mapped().into());
                }
                // The receiver reports what does not arrive.
                let _ = udp.send_to(&self.datagram(self.rank), address).await;
            }
            sleep(RETRY).await;
        }
    }

    async fn await_datagrams(&self, patience: Duration) -> Vec<Miss> {
        let Some(udp) = &self.udp else { return Vec::new() };
        let senders = self.plan.iter().filter(|(_, to)| *to == self.rank);
        let mut awaited: HashMap<_, _> =
            senders.map(|&(from, _)| (self.datagram(from), from)).collect();
        let hearing = async {
            let mut datagram = [0; 8];
            while !awaited.is_empty() {
                if udp.recv_from(&mut datagram).await.is_ok() {
                    awaited.remove(&datagram);
                }
            }
        };
        patiently(patience, hearing).await;
        let miss = |from| Miss { from, to: self.rank, obstacle: Obstacle::NoUdp };
        awaited.into_values().map(miss).collect()
    }

    fn targets(&self) -> impl Iterator<Item = usize> {
        self.plan.iter().filter(|(from, _)| *from == self.rank).map(|&(_, to)| to)
    }

    /// Too short for QUIC to answer one that comes late.
    fn datagram(&self, from: usize) -> [u8; 8] {
        let claim = format!("probe {} {from}", self.pass.ticket);
        let tag = self.pass.token.sign(claim.as_bytes());
        std::array::from_fn(|index| tag[index])
    }
}

/// The system completes the connection, so the rank behind it need not be answering yet.
async fn dial(address: SocketAddr, patience: Duration) -> io::Result<Option<Obstacle>> {
    let mut obstacle = Obstacle::Silence;
    let dialling = async {
        loop {
            match tcp::dial(address).await {
                Ok(_) => return Ok(None),
                Err(error) if open_files::are_used_up(&error) => return Err(error),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    return Ok(Some(Obstacle::Refusal));
                }
                // A route may be missing only for a moment.
                Err(_) => obstacle = Obstacle::NoRoute,
            }
            sleep(RETRY).await;
        }
    };
    patiently(patience, dialling).await.unwrap_or(Ok(Some(obstacle)))
}

/// Names the machines and ports at fault, if there are any `misses`.
pub(crate) fn explain(
    advertised: &[SocketAddr],
    misses: &[Miss],
    master_host: &str,
    has_fixed_ports: bool,
) -> Option<String> {
    let remedy = if has_fixed_ports {
        "Open the port of --port and the next one for each rank, and for QUIC UDP too"
    } else {
        "Choose the ports with --port and open them, for QUIC to UDP too"
    };
    let machine = |rank: usize| match advertised[rank].ip() {
        ip if ip.is_loopback() => master_host.into(),
        ip => ip.to_string(),
    };
    let mut probers = vec![0; advertised.len()];
    plan(advertised).into_iter().for_each(|(_, to)| probers[to] += 1);
    let mut by_port = BTreeMap::<(bool, usize), Vec<&Miss>>::new();
    for miss in misses.iter().filter(|miss| miss.from.max(miss.to) < advertised.len()) {
        by_port.entry((miss.obstacle == Obstacle::NoUdp, miss.to)).or_default().push(miss);
    }
    let mut closed = by_port.iter().filter(|((_, to), misses)| misses.len() >= probers[*to]);
    let Some((_, first)) = closed.next() else {
        let Miss { from, to, obstacle } = *by_port.values().next()?[0];
        return Some(format!(
            "rank {from} on {} cannot reach {} port {} of {} ({}), though other machines can; the \
             likely cause is a firewall on the first, or the route between the two. {remedy}",
            machine(from),
            obstacle.protocol(),
            advertised[to].port(),
            machine(to),
            obstacle.symptom(),
        ));
    };
    let mut seen = BTreeSet::new();
    let mut findings: Vec<_> = std::iter::once(first)
        .chain(closed.map(|(_, misses)| misses))
        .filter(|misses| seen.insert(advertised[misses[0].to].ip()))
        .map(|misses| {
            let Miss { to, obstacle, .. } = *misses[0];
            let (protocol, port) = (obstacle.protocol(), advertised[to].port());
            format!("{protocol} port {port} of {} (rank {to}: {})", machine(to), obstacle.symptom())
        })
        .collect();
    if findings.len() > MOST_MACHINES_NAMED {
        let unnamed = findings.split_off(MOST_MACHINES_NAMED).len();
        findings.push(format!("ports of {unnamed} more"));
    }
    let findings = findings.join(", or ");
    Some(format!(
        "no other machine can reach {findings}; the likely cause is a firewall there. {remedy}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks 1 and 2 share a machine.
    fn addresses() -> [SocketAddr; 4] {
        ["127.0.0.1:70", "192.0.2.2:71", "192.0.2.2:72", "192.0.2.3:73"]
            .map(|at| at.parse().unwrap())
    }

    fn explained(is_missed: impl Fn(usize, usize) -> bool) -> Option<String> {
        let missed = plan(&addresses()).into_iter().filter(|&(from, to)| is_missed(from, to));
        let misses: Vec<_> =
            missed.map(|(from, to)| Miss { from, to, obstacle: Obstacle::Silence }).collect();
        explain(&addresses(), &misses, "desk", false)
    }

    #[test]
    fn each_other_machine_tries_each_rank() {
        let mut probes = plan(&addresses());
        probes.sort();
        assert_eq!(probes, [(0, 1), (0, 2), (0, 3), (1, 0), (1, 3), (3, 0), (3, 1), (3, 2)]);
        assert_eq!(plan(&addresses()[1..3]), []);
    }

    #[test]
    fn the_machine_at_fault_is_the_one_named() {
        assert_eq!(explained(|_, _| false), None);
        let begins = |text: Option<String>, start| {
            assert!(text.as_ref().unwrap().starts_with(start), "{text:?}")
        };
        begins(
            explained(|_, to| to == 1 || to == 2),
            "no other machine can reach TCP port 71 of 192.0.2.2 (rank 1: no answer);",
        );
        begins(explained(|_, to| to == 0), "no other machine can reach TCP port 70 of desk (");
        begins(explained(|from, _| from == 3), "rank 3 on 192.0.2.3 cannot reach TCP port 70 of");
    }
}
