//! What the ranks tell each other of their machines, and the hardware that follows from it.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::device_probe::time_device;
use super::link_probe::{LinkBudget, TimedLink, time_links};
use super::sample_sizes::SampleSizes;
use crate::accel::{Footprint, HostUse, host_name, machine_id};
use crate::cli::train::files::RUNS;
use crate::cli::train::inputs::Inputs;
use crate::cli::train::plan::hardware::{
    Hardware, Link, Links, MeasuredSpeed, RankHardware, Speed,
};
use crate::cli::train::plan::{free_host_bytes, memory_limit};
use crate::cli::train::rank::Rank;
use crate::{Error, Result};

/// Ranks whose times are within this factor count as equally fast, since timing is that noisy.
const ALIKE_WITHIN: f64 = 1.2;
/// Ranks are compared on a micro-batch of at most so many samples, near the sizes that were timed.
const COMPARED_SAMPLES: usize = 4;
/// Messages may always grow so far, which is past the burst of a shaped link.
const LEAST_LAST_MESSAGE_BYTES: usize = 1 << 20;
/// The speeds of a job that has not been timed. Its links take next to no time.
const NOMINAL_FLOPS: f64 = 100e9;
const NOMINAL_LINK: Link = Link { bytes_per_second: 100e9, latency_seconds: 0.0 };

/// How long the probes take.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    device: Duration,
    link: LinkBudget,
}

impl Effort {
    pub const FULL: Self = Self {
        device: Duration::from_millis(3000),
        link: LinkBudget { long_enough: Duration::from_millis(200), most_bytes: 64 << 20 },
    };
    pub const QUICK: Self = Self {
        device: Duration::from_millis(1000),
        link: LinkBudget { long_enough: Duration::from_millis(40), most_bytes: 16 << 20 },
    };
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RankFacts {
    /// Equal for the ranks of one machine.
    machine_key: String,
    pub host: String,
    pub device: String,
    arithmetic: String,
    footprint: Footprint,
    /// What the rank could take now.
    pub free_bytes: u64,
    /// What it has in all. Unless `--memory` gives that, it is rounded, since a reboot may change it.
    capacity: String,
    /// Where it would write the run.
    pub out: String,
}

impl RankFacts {
    fn of(rank: &Rank) -> Result<Self> {
        let (device, options) = (rank.mesh.device(), rank.options);
        let capacity = memory_limit(rank)?;
        let free_bytes = match rank.host_use {
            _ if !options.memory.is_empty() => capacity,
            HostUse::Nothing => capacity,
            _ => capacity.min(free_host_bytes(rank.job.map_or(1, |job| job.local_size))),
        };
        let machine_key = match rank.job {
            // Our launcher numbers a machine's ranks in a row. Another may deal them out in turn.
            Some(job) if job.launch_id.is_some() => (job.rank - job.local_rank).to_string(),
            _ => format!("{} {}", host_name(), machine_id()),
        };
        Ok(Self {
            machine_key,
            host: host_name(),
            device: device.name(),
            arithmetic: device.kernels().arithmetic(),
            footprint: device.footprint(),
            free_bytes,
            capacity: match options.memory.is_empty() {
                true => format!("{} GiB", capacity.div_ceil(1 << 30)),
                false => format!("{capacity} bytes"),
            },
            out: options.out.as_ref().map_or(RUNS.into(), |out| out.display().to_string()),
        })
    }
}

/// It is the same on every rank.
pub(super) struct Survey {
    pub ranks: Vec<RankFacts>,
    /// Each rank's machine, numbered in the order of their first ranks.
    pub machine_of: Vec<usize>,
    /// Each machine's ranks.
    pub machines: Vec<Vec<usize>>,
    pub is_on_nccl: bool,
}

/// Gives every rank each rank's `local`.
pub(super) fn from_each_rank<T: Serialize + DeserializeOwned>(
    rank: &Rank,
    local: &T,
) -> Result<Vec<T>> {
    let messages = rank.mesh.world().exchange(serde_json::json!(local).to_string().as_bytes())?;
    let parse = |message: &Vec<u8>| {
        serde_json::from_slice(message).map_err(|cause| {
            Error::Input(format!(
                "a rank's report cannot be read ({cause}); run the same gradmesh on every machine"
            ))
        })
    };
    messages.iter().map(parse).collect()
}

impl Survey {
    /// Every rank calls it. It times nothing.
    pub fn take(rank: &Rank) -> Result<Self> {
        let ranks = from_each_rank(rank, &RankFacts::of(rank)?)?;
        Ok(Self::new(ranks, rank.mesh.transport() == "nccl"))
    }

    fn new(ranks: Vec<RankFacts>, is_on_nccl: bool) -> Self {
        let (mut numbers, mut machines) = (std::collections::HashMap::new(), Vec::new());
        let mut machine_of = Vec::new();
        for (rank, facts) in ranks.iter().enumerate() {
            let machine = *numbers.entry(&facts.machine_key).or_insert_with(|| {
                machines.push(Vec::new());
                machines.len() - 1
            });
            machines[machine].push(rank);
            machine_of.push(machine);
        }
        Self { ranks, machine_of, machines, is_on_nccl }
    }

