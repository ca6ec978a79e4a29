"""Writes layers.safetensors: PyTorch's results for tests/library/tensors/layers.rs and batch_norm.rs.

Run it with torch and safetensors installed: python tests/reference/layers.py
The cases and their inputs mirror those files'.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

Shape = Sequence[int]
Case = tuple[list[Shape], Callable[..., Tensor]]

EXTREMES = [-1e30, -1000, -50, -20, -1, 0, 1, 20, 50, 1000, 1e30]


def values(shape: Shape, salt: int) -> Tensor:
    """In f64, so that the results do not depend on PyTorch's order of summing."""
    steps = (torch.arange(math.prod(shape), dtype=torch.float64) * 37 + salt * 17) % 101
    return ((steps - 50.5) / 32 + salt / 128).reshape(shape)


def binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, target * 0.25 + 0.5)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    mask = mask.expand(*query.shape[:3], key.shape[2])
    output = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return output.transpose(1, 2)


def hiding(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, causal: bool) -> Tensor:
    """The second query sees no key. If `causal`, neither does the first."""
    hidden = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0]], dtype=torch.bool)
    if causal:
        hidden |= torch.ones_like(hidden).triu(2)
    return attention(query, key, value, mask.masked_fill(hidden, -math.inf))


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, 2, weight, bias, 1e-5)


HEADS: list[Shape] = [[2, 3, 4, 2], [2, 4, 2, 2], [2, 4, 2, 2]]

CASES: dict[str, Case] = {
    "pad": ([[2, 3, 4]], lambda x: F.pad(x, [1, 2, 0, 1], value=0.5)),
    "pad_crop": ([[2, 3, 4]], lambda x: F.pad(x, [-1, 2, 1, -2, 1, 0], value=-1)),
    "average_even": ([[2, 2, 4, 6]], lambda x: F.adaptive_avg_pool2d(x, 2)),
    "average_uneven": ([[2, 2, 5, 7]], lambda x: F.adaptive_avg_pool2d(x, (3, 4))),
    "average_larger": ([[2, 2, 3]], lambda x: F.adaptive_avg_pool2d(x, (1, 5))),
    "max_even": ([[2, 2, 4, 6]], lambda x: F.adaptive_max_pool2d(x, 2)),
    "max_uneven": ([[2, 2, 5, 7]], lambda x: F.adaptive_max_pool2d(x, (3, 4))),
    "max_larger": ([[2, 2, 3]], lambda x: F.adaptive_max_pool2d(x, (1, 5))),
    "log_sigmoid": ([[3, 5]], F.logsigmoid),
    "binary_cross_entropy": ([[3, 5], [3, 5]], binary_cross_entropy),
    "conv1d": (
        [[2, 4, 9], [6, 2, 3], [6]],
        partial(F.conv1d, stride=2, padding=3, dilation=2, groups=2),
    ),
    "conv1d_unbatched": ([[3, 6], [2, 3, 2]], F.conv1d),
    "mask_by_head": ([*HEADS, [4, 3, 4]], attention),
    "mask_by_sample": ([*HEADS, [2, 1, 1, 4]], attention),
    "mask_hiding": ([*HEADS, [3, 4]], partial(hiding, causal=False)),
    "mask_causal": ([*HEADS, [3, 4]], partial(hiding, causal=True)),
    "mask_long": ([[1, 260, 1, 2], [1, 3, 1, 2], [1, 3, 1, 2], [260, 3]], attention),
    "group_norm_images": ([[2, 6, 2, 3], [6], [6]], group_norm),
    "group_norm_vectors": ([[3, 6], [6], [6]], group_norm),
}


def batch_norm(name: str, norm: torch.nn.Module, shape: Shape) -> dict[str, Tensor]:
    """Two calls in training mode and one in evaluation mode, with the buffers after each."""
    norm.double().load_state_dict({"weight": values([3], 1), "bias": values([3], 2)}, strict=False)
    results: dict[str, Tensor] = {}
    for call in range(3):
        norm.train(call < 2)
        x = values(shape, call).requires_grad_()
        results[f"{name}.{call}"] = output = norm(x)
        gradients = torch.autograd.grad(output, [x, *norm.parameters()], values(shape, 3))
        for index, gradient in enumerate(gradients):
            results[f"{name}.{call}.grad{index}"] = gradient
        for key, buffer in norm.named_buffers():
            results[f"{name}.{call}.{key}"] = buffer.clone()
    return results


def main() -> None:
    results: dict[str, Tensor] = {}
    for name, (shapes, run) in CASES.items():
        inputs = [values(shape, salt).requires_grad_() for salt, shape in enumerate(shapes)]
        results[name] = output = run(*inputs)
        gradients = torch.autograd.grad(output, inputs, values(output.shape, 3))
        for index, gradient in enumerate(gradients):
            results[f"{name}.grad{index}"] = gradient

    extremes = torch.tensor(EXTREMES, dtype=torch.float64, requires_grad=True)
    results["extremes"] = output = F.logsigmoid(extremes)
    results["extremes.grad0"] = torch.autograd.grad(output.sum(), extremes)[0]

    results |= batch_norm("batch_norm_vectors", torch.nn.BatchNorm1d(3), [5, 3])
    results |= batch_norm("batch_norm_sequences", torch.nn.BatchNorm1d(3, 0.25, 0.5), [1, 3, 6])
    results |= batch_norm("batch_norm_images", torch.nn.BatchNorm2d(3), [2, 3, 2, 3])

    stored = {name: result.detach().float().contiguous() for name, result in results.items()}
    save_file(stored, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
