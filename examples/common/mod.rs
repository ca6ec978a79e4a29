//! The flags that every example takes.

use clap::Args;
use gradmesh::launch::{CommsChoice, DeviceChoice, Launch};

#[derive(Args)]
pub struct Hardware {
    /// Ranks to start, unless a launcher did
    #[arg(long)]
    nproc: Option<usize>,
    /// The back end
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The transport
    #[arg(long, default_value = "auto")]
    comms: CommsChoice,
}

impl Hardware {
    pub fn launch(&self, default_ranks: usize) -> Launch {
        let ranks = self.nproc.unwrap_or(default_ranks);
        Launch::new().ranks(ranks).device(self.device).comms(self.comms)
    }
}
