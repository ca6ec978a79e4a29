"""Times the collectives and an FSDP step between two hosts on a link of 1 Gbit/s.

It needs root, iproute2 and `cargo build --release`.
"""

import json
import statistics
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
GRADMESH = ROOT / "target" / "release" / "gradmesh"
TRAIN = (
    "train --model small --device cpu --threads 1 --seq-len 256 --steps 12 --overwrite --out out"
)


def on_hosts(hosts: Any, count: int, words: str) -> str:
    """What the first host prints."""
    cluster = f"--nnodes {count} --nproc 1 --master-addr {hosts.addresses[0]} --node-rank"
    started = [hosts.start(n, [GRADMESH, *f"{words} {cluster} {n}".split()]) for n in range(count)]
    outputs = [process.communicate() for process in started]
    if any(process.returncode for process in started):
        raise SystemExit(f"{words} failed: {outputs}")
    return str(outputs[0][0])


def step_seconds(hosts: Any, count: int, flags: str) -> float:
    on_hosts(hosts, count, f"{TRAIN} {flags}")
    lines = (hosts.folder / "out" / "metrics.jsonl").read_text().splitlines()
    return float(statistics.median(json.loads(line)["step_seconds"] for line in lines[5:]))


def main() -> None:
    sys.path.append(str(ROOT / "tests" / "cluster"))
    with import_module("hosts").Hosts(2) as hosts:
        hosts.shape("1gbit")
        for comms in "tcp", "quic":
            for op in "all-reduce", "all-gather", "reduce-scatter":
                words = f"bench comms --json --comms {comms} --op {op} --bytes {16 << 20}"
                row = json.loads(on_hosts(hosts, 2, words))
                bus, raw = row["bus_bytes_per_second"], row["raw_socket_bytes_per_second"]
                print(f"{comms} {op}: {bus / 1e6:.0f} MB/s, {bus / raw:.0%} of a raw socket")

        compute = step_seconds(hosts, 1, "--batch-size 2")
        weights = (hosts.folder / "out" / "model" / "model.safetensors").stat().st_size
        # Half of the weights each way, for two gathers and a scatter.
        transfers = 3 * weights / 2 / raw
        print(f"a rank alone computes for {compute:.2f} s; the transfers need {transfers:.2f} s")
        for comms in "tcp", "quic":
            step = step_seconds(hosts, 2, f"--batch-size 4 --fsdp 2 --comms {comms}")
            print(
                f"{comms} FSDP step: {step:.2f} s, {step / max(compute, transfers):.2f}x the longer"
            )


if __name__ == "__main__":
    main()
