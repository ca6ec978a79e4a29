//! `gradmesh bench comms`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand, ValueEnum};
use gradmesh_comms::{Collective, ElementType, Pending, ReduceOp, Ring, Sharded, Span};
use serde_json::json;

use crate::accel::Accelerator;
use crate::cli::cluster_options::ClusterOptions;
use crate::cli::console::say;
use crate::cli::flag_values::{not_negative, size};
use crate::launch::{CommsChoice, DeviceChoice, Launch, RankProgram};
use crate::tensor::chunk_sizes;
use crate::units::{bytes, counted};
use crate::{Error, Result};

const SWEEP_BYTES: [u64; 5] = [4, 16 << 10, 1 << 20, 16 << 20, 64 << 20];
const MOST_BYTES: u64 = 16 << 30;
/// The fewest and the most calls in a measurement.
const ROUNDS: [usize; 2] = [7, 2000];

#[derive(Subcommand)]
pub(super) enum Command {
    /// Time a collective of f32, beside a raw socket between the same ranks
    Comms(Options),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
}

#[derive(Args)]
pub(super) struct Options {
    /// Ranks to start here, unless a launcher did [default: 2, or 1 with --nnodes]
    #[arg(long, value_name = "N", value_parser = size())]
    nproc: Option<usize>,
    /// auto, nccl, tcp or quic
    #[arg(long, default_value = "auto")]
    comms: CommsChoice,
    /// Where the buffers are [default: cuda for NCCL, else cpu]
    #[arg(long)]
    device: Option<DeviceChoice>,
    /// The collective
    #[arg(long, value_enum, default_value_t = Operation::AllReduce)]
    op: Operation,
    /// The size of the whole, unsharded buffer, a multiple of 4 [default: from 4 B to 64 MiB]
    #[arg(long, value_name = "N", value_parser = buffer_bytes)]
    bytes: Option<u64>,
    /// About how long to time each size
    #[arg(long, value_name = "S", default_value_t = 0.5, value_parser = not_negative)]
    seconds: f64,
    /// Print a line of JSON for each size
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: ClusterOptions,
}

fn buffer_bytes(word: &str) -> std::result::Result<u64, String> {
    let fits = |count: &u64| (4..=MOST_BYTES).contains(count) && count.is_multiple_of(4);
    word.parse().ok().filter(fits).ok_or(format!("give a multiple of 4, from 4 to {MOST_BYTES}"))
}

pub(super) fn run(Command::Comms(options): &Command) -> Result<ExitCode> {
    let (cluster, is_nccl) = (options.cluster.to_cluster(), options.comms == CommsChoice::Nccl);
    let device =
        options.device.unwrap_or(if is_nccl { DeviceChoice::Cuda } else { DeviceChoice::Cpu });
    let ranks = options.nproc.unwrap_or(if cluster.nodes > 1 { 1 } else { 2 });
    let launch = Launch::new().ranks(ranks).device(device).comms(options.comms).threads(1);
    launch.cluster(cluster).start_with(|ring| {
        if ring.size() < 2 {
            return Err(Error::Input("a collective needs 2 ranks or more; raise --nproc".into()));
        }
        let sizes = options.bytes.map_or(SWEEP_BYTES.into(), |size| vec![size]);
        let local = format!("{} {sizes:?} {}", options.op.name(), options.seconds);
        let all = Collective::<crate::accel::CpuBuffer>::exchange(ring, local.as_bytes())?;
        if all.iter().any(|theirs| theirs != local.as_bytes()) {
            return Err(Error::Input(
                "the ranks differ in --op, --bytes or --seconds; give each the same".into(),
            ));
        }
        let raw = |&whole: &u64| {
            let bus_bytes = options.op.bus_bytes(whole, ring.size());
            Ok((whole, raw_seconds(ring, options.seconds, bus_bytes)?))
        };
        Ok(Bench { options, sizes: sizes.iter().map(raw).collect::<Result<_>>()? })
    })
}

impl Operation {
    /// What each rank must send, and receive.
    fn bus_bytes(self, whole: u64, ranks: usize) -> f64 {
        let others = whole as f64 * (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter => others,
            Self::Broadcast => whole as f64,
        }
    }

    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times.get(times.len() / 2).map_or(0.0, Duration::as_secs_f64)
}

/// The median time of what `measure` repeats, on the slowest rank. A few repeats go first, to warm
/// up and to tell how many fit in `seconds`.
fn measured<B>(
    world: &impl Collective<B>,
    seconds: f64,
    mut measure: impl FnMut(usize) -> Result<Vec<Duration>>,
) -> Result<f64> {
    let mut slowest = |rounds| -> Result<f64> {
        let all = world.exchange(&median(measure(rounds)?).to_le_bytes())?;
        Ok(all.iter().map(|bytes| bytemuck::pod_read_unaligned(bytes)).fold(0.0, f64::max))
    };
    let rounds = seconds / slowest(3)?;
    slowest((rounds as usize).clamp(ROUNDS[0], ROUNDS[1]))
}

fn raw_seconds(ring: &Ring, seconds: f64, bus_bytes: f64) -> Result<f64> {
    measured::<crate::accel::CpuBuffer>(ring, seconds, |rounds| {
        Ok(ring.time_raw_socket(bus_bytes.ceil() as usize, rounds)?)
    })
}

