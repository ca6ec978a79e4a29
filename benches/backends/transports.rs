//! Collectives and whole steps between two processes, over each transport.

use std::process::Command;

use serde_json::Value;

use crate::peaks::copy_speed;
use crate::table::Table;

/// Each `--comms`, and its name.
const TRANSPORTS: [(&str, &str); 4] =
    [("auto", "shared memory"), ("tcp", "tcp"), ("quic", "quic"), ("nccl", "nccl")];
const COLLECTIVES: [(&str, usize, &str); 5] = [
    ("all-reduce", 4, "4 B"),
    ("all-reduce", 1 << 20, "1 MiB"),
    ("all-reduce", 64 << 20, "64 MiB"),
    ("all-gather", 64 << 20, "64 MiB"),
    ("reduce-scatter", 64 << 20, "64 MiB"),
];
const STEP: &str = "--model small --batch-size 4 --steps 9";

/// Its standard output, or why it failed.
fn gradmesh(words: &str, last: &[&std::ffi::OsStr]) -> Result<Vec<u8>, String> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_gradmesh")).args(words.split(' ')).args(last).output();
    match output.map_err(|cause| cause.to_string())? {
        output if output.status.success() => Ok(output.stdout),
        output => Err(String::from_utf8_lossy(&output.stderr).trim().into()),
    }
}

fn figure(json: &[u8], key: &str) -> f64 {
    serde_json::from_slice::<Value>(json).ok().and_then(|own| own[key].as_f64()).unwrap_or(f64::NAN)
}

pub fn measure(table: &mut Table, cpu_peak: f64) {
    let flops = figure(
        &gradmesh(&format!("plan --json --device cpu {STEP}"), &[]).expect("a plan"),
        "flops_per_step",
    );
    let seconds = step_seconds("--device cpu").expect("a run on one rank");
    table.add_flops("Step of `small`, one rank", "cpu", flops / seconds, Some(cpu_peak));
    for (comms, name) in TRANSPORTS {
        let (device, peak) = if comms == "nccl" { ("cuda", None) } else { ("cpu", Some(cpu_peak)) };
        let hardware = format!("--device {device} --comms {comms}");
        let measured = ["dp", "fsdp", "tp"].into_iter().try_for_each(|axis| {
            let speed = flops / step_seconds(&format!("{hardware} --{axis} 2"))?;
            table.add_flops(
                &format!("Step of `small`, `--{axis} 2`"),
                &format!("{device}, {name}"),
                speed,
                peak,
            );
            Ok(())
        });
        if let Err(why) = measured.and_then(|()| collectives(table, &hardware, name)) {
            eprintln!("SKIPPED {name}: {why}");
        }
    }
    let peaks = "a raw socket for tcp and quic, and for shared memory one plain copy of the buffer";
    table
        .notes
        .push(format!("Collectives are on 2 ranks, in bus bandwidth. Their peak is {peaks}."));
}

/// The median.
fn step_seconds(flags: &str) -> Result<f64, String> {
    let out = tempfile::tempdir().map_err(|cause| cause.to_string())?;
    gradmesh(&format!("train {STEP} {flags} --out"), &[out.path().as_os_str()])?;
    let metrics = std::fs::read_to_string(out.path().join("metrics.jsonl"))
        .map_err(|cause| cause.to_string())?;
    let mut seconds =
        Vec::from_iter(metrics.lines().map(|own| figure(own.as_bytes(), "step_seconds")));
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[seconds.len() / 2])
}

fn collectives(table: &mut Table, hardware: &str, name: &str) -> Result<(), String> {
    for (op, bytes, size) in COLLECTIVES {
        let json =
            gradmesh(&format!("bench comms --json {hardware} --op {op} --bytes {bytes}"), &[])?;
        let bus = figure(&json, "bus_bytes_per_second");
        let (speed, peak) = match (bytes, name) {
            (4, _) => (format!("{:.0} µs", figure(&json, "seconds") * 1e6), None),
            (_, "nccl") => (format!("{:.0} MB/s", bus / 1e6), None),
            (_, "shared memory") => (format!("{:.0} MB/s", bus / 1e6), Some(copy_speed(bytes))),
            _ => (
                format!("{:.0} MB/s", bus / 1e6),
                Some(figure(&json, "raw_socket_bytes_per_second")),
            ),
        };
        table.add(&format!("{op}, {size}"), name, speed, peak.map(|own| bus / own));
    }
    Ok(())
}
