//! The flags that place a machine in a job, for every command that starts ranks.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use gradmesh_comms::Cluster;

use super::flag_values::size;

const LIVENESS_SECONDS: std::ops::RangeInclusive<f64> = 0.5..=1e7;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct ClusterOptions {
    /// Machines in the job, each of which runs this command
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = size())]
    nnodes: usize,
    /// This machine's number among them, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    node_rank: usize,
    /// The name or address of machine 0, perhaps with a port
    #[arg(long, value_name = "HOST[:PORT]")]
    master_addr: Option<String>,
    /// The port at which the ranks meet [default: 29500]
    #[arg(long, value_name = "PORT")]
    master_port: Option<NonZeroU16>,
    /// A file with the job's secret, the same on each machine [default: GRADMESH_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// With no token, admit anyone who can reach the job
    #[arg(long)]
    no_token: bool,
    /// The time within which a rank that is frozen or cut off is named [default: 30]
    #[arg(long, value_name = "S", value_parser = liveness)]
    liveness_seconds: Option<Duration>,
    /// After a failure, start all ranks again, up to N times; a run continues from its last checkpoint
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,
}

impl ClusterOptions {
    pub fn to_cluster(&self) -> Cluster {
        let mut cluster = Cluster::default();
        (cluster.nodes, cluster.node_rank) = (self.nnodes, self.node_rank);
        (cluster.master_addr, cluster.master_port) = (self.master_addr.clone(), self.master_port);
        (cluster.token_file, cluster.no_token) = (self.token_file.clone(), self.no_token);
        (cluster.liveness, cluster.max_restarts) = (self.liveness_seconds, self.max_restarts);
        cluster
    }
}

fn liveness(word: &str) -> Result<Duration, String> {
    let seconds = word.parse().ok().filter(|seconds| LIVENESS_SECONDS.contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or(format!("give seconds in {LIVENESS_SECONDS:?}"))
}
