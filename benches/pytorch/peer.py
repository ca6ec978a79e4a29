"""The work that versus.py times, written as a PyTorch user would. It runs alone or under torchrun.

Rank 0 prints one line of JSON: each step's seconds and loss, the resident bytes that Python and
its libraries held before any work, and on a GPU the peak of its memory in use.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

RANK, RANKS = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
Work = dict[str, Any]
# Takes the step with this index, and returns this rank's loss.
Step = Callable[[int], torch.Tensor]


def spread(model: Any, units: Iterable[Any], work: Work) -> Any:
    layout = work["layout"]
    if layout == "dp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    if layout == "tp":
        plan: dict[str, Any] = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
        plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        mesh = init_device_mesh("cpu", (RANKS,))
        for unit in units:
            parallelize_module(unit, mesh, plan)
    if layout == "fsdp":
        mesh = init_device_mesh("cpu", (RANKS,))
        gathered = torch.bfloat16 if work["precision"] == "bf16" else None
        for unit in [*units, model]:
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(gathered, torch.float32))
    return model


def linear_step(work: Work) -> Step:
    layers = [torch.nn.Linear(work["width"], work["width"]) for _ in range(work["layers"])]
    model = spread(torch.nn.Sequential(*layers), layers, work)
    row = torch.randn(1, work["width"])

    def step(_: int) -> torch.Tensor:
        loss: torch.Tensor = model(row).pow(2).mean()
        loss.backward()
        return loss.detach()

    return step


def token_ids(model: Path, text: Path) -> list[int]:
    if (model / "tokenizer.json").is_file():
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        return list(tokenizer.encode(text.read_text(), add_special_tokens=False).ids)
    return list(text.read_bytes())


def load_decoder(work: Work) -> Any:
    is_frozen_in_bf16 = "lora_rank" in work and work["precision"] == "bf16"
    dtype = torch.bfloat16 if is_frozen_in_bf16 else torch.float32
    decoder: Any = AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype)
    if rank := work.get("lora_rank"):
        from peft import LoraConfig, inject_adapter_in_model

        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        decoder = inject_adapter_in_model(lora, decoder)
    if work.get("compile"):
        for layer in decoder.model.layers:
            layer.compile()
    return decoder


def decoder_step(work: Work) -> Step:
    batch, length = work["batch"], work["length"]
    ids = torch.tensor(token_ids(Path(work["model"]), Path(work["text"])), device=work["device"])
    samples = (len(ids) - 1) // length
    decoder = load_decoder(work)
    model = spread(decoder.to(work["device"]).train(), decoder.model.layers, work)
    params = [p for p in decoder.parameters() if p.requires_grad]
    # A fused call takes only plain tensors, or only distributed ones.
    kinds = [[p for p in params if isinstance(p, DTensor) == spread] for spread in (False, True)]
    kinds = [kind for kind in kinds if kind]
    groups = [
        {"params": [p for p in kind if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for kind in kinds
        for decays in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, lr=work["rate"], betas=(0.9, 0.95), fused=True)
    local_places = range(RANK * batch // RANKS, (RANK + 1) * batch // RANKS)
    if work["layout"] == "tp":
        local_places = range(batch)

    def step(index: int) -> torch.Tensor:
        starts = [(index * batch + place) % samples * length for place in local_places]
        rows = torch.stack([ids[start : start + length + 1] for start in starts])
        with torch.autocast(work["device"], torch.bfloat16, enabled=work["precision"] == "bf16"):
            loss = torch.nn.functional.cross_entropy(
                model(rows[:, :-1], use_cache=False).logits.flatten(0, 1), rows[:, 1:].flatten()
            )
        loss.backward()
        norms = [torch.nn.utils.get_total_norm([p.grad for p in kind]) for kind in kinds]
        norm = torch.stack([n.full_tensor() if isinstance(n, DTensor) else n for n in norms]).norm()
        for kind in kinds:
            torch.nn.utils.clip_grads_with_norm_(kind, 1.0, norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main() -> None:
    work: Work = json.loads(sys.argv[1])
    torch.set_num_threads(work["threads"])
    if RANKS > 1:
        dist.init_process_group("gloo")
    idle_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    step = decoder_step(work) if "model" in work else linear_step(work)
    seconds, losses = [], []
    for index in range(work["steps"]):
        started = time.perf_counter()
        losses.append(step(index).cpu())
        seconds.append(time.perf_counter() - started)
    means = torch.stack(losses) / RANKS
    if RANKS > 1:
        dist.all_reduce(means)
        dist.destroy_process_group()
    if RANK == 0:
        device_bytes = torch.cuda.max_memory_allocated() if work["device"] == "cuda" else None
        memory = {"idle_bytes": idle_bytes, "device_bytes": device_bytes}
        print(json.dumps({"seconds": seconds, "losses": means.tolist()} | memory))


if __name__ == "__main__":
    main()
