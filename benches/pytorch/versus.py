"""Times gradmesh beside PyTorch, and prints a Markdown table.

It needs Linux, torch, transformers, PEFT and `cargo build --release --bins --examples`. PyTorch is
tried eager and compiled, and in a bf16 case also in f32, which is faster on most CPUs. The quickest
of those then takes turns with gradmesh. A figure is the median step of a side's fastest run, without the first quarter of its steps.
Memory is the resident peak of the largest process; PyTorch's is less what it holds when idle.
On a GPU it is the peak of device memory in use.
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
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1"]
SMALL = {"model": "small", "batch": 4, "length": 256, "steps": 16, "rate": 1e-4}
SMOL = {"model": "HuggingFaceTB/SmolLM2-135M", "batch": 2, "length": 256, "steps": 8, "rate": 5e-5}
LINEAR = {"width": 4096, "layers": 4, "steps": 12}
QWEN_SHAPE: dict[str, Any] = {"model_type": "qwen3_5_text", "vocab_size": 256, "hidden_size": 512}
QWEN_SHAPE |= {"intermediate_size": 1536, "num_hidden_layers": 8, "head_dim": 128}
QWEN_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
QWEN_SHAPE |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
QWEN = {"model": QWEN_SHAPE, "batch": 4, "length": 1024, "steps": 6, "rate": 1e-4}
BF16 = {"precision": "bf16"}
CASES: dict[str, dict[str, Any]] = {
    "small-single-bf16": SMALL | BF16 | {"layout": "single"},
    "small-fsdp-bf16": SMALL | BF16 | {"layout": "fsdp"},
    "smollm2-lora-bf16": SMOL | BF16 | {"layout": "single", "batch": 4, "lora_rank": 8},
    "small-single": SMALL | {"layout": "single"},
    "small-dp": SMALL | {"layout": "dp"},
    "small-fsdp": SMALL | {"layout": "fsdp"},
    "small-tp": SMALL | {"layout": "tp"},
    "smollm2-fsdp": SMOL | {"layout": "fsdp"},
    "qwen3.5-single": QWEN | {"layout": "single"},
    "qwen3.5-single-bf16": QWEN | BF16 | {"layout": "single"},
    "linear-dp": LINEAR | {"layout": "dp"},
    "linear-fsdp": LINEAR | {"layout": "fsdp"},
}
# It starts from random weights, so it needs no download.
SMOL_SHAPE: dict[str, Any] = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576}
SMOL_SHAPE |= {"intermediate_size": 1536, "num_hidden_layers": 30, "tie_word_embeddings": True}
SMOL_SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3}
ON_A_GPU = {"layout": "single", "device": "cuda", "precision": "bf16", "batch": 8, "length": 1024}
GPU_CASES = {"smollm2-shape-cuda-bf16": SMOL | ON_A_GPU | {"model": SMOL_SHAPE, "steps": 16}}


@dataclass
class Measured:
    seconds: list[float]
    losses: list[float]
    memory_bytes: int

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
    python = TORCHRUN if ranks_of(work) > 1 else [sys.executable]
    (row,), resident = run(*python, Path(__file__).with_name("peer.py"), json.dumps(work))
    return Measured(
        row["seconds"], row["losses"], row["device_bytes"] or resident - row["idle_bytes"]
    )


def fastest_for_pytorch(work: dict[str, Any]) -> dict[str, Any]:
    """The work with the settings in which PyTorch takes its shortest step."""
    if "model" not in work or work["device"] != "cpu":
        return work
    precisions = ["f32"]
    if work["precision"] == "bf16" and has_bf16_instructions():
        precisions.append("bf16")
    trials = [
        work | {"precision": precision, "compile": compiles}
        for precision in precisions
        for compiles in (False, True)
    ]
    return min(trials, key=lambda trial: min(measure_pytorch(trial | {"steps": 4}).seconds))


def has_bf16_instructions() -> bool:
    """Without them, a bf16 step of PyTorch's takes many times as long as an f32 step."""
    return "bf16" in Path("/proc/cpuinfo").read_text()


def measure_gradmesh(work: dict[str, Any], built: Path, out: Path) -> Measured:
    hardware = [f"--device={work['device']}", f"--nproc={ranks_of(work)}"]
    if "model" not in work:
        layout = "ddp" if work["layout"] == "dp" else "fsdp"
        shape = ["-d", work["width"], "-n", work["layers"], "-m", work["steps"], "-p", layout]
        rows, resident = run(built / "examples" / "linear_memory", *hardware, *shape, "--json")
        return Measured([row["step_seconds"] for row in rows if row["rank"] == 0], [], resident)
    names = {"model": "model", "text": "data", "batch": "batch-size", "length": "seq-len"}
    names |= {"steps": "steps", "rate": "lr", "threads": "threads", "precision": "precision"}
    flags = [f"--{flag}={work[key]}" for key, flag in names.items()]
    flags += [f"--{work['layout']}=2"] if ranks_of(work) > 1 else []
    flags += [f"--lora-rank={work['lora_rank']}"] if "lora_rank" in work else []
    flags += ["--schedule=constant", "--warmup=0", "--no-shuffle", f"--out={out}", "--overwrite"]
    _, resident = run(built / "gradmesh", "train", *hardware, *flags)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    memory = resident if work["device"] == "cpu" else rows[-1]["peak_bytes"]
    return Measured([row["step_seconds"] for row in rows], [row["loss"] for row in rows], memory)