struct Bench<'a> {
    options: &'a Options,
    /// Each with the time that a raw socket takes for as many bytes.
    sizes: Vec<(u64, f64)>,
}

impl RankProgram for Bench<'_> {
    fn run<A: Accelerator, C: Collective<A::Buffer>>(self, accelerator: A, world: C) -> Result<()> {
        let (op, ranks, comms) = (self.options.op, world.size(), world.transport());
        let show = |line: String| (world.rank() == 0).then(|| say(line));
        if !self.options.json {
            show(format!(
                "{} on {} over {comms}, on {}\n",
                op.name(),
                counted(ranks, "rank"),
                accelerator.name()
            ));
            show(format!(
                "{:>10} {:>12} {:>12} {:>12} {:>7}",
                "size", "time", "bus MB/s", "socket MB/s", "share"
            ));
        }
        for (whole, raw_seconds) in self.sizes {
            let trial = Trial::new(&accelerator, &world, op, whole as usize / size_of::<f32>())?;
            let seconds = measured(&world, self.options.seconds, |rounds| trial.time(rounds))?;
            trial.check()?;
            let [bus, raw] = [seconds, raw_seconds].map(|time| op.bus_bytes(whole, ranks) / time);
            show(if self.options.json {
                json!({
                    "op": op.name(), "comms": comms, "ranks": ranks, "bytes": whole, "seconds": seconds,
                    "bus_bytes_per_second": bus, "raw_socket_bytes_per_second": raw,
                })
                .to_string()
            } else {
                let (size, time) = (bytes(whole), format!("{:.1} µs", seconds * 1e6));
                format!(
                    "{size:>10} {time:>12} {:>12.1} {:>12.1} {:>6.0}%",
                    bus / 1e6,
                    raw / 1e6,
                    100.0 * bus / raw
                )
            });
        }
        Ok(())
    }
}

/// One collective's buffers.
struct Trial<'a, A: Accelerator, C> {
    accelerator: &'a A,
    world: &'a C,
    op: Operation,
    array: Sharded<A::Buffer>,
}

impl<'a, A: Accelerator, C: Collective<A::Buffer>> Trial<'a, A, C> {
    fn new(accelerator: &'a A, world: &'a C, op: Operation, len: usize) -> Result<Self> {
        let span = |len: usize| -> Result<_> {
            let buffer = accelerator.allocate(len * size_of::<f32>())?;
            Ok(Span { buffer, element: ElementType::F32, offset: 0, len })
        };
        let counts = chunk_sizes(len, world.size());
        let array = Sharded { whole: span(len)?, shard: span(counts[world.rank()])?, counts };
        let trial = Self { accelerator, world, op, array };
        // Zeros stay zeros however often they are added.
        [&trial.array.whole, &trial.array.shard]
            .iter()
            .try_for_each(|span| trial.fill(span, |_| 0.0))?;
        Ok(trial)
    }

    fn fill(&self, span: &Span<A::Buffer>, value: impl Fn(usize) -> f32) -> Result<()> {
        let values: Vec<f32> = (0..span.len).map(value).collect();
        self.accelerator.write(&span.buffer, 0, bytemuck::cast_slice(&values))
    }

    fn start(&self) -> gradmesh_comms::Result<Pending> {
        let (world, array) = (self.world, self.array.clone());
        match self.op {
            Operation::AllReduce => world.all_reduce(vec![array.whole], ReduceOp::Sum),
            Operation::AllGather => world.all_gather(vec![array]),
            Operation::ReduceScatter => world.reduce_scatter(vec![array], ReduceOp::Sum),
            Operation::Broadcast => world.broadcast(vec![array.whole], 0),
        }
    }

    fn time(&self, rounds: usize) -> Result<Vec<Duration>> {
        let once = |_| {
            // Else a rank that only sends would run ahead, and time its own buffers.
            self.world.barrier()?;
            let started = Instant::now();
            self.start()?.wait()?;
            self.accelerator.synchronize().map(|()| started.elapsed())
        };
        (0..rounds).map(once).collect()
    }

    /// Makes the call once more, on values whose sums are exact.
    fn check(&self) -> Result<()> {
        let (Sharded { whole, shard, counts }, rank, ranks) =
            (&self.array, self.world.rank(), self.world.size());
        let (first, value) = (counts[..rank].iter().sum::<usize>(), |rank: usize, at: usize| {
            (at % 251 + rank) as f32
        });
        let sum = |at: usize| (ranks * (at % 251) + ranks * (ranks - 1) / 2) as f32;
        self.fill(whole, |at| value(rank, at))?;
        self.fill(shard, |at| value(rank, first + at))?;
        self.start()?.wait()?;
        let result = if self.op == Operation::ReduceScatter { shard } else { whole };
        let mut found = vec![0f32; result.len];
        self.accelerator.read(&result.buffer, 0, bytemuck::cast_slice_mut(&mut found))?;
        let expected = |at: usize| match self.op {
            Operation::AllReduce => sum(at),
            Operation::AllGather => value(at / counts[0], at),
            Operation::ReduceScatter => sum(first + at),
            Operation::Broadcast => value(0, at),
        };
        match (0..found.len()).find(|&at| found[at] != expected(at)) {
            Some(at) => Err(Error::Device(format!(
                "element {at} of the result is {}, not {}",
                found[at],
                expected(at)
            ))),
            None => Ok(self.world.barrier()?),
        }
    }
}
