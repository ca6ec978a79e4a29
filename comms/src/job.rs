//! A process's place in a job, as its launcher describes it.

use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use crate::{Error, Result};

/// Names the socket on which [`launch`](crate::launch) hears which rank was lost first.
pub(crate) const LAUNCHER_VARIABLE: &str = "GRADMESH_LAUNCHER";
pub(crate) const AGENT_STORE_VARIABLE: &str = "TORCHELASTIC_USE_AGENT_STORE";
const JOIN_TIMEOUT_VARIABLE: &str = "GRADMESH_JOIN_TIMEOUT";
const DEFAULT_JOIN_TIMEOUT: Duration = Duration::from_secs(600);
/// As good as for ever, and small enough to add to any clock.
pub(crate) const LONGEST_JOIN_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// This process's place among the ranks of a job, and where they meet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// This process's number, from 0.
    pub rank: usize,
    /// The count of ranks on all machines.
    pub size: usize,
    /// This process's number on its machine.
    pub local_rank: usize,
    /// The count of ranks on this machine.
    pub local_size: usize,
    pub(crate) master_host: String,
    pub(crate) master_port: u16,
    /// Whether torchrun's store holds the master port, so that rank 0 cannot.
    pub(crate) agent_store: bool,
    pub(crate) join_timeout: Duration,
    pub(crate) launcher: Option<SocketAddr>,
}

impl Job {
    /// Reads torchrun's variables, or gives `None` if no launcher started this process.
    ///
    /// `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` are needed. Without both `LOCAL_RANK`
    /// and `LOCAL_WORLD_SIZE`, the process is taken to be the only rank on its machine.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    pub(crate) fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variables = Variables(lookup);
        let local = variables.has("LOCAL_RANK") || variables.has("LOCAL_WORLD_SIZE");
        if !(local || variables.has("RANK") || variables.has("WORLD_SIZE")) {
            return Ok(None);
        }
        let (rank, size) = variables.place("RANK", "WORLD_SIZE")?;
        let (local_rank, local_size) =
            if local { variables.place("LOCAL_RANK", "LOCAL_WORLD_SIZE")? } else { (0, 1) };
        if local_size > size {
            let problem = format!("LOCAL_WORLD_SIZE={local_size} exceeds WORLD_SIZE={size}");
            return Err(Error::Config(problem));
        }
        let host: String = variables.required("MASTER_ADDR", "a host name or an address")?;
        let port: std::num::NonZeroU16 = variables.required("MASTER_PORT", "a port, 1 to 65535")?;
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.contains(':') && !host.contains('%') && host.parse::<std::net::Ipv6Addr>().is_err()
        {
            let problem = format!("MASTER_ADDR={host} is no host; the port goes in MASTER_PORT");
            return Err(Error::Config(problem));
        }
        Ok(Some(Self {
            rank,
            size,
            local_rank,
            local_size,
            master_host: host.to_owned(),
            master_port: port.get(),
            agent_store: variables.get(AGENT_STORE_VARIABLE).is_some_and(|value| value == "True"),
            join_timeout: variables.join_timeout()?,
            launcher: variables.optional(LAUNCHER_VARIABLE, "an address and a port")?,
        }))
    }
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn optional<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let malformed = |value: &str| Error::Config(format!("{name}={value} is not {expected}"));
        self.get(name).map(|value| value.parse().map_err(|_| malformed(&value))).transpose()
    }

    fn required<T: FromStr>(&self, name: &str, expected: &str) -> Result<T> {
        self.optional(name, expected)?.ok_or_else(|| {
            Error::Config(format!(
                "{name} is not set, though other launcher variables are; set it to {expected}, or \
                 unset RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE to run alone"
            ))
        })
    }

    fn place(&self, rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
        let rank = self.required(rank_name, "a rank's number")?;
        let size = self.required(size_name, "a count of ranks")?;
        if rank >= size {
            let problem = format!("{rank_name}={rank} must be less than {size_name}={size}");
            return Err(Error::Config(problem));
        }
        Ok((rank, size))
    }

    fn join_timeout(&self) -> Result<Duration> {
        let (name, expected) = (JOIN_TIMEOUT_VARIABLE, "a positive number of seconds");
        match self.optional::<f64>(name, expected)? {
            None => Ok(DEFAULT_JOIN_TIMEOUT),
            Some(seconds) if seconds > 0.0 => {
                Ok(Duration::from_secs_f64(seconds.min(LONGEST_JOIN_TIMEOUT.as_secs_f64())))
            }
            Some(seconds) => Err(Error::Config(format!("{name}={seconds} is not {expected}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMPLETE: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=[::1] MASTER_PORT=80";

    /// The first setting of a name counts.
    fn parse(settings: &str) -> Result<Option<Job>> {
        let pairs = || settings.split(' ').filter_map(|setting| setting.split_once('='));
        Job::from_variables(|name| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned()))
    }

    #[test]
    fn no_launcher_gives_none() {
        assert!(parse("MASTER_ADDR=localhost").unwrap().is_none());
    }

    #[test]
    fn variables_are_read() {
        let job = parse(&format!("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 {COMPLETE}")).unwrap().unwrap();
        assert_eq!((job.rank, job.size, job.local_rank, job.local_size), (1, 4, 1, 2));
        assert_eq!((&*job.master_host, job.master_port), ("::1", 80));
    }

    #[test]
    fn a_wrong_variable_is_named() {
        for (settings, named) in [
            ("RANK=4", "RANK=4"),
            ("RANK=-1", "RANK=-1"),
            ("WORLD_SIZE=", "WORLD_SIZE is not set"),
            ("MASTER_ADDR=", "MASTER_ADDR is not set"),
            ("MASTER_ADDR=localhost:80", "MASTER_ADDR=localhost:80"),
            ("MASTER_PORT=0", "MASTER_PORT=0"),
            ("LOCAL_RANK=0", "LOCAL_WORLD_SIZE is not set"),
            ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=5", "LOCAL_WORLD_SIZE=5"),
            ("GRADMESH_JOIN_TIMEOUT=NaN", "GRADMESH_JOIN_TIMEOUT"),
        ] {
            let outcome = parse(&format!("{settings} {COMPLETE}"));
            assert!(
                matches!(&outcome, Err(Error::Config(text)) if text.contains(named)),
                "{outcome:?}"
            );
        }
    }
}
