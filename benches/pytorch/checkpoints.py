"""Times a save of SmolLM2-135M and its AdamW state on 2 ranks, beside `dcp.save`.

It needs what versus.py needs. A figure is the median of a side's saves.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from versus import ROOT, SMOL, run, shared_start

SAVES = 3
STEPS_APART = 4


def pytorch_rank(model_folder: str, scratch: Path) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from peer import spread
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from transformers import LlamaForCausalLM

    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // 2, 1))
    dist.init_process_group("gloo")
    model: Any = LlamaForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    spread(model, model.model.layers, {"layout": "fsdp", "precision": "f32"})
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.arange(8)[None]).logits.sum().backward()
    optimizer.step()
    weights, history = get_state_dict(model, optimizer)
    # gradmesh writes a tied weight once.
    state = {
        "model": {name: weight for name, weight in weights.items() if name != "lm_head.weight"}
    }
    seconds = []
    for number in range(SAVES):
        dist.barrier()
        started = time.perf_counter()
        dcp.save(state | {"optimizer": history}, checkpoint_id=scratch / f"dcp-{number}")
        seconds.append(time.perf_counter() - started)
    if dist.get_rank() == 0:
        print(json.dumps({"seconds": statistics.median(seconds)}))
    dist.destroy_process_group()


def main() -> None:
    built = ROOT / "target" / "release"
    # The system's folder for temporary files may be in memory.
    with tempfile.TemporaryDirectory(dir=built) as folder:
        scratch = Path(folder)
        model, out = shared_start(str(SMOL["model"]), built, scratch), scratch / "run"
        flags = [f"--steps={(SAVES + 1) * STEPS_APART - 1}", f"--checkpoint-every={STEPS_APART}"]
        flags += ["--device=cpu", "--fsdp=2", "--batch-size=2", "--seq-len=256", "--keep=1"]
        run(built / "gradmesh", "train", f"--model={model}", f"--out={out}", *flags)
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        rounds = [rows[n * STEPS_APART - 1 :][:STEPS_APART] for n in range(1, SAVES + 1)]
        stalls = [sum(row.get("checkpoint_seconds", 0) for row in interval) for interval in rounds]
        quiet = statistics.median(row["step_seconds"] for row in rows[1:STEPS_APART])
        slowing = [sum(row["step_seconds"] - quiet for row in interval) for interval in rounds]
        _, resident = run(built / "gradmesh", "checkpoint", "export", out, "--out", scratch / "m")
        shutil.rmtree(out)

        launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
        (peer,), _ = run(sys.executable, *launcher.split(), __file__, model, scratch)
    print(f"training stands still for {statistics.median(stalls):.2f} s a save")
    print(f"the steps beside a save take {statistics.median(slowing):.2f} s longer in all")
    print(f"dcp.save takes {peer['seconds']:.2f} s")
    print(f"an export holds {resident / 2**20:.0f} MiB")


if __name__ == "__main__":
    if "RANK" in os.environ:
        pytorch_rank(sys.argv[1], Path(sys.argv[2]))
    else:
        main()
