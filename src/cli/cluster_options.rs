//! The flags that place a machine in a job, for every command that starts ranks.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use gradmesh_comms::Cluster;

use super::flag_values::LARGEST_SIZE;

const SECONDS: std::ops::RangeInclusive<f64> = 0.5..=1e7;

#[derive(Clone, Copy, Debug)]
struct MachineCount {
    /// Present if a range was given.
    fewest: Option<usize>,
    most: usize,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct ClusterOptions {
    /// Machines in the job, each of which runs this command; with MIN:MAX it goes on with any count in that range
    #[arg(long, value_name = "N|MIN:MAX", default_value = "1", value_parser = machine_count)]
    nnodes: MachineCount,
    /// This machine's number among them, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    node_rank: usize,
    /// The name or address of machine 0, perhaps with a port
    #[arg(long, value_name = "HOST[:PORT]")]
    master_addr: Option<String>,
    /// The port at which the others find machine 0 [default: 29500]
    #[arg(long, value_name = "PORT")]
    master_port: Option<NonZeroU16>,
    /// Listen on this port, and on one of the next for each rank here [default: any free ones]
    #[arg(long, value_name = "PORT")]
    port: Option<NonZeroU16>,
    /// A file with the job's secret, the same on each machine [default: GRADMESH_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// With no token, admit anyone who can reach the job
    #[arg(long)]
    no_token: bool,
    /// The time within which a rank that is frozen or cut off is named [default: 30]
    #[arg(long, value_name = "S", value_parser = seconds)]
    liveness_seconds: Option<Duration>,
    /// The time after which a cycle of waits, or a GPU that makes no progress, fails the job [default: 600]
    #[arg(long, value_name = "S", value_parser = seconds)]
    collective_timeout: Option<Duration>,
    /// After a failure, start all ranks again, up to N times; a run continues from its last checkpoint
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,
}

impl ClusterOptions {
    pub fn to_cluster(&self) -> Cluster {
        let mut cluster = Cluster::default();
        (cluster.nodes, cluster.node_rank) = (self.nnodes.most, self.node_rank);
        (cluster.min_nodes, cluster.port) = (self.nnodes.fewest, self.port);
        cluster.collective_timeout = self.collective_timeout;
        (cluster.master_addr, cluster.master_port) = (self.master_addr.clone(), self.master_port);
        (cluster.token_file, cluster.no_token) = (self.token_file.clone(), self.no_token);
        (cluster.liveness, cluster.max_restarts) = (self.liveness_seconds, self.max_restarts);
        cluster
    }
}

fn seconds(word: &str) -> Result<Duration, String> {
    let seconds = word.parse().ok().filter(|seconds| SECONDS.contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or(format!("give seconds in {SECONDS:?}"))
}

fn machine_count(word: &str) -> Result<MachineCount, String> {
    let count = |word: &str| {
        let count = word.parse().ok().filter(|&count| (1..=LARGEST_SIZE).contains(&(count as u64)));
        count.ok_or(format!("give a count in 1..={LARGEST_SIZE}, or two of them as MIN:MAX"))
    };
    let Some((fewest, most)) = word.split_once(':') else {
        return Ok(MachineCount { fewest: None, most: count(word)? });
    };
    let (fewest, most) = (count(fewest)?, count(most)?);
    if fewest > most {
        return Err(format!("the smaller count comes first, as in {most}:{fewest}"));
    }
    Ok(MachineCount { fewest: Some(fewest), most })
}
