"""Trains `--model cnn` on Fashion-MNIST under DDP, with gradmesh and with PyTorch.

Usage: python benches/pytorch/images.py [FOLDER]

gradmesh's time is the whole command's. PyTorch's leaves out starting Python and its libraries.
"""

import gzip
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

from versus import ROOT, TORCHRUN, run

EPOCHS, BATCH, RATE, RANKS = 3, 64, 1e-2, 2


def pytorch_rank(folder: Path) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    def read(name: str, header: int) -> torch.Tensor:
        content = bytearray(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8)[header:]

    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // RANKS, 1))
    dist.init_process_group("gloo")
    rank, started = dist.get_rank(), time.perf_counter()
    images, tests = (
        read(f"{split}-images-idx3", 16).view(-1, 1, 28, 28) for split in ("train", "t10k")
    )
    labels, answers = (read(f"{split}-labels-idx1", 8).long() for split in ("train", "t10k"))
    features = [nn.Conv2d(1, 16, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 2, 2), nn.ReLU()]
    network = nn.Sequential(*features, nn.Flatten(), nn.Linear(1568, 10), nn.LogSoftmax(-1))
    model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    groups = [
        {"params": [param], "weight_decay": 0.1 * (param.ndim > 1)} for param in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95), fused=True)
    torch.manual_seed(0)
    batches = torch.cat([torch.randperm(len(labels)) for _ in range(EPOCHS)]).split(BATCH)
    warmup = len(batches) // 20

    def factor(done: int) -> float:
        turned = math.pi * (done - warmup) / (len(batches) - warmup - 1)
        return (done + 1) / warmup if done < warmup else 0.55 + 0.45 * math.cos(turned)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for batch in batches:
        local_batch = batch[rank::RANKS]
        nn.functional.nll_loss(model(images[local_batch] / 255), labels[local_batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        right = (network(tests[rank::RANKS] / 255).argmax(1) == answers[rank::RANKS]).sum()
    dist.all_reduce(right)
    if rank == 0:
        seconds = time.perf_counter() - started
        print(json.dumps({"seconds": seconds, "accuracy": right.item() / len(answers)}))
    dist.destroy_process_group()


def compare(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        flags = f"--model cnn --device cpu --dp {RANKS} --epochs {EPOCHS} --eval-every 9999".split()
        started = time.perf_counter()
        run(ROOT / "target/release/gradmesh", "train", *flags, "--data", folder, "--out", out)
        seconds = time.perf_counter() - started
        last = json.loads((Path(out) / "metrics.jsonl").read_text().splitlines()[-1])
    print(f"gradmesh  {seconds:5.1f} s  {last['eval_accuracy']:.1%}")
    (peer,), _ = run(*TORCHRUN, __file__, folder)
    print(f"PyTorch   {peer['seconds']:5.1f} s  {peer['accuracy']:.1%}")


if __name__ == "__main__":
    data = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
    (pytorch_rank if "RANK" in os.environ else compare)(data)