def shared_start(model: str | dict[str, Any], built: Path, scratch: Path) -> Path:
    """A folder with the weights that both sides start from."""
    if isinstance(model, dict):
        folder = scratch / model["model_type"]
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(model))
        model = str(folder)
    out = scratch / model.replace("/", "-")
    if not out.exists():
        flags = ["--steps=1", "--lr=0", "--batch-size=1", "--seq-len=1", "--device=cpu"]
        run(built / "gradmesh", "train", f"--model={model}", f"--out={out}", *flags)
    return out / "model"


def compare(name: str, rounds: int, built: Path, scratch: Path) -> list[str]:
    """The cells of the case's row."""
    work: dict[str, Any] = {"device": "cpu", "precision": "f32"} | (CASES | GPU_CASES)[name]
    work["threads"] = max(len(os.sched_getaffinity(0)) // ranks_of(work), 1)
    if "model" in work:
        work["model"] = str(shared_start(work["model"], built, scratch))
        work["text"] = str(ROOT / "src" / "data" / "builtin.txt")
    ours, theirs, peer_work = [], [], fastest_for_pytorch(work)
    for _ in range(rounds):
        ours.append(measure_gradmesh(work, built, scratch / "run"))
        theirs.append(measure_pytorch(peer_work))
    gradmesh, peer = (min(side, key=Measured.step_seconds) for side in (ours, theirs))
    tolerance = 1e-3 if work["precision"] == "f32" else 2e-2
    if any(abs(a - b) > tolerance * b for a, b in zip(gradmesh.losses, peer.losses, strict=False)):
        raise SystemExit(f"{name}: the losses differ: {gradmesh.losses} and {peer.losses}")
    cells = [name, *(f"{side.step_seconds() * 1000:.0f} ms" for side in (gradmesh, peer))]
    cells.append(f"{peer.step_seconds() / gradmesh.step_seconds():.2f}x")
    cells.extend(f"{side.memory_bytes / 2**20:.0f} MiB" for side in (gradmesh, peer))
    cells.append(f"{gradmesh.memory_bytes / peer.memory_bytes:.2f}x")
    mode = "compiled" if peer_work.get("compile") else "eager"
    return [*cells, f"{peer_work['precision']}, {mode}"]


def chart(speeds: dict[str, float]) -> str:
    """A bar for each case, across a line at PyTorch's speed."""
    left, unit, bottom = 150, 410 / max(*speeds.values(), 1), 36 + 28 * len(speeds)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{bottom + 26}">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<g font-family="sans-serif" font-size="14">',
        f'<text x="{left}" y="22" font-weight="bold">Steps a second, against PyTorch</text>',
    ]
    for top, (name, speed) in zip(range(36, bottom, 28), speeds.items(), strict=True):
        parts += [
            f'<text x="{left - 8}" y="{top + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{left}" y="{top}" width="{unit * speed:.0f}" height="20" fill="#7ba3f5"/>',
            f'<text x="{left + unit * speed + 6:.0f}" y="{top + 15}">{speed:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{left + unit:.0f} 32V{bottom}" stroke="#000" stroke-dasharray="4"/>',
        f'<text x="{left + unit:.0f}" y="{bottom + 16}" text-anchor="middle">PyTorch</text>',
    ]
    return "\n".join([*parts, "</g></svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*CASES, *GPU_CASES]
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)}; by default the CPU's")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--built", type=Path, default=ROOT / "target" / "release")
    parser.add_argument("--brief", action="store_true", help="a sentence for each case, no table")
    parser.add_argument("--chart", type=Path, help="also draw the speeds in this SVG file")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    form = "{1} a step against {2}, or {3} the speed, in {4} against {5}"
    if not options.brief:
        form = "|" + " {} |" * 8
        print("| Case | Step | PyTorch's | Speed | Memory | PyTorch's | Share | PyTorch ran |")
        print("| --- |" + " ---: |" * 6 + " --- |")
    speeds = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases or CASES:
            cells = compare(name, options.rounds, options.built, Path(scratch))
            print(form.format(*cells), flush=True)
            speeds[name] = float(cells[3].removesuffix("x"))
    if options.chart:
        options.chart.write_text(chart(speeds))


if __name__ == "__main__":
    main()
