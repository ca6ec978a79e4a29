"""One stage of the pipeline that pipeline.py times, written with torch.distributed.pipelining.

It prints one line of JSON: each step's seconds, the losses on the last stage, and the resident
bytes that Python and its libraries held before any work.
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peer import RANK, Work, token_ids
from peft import PeftModel
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from transformers import AutoModelForCausalLM

SCHEDULES = {"1F1B": Schedule1F1B, "GPipe": ScheduleGPipe}
IS_FIRST = RANK == 0


class Stage(torch.nn.Module):
    """This rank's part of a Llama with its adapter. The rest is dropped unread."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.is_bf16 = work["precision"] == "bf16"
        dtype = torch.bfloat16 if self.is_bf16 else torch.float32
        llama: Any = AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype)
        PeftModel.from_pretrained(llama, work["adapter"], is_trainable=True)
        decoder, cut = llama.model, work["cut"]
        self.layers = decoder.layers[:cut] if IS_FIRST else decoder.layers[cut:]
        self.rotary = decoder.rotary_emb
        self.before = decoder.embed_tokens if IS_FIRST else torch.nn.Identity()
        self.after = torch.nn.Sequential(*([] if IS_FIRST else [decoder.norm, llama.lm_head]))
        if work["compile"]:
            for layer in self.layers:
                layer.compile()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.is_bf16):
            hidden = self.before(inputs)
            cos_sin = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=cos_sin)
            return self.after(hidden)


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def main() -> None:
    work: Work = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    idle_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    batch, length = work["batch"], work["length"]
    ids = torch.tensor(token_ids(Path(work["model"]), Path(work["text"])))
    samples = ids.unfold(0, length + 1, length)
    module = Stage(work).train()
    stage = PipelineStage(module, RANK, 2, torch.device("cpu"))
    schedule = SCHEDULES[work["schedule"]](stage, batch // work["micro_batch_size"], cross_entropy)
    params = [param for param in module.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, work["rate"], (0.9, 0.95), weight_decay=0.1, fused=True)
    seconds, losses = [], []
    for index in range(work["steps"]):
        started = time.perf_counter()
        rows = samples[torch.arange(index * batch, (index + 1) * batch) % len(samples)]
        if IS_FIRST:
            schedule.step(rows[:, :-1].contiguous())
        else:
            parts: list[torch.Tensor] = []
            schedule.step(target=rows[:, 1:], losses=parts, return_outputs=False)
            losses.append(torch.stack(parts).mean().item())
        squared_norm = torch.nn.utils.get_total_norm([param.grad for param in params]).square()
        dist.all_reduce(squared_norm)
        torch.nn.utils.clip_grads_with_norm_(params, 1.0, squared_norm.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    dist.destroy_process_group()
    print(json.dumps({"seconds": seconds, "losses": losses, "idle_bytes": idle_bytes}))


if __name__ == "__main__":
    main()
