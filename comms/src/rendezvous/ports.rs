//! Which ports `--port` gives a rank, and what to say if it cannot have one.

use std::io;
use std::net::SocketAddr;

use crate::{Error, Job, Result};

/// Refuses a first port that leaves too few for the machine's ranks.
pub(super) fn check(job: &Job) -> Result<()> {
    check_room(job.port, job.local_size.max(job.local_rank.saturating_add(1)))
}

pub(crate) fn check_room(first_port: Option<u16>, ranks: usize) -> Result<()> {
    match first_port {
        Some(first) if usize::from(u16::MAX - first) < ranks => Err(Error::Config(format!(
            "--port {first} would put this machine's last rank on port {}, past 65535; choose a \
             lower one",
            usize::from(first).saturating_add(ranks)
        ))),
        _ => Ok(()),
    }
}

/// Where a rank listens, given that its job has passed [`check`]. 0 lets the system choose.
pub(super) fn of_rank(job: &Job) -> u16 {
    job.port.map_or(0, |first| first + 1 + job.local_rank as u16)
}

/// Why this rank cannot listen at `address`, which `--port` gave it.
pub(super) fn unusable(job: &Job, address: SocketAddr, cause: &io::Error) -> String {
    let port = address.port();
    let machine = match address.ip() {
        ip if ip.is_loopback() => job.master_host.clone(),
        ip => ip.to_string(),
    };
    let holder = match cause.kind() {
        io::ErrorKind::AddrInUse if port == job.master_port && job.agent_store => {
            "; torchrun's store has it"
        }
        io::ErrorKind::AddrInUse => {
            "; another program or job has it, or a Ring that the rank still holds"
        }
        _ => "",
    };
    format!(
        "rank {} cannot listen on port {port} of {machine}: {cause}{holder}; choose another --port",
        job.rank
    )
}
