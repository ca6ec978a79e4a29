"""Writes operations.safetensors: what PyTorch gives for the tests in tests/library/tensors.

Run it with torch and safetensors installed: python tests/reference/operations.py
The cases and their inputs mirror cases.rs, and the optimizers mirror optimizers.rs.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

Shape = Sequence[int]
Case = tuple[list[Shape], Callable[..., Tensor]]

IGNORED = -100
STEPS = 5


def values(shape: Shape, salt: int) -> Tensor:
    """In f64, so that the results do not depend on PyTorch's order of summing."""
    steps = (torch.arange(math.prod(shape), dtype=torch.float64) * 37 + salt * 17) % 101
    return ((steps - 50.5) / 32 + salt / 128).reshape(shape)


def ids(shape: Shape, count: int) -> Tensor:
    return ((torch.arange(math.prod(shape)) * 3 + 1) % count).reshape(shape)


def targets(x: Tensor, classes: int) -> Tensor:
    """One for each row of `x`, with some ignored."""
    drawn = ids(x.shape[:-1], classes + 1)
    return drawn.where(drawn < classes, IGNORED)


def cross_entropy(x: Tensor, reduction: str) -> Tensor:
    wanted = targets(x, x.shape[-1])
    loss = F.cross_entropy(x.flatten(0, -2), wanted.flatten(), reduction=reduction)
    return loss.reshape(wanted.shape) if reduction == "none" else loss


def attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal else None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


def rotary(x: Tensor) -> Tensor:
    angles = values([x.shape[1], 1, x.shape[3] // 2], 1).repeat(1, 1, 2)
    low, high = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()


def positive(x: Tensor) -> Tensor:
    return x + 2.5


UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "affine": lambda x: x * 1.5 - 0.25,
    "scale": lambda x: x * -0.75,
    "neg": torch.neg,
    "powf": lambda x: positive(x) ** -1.5,
    "powf_cube": lambda x: x**3,
    "clamp": lambda x: x.clamp(-0.5, 0.75),
    "abs": torch.abs,
    "square": torch.square,
    "sqrt": lambda x: positive(x).sqrt(),
    "recip": lambda x: positive(x).reciprocal(),
    "exp": torch.exp,
    "log": lambda x: positive(x).log(),
    "sin": torch.sin,
    "cos": torch.cos,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "number_operators": lambda x: ((x + 1) * 3 - 0.5) / 4,
    "mul_itself": lambda x: x * x,
    "swiglu_itself": lambda x: F.silu(x) * x,
    "cat_itself": lambda x: torch.cat([x, x]),
}

OF_A_CUBE: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "sum_dim": lambda x: x.sum(0, keepdim=True),
    "mean_dim": lambda x: x.mean(1, keepdim=True),
    "max_dim": lambda x: x.amax(-1, keepdim=True),
    "min_dim": lambda x: x.amin(1, keepdim=True),
    "softmax": lambda x: x.softmax(-1),
    "softmax_first": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(1),
    "reshape": lambda x: x.reshape(4, 6),
    "flatten": lambda x: x.flatten(1),
    "unsqueeze": lambda x: x.unsqueeze(-2),
    "permute": lambda x: x.permute(2, 0, 1),
    "transpose": lambda x: x.transpose(0, -1),
    "narrow": lambda x: x.narrow(-1, 1, 2),
    "split": lambda x: torch.cat(x.split([1, 0, 3], 2)[::-1], 2),
    "chunk": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "contiguous": lambda x: x.contiguous(),
    "cross_entropy": lambda x: cross_entropy(x, "mean"),
    "cross_entropy_each": lambda x: cross_entropy(x, "none"),
}

BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": lambda a, b: a / positive(b),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "select": lambda a, b: (a * a).where(a < b, b),
}

IMAGES, FILTERS, PLANES = [2, 2, 5, 4], [3, 2, 3, 2], [2, 2, 5, 5]

