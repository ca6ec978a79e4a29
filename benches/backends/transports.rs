//! Compares the transports, by collectives and by whole steps between two processes.

use serde::Deserialize;

use crate::Result;
use crate::devices::has_two_cards;
use crate::peaks::copy_speed;
use crate::programs::{gradmesh, json_lines, output_of, train};
use crate::ranking::{Entry, Ranking};
use crate::table::{duration, per_second};
use crate::timing::{Samples, interleaved};

const ROUNDS: usize = 5;
/// A run's steps, and how many of them warm up.
const STEPS: usize = 8;
const WARM_UP_STEPS: usize = 2;
const COLLECTIVES: [(&str, usize, &str); 5] = [
    ("all-reduce", 4, "4 B"),
    ("all-reduce", 1 << 20, "1 MiB"),
    ("all-reduce", 64 << 20, "64 MiB"),
    ("all-gather", 64 << 20, "64 MiB"),
    ("reduce-scatter", 64 << 20, "64 MiB"),
];

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    SharedMemory,
    Tcp,
    Quic,
    Nccl,
}

impl Transport {
    fn name(self) -> &'static str {
        match self {
            Self::SharedMemory => "shared memory",
            Self::Tcp => "tcp",
            Self::Quic => "quic",
            Self::Nccl => "nccl",
        }
    }

    fn flags(self) -> &'static str {
        match self {
            Self::SharedMemory => "--device cpu --comms auto",
            Self::Tcp => "--device cpu --comms tcp",
            Self::Quic => "--device cpu --comms quic",
            Self::Nccl => "--device cuda --comms nccl",
        }
    }

    /// The samples in a step, and their length. With more on a CPU, the transfers would be a
    /// smaller share of the step than its computing varies by, and the rows would rank by chance.
    fn batch(self, small: bool) -> [usize; 2] {
        match self {
            _ if small => [2, 4],
            Self::Nccl => [32, 1024],
            _ => [2, 32],
        }
    }
}

pub fn compare(ranking: &mut Ranking, small: bool) -> Result<()> {
    let mut transports = vec![Transport::SharedMemory, Transport::Tcp];
    transports.extend(cfg!(feature = "quic").then_some(Transport::Quic));
    if has_two_cards() {
        transports.push(Transport::Nccl);
    } else {
        ranking.notes.push("SKIPPED nccl: it needs two CUDA cards.".into());
    }
    for axis in ["dp", "fsdp", "tp"] {
        compare_steps(ranking, &mut transports, axis, small)?;
    }
    for collective in COLLECTIVES.into_iter().filter(|&(_, bytes, _)| !small || bytes <= 1 << 20) {
        compare_collective(ranking, &mut transports, collective, small)?;
    }
    ranking.notes.push(
        "Collectives are on 2 ranks, in bus bandwidth. Their peak is a raw socket for tcp and \
         quic, and for shared memory one plain copy of the buffer."
            .into(),
    );
    Ok(())
}

fn compare_steps(
    ranking: &mut Ranking,
    transports: &mut [Transport],
    axis: &str,
    small: bool,
) -> Result<()> {
    let (model, rounds, steps) =
        if small { ("tiny", 1, WARM_UP_STEPS + 1) } else { ("small", ROUNDS, STEPS) };
    let speeds = interleaved(rounds, transports, |transport| {
        let [batch, length] = transport.batch(small);
        let command = gradmesh(&format!(
            "train --model {model} --{axis} 2 --steps {steps} --batch-size {batch} \
             --seq-len {length} --export-dtype bf16 {}",
            transport.flags()
        ))?;
        let metrics = train(command, tempfile::tempdir()?.path())?;
        let timed = metrics[WARM_UP_STEPS..].iter();
        Ok(Samples(timed.map(|step| step.tokens as f64 / step.step_seconds).collect()).median())
    })?;
    let entries = transports.iter().zip(speeds).map(|(transport, speeds)| {
        let [batch, length] = transport.batch(small);
        let (on, size) = (transport.name().into(), format!("{batch} × {length}"));
        Entry { on, size, speeds, peak: None }
    });
    let title = format!("Step of `{model}`, `--{axis} 2`");
    ranking.add(&title, entries.collect(), |speed| format!("{speed:.0} tokens/s"));
    Ok(())
}

/// A line of `gradmesh bench comms --json`.
#[derive(Deserialize)]
struct CollectiveSpeed {
    bus_bytes_per_second: f64,
    raw_socket_bytes_per_second: f64,
}

fn compare_collective(
    ranking: &mut Ranking,
    transports: &mut [Transport],
    (op, bytes, size): (&str, usize, &str),
    small: bool,
) -> Result<()> {
    let mut raw_socket = Samples::default();
    let speeds = interleaved(if small { 1 } else { ROUNDS }, transports, |transport| {
        let flags = transport.flags();
        let words = format!("bench comms --json --seconds 0.1 --op {op} --bytes {bytes} {flags}");
        let lines = json_lines::<CollectiveSpeed>(&output_of(&mut gradmesh(&words)?)?)?;
        let speed = lines.first().ok_or("gradmesh bench comms printed nothing")?;
        raw_socket.0.push(speed.raw_socket_bytes_per_second);
        Ok(speed.bus_bytes_per_second)
    })?;
    // On two ranks an all-reduce puts its whole buffer on the bus once.
    let is_latency = bytes == size_of::<f32>();
    let entries = transports.iter().zip(speeds).map(|(transport, speeds)| {
        let peak = match transport {
            _ if is_latency || small => None,
            Transport::SharedMemory => Some(copy_speed(bytes)),
            Transport::Tcp | Transport::Quic => Some(raw_socket.median()),
            Transport::Nccl => None,
        };
        Entry { on: transport.name().into(), size: size.into(), speeds, peak }
    });
    ranking.add(op, entries.collect(), |speed| {
        if is_latency { duration(bytes as f64 / speed) } else { per_second(speed, "B") }
    });
    Ok(())
}
