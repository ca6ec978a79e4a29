"""Times the tokenising of two corpora, one ten times the other, and reads each one's peak memory.

Usage: python benches/corpus.py [--model M] [--form jsonl|txt] [--megabytes 100]
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def write_corpus(path: Path, size: int) -> None:
    words, draw = (ROOT / "src/data/builtin.txt").read_text().split(), random.Random(0)
    texts = [" ".join(draw.choices(words, k=draw.randrange(10, 200))) for _ in range(2000)]
    lines = [json.dumps({"text": text}) if path.suffix == ".jsonl" else text for text in texts]
    block = "\n".join(lines) + "\n"
    with path.open("w") as file:
        for _ in range(round(size / len(block))):
            file.write(block)


def preview(model: str, data: Path) -> str:
    command = [str(ROOT / "target/release/gradmesh"), "data", "preview", "--first=0"]
    variables = {**os.environ, "GRADMESH_CACHE_DIR": str(data.parent)}
    started = time.perf_counter()
    child = subprocess.Popen(
        [*command, f"--model={model}", f"--data={data}"], env=variables, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        raise SystemExit("gradmesh failed")
    return f"{time.perf_counter() - started:.2f} s in {usage.ru_maxrss / 1024:.1f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--form", choices=["jsonl", "txt"], default="jsonl")
    parser.add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    for megabytes in (options.megabytes, 10 * options.megabytes):
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch) / f"corpus.{options.form}"
            write_corpus(data, megabytes * 10**6)
            first, again = preview(options.model, data), preview(options.model, data)
            print(f"{megabytes} MB: {first}, and from the cache {again}", flush=True)


if __name__ == "__main__":
    main()