    /// A line for each rank, which stays the same for as long as the machines do.
    pub fn identities(&self) -> Vec<String> {
        let identity = |(facts, machine): (&RankFacts, &usize)| {
            let RankFacts { host, device, arithmetic, capacity, .. } = facts;
            format!("machine {machine}, {host}: {device}, {arithmetic}, {capacity}")
        };
        self.ranks.iter().zip(&self.machine_of).map(identity).collect()
    }

    /// Whether the ranks are sure to be equally fast, with no slow link between them.
    pub fn is_one_uniform_machine(&self) -> bool {
        self.machines.len() == 1
            && self.ranks.iter().all(|rank| rank.device == self.ranks[0].device)
    }

    /// The job as if all ranks were equally fast. No timing changes it.
    pub fn nominal_hardware(&self) -> Hardware {
        let (within_machine, between_machines) = (NOMINAL_LINK, NOMINAL_LINK);
        let links = Links::Stated { within_machine, between_machines, tensor_parallel: None };
        self.hardware(|_, _| Speed::Flops(NOMINAL_FLOPS), links)
    }

    pub fn hardware(&self, speed_of: impl Fn(usize, Footprint) -> Speed, links: Links) -> Hardware {
        let rank = |(rank, facts): (usize, &RankFacts)| RankHardware {
            machine: self.machine_of[rank],
            memory: facts.free_bytes,
            footprint: facts.footprint,
            speed: speed_of(rank, facts.footprint),
        };
        let ranks = self.ranks.iter().enumerate().map(rank).collect();
        Hardware { ranks, links, allows_extra_in_flight: !self.is_on_nccl }
    }

    /// Every rank calls it. It has each timed pair once, with its slower direction.
    pub fn time_links(
        &self,
        rank: &Rank,
        inputs: &Inputs,
        effort: Effort,
    ) -> Result<Vec<TimedLink>> {
        // A small model sends no long messages.
        let model_bytes = inputs.model.layer.parameter_count().saturating_mul(size_of::<f32>());
        let most_bytes = model_bytes.clamp(LEAST_LAST_MESSAGE_BYTES, effort.link.most_bytes);
        let budget = LinkBudget { most_bytes, ..effort.link };
        let timed = || time_links(&rank.mesh, &self.machines, budget);
        let local = rank.mesh.device().without_trace(timed)?;
        let mut all = from_each_rank(rank, &local)?.concat();
        all.iter_mut().for_each(|timed| timed.ranks.sort());
        all.sort_by_key(|timed| timed.ranks);
        let slower = |both: &[TimedLink]| TimedLink {
            link: both.iter().fold(Link::INSTANT, |worst, timed| worst.and(timed.link)),
            ranks: both[0].ranks,
        };
        Ok(all.chunk_by(|a, b| a.ranks == b.ranks).map(slower).collect())
    }

    /// Two machines that were not `timed` together get the worse of their best links to others.
    pub fn links(&self, timed: &[TimedLink]) -> Links {
        let ends = |timed: &TimedLink| timed.ranks.map(|rank| self.machine_of[rank]);
        let mut best = vec![None::<Link>; self.machines.len()];
        for timed in timed.iter().filter(|timed| ends(timed)[0] != ends(timed)[1]) {
            for machine in ends(timed) {
                let is_better = |known: Link| timed.link.bytes_per_second > known.bytes_per_second;
                if best[machine].is_none_or(is_better) {
                    best[machine] = Some(timed.link);
                }
            }
        }
        let best = Vec::from_iter(best.iter().map(|link| link.unwrap_or(Link::INSTANT)));
        let row = |from: &Link| Vec::from_iter(best.iter().map(|to| from.and(*to)));
        let mut table = Vec::from_iter(best.iter().map(row));
        (0..best.len()).for_each(|machine| table[machine][machine] = Link::INSTANT);
        for timed in timed {
            let [from, to] = ends(timed);
            (table[from][to], table[to][from]) = (timed.link, timed.link);
        }
        Links::Measured(table)
    }
}

/// What timing has found. It is the same on every rank.
pub(super) struct Timings {
    /// Of each rank. Those that were nearly equal are equal.
    pub speeds: Vec<MeasuredSpeed>,
    pub links: Vec<TimedLink>,
    pub layers: usize,
    /// Of a micro-batch on which ranks are compared.
    pub tokens: f64,
}

impl Timings {
    /// Times the devices, all at once as in a step. Every rank calls it.
    pub fn take(
        rank: &Rank,
        inputs: &Inputs,
        survey: &Survey,
        links: Vec<TimedLink>,
        effort: Effort,
    ) -> Result<Self> {
        let sizes = rank.consensus.agree(SampleSizes::of(&inputs.data.training))?;
        let memory = survey.ranks[rank.mesh.rank()].free_bytes;
        let local =
            rank.consensus.agree(time_device(rank, inputs, &sizes, memory, effort.device))?;
        tracing::info!(speed = ?local, "timed the device");
        let samples =
            inputs.settings.config.batch_size.div_ceil(rank.mesh.size()).min(COMPARED_SAMPLES);
        let mut timings = Self {
            speeds: from_each_rank(rank, &local)?,
            links,
            layers: inputs.model.block_names().len(),
            tokens: samples as f64 * sizes.mean_tokens.unwrap_or(1.0),
        };
        let alike_within = if survey.is_one_uniform_machine() { f64::MAX } else { ALIKE_WITHIN };
        timings.speeds = evened_out(&timings.speeds, alike_within, |speed| timings.seconds(speed));
        Ok(timings)
    }

