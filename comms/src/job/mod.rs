//! A process's place in a job, as its launcher and its user describe it.

pub(crate) mod launchers;
#[cfg(test)]
mod tests;
pub(crate) mod variables;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use self::launchers::Place;
use self::variables::{LONGEST_WAIT, Variables, unset};
use crate::token::{TOKEN_VARIABLE, Token, TokenSource};
use crate::{Error, Result};

/// Names the socket on which our launcher hears which rank was lost first.
pub(crate) const LAUNCHER_VARIABLE: &str = "GRADMESH_LAUNCHER";
pub(crate) const LAUNCH_ID_VARIABLE: &str = "GRADMESH_LAUNCH_ID";
pub(crate) const AGENT_STORE_VARIABLE: &str = "TORCHELASTIC_USE_AGENT_STORE";
pub(crate) const LIVENESS_VARIABLE: &str = "GRADMESH_LIVENESS_SECONDS";
pub(crate) const COLLECTIVE_TIMEOUT_VARIABLE: &str = "GRADMESH_COLLECTIVE_TIMEOUT";
pub(crate) const PORT_VARIABLE: &str = "GRADMESH_PORT";
/// Set by our launcher if the job goes on without a machine that is lost.
pub(crate) const ELASTIC_VARIABLE: &str = "GRADMESH_ELASTIC";
/// Set by our launcher at each start of the ranks but the first.
pub(crate) const RESTART_VARIABLE: &str = "GRADMESH_RESTARTED";
pub(crate) const DEFAULT_COLLECTIVE_TIMEOUT: Duration = Duration::from_secs(600);
pub(crate) const DEFAULT_LIVENESS: Duration = Duration::from_secs(30);
/// Below this, a busy machine would pass for a dead one.
const SHORTEST_LIVENESS: Duration = Duration::from_millis(500);
const DEFAULT_JOIN_TIMEOUT: Duration = Duration::from_secs(600);
/// torchrun's too.
const DEFAULT_PORT: u16 = 29_500;
const PORT: &str = "a port, 1 to 65535";

/// What a user says of a job, as by flags. Whatever is not set here comes from the environment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cluster {
    /// The count of machines, each of which runs [`launch`](Self::launch). It is 1 by default.
    pub nodes: usize,
    /// If set, the job goes on with any count of machines from this up to [`nodes`](Self::nodes).
    pub min_nodes: Option<usize>,
    /// This machine's number among them, from 0.
    pub node_rank: usize,
    /// The first machine's name or address, perhaps with a port: `box`, `box:80` or `[::1]:80`.
    pub master_addr: Option<String>,
    /// The port at which the ranks meet.
    pub master_port: Option<NonZeroU16>,
    /// The first port that this machine listens on. Each of its ranks takes one of the next.
    pub port: Option<NonZeroU16>,
    /// A file that holds the job's token.
    pub token_file: Option<PathBuf>,
    /// With no token, admits anyone who can reach the job, instead of refusing to start.
    pub no_token: bool,
    /// The time within which a rank that is frozen or cut off is named. It is 30 s by default.
    pub liveness: Option<Duration>,
    /// The time after which a cycle of waits, or a GPU that makes no progress, fails the job. It
    /// is 600 s by default.
    pub collective_timeout: Option<Duration>,
    /// How often [`launch`](Self::launch) starts all ranks again after a failure.
    pub max_restarts: u32,
    /// How often in a row it also does so after a link has broken while both its ends lived.
    pub link_restarts: u32,
}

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
    /// Under [`Cluster::launch`], a text that is the same after each restart, and in no other job.
    pub launch_id: Option<String>,
    /// Whether its launcher starts it again on the other machines if one is lost.
    pub is_elastic: bool,
    /// Whether [`Cluster::launch`] has started ranks of this job before, on any machine.
    pub is_restarted: bool,
    pub(crate) master_host: String,
    pub(crate) master_port: u16,
    /// If given, the local rank `n` listens on this port plus `1 + n`.
    pub(crate) port: Option<u16>,
    /// Whether torchrun's store holds the master port, so that rank 0 cannot.
    pub(crate) agent_store: bool,
    pub(crate) join_timeout: Duration,
    pub(crate) liveness: Duration,
    pub(crate) collective_timeout: Duration,
    pub(crate) token: TokenSource,
    pub(crate) launcher: Option<SocketAddr>,
}

