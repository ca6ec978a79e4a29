//! The collectives, which `gradmesh bench comms` times between processes.

use std::process::Command;

use serde_json::Value;

const OPERATIONS: [&str; 3] = ["all-reduce", "all-gather", "reduce-scatter"];
const SIZES: [(u64, &str); 3] = [(4, "4 B"), (1 << 20, "1 MiB"), (64 << 20, "64 MiB")];

/// Its figures, or why the transport cannot be used here.
fn measure(comms: &str, op: &str, bytes: u64) -> Result<Value, String> {
    let flags = format!("bench comms --json --comms {comms} --op {op} --bytes {bytes}");
    let output = Command::new(env!("CARGO_BIN_EXE_gradmesh")).args(flags.split(' ')).output();
    let output = output.map_err(|cause| cause.to_string())?;
    serde_json::from_slice(&output.stdout)
        .map_err(|_| String::from_utf8_lossy(&output.stderr).trim().into())
}

/// Prints a Markdown table of every transport present.
pub fn report() {
    let is_present = |comms: &&str| {
        measure(comms, OPERATIONS[0], 4).map_err(|why| eprintln!("SKIPPED {comms}: {why}")).is_ok()
    };
    let transports: Vec<&str> = ["tcp", "quic", "nccl"].into_iter().filter(is_present).collect();
    println!("\n| On 2 ranks | {} | raw socket |", transports.join(" | "));
    println!("| --- |{}", " ---: |".repeat(transports.len() + 1));
    for (op, (bytes, size)) in OPERATIONS.into_iter().flat_map(|op| SIZES.map(|size| (op, size))) {
        let rows: Vec<Value> =
            transports.iter().map(|comms| measure(comms, op, bytes).expect(op)).collect();
        let cell = |row: &Value, key: &str| {
            let [seconds, bus, own] = ["seconds", "bus_bytes_per_second", key]
                .map(|key| row[key].as_f64().unwrap_or(f64::NAN));
            if bytes == 4 {
                format!("{:.0} µs", seconds * bus / own * 1e6)
            } else {
                format!("{:.0} MB/s", own / 1e6)
            }
        };
        let raw = rows.first().map(|row| cell(row, "raw_socket_bytes_per_second"));
        let cells = rows.iter().map(|row| cell(row, "bus_bytes_per_second")).chain(raw);
        println!("| {op}, {size} | {} |", Vec::from_iter(cells).join(" | "));
    }
}
