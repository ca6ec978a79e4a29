"""Times a pipeline on two hosts beside one host alone and beside PyTorch's, and prints a table.

The hosts are network namespaces with one core each, on a link of 100 Mbit/s with 5 ms of delay each
way. They fine-tune SmolLM2-135M with LoRA on 16 x 128 tokens, all from one adapter, and their losses
must agree. A time is the median step of a case's fastest run, without the first step. The speed-up
is against the fastest case on one host. PyTorch's memory is less what it holds when idle.

It needs root, iproute2, GNU time, torch, transformers, PEFT and `cargo build --release`.
"""

import argparse
import json
import re
import statistics
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from versus import ROOT, run

WORK: dict[str, Any] = {"batch": 16, "length": 128, "rate": 3e-4}
WORK["model"] = "HuggingFaceTB/SmolLM2-135M"
WORK["text"] = str(ROOT / "src" / "data" / "builtin.txt")
# After the first word come gradmesh's flags, or PyTorch's schedule, the layers of its first stage,
# its micro-batch size, and perhaps `compiled`.
CASES = [
    "alone",
    "together --pp=2",
    "alone --micro-batch-size=4",
    "together --stages=19,11 --micro-batch-size=1 --extra-in-flight=1",
    "alone --micro-batch-size=8",
    "pytorch 1F1B 20 2",
]


@dataclass
class Measured:
    seconds: list[float]
    losses: list[float]
    resident_bytes: list[int]
    peak_bytes: int | None = None

    def step_seconds(self) -> float:
        return statistics.median(self.seconds[1:])


