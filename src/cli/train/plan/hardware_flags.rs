//! The hardware that a plan's flags describe.

use clap::{ArgAction, Args};

use super::hardware::{Hardware, Link, Links, RankHardware, Speed};
use crate::accel::{Footprint, GpuKind};
use crate::cli::flag_values::{not_negative, positive};
use crate::cli::train::options::Options;
use crate::launch::{Backend, CommsChoice, DeviceChoice};
use crate::{Error, Result};

#[derive(Args, Default)]
#[command(next_help_heading = "Plan")]
pub(in crate::cli::train) struct SpeedFlags {
    /// A device's speed in matrix products, in 10^12 FLOP/s, or a list with one for each machine or rank
    #[arg(long, value_name = "X", value_parser = positive, requires = "link_gbits")]
    #[arg(action = ArgAction::Set, value_delimiter = ',')]
    tflops: Vec<f64>,
    /// What a rank can send, in Gbit/s
    #[arg(long, value_name = "X", value_parser = positive, requires = "tflops")]
    link_gbits: Option<f64>,
    /// The same within one of the machines of --nnodes [default: --link-gbits]
    #[arg(long, value_name = "X", value_parser = positive, requires = "tflops")]
    local_link_gbits: Option<f64>,
    /// The same among the ranks of --tp [default: as for any ranks]
    #[arg(long, value_name = "X", value_parser = positive, requires = "tflops")]
    tp_link_gbits: Option<f64>,
    /// The microseconds from one rank to the next [default: none]
    #[arg(long, value_name = "X", value_parser = not_negative, requires = "tflops")]
    latency_us: Option<f64>,
}

/// A job's count of ranks, and of those on each of its machines.
#[derive(Clone, Copy)]
pub(super) struct JobSize {
    pub ranks: usize,
    pub local_ranks: usize,
}

impl JobSize {
    /// The value for `rank` in the `list` of `flag`, which is for all, by machine or by rank.
    pub fn pick<T: Copy>(self, flag: &str, list: &[T], rank: usize) -> Result<Option<T>> {
        let Self { ranks, local_ranks } = self;
        match list.len() {
            0 | 1 => Ok(list.first().copied()),
            len if len == ranks => Ok(Some(list[rank])),
            len if len * local_ranks == ranks => Ok(Some(list[rank / local_ranks])),
            len => Err(Error::Input(format!(
                "{flag} lists {len} values for a job of {}; give one for all, one for each \
                 rank, or one for each machine if all have equally many ranks",
                crate::units::counted(ranks, "rank")
            ))),
        }
    }
}

impl SpeedFlags {
    pub fn are_given(&self) -> bool {
        !self.tflops.is_empty()
    }

    /// A rank with no `--memory` has no limit.
    pub(super) fn hardware(&self, options: &Options, job: JobSize) -> Result<Hardware> {
        let footprints = footprints(options, job.local_ranks)?;
        let memory = (0..job.ranks).map(|rank| job.pick("--memory", &options.memory, rank));
        let memory = memory.map(|memory| Ok(memory?.unwrap_or(u64::MAX)));
        let memory: Vec<u64> = memory.collect::<Result<_>>()?;
        let mut hardware = Hardware::assumed(footprints[0], memory.into_iter());
        for (rank, device) in hardware.ranks.iter_mut().enumerate() {
            let tflops = job.pick("--tflops", &self.tflops, rank)?;
            *device = RankHardware {
                machine: rank / job.local_ranks,
                footprint: footprints[rank % footprints.len()],
                speed: tflops.map_or(device.speed, |tflops| Speed::Flops(tflops * 1e12)),
                ..*device
            };
        }
        let Some(gbits) = self.link_gbits else { return Ok(hardware) };
        let latency_seconds = self.latency_us.unwrap_or(0.0) * 1e-6;
        let link = |gbits: f64| Link { bytes_per_second: gbits * 1e9 / 8.0, latency_seconds };
        let links = Links::Stated {
            within_machine: link(self.local_link_gbits.unwrap_or(gbits)),
            between_machines: link(gbits),
            tensor_parallel: self.tp_link_gbits.map(link),
        };
        let is_all_cuda = footprints.iter().all(|footprint| footprint.is_cuda());
        let allows_extra_in_flight = match options.comms {
            CommsChoice::Auto => !is_all_cuda,
            choice => choice != CommsChoice::Nccl,
        };
        Ok(Hardware { links, allows_extra_in_flight, ..hardware })
    }
}

/// One for each value of `--device`. The devices in question need not be on this machine.
fn footprints(options: &Options, local_ranks: usize) -> Result<Vec<Footprint>> {
    let devices = &options.device;
    if ![1, local_ranks].contains(&devices.len()) {
        return Err(Error::Input(format!(
            "--device lists {} devices for the {local_ranks} ranks of a machine; give one for all, or one for each",
            devices.len()
        )));
    }
    let cpu = Footprint::of_cpu(local_ranks, options.threads);
    // On a card whose tensor cores take bf16.
    let cuda = if options.no_fused_attention { GpuKind::CudaUnfused } else { GpuKind::Cuda };
    let footprint = |&device: &DeviceChoice| {
        Ok(match device {
            DeviceChoice::Cpu => cpu,
            DeviceChoice::Cuda => Footprint::Gpu(cuda),
            DeviceChoice::Auto => match Backend::choose(device)? {
                backend if backend.gpus() == 0 => cpu,
                backend if backend.name() == "cuda" => Footprint::Gpu(cuda),
                _ => Footprint::Gpu(GpuKind::Wgpu),
            },
            _ => Footprint::Gpu(GpuKind::Wgpu),
        })
    };
    devices.iter().map(footprint).collect()
}