CONVOLUTIONS: dict[str, Case] = {
    "conv2d": ([IMAGES, FILTERS, [3]], F.conv2d),
    "conv2d_stride": ([IMAGES, FILTERS], partial(F.conv2d, stride=(1, 2))),
    "conv2d_padding": ([IMAGES, FILTERS], partial(F.conv2d, padding=(1, 2))),
    "conv2d_dilation": ([IMAGES, FILTERS], partial(F.conv2d, dilation=(2, 1))),
    "conv2d_groups": ([[2, 4, 3, 3], [6, 2, 2, 2], [6]], partial(F.conv2d, groups=2)),
    "conv2d_depthwise": ([IMAGES, [4, 1, 3, 3]], partial(F.conv2d, stride=2, padding=1, groups=2)),
    "conv2d_pointwise": ([IMAGES, [3, 2, 1, 1]], partial(F.conv2d, stride=2)),
    "conv2d_everything": (
        [[2, 4, 5, 6], [2, 2, 2, 3], [2]],
        partial(F.conv2d, stride=(3, 2), padding=(2, 1), dilation=(3, 2), groups=2),
    ),
    "conv2d_unbatched": ([[2, 3, 4], [2, 2, 2, 2]], F.conv2d),
    "conv2d_itself": ([[2, 2, 2, 2]], lambda x: F.conv2d(x, x, padding=1)),
}


def poolings(name: str, pool: Callable[..., Tensor]) -> dict[str, Case]:
    return {
        name: ([PLANES], lambda x: pool(x, 2)),
        f"{name}_stride": ([PLANES], lambda x: pool(x, (3, 2), (1, 2))),
        f"{name}_padding": ([PLANES], lambda x: pool(x, 3, 2, (1, 0))),
        f"{name}_unbatched": ([[2, 4, 3]], lambda x: pool(x, (2, 3))),
    }


CASES: dict[str, Case] = {
    **CONVOLUTIONS,
    **poolings("max_pool2d", F.max_pool2d),
    **poolings("avg_pool2d", F.avg_pool2d),
    **{name: ([[2, 4]], run) for name, run in UNARY.items()},
    **{name: ([[2, 3, 4]], run) for name, run in OF_A_CUBE.items()},
    **{name: ([[2, 1, 3], [2, 1]], run) for name, run in BINARY.items()},
    "mul_scalar": ([[], [2, 3]], torch.mul),
    "squeeze": ([[2, 1, 3]], lambda x: x.squeeze(1)),
    "broadcast_to": ([[2, 1]], lambda x: x.expand(2, 2, 3)),
    "cat": ([[2, 1], [2, 3]], lambda a, b: torch.cat([a, b], -1)),
    "stack": ([[2, 3], [2, 3]], lambda a, b: torch.stack([a, b], 1)),
    "matmul": ([[2, 3], [3, 4]], torch.matmul),
    "matmul_depth": ([[3, 2], [2, 4]], torch.matmul),
    "matmul_vectors": ([[2], [2]], torch.matmul),
    "matmul_row": ([[3], [2, 3, 2]], torch.matmul),
    "matmul_column": ([[2, 2, 3], [3]], torch.matmul),
    "matmul_batched": ([[2, 2, 3], [2, 3, 2]], torch.matmul),
    "matmul_broadcast": ([[2, 1, 2, 3], [2, 3, 2]], torch.matmul),
    "matmul_shared_left": ([[2, 3], [2, 3, 2]], torch.matmul),
    "matmul_itself": ([[2, 3, 3]], lambda x: x @ x),
    "linear": ([[2, 2, 3], [4, 3], [4]], F.linear),
    "linear_no_bias": ([[2, 3], [4, 3]], F.linear),
    "linear_itself": ([[2, 3]], lambda x: F.linear(x, x)),
    "swiglu": ([[2, 4], [2, 4]], lambda gate, up: F.silu(gate) * up),
    "rms_norm": ([[2, 2, 4], [4]], lambda x, w: F.rms_norm(x, [4], w, 0.01)),
    "layer_norm": ([[2, 2, 4], [4], [4]], lambda x, w, b: F.layer_norm(x, [4], w, b, 0.01)),
    "layer_norm_no_bias": ([[2, 4], [4]], lambda x, w: F.layer_norm(x, [4], w, None, 0.01)),
    "rotary": ([[2, 3, 2, 4]], rotary),
    "attention": ([[2, 3, 2, 2]] * 3, lambda *x: attention(*x, causal=False)),
    "attention_causal": ([[2, 3, 2, 2]] * 3, lambda *x: attention(*x, causal=True)),
    "attention_grouped": (
        [[2, 2, 4, 2], [2, 2, 2, 2], [2, 2, 2, 2]],
        lambda *x: attention(*x, causal=True),
    ),
    "attention_more_keys": (
        [[1, 2, 2, 3], [1, 4, 1, 3], [1, 4, 1, 3]],
        lambda *x: attention(*x, causal=True),
    ),
    "attention_fewer_keys": (
        [[2, 3, 1, 3], [2, 2, 1, 3], [2, 2, 1, 3]],
        lambda *x: attention(*x, causal=False),
    ),
    "attention_itself": ([[2, 3, 1, 2]], lambda x: attention(x, x, x, causal=True)),
    "embed": ([[5, 2], [2, 3, 1]], lambda table, x: F.embedding(ids([2, 3], 5), table) * x),
    "linear_cross_entropy_sum": (
        [[2, 3, 2], [4, 2]],
        lambda x, w: cross_entropy(F.linear(x, w), "sum"),
    ),
    "mean_squared_error": ([[2, 3], [2, 3]], F.mse_loss),
}

OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], dict[str, Any]]] = {
    "sgd": (torch.optim.SGD, {}),
    "sgd_momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "sgd_nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "sgd_decay": (torch.optim.SGD, {"weight_decay": 0.1}),
    "adam": (torch.optim.Adam, {}),
    "adam_tuned": (torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    "adamw": (torch.optim.AdamW, {}),
    "adamw_tuned": (torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
}


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def trajectory(make: Callable[..., torch.optim.Optimizer], settings: dict[str, Any]) -> Tensor:
    """The parameters after each step. The last one has no gradient in the second step."""
    params = [values([3], salt).requires_grad_() for salt in range(3)]
    groups = [
        {"params": params[:1]},
        {"params": params[1:2], "lr": 0.02},
        {"params": params[2:], "weight_decay": 0.3},
    ]
    optimizer = make(groups, lr=0.1, **settings)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
    history = []
    for step in range(STEPS):
        optimizer.zero_grad()
        used = params[:2] if step == 1 else params
        (torch.stack(used).sin() * values([3], step)).sum().backward()
        optimizer.step()
        schedule.step()
        history.append(flat(params))
    return torch.stack(history)


def contested_maxima() -> Tensor:
    """Which element wins among equals, among NaNs and beside padding. Mirrors images.rs."""
    inf, nan = math.inf, math.nan
    rows = [[-inf, -inf, 1, 1, nan], [-inf, -inf, 1, 0, 2], [3, 3, nan, 5, nan], [3, 3, 5, 5, inf]]
    x = torch.tensor([rows], requires_grad=True)
    y = F.max_pool2d(x, 2, 1, 1)
    return flat([y, *torch.autograd.grad(y, x, values(y.shape, 3).float())])


def main() -> None:
    results = {name: trajectory(*optimizer) for name, optimizer in OPTIMIZERS.items()}
    results["contested_maxima"] = contested_maxima()
    for name, (shapes, run) in CASES.items():
        inputs = [values(shape, salt).requires_grad_() for salt, shape in enumerate(shapes)]
        results[name] = output = run(*inputs)
        results[f"{name}.grad"] = flat(torch.autograd.grad(output, inputs, values(output.shape, 3)))
    stored = {name: result.detach().float().contiguous() for name, result in results.items()}
    save_file(stored, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