impl Job {
    /// Reads the variables of torchrun, mpirun or srun, or gives `None` if none started this process.
    pub fn from_env() -> Result<Option<Self>> {
        Cluster::default().job()
    }

    /// Whether all its ranks are on this machine, so that it listens on loopback alone.
    pub(crate) fn is_local(&self) -> bool {
        self.local_size == self.size || self.names_loopback()
    }

    /// A name would not do: many machines map their own to 127.0.1.1, though others reach them by it.
    pub(crate) fn names_loopback(&self) -> bool {
        self.master_host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
            || self.master_host.eq_ignore_ascii_case("localhost")
    }
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            nodes: 1,
            min_nodes: None,
            node_rank: 0,
            master_addr: None,
            master_port: None,
            port: None,
            token_file: None,
            no_token: false,
            liveness: None,
            collective_timeout: None,
            max_restarts: 0,
            link_restarts: 0,
        }
    }
}

impl Cluster {
    /// The job that this process is a rank of, or `None` if no launcher started it.
    pub fn job(&self) -> Result<Option<Job>> {
        self.job_from(Variables::OF_PROCESS)
    }

    fn job_from(&self, variables: Variables) -> Result<Option<Job>> {
        let mut place = launchers::torchrun(variables)?;
        // With several nodes, mpirun or srun has started our launcher and not the ranks.
        if place.is_none() && self.nodes == 1 {
            place = launchers::mpirun(variables)?
                .map_or_else(|| launchers::srun(variables), |place| Ok(Some(place)))?;
        }
        let Some(mut place) = place else { return Ok(None) };
        // No firewall is open for a port that is derived from the job's id.
        if let (Some(derived), Some(given)) = (&mut place.port, self.first_port(variables)?) {
            *derived = given;
        }
        // Our launcher has settled the address and the token already.
        let settled = Self {
            liveness: self.liveness,
            port: self.port,
            collective_timeout: self.collective_timeout,
            ..Self::default()
        };
        if variables.has(LAUNCHER_VARIABLE) { &settled } else { self }
            .job_at(place, variables)
            .map(Some)
    }

    /// The job in which the launchers of the machines meet.
    pub(crate) fn job_of_launchers(&self) -> Result<Job> {
        let (rank, size, port) = (self.node_rank, self.nodes, Some(DEFAULT_PORT));
        let place = Place { rank, size, local_rank: 0, local_size: 1, host: None, port };
        let job = self.job_at(place, Variables::OF_PROCESS)?;
        Ok(Job { is_elastic: self.is_elastic(), ..job })
    }

    pub(crate) fn is_elastic(&self) -> bool {
        self.min_nodes.is_some() && self.nodes > 1
    }

    fn job_at(&self, place: Place, variables: Variables) -> Result<Job> {
        let (master_host, master_port) = self.master(&place, variables)?;
        let Place { rank, size, local_rank, local_size, .. } = place;
        let mut job = Job {
            rank,
            size,
            local_rank,
            local_size,
            launch_id: variables.get(LAUNCH_ID_VARIABLE),
            is_restarted: variables.has(RESTART_VARIABLE),
            is_elastic: variables.has(ELASTIC_VARIABLE),
            master_host,
            master_port,
            port: self.first_port(variables)?,
            collective_timeout: self.collective_timeout(variables)?,
            agent_store: variables.get(AGENT_STORE_VARIABLE).is_some_and(|value| value == "True"),
            join_timeout: variables
                .seconds("GRADMESH_JOIN_TIMEOUT")?
                .unwrap_or(DEFAULT_JOIN_TIMEOUT),
            liveness: self.checked_liveness(variables)?,
            token: TokenSource::Absent,
            launcher: variables.optional(LAUNCHER_VARIABLE, "an address and a port")?,
        };
        job.token = self.token(variables, job.is_local())?;
        Ok(job)
    }