    /// For a forward and a backward pass of the whole model.
    fn seconds(&self, speed: &MeasuredSpeed) -> f64 {
        let [block, output] = [speed.block, speed.output].map(|part| {
            part.forward.for_tokens(self.tokens) + part.backward.for_tokens(self.tokens)
        });
        self.layers as f64 * block + output
    }

    /// If `rank` had the whole model to itself.
    pub fn tokens_a_second(&self, rank: usize) -> f64 {
        self.tokens / self.seconds(&self.speeds[rank])
    }

    pub fn fastest_rank(&self) -> usize {
        let seconds = |rank: &usize| self.seconds(&self.speeds[*rank]);
        (0..self.speeds.len()).min_by(|a, b| seconds(a).total_cmp(&seconds(b))).unwrap_or(0)
    }

    pub fn hardware(&self, survey: &Survey) -> Hardware {
        survey.hardware(|rank, _| Speed::Measured(self.speeds[rank]), survey.links(&self.links))
    }
}

/// Gives ranks that are about equally fast the speed of the middle one, so that noise does not
/// become uneven shares or stages. `seconds` is the time that a speed takes for some work.
fn evened_out(
    speeds: &[MeasuredSpeed],
    alike_within: f64,
    seconds: impl Fn(&MeasuredSpeed) -> f64,
) -> Vec<MeasuredSpeed> {
    let (mut order, mut evened) = (Vec::from_iter(0..speeds.len()), speeds.to_vec());
    order.sort_by(|&a, &b| seconds(&speeds[a]).total_cmp(&seconds(&speeds[b])));
    let mut rest = &order[..];
    while let Some(&fastest) = rest.first() {
        let limit = alike_within * seconds(&speeds[fastest]);
        let count = rest.partition_point(|&rank| seconds(&speeds[rank]) <= limit).max(1);
        let (alike, slower) = rest.split_at(count);
        alike.iter().for_each(|&rank| evened[rank] = speeds[alike[count / 2]]);
        rest = slower;
    }
    evened
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// One CPU rank with 16 GiB on each of `count` machines.
    pub fn survey_of(count: usize) -> Survey {
        let facts = |machine: usize| RankFacts {
            machine_key: machine.to_string(),
            host: format!("box{machine}"),
            device: "cpu".into(),
            arithmetic: "cpu".into(),
            footprint: Footprint::Cpu { threads: 1 },
            free_bytes: 16 << 30,
            capacity: "16 GiB".into(),
            out: "out".into(),
        };
        Survey::new((0..count).map(facts).collect(), false)
    }

    pub fn timed(ranks: [usize; 2], bytes_per_second: f64) -> TimedLink {
        TimedLink { ranks, link: Link { bytes_per_second, latency_seconds: 1e-4 } }
    }

    #[test]
    fn only_nearly_equal_speeds_become_equal() {
        let speed = |seconds| MeasuredSpeed {
            optimizer_seconds_per_parameter: seconds,
            ..Default::default()
        };
        let seconds = |speed: &MeasuredSpeed| speed.optimizer_seconds_per_parameter;
        let evened = evened_out(&[3.0, 1.1, 1.0, 3.2, 1.15, 1.5].map(speed), ALIKE_WITHIN, seconds);
        assert_eq!(Vec::from_iter(evened.iter().map(seconds)), [3.2, 1.1, 1.1, 3.2, 1.1, 1.5]);
    }

    #[test]
    fn one_machine_on_a_slow_link_is_slow_to_all_and_slows_no_other() {
        let around = [([0, 1], 9.0), ([1, 2], 1.0), ([2, 3], 1.0), ([3, 4], 9.0), ([0, 4], 8.0)];
        let Links::Measured(table) =
            survey_of(5).links(&around.map(|(ranks, rate)| timed(ranks, rate)))
        else {
            panic!("the links were timed")
        };
        let rates =
            |from: usize| Vec::from_iter(table[from].iter().map(|link| link.bytes_per_second));
        assert_eq!(rates(0), [f64::INFINITY, 9.0, 1.0, 9.0, 8.0]);
        assert_eq!(rates(2), [1.0, 1.0, f64::INFINITY, 1.0, 1.0]);
    }
}
