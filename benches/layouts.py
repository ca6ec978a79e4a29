"""Times `--layout auto` beside layouts chosen by hand, on a fast host and one a third as fast.

The hosts are network namespaces with one core each. They fine-tune SmolLM2-135M with LoRA on
16 x 128 tokens, over a link of 100 Mbit/s with 5 ms of delay each way, and over an unshaped one.
A time is the median step after the first. The exit status is 1 if a target is missed.

It needs root, iproute2 and `cargo build --release`.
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

ROOT = Path(__file__).resolve().parents[1]
TRAIN = "train --model=HuggingFaceTB/SmolLM2-135M --lora-rank=8 --batch-size=16 --seq-len=128"
TRAIN += " --device=cpu --no-merge --overwrite"
HOSTS = {"fast": 0, "slow": 1}
# The first word has the hosts in the order of their machines' numbers.
AUTO = ["fast,slow --layout=auto", "slow,fast --layout=auto"]
BY_HAND = [
    "fast",
    "slow",
    "fast,slow --dp=2 --shares=12,4",
    "fast,slow --dp=2 --shares=13,3",
    "fast,slow --dp=2 --shares=13,3 --micro-batch-size=5",
    "fast,slow --fsdp=2 --shares=13,3",
    "fast,slow --stages=28,2 --micro-batch-size=1",
    "fast,slow --stages=29,1 --micro-batch-size=1",
    "fast,slow --stages=28,2 --micro-batch-size=2",
    "slow,fast --stages=8,22 --micro-batch-size=1",
    "slow,fast --stages=9,21 --micro-batch-size=2",
]
MOST_OVER_BEST, MOST_PREDICTION_ERROR = 0.15, 0.20


@dataclass
class Measured:
    seconds: float
    printed: str

    def line(self, label: str) -> str:
        return re.findall(rf"^{label} +(.*)", self.printed, re.MULTILINE)[0]


def measure(hosts: Any, options: argparse.Namespace, case: str) -> Measured:
    names, *flags = case.split()
    order = [HOSTS[name] for name in names.split(",")]
    train = [options.gradmesh.resolve(), *TRAIN.split(), f"--steps={options.steps}", *flags]
    train += [f"--data={ROOT / 'src/data/builtin.txt'}", f"--nnodes={len(order)}"]
    train += [f"--master-addr={hosts.addresses[order[0]]}"]
    processes = [
        hosts.start(host, [*train, f"--node-rank={machine}", f"--out=out{host}"])
        for machine, host in enumerate(order)
    ]
    outputs = [process.communicate() for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit(f"`{case}` failed: {outputs}")
    # The first machine writes the metrics, unless it was left out.
    writer = next(at for at, (printed, _) in enumerate(outputs) if "left out" not in printed)
    lines = (hosts.folder / f"out{order[writer]}" / "metrics.jsonl").read_text().splitlines()
    seconds = [json.loads(line)["step_seconds"] for line in lines]
    print(f"{case}:", *(f"{step:.2f}" for step in seconds), file=sys.stderr, flush=True)
    return Measured(statistics.median(seconds[1:]), outputs[writer][0])


def measure_all(options: argparse.Namespace, link: str) -> dict[str, Measured]:
    with import_module("hosts").Hosts(2) as hosts:
        if link != "unshaped":
            hosts.shape(link)
            hosts.delay(0.005)
        hosts.give_one_core_each()
        hosts.slow_down(HOSTS["slow"], 1 / 3)
        return {case: measure(hosts, options, case) for case in [*AUTO, *options.cases]}


def report(link: str, results: dict[str, Measured]) -> bool:
    """Prints a table and the comparisons, and tells whether both targets hold."""
    print(f"\nLink: {link}\n\n| Hosts and flags | Step |\n| --- | ---: |")
    for case, result in results.items():
        print(f"| `{case}` | {result.seconds:.2f} s |")
    best = min(result.seconds for case, result in results.items() if case not in AUTO)
    holds = True
    for case in AUTO:
        auto = results[case]
        predicted = float(auto.line("predict").split()[0])
        over_best, error = auto.seconds / best - 1, predicted / auto.seconds - 1
        print(f"\n`{case}` chose {auto.line('chose')}")
        print(f"  its step is {over_best:+.1%} on the best by hand (target: {MOST_OVER_BEST:.0%})")
        print(
            f"  it predicted {predicted:.2f} s, {error:+.1%} (target: {MOST_PREDICTION_ERROR:.0%})"
        )
        holds &= over_best <= MOST_OVER_BEST and abs(error) <= MOST_PREDICTION_ERROR
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=BY_HAND, help=f"such as `{BY_HAND[3]}`")
    parser.add_argument("--link", action="append", help="a rate such as 100mbit, or `unshaped`")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--gradmesh", type=Path, default=ROOT / "target" / "release" / "gradmesh")
    options = parser.parse_args()
    for case in options.cases:
        if case in AUTO or not re.fullmatch(r"(fast|slow|fast,slow|slow,fast)( .*)?", case):
            parser.error(f"`{case}` is no layout by hand. Write it like `{BY_HAND[3]}`")
    if options.steps < 2:
        parser.error("it takes at least 2 steps")
    sys.path.append(str(ROOT / "tests" / "cluster"))
    links = options.link or ["100mbit", "unshaped"]
    verdicts = [report(link, measure_all(options, link)) for link in links]
    if not all(verdicts):
        raise SystemExit("\na target is missed")


if __name__ == "__main__":
    main()