    pub(crate) fn checked_liveness(&self, variables: Variables) -> Result<Duration> {
        let given = self
            .liveness
            .map_or_else(|| variables.seconds(LIVENESS_VARIABLE), |limit| Ok(Some(limit)))?;
        match given.unwrap_or(DEFAULT_LIVENESS) {
            limit if limit >= SHORTEST_LIVENESS => Ok(limit.min(LONGEST_WAIT)),
            limit => Err(Error::Config(format!(
                "a liveness limit of {limit:?} is below the least, {SHORTEST_LIVENESS:?}"
            ))),
        }
    }

    pub(crate) fn collective_timeout(&self, variables: Variables) -> Result<Duration> {
        let given = match self.collective_timeout {
            Some(limit) => Some(limit.min(LONGEST_WAIT)),
            None => variables.seconds(COLLECTIVE_TIMEOUT_VARIABLE)?,
        };
        Ok(given.unwrap_or(DEFAULT_COLLECTIVE_TIMEOUT))
    }

    pub(crate) fn first_port(&self, variables: Variables) -> Result<Option<u16>> {
        let given = match self.port {
            Some(port) => Some(port),
            None => variables.optional(PORT_VARIABLE, PORT)?,
        };
        Ok(given.map(NonZeroU16::get))
    }

    fn master(&self, place: &Place, variables: Variables) -> Result<(String, u16)> {
        let address = self.master_addr.clone().or_else(|| variables.get("MASTER_ADDR"));
        let address = address.or_else(|| place.host.clone()).ok_or_else(|| {
            let mend = "give its name or address in --master-addr or MASTER_ADDR";
            Error::Config(format!("the ranks need to know the first machine; {mend}"))
        })?;
        let (host, port) = split_address(&address).ok_or_else(|| {
            Error::Config(format!(
                "the master's address {address} is not HOST, HOST:PORT or [IPV6]:PORT"
            ))
        })?;
        let port = self
            .master_port
            .or(port)
            .map_or_else(|| variables.optional("MASTER_PORT", PORT), |port| Ok(Some(port)))?;
        let port = port.map(NonZeroU16::get).or(place.port);
        Ok((host.into(), port.ok_or_else(|| unset("MASTER_PORT", PORT))?))
    }

    fn token(&self, variables: Variables, is_local: bool) -> Result<TokenSource> {
        let is_waived =
            self.no_token || variables.get("GRADMESH_NO_TOKEN").is_some_and(|value| value == "1");
        Ok(if let Some(path) = &self.token_file {
            TokenSource::File(path.clone())
        } else if let Some(text) = variables.get(TOKEN_VARIABLE) {
            TokenSource::Given(Token::parse(&text, TOKEN_VARIABLE)?)
        } else if let Some(path) = variables.get("GRADMESH_TOKEN_FILE") {
            TokenSource::File(path.into())
        } else if is_waived {
            TokenSource::Waived
        } else if is_local {
            TokenSource::OfUser
        } else {
            TokenSource::Absent
        })
    }
}

pub(crate) fn split_address(address: &str) -> Option<(&str, Option<NonZeroU16>)> {
    let is_ipv6 = |text: &str| {
        text.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
    };
    let (host, port) = match address.strip_prefix('[') {
        Some(rest) => rest.split_once(']').filter(|(host, _)| is_ipv6(host))?,
        None if is_ipv6(address) => (address, ""),
        None => address.split_at(address.find(':').unwrap_or(address.len())),
    };
    let port = if port.is_empty() { None } else { Some(port.strip_prefix(':')?.parse().ok()?) };
    (!host.is_empty()).then_some((host, port))
}
