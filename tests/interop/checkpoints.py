"""Checkpoints pass both ways between gradmesh and torch.distributed.checkpoint.

Usage: python tests/interop/checkpoints.py target/debug
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

REFERENCE = Path(__file__).resolve().parents[1] / "reference"
RANKS = 4


def run(*words):
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)


def spread(tensors, mesh):
    """Matrices cut in both dimensions, and vectors in one."""
    last = {1: Replicate(), 2: Shard(1)}
    return {
        name: distribute_tensor(tensor, mesh, [Shard(0), last[tensor.ndim]])
        for name, tensor in tensors.items()
    }


def load_like(tensors, folder, mesh):
    state = {
        "model": spread({name: torch.zeros_like(tensor) for name, tensor in tensors.items()}, mesh)
    }
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    return {name: tensor.full_tensor() for name, tensor in state["model"].items()}


def save(tensors, folder, mesh):
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save({"model": spread(tensors, mesh)}, storage_writer=writer)


def assert_equal(found, expected, what):
    assert found.keys() == expected.keys(), what
    assert all(torch.equal(found[name], expected[name]) for name in expected), what
    if dist.get_rank() == 0:
        print(f"ok: {what}", flush=True)


def rank_main(rank, built, scratch):
    def on_first_rank(*words):
        if rank == 0:
            run(*words)
        dist.barrier()

    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=RANKS)
    mesh, gradmesh = init_device_mesh("cpu", (2, 2)), built / "gradmesh"

    flags = "--steps 2 --seq-len 8 --device cpu --tp 2 --fsdp 3 --checkpoint-every 2".split()
    inputs = ["--model", REFERENCE / "tied", "--data", REFERENCE / "text.txt"]
    on_first_rank(gradmesh, "train", *inputs, *flags, "--out", scratch / "run")
    trained = load_file(scratch / "run/model/model.safetensors")
    found = load_like(trained, scratch / "run/checkpoints/step-2", mesh)
    assert_equal(found, trained, "dcp.load on 2x2 reads a run's checkpoint from 3x2")

    for dtype in torch.float32, torch.bfloat16, torch.float16:
        tensors = {name: tensor.to(dtype) for name, tensor in trained.items()}
        saved, exported = scratch / f"saved-{dtype}", scratch / f"exported-{dtype}"
        save(tensors, saved, mesh)
        on_first_rank(gradmesh, "checkpoint", "verify", saved)
        on_first_rank(gradmesh, "checkpoint", "export", saved, "--out", exported)
        expected = {name: tensor.float() for name, tensor in tensors.items()}
        found = load_file(exported / "model.safetensors")
        assert_equal(found, expected, f"export reads what dcp.save wrote in {dtype}")

    net = {"net1.weight": torch.arange(16.0).reshape(4, 4) / 9, "net1.bias": torch.arange(4.0)}
    save(net, scratch / "net", mesh)
    flags = ["--device", "cpu", "--start", scratch / "net", "--out", scratch / "again"]
    on_first_rank(built / "examples/checkpoint_2d", *flags)
    found = load_like(net, scratch / "again/model", mesh)
    assert_equal(found, net, "a mesh loads what dcp.save wrote, and dcp.load reads it back")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(rank_main, (Path(sys.argv[1]).resolve(), Path(folder)), RANKS)
