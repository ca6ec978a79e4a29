"""Writes indexing.safetensors: what PyTorch gives for tests/library/tensors/indexing.rs.

Run it with torch and safetensors installed: python tests/reference/indexing.py
The file holds the inputs too. Every number is exact in bf16, so the tests need no tolerance.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

INF, NAN = math.inf, math.nan

CONTESTED = [
    [1, 3, 3, -2, 3, 1],
    [INF, 2, NAN, INF, NAN, -INF],
    [-INF, -INF, -INF, -INF, -INF, -INF],
    [-0.0, 0, -1, -INF, 0, -1],
    [1, INF, 2, -INF, 3, INF],
]


def values(shape: Sequence[int], salt: int) -> Tensor:
    """Eighths, of which up to 101 are distinct."""
    steps = (torch.arange(math.prod(shape)) * 37 + salt * 17) % 101
    return ((steps - 50) / 8).reshape(shape)


def ids(shape: Sequence[int], count: int) -> Tensor:
    steps = torch.arange(math.prod(shape))
    return ((steps * 3 + steps // 4 + 1) % count).reshape(shape)


def main() -> None:
    x, source = values([2, 5, 3], 0), values([2, 4, 3], 1)
    contested = torch.tensor(CONTESTED)
    long_index, small_index = ids([2, 7, 3], 5), ids([1, 4, 2], 3)
    slices = torch.tensor([3, 0, 3, 4])

    # PyTorch's topk leaves the order of equals open. A stable sort puts the first one first.
    ranked = contested.sort(dim=1, descending=True, stable=True)
    torch.testing.assert_close(ranked.values, contested.topk(6, 1).values, equal_nan=True)

    results = {
        "x": x,
        "source": source,
        "contested": contested,
        "long_index": long_index,
        "small_index": small_index,
        "slices": slices,
        "arange": torch.arange(7),
        "argmax": x.argmax(1, keepdim=True),
        "topk.indices": x.topk(3, 1).indices,
        "contested.argmax": contested.argmax(-1, keepdim=True),
        "contested.argmax_first": contested.argmax(0, keepdim=True),
        "contested.values": ranked.values,
        "contested.indices": ranked.indices,
        "contested.cumsum": contested.cumsum(1),
    }
    cases: dict[str, tuple[list[Tensor], Callable[..., Tensor]]] = {
        "gather": ([x], lambda x: x.gather(1, long_index)),
        "gather_part": ([x], lambda x: x.gather(-1, small_index)),
        "index_add": ([x, source], lambda x, source: x.index_add(-2, slices, source)),
        "cumsum": ([x], lambda x: x.cumsum(1)),
        "cumsum_last": ([x], lambda x: x.cumsum(-1)),
        "topk": ([x], lambda x: x.topk(3, 1).values),
        "topk_all": ([x], lambda x: x.topk(3, -1).values),
    }
    for name, (operands, run) in cases.items():
        inputs = [operand.clone().requires_grad_() for operand in operands]
        results[name] = output = run(*inputs)
        results[f"{name}.dy"] = dy = values(output.shape, 3)
        for number, gradient in enumerate(torch.autograd.grad(output, inputs, dy)):
            results[f"{name}.grad{number}"] = gradient.clone()

    stored = {name: result.detach().float().contiguous() for name, result in results.items()}
    for result in stored.values():
        rounded = result.bfloat16().float()
        torch.testing.assert_close(rounded, result, rtol=0, atol=0, equal_nan=True)
    save_file(stored, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
