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
TRAIN = "train --model small --device cpu --threads 1 --seq-len 256 --steps 12 --overwrite --out"


ROUNDS = 3


def outputs_of(processes: list[Any]) -> list[str]:
    outputs = [process.communicate() for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit(f"gradmesh failed: {outputs}")
    return [printed for printed, _ in outputs]


def together(hosts: Any, words: str) -> str:
    """What the first host prints."""
    cluster = f"--nnodes 2 --nproc 1 --master-addr {hosts.addresses[0]} --node-rank"
    commands = [[GRADMESH, *f"{words} {cluster} {host}".split()] for host in range(2)]
    return outputs_of([hosts.start(*launch) for launch in enumerate(commands)])[0]


def step_seconds(hosts: Any, comms: str) -> float:
    """With no `comms`, each host trains on its half of the batch by itself, at the same time."""
    if comms:
        together(hosts, f"{TRAIN} out0 --batch-size 4 --fsdp 2 --comms {comms}")
    else:
        commands = [[GRADMESH, *f"{TRAIN} out{host} --batch-size 2".split()] for host in range(2)]
        outputs_of([hosts.start(*launch) for launch in enumerate(commands)])
    lines = (hosts.folder / "out0" / "metrics.jsonl").read_text().splitlines()
    return float(statistics.median(json.loads(line)["step_seconds"] for line in lines[5:]))


def main() -> None:
    sys.path.append(str(ROOT / "tests" / "cluster"))
    with import_module("hosts").Hosts(2) as hosts:
        hosts.shape("1gbit")
        for comms in "tcp", "quic":
            for op in "all-reduce", "all-gather", "reduce-scatter":
                words = f"bench comms --json --comms {comms} --op {op} --bytes {16 << 20}"
                row = json.loads(together(hosts, words))
                bus, raw = row["bus_bytes_per_second"], row["raw_socket_bytes_per_second"]
                print(f"{comms} {op}: {bus / 1e6:.0f} MB/s, {bus / raw:.0%} of a raw socket")

        rounds = [
            [step_seconds(hosts, comms) for comms in ("", "tcp", "quic")] for _ in range(ROUNDS)
        ]
        compute, *steps = map(min, zip(*rounds, strict=True))
        weights = (hosts.folder / "out0" / "model" / "model.safetensors").stat().st_size
        # Half of the weights each way, for two gathers and a scatter.
        transfers = 3 * weights / 2 / raw
        print(f"a rank alone computes for {compute:.2f} s; the transfers need {transfers:.2f} s")
        for comms, step in zip(("tcp", "quic"), steps, strict=True):
            print(
                f"{comms} FSDP step: {step:.2f} s, {step / max(compute, transfers):.2f}x the longer"
            )


if __name__ == "__main__":
    main()