def run_on(hosts: Any, commands: list[list[Any]]) -> tuple[list[str], list[int]]:
    """What each host's command prints, and the resident peak of its largest process."""
    timed = [["/usr/bin/time", "--format=%M", *command] for command in commands]
    processes = [hosts.start(*launch, HF_HUB_OFFLINE=1) for launch in enumerate(timed)]
    outputs = [process.communicate() for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit("\n".join(["a host failed:", *(errors for _, errors in outputs)]))
    return [out for out, _ in outputs], [int(errors.split()[-1]) * 1024 for _, errors in outputs]


def measure_gradmesh(hosts: Any, work: dict[str, Any], count: int, flags: list[str]) -> Measured:
    names = {"model": "model", "adapter": "adapter", "text": "data", "batch": "batch-size"}
    names |= {"length": "seq-len", "steps": "steps", "rate": "lr", "precision": "precision"}
    train = [work["gradmesh"], "train", *(f"--{flag}={work[key]}" for key, flag in names.items())]
    train += "--device=cpu --schedule=constant --warmup=0 --no-shuffle --no-merge".split()
    train += ["--overwrite", f"--nnodes={count}", f"--master-addr={hosts.addresses[0]}", *flags]
    commands = [[*train, f"--node-rank={host}", f"--out=out{host}"] for host in range(count)]
    _, resident = run_on(hosts, commands)
    lines = (hosts.folder / "out0" / "metrics.jsonl").read_text().splitlines()
    seconds, losses, peaks = (
        [json.loads(line)[key] for line in lines] for key in ("step_seconds", "loss", "peak_bytes")
    )
    return Measured(seconds, losses, resident, max(peaks))


def measure_pytorch(hosts: Any, work: dict[str, Any], settings: list[str]) -> Measured:
    schedule, cut, micro_batch_size, *mode = settings
    work = work | {"schedule": schedule, "cut": int(cut), "compile": mode == ["compiled"]}
    work |= {"micro_batch_size": int(micro_batch_size), "model": work["model_copy"]}
    variables = ["WORLD_SIZE=2", f"MASTER_ADDR={hosts.addresses[0]}", "MASTER_PORT=29501"]
    variables += ["GLOO_SOCKET_IFNAME=lan"]
    peer = [sys.executable, Path(__file__).with_name("pipeline_peer.py"), json.dumps(work)]
    commands = [["env", f"RANK={host}", *variables, *peer] for host in range(2)]
    outputs, resident = run_on(hosts, commands)
    rows = [json.loads(out.splitlines()[-1]) for out in outputs]
    memory = [peak - row["idle_bytes"] for peak, row in zip(resident, rows, strict=True)]
    return Measured(rows[-1]["seconds"], rows[-1]["losses"], memory)


def measure(hosts: Any, work: dict[str, Any], case: str) -> Measured:
    kind, *words = case.split()
    if kind == "pytorch":
        return measure_pytorch(hosts, work, words)
    return measure_gradmesh(hosts, work, {"alone": 1, "together": 2}[kind], words)


def shared_start(gradmesh: Path, precision: str, out: Path) -> dict[str, str]:
    """The fresh adapter that every case starts from, and PyTorch's copy of the model. That has the
    run's precision, so that each stage maps the file and reads only its own part."""
    flags = [f"--model={WORK['model']}", f"--export-dtype={precision}", f"--out={out}"]
    flags += "--lora-rank=8 --device=cpu --steps=1 --lr=0 --batch-size=1 --seq-len=1".split()
    run(gradmesh, "train", *flags)
    return {"model_copy": str(out / "model"), "adapter": str(out / "adapter")}


def check_losses(results: dict[str, Measured], tolerance: float) -> None:
    (first_case, first), *others = results.items()
    for case, other in others:
        if any(abs(a - b) > tolerance * a for a, b in zip(first.losses, other.losses, strict=True)):
            raise SystemExit(
                f"`{first_case}` has the losses {first.losses}, `{case}` {other.losses}"
            )


def print_table(results: dict[str, Measured]) -> None:
    alone = [result.step_seconds() for case, result in results.items() if case.startswith("alone")]
    print("| Case | Step | Speed-up | Each host's resident MiB | `peak_bytes`, MiB |")
    print("| --- |" + " ---: |" * 4)
    for case, result in results.items():
        cells = [f"`{case}`", f"{result.step_seconds():.2f} s"]
        cells.append(f"{min(alone) / result.step_seconds():.2f}x" if alone else "")
        cells.append(", ".join(f"{peak / 2**20:.0f}" for peak in result.resident_bytes))
        cells.append(f"{result.peak_bytes / 2**20:.0f}" if result.peak_bytes else "")
        print("|", " | ".join(cells), "|")


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    facts = dict(re.split(r"\s*:\s*", line, maxsplit=1) for line in lines)
    return ", ".join(f"{key} {facts.get(key)}" for key in ("model name", "cpu family", "model"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"by default {CASES}")
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--gradmesh", type=Path, default=ROOT / "target" / "release" / "gradmesh")
    options = parser.parse_args()
    for case in options.cases:
        if not re.fullmatch(
            r"(alone|together)( .*)?|pytorch (1F1B|GPipe) \d+ \d+( compiled)?", case
        ):
            parser.error(f"no such case: `{case}`. Write it like one of {CASES}")
    if options.steps < 2 or options.rounds < 1:
        parser.error("it takes at least 2 steps and 1 round")
    gradmesh = options.gradmesh.resolve()
    work = WORK | {
        "gradmesh": str(gradmesh),
        "precision": options.precision,
        "steps": options.steps,
    }
    runs: dict[str, list[Measured]] = {case: [] for case in options.cases}
    sys.path.append(str(ROOT / "tests" / "cluster"))
    with import_module("hosts").Hosts(2) as hosts:
        hosts.shape("100mbit")
        hosts.delay(0.005)
        hosts.give_one_core_each()
        work |= shared_start(gradmesh, options.precision, hosts.folder / "start")
        for case in list(runs) * options.rounds:
            runs[case].append(latest := measure(hosts, work, case))
            print(f"{case}:", *(f"{step:.2f}" for step in latest.seconds), file=sys.stderr)
    results = {case: min(tries, key=Measured.step_seconds) for case, tries in runs.items()}
    print(f"{options.precision} on {processor()}\n")
    print_table(results)
    check_losses(results, 1e-4 if options.precision == "f32" else 2e-2)


if __name__ == "__main__":
    main()
