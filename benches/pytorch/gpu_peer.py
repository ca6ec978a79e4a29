"""PyTorch's side of `scripts/gpu-check`. It needs no package but torch.

    gpu_peer.py kernels REQUEST     times attention, a copy and a product
    gpu_peer.py steps REQUEST       trains a Llama

A request is JSON from benches/backends, and the answer is lines of JSON. With no GPU it runs on
the CPU, which shows only that the script works.
"""

import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from gpu_llama import BF16, Attend, Llama, Shape, attend_dense, attend_padded, attend_varlen
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CARD = torch.cuda.get_device_name() if ON_GPU else "the CPU"
PLACE = f"PyTorch {torch.__version__} on {CARD}"
SAMPLE_SECONDS = 0.04
SDPA_BACKENDS = {
    "FlashAttention": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}
Request = dict[str, Any]
Work = Callable[[], object]


def answer(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def seconds_of(work: Work, runs: int) -> float:
    started = time.perf_counter()
    for _ in range(runs):
        work()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / runs


def samples_of(work: Work, rounds: int) -> list[float]:
    seconds_of(work, 1)
    runs = max(1, int(SAMPLE_SECONDS / seconds_of(work, 1)))
    return [seconds_of(work, runs) for _ in range(rounds)]


def random(*sizes: int) -> Tensor:
    return torch.empty(sizes, dtype=BF16, device=DEVICE).uniform_(-1, 1)


def starts_of(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


class AttentionProblem:
    def __init__(self, shape: Shape, lengths: list[int]) -> None:
        heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.inputs = [random(sum(lengths), n, shape.head_width).requires_grad_() for n in heads]
        self.gradient, self.starts = random(*self.inputs[0].shape), starts_of(lengths)

    def forward(self, attend: Attend) -> Tensor:
        query, key, value = self.inputs
        return attend(query, key, value, self.starts)

    def backward(self, output: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(output, self.inputs, self.gradient, retain_graph=True)

    def both(self, attend: Attend) -> list[Tensor]:
        output = self.forward(attend)
        return [output, *self.backward(output)]


@dataclass
class Method:
    """A way to compute attention."""

    name: str
    attend: Attend
    backend: SDPBackend | None = None
    is_padded: bool = False

    def scope(self) -> AbstractContextManager[object]:
        return nullcontext() if self.backend is None else sdpa_kernel(self.backend)


def fastest_dense_method(shape: Shape) -> Method:
    """SDPA's own choice is not always its fastest."""
    problem = AttentionProblem(shape, [shape.length] * shape.batch)
    attend, timed = partial(attend_dense, shape.length), []
    for name, backend in SDPA_BACKENDS.items():
        method = Method(name, attend, backend)
        try:
            with method.scope(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                seconds = samples_of(partial(problem.both, attend), rounds=3)
        except RuntimeError as error:
            print(f"SDPA cannot use {name}: {error}", file=sys.stderr)
        else:
            timed.append((statistics.median(seconds), method))
    return min(timed, key=lambda timing: timing[0])[1] if timed else Method("SDPA", attend)


def ragged_method(shape: Shape) -> Method:
    """FlashAttention without padding, if it runs here and agrees with SDPA on padded samples."""
    varlen, padded = partial(attend_varlen, shape.length), partial(attend_padded, shape.length)
    problem = AttentionProblem(shape, [shape.length // 3, 2, shape.length])
    try:
        for found, expected in zip(problem.both(varlen), problem.both(padded), strict=True):
            if not (found - expected).float().norm() <= 0.03 * expected.float().norm():
                raise RuntimeError("its results differ from SDPA's")
    except RuntimeError as error:
        print(f"no FlashAttention for records: {str(error).splitlines()[0]}", file=sys.stderr)
        return Method("padded SDPA", padded, is_padded=True)
    return Method("FlashAttention, varlen", varlen)


def time_attention(kernel: Request, rounds: int) -> tuple[str, list[float]]:
    shape = Shape(**kernel["shape"])
    method = ragged_method(shape) if kernel["records"] else fastest_dense_method(shape)
    problem = AttentionProblem(shape, kernel["records"] or [shape.length] * shape.batch)
    with method.scope():
        work: Work = partial(problem.forward, method.attend)
        if kernel["pass"] == "backward":
            work = partial(problem.backward, problem.forward(method.attend))
        return method.name, samples_of(work, rounds)


def time_kernels(request: Request) -> None:
    for kernel in request["kernels"]:
        method = None
        if count := kernel.get("copy"):
            source, target = (torch.rand(count, device=DEVICE) for _ in range(2))
            seconds = samples_of(partial(target.copy_, source), request["rounds"])
        elif side := kernel.get("product"):
            product = partial(torch.mm, random(side, side), random(side, side))
            seconds = samples_of(product, request["rounds"])
        else:
            method, seconds = time_attention(kernel, request["rounds"])
        answer(name=kernel["name"], on=PLACE, card=CARD, method=method, seconds=seconds)


def read_samples(data: Path, length: int) -> list[Tensor]:
    """The ids of each sample: its inputs, and one more."""

    def ids(text: str) -> Tensor:
        return torch.tensor([int(word) for word in text.split()])

    if data.suffix == ".jsonl":
        return [ids(json.loads(line)["text"]) for line in data.read_text().splitlines()]
    return list(ids(data.read_text()).unfold(0, length + 1, length))


def collate(samples: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    inputs = torch.cat([sample[:-1] for sample in samples]).to(DEVICE)
    targets = torch.cat([sample[1:] for sample in samples]).to(DEVICE)
    return inputs, targets, starts_of([len(sample) - 1 for sample in samples])


def require_graphs() -> None:
    """Where Inductor cannot record a CUDA graph, it runs the kernels one by one."""
    from torch._dynamo.utils import counters

    if skips := counters["inductor"]["cudagraph_skips"]:
        raise RuntimeError(f"PyTorch skipped {skips} CUDA graphs")


def train(request: Request) -> None:
    shape, data = Shape(**request["shape"]), Path(request["data"])
    is_ragged, samples = data.suffix == ".jsonl", read_samples(data, shape.length)
    firsts = range(0, request["steps"] * shape.batch, shape.batch)
    batches = [collate(samples[first : first + shape.batch]) for first in firsts]
    method = ragged_method(shape) if is_ragged else fastest_dense_method(shape)
    with DEVICE:
        model = Llama(shape, request["lora_rank"], method.attend)
    description, mode = f"{PLACE}, with {method.name}", request["compile_mode"]
    uses_graphs = mode == "reduce-overhead"
    if mode:
        # Inductor's C++ would take minutes to compile, for a run whose times mean nothing.
        backend = "inductor" if ON_GPU else "aot_eager"
        description += f" and {backend} in mode {mode}"
        # The blocks share one graph, so this compiles far sooner than the whole model would.
        for part in [*model.blocks, model.loss]:
            part.compile(backend=backend, mode=mode, dynamic=is_ragged, fullgraph=True)
    answer(on=description, card=CARD, is_padded=method.is_padded)

    params = [param for param in model.parameters() if param.requires_grad]
    rate = request["learning_rate"]
    optimizer = torch.optim.AdamW(params, rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    for inputs, targets, starts in batches:
        started = time.perf_counter()
        if uses_graphs:
            # Else PyTorch guesses which of the many compiled calls starts a step.
            torch.compiler.cudagraph_mark_step_begin()
        with method.scope():
            loss = model(inputs, targets, starts)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        # A graph's next replay overwrites its gradients, so none may be kept.
        optimizer.zero_grad(set_to_none=True)
        # Reading it waits for the whole step.
        value = loss.item()
        answer(
            loss=value if math.isfinite(value) else None,
            tokens=len(targets),
            step_seconds=time.perf_counter() - started,
            peak_bytes=torch.cuda.max_memory_allocated() if ON_GPU else None,
        )
    if uses_graphs:
        require_graphs()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    {"kernels": time_kernels, "steps": train}[sys.argv[1]](json.loads(sys.argv[2]))
