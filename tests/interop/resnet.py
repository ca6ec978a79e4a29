"""The ResNet example gives PyTorch's numbers under DDP and FSDP, across a stop and a resume.

Usage: python tests/interop/resnet.py target/debug
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

SIDE, CLASSES, SAMPLES, HELD_OUT = 12, 4, 600, 100
STEPS, BATCH, RATE = 40, 20, 0.05
# Rounding may move a value across a ReLU's kink, and such a difference grows over the steps.
EARLY_STEPS, EARLY_TOLERANCE, TOLERANCE = 5, 1e-5, 2e-3


def stripes(indices):
    index = torch.tensor(indices)[:, None]
    at = torch.arange(SIDE * SIDE)
    x, y, classes = at % SIDE, at // SIDE, index[:, 0] // 3 % CLASSES
    is_lit = (torch.stack([x, y, x + y, x + SIDE - y])[classes] + index) % 4 < 2
    noise = (index * SIDE * SIDE + at) ** 2 % 1009
    return (is_lit + noise / 1024).reshape(-1, 1, SIDE, SIDE), classes


def conv_norm(inputs, outputs, stride):
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first, self.second = conv_norm(inputs, outputs, stride), conv_norm(outputs, outputs, 1)
        self.shortcut = conv_norm(inputs, outputs, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet():
    blocks = [ResidualBlock(*shape) for shape in [(8, 8, 1), (8, 16, 2), (16, 16, 1)]]
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(conv_norm(1, 8, 1), nn.ReLU(), *blocks, pool, nn.Linear(16, CLASSES))


def read_checkpoint(folder):
    """A run of one rank has each tensor whole in one file."""
    return load_file(folder / "shard-00001.safetensors")


def train_with_pytorch(checkpoint):
    """Goes on from the state after step 1, and gives each later step's row of metrics."""
    model = resnet()
    model.load_state_dict({name: checkpoint[f"model.{name}"] for name in model.state_dict()})
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    for name, param in model.named_parameters():
        momentum = checkpoint[f"optimizer.state.{name}.momentum_buffer"]
        optimizer.state[param]["momentum_buffer"] = momentum.clone()
    held_out = range(SAMPLES // HELD_OUT - 1, SAMPLES, SAMPLES // HELD_OUT)
    training = [index for index in range(SAMPLES) if index not in held_out]
    for step in range(2, STEPS + 1):
        places = range((step - 1) * BATCH, step * BATCH)
        images, labels = stripes([training[place % len(training)] for place in places])
        loss = F.cross_entropy(model.train()(images), labels)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        factor = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 1) / (STEPS - 1)))
        optimizer.param_groups[0]["lr"] = RATE * factor
        optimizer.step()
        row = {"step": step, "loss": loss.item(), "grad_norm": norm.item()}
        if step % 10 == 0:
            images, labels = stripes(held_out)
            scores = model.eval()(images)
            row["eval_loss"] = F.cross_entropy(scores, labels).item()
            row["eval_accuracy"] = (scores.argmax(1) == labels).double().mean().item()
        yield row


def check(out, expected, what):
    found = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    worst = 0.0
    for ours, theirs in zip(found[1:], expected, strict=True):
        tolerance = EARLY_TOLERANCE if ours["step"] <= EARLY_STEPS else TOLERANCE
        for key, value in theirs.items():
            difference = abs(ours[key] - value) / max(abs(value), 1)
            assert difference <= tolerance, (what, key, ours, theirs)
            worst = max(worst, difference)
    print(f"ok: {what} is within {worst:.1e} of PyTorch over {STEPS} steps")


def main(built, scratch):
    def example(out, flags):
        command = [built / "examples/resnet", "--device", "cpu", "--out", scratch / out]
        subprocess.run([*command, *flags.split()], check=True, stdout=subprocess.DEVNULL)

    example("start", "--nproc 1 --stop-after 1")
    expected = list(train_with_pytorch(read_checkpoint(scratch / "start/checkpoints/step-1")))
    assert expected[-1]["eval_accuracy"] > 0.9
    for layout in "ddp", "fsdp":
        example(layout, f"--layout {layout}")
        check(scratch / layout, expected, layout)
    example("resumed", "--layout ddp --stop-after 15")
    example("resumed", "--layout fsdp --nproc 3 --resume")
    check(scratch / "resumed", expected, "ddp on 2 ranks, resumed as fsdp on 3,")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
