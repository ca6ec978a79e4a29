"""Times gradmesh beside PyTorch on the CPU, and prints a Markdown table.

It needs Linux, torch, transformers and `cargo build --release --bins --examples`. The two take
turns. A figure is the median step of a side's fastest run, without the first quarter of its steps.
Memory is the resident peak of the largest process; PyTorch's is less what it holds when idle.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "target" / "release"
SMALL = {"model": "small", "batch": 4, "length": 256, "steps": 16, "rate": 1e-4}
SMOL = {"model": "HuggingFaceTB/SmolLM2-135M", "batch": 2, "length": 256, "steps": 8, "rate": 5e-5}
LINEAR = {"width": 4096, "layers": 4, "steps": 12}
CASES: dict[str, dict[str, Any]] = {
    "small-single": SMALL | {"layout": "single"},
    "small-dp": SMALL | {"layout": "dp"},
    "small-fsdp": SMALL | {"layout": "fsdp"},
    "small-tp": SMALL | {"layout": "tp"},
    "smollm2-fsdp": SMOL | {"layout": "fsdp"},
    "linear-dp": LINEAR | {"layout": "dp"},
    "linear-fsdp": LINEAR | {"layout": "fsdp"},
}


@dataclass
class Measured:
    seconds: list[float]
    losses: list[float]
    resident_bytes: int

    def step_seconds(self) -> float:
        return statistics.median(self.seconds[len(self.seconds) // 4 :])


def run(*words: object) -> tuple[list[dict[str, Any]], int]:
    """The JSON lines that a command prints, and the resident peak of its largest process."""
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(list(map(str, words)), stdout=out, stderr=errors, env=variables)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        errors.seek(0)
        if child.returncode != 0:
            raise SystemExit(f"{words[0]} failed:\n{errors.read()}")
        return [json.loads(line) for line in out if line[0] == "{"], usage.ru_maxrss * 1024


def ranks_of(work: dict[str, Any]) -> int:
    return 1 if work["layout"] == "single" else 2


def measure_pytorch(work: dict[str, Any]) -> Measured:
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    before = launcher.split() if ranks_of(work) > 1 else []
    (row,), resident = run(
        sys.executable, *before, Path(__file__).with_name("peer.py"), json.dumps(work)
    )
    return Measured(row["seconds"], row["losses"], resident - row["idle_bytes"])


def measure_gradmesh(work: dict[str, Any], out: Path) -> Measured:
    hardware = ["--device=cpu", f"--nproc={ranks_of(work)}"]
    if "model" not in work:
        layout = "ddp" if work["layout"] == "dp" else "fsdp"
        shape = ["-d", work["width"], "-n", work["layers"], "-m", work["steps"], "-p", layout]
        rows, resident = run(BUILT / "examples" / "linear_memory", *hardware, *shape, "--json")
        return Measured([row["step_seconds"] for row in rows if row["rank"] == 0], [], resident)
    names = {"model": "model", "text": "data", "batch": "batch-size", "length": "seq-len"}
    names |= {"steps": "steps", "rate": "lr", "threads": "threads"}
    flags = [f"--{flag}={work[key]}" for key, flag in names.items()]
    flags += [f"--{work['layout']}=2"] if ranks_of(work) > 1 else []
    flags += ["--schedule=constant", "--warmup=0", "--no-shuffle", f"--out={out}", "--overwrite"]
    _, resident = run(BUILT / "gradmesh", "train", *hardware, *flags)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return Measured([row["step_seconds"] for row in rows], [row["loss"] for row in rows], resident)


def shared_start(model: str, scratch: Path) -> Path:
    """A folder with the weights that both sides start from."""
    out = scratch / model.replace("/", "-")
    if not out.exists():
        flags = ["--steps=1", "--lr=0", "--batch-size=1", "--seq-len=1", "--device=cpu"]
        run(BUILT / "gradmesh", "train", f"--model={model}", f"--out={out}", *flags)
    return out / "model"


def table_row(name: str, rounds: int, scratch: Path) -> str:
    work = dict(CASES[name])
    work["threads"] = max(len(os.sched_getaffinity(0)) // ranks_of(work), 1)
    if "model" in work:
        work["model"] = str(shared_start(work["model"], scratch))
        work["text"] = str(ROOT / "src" / "data" / "builtin.txt")
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(measure_gradmesh(work, scratch / "run"))
        theirs.append(measure_pytorch(work))
    own, peer = (min(side, key=Measured.step_seconds) for side in (ours, theirs))
    if any(abs(a - b) > 1e-3 * b for a, b in zip(own.losses, peer.losses, strict=False)):
        raise SystemExit(f"{name}: the losses differ: {own.losses} and {peer.losses}")
    cells = [name, *(f"{side.step_seconds() * 1000:.0f} ms" for side in (own, peer))]
    cells.append(f"{peer.step_seconds() / own.step_seconds():.2f}x")
    cells.extend(f"{side.resident_bytes / 2**20:.0f} MiB" for side in (own, peer))
    cells.append(f"{own.resident_bytes / peer.resident_bytes:.2f}x")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print("| Case | Step | PyTorch's | Speed | Memory | PyTorch's | Share |")
    print("| --- |" + " ---: |" * 6)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases or CASES:
            print(table_row(name, options.rounds, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
