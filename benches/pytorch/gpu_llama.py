"""A Llama in plain PyTorch, written for speed on a GPU.

It computes in bf16, residual included, from f32 weights. A batch is a matrix of tokens, with no
padding: records lie end to end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BF16 = torch.bfloat16
# Takes the queries, keys and values as [tokens, heads, width], and the start of each sample.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    batch: int
    length: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def positions_in_samples(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sample, and its position there."""
    places = torch.arange(tokens, device=starts.device)
    samples = torch.bucketize(places, starts[1:].long(), right=True)
    return samples, places - starts[samples]


def attend_dense(length: int, query: Tensor, key: Tensor, value: Tensor, _: Tensor) -> Tensor:
    query, key, value = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (query, key, value))
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(0, 1)


def attend_varlen(length: int, query: Tensor, key: Tensor, value: Tensor, starts: Tensor) -> Tensor:
    """The kernel behind `varlen_attn` and nested tensors, whose own signatures still change."""
    outputs = torch.ops.aten._flash_attention_forward(
        query, key, value, starts, starts, length, length, 0.0, True, False
    )
    return outputs[0]


def attend_padded(length: int, query: Tensor, key: Tensor, value: Tensor, starts: Tensor) -> Tensor:
    """For where there is no FlashAttention. Only attention sees the padding."""
    samples, positions = positions_in_samples(starts, query.shape[0])
    places, rows = samples * length + positions, (starts.shape[0] - 1) * length
    query, key, value = (
        x.new_zeros(rows, *x.shape[1:]).index_copy(0, places, x) for x in (query, key, value)
    )
    return attend_dense(length, query, key, value, starts)[places]


def matrix(rows: int, columns: int, is_frozen: bool) -> nn.Parameter:
    values = torch.empty(rows, columns, dtype=BF16 if is_frozen else torch.float32)
    return nn.Parameter(values.normal_(std=0.02), requires_grad=not is_frozen)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, lora_rank: int | None) -> None:
        super().__init__()
        self.weight = matrix(outputs, inputs, is_frozen=bool(lora_rank))
        self.lora_a = matrix(lora_rank, inputs, is_frozen=False) if lora_rank else None
        self.lora_b = nn.Parameter(torch.zeros(outputs, lora_rank)) if lora_rank else None

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight.to(BF16))
        if self.lora_a is None or self.lora_b is None:
            return y
        return y.addmm_(2 * F.linear(x, self.lora_a.to(BF16)), self.lora_b.to(BF16).T)


class Norm(nn.Module):
    def __init__(self, width: int, is_frozen: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width), requires_grad=not is_frozen)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(BF16), eps=1e-6)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class Block(nn.Module):
    def __init__(self, shape: Shape, lora_rank: int | None, attend: Attend) -> None:
        super().__init__()
        self.head_width, self.attend = shape.head_width, attend
        width, kv_width = shape.width, shape.kv_heads * shape.head_width
        linear = partial(Linear, lora_rank=lora_rank)
        self.attention_norm, self.mlp_norm = (Norm(width, bool(lora_rank)) for _ in range(2))
        self.query, self.output = linear(width, width), linear(width, width)
        self.key, self.value = linear(width, kv_width), linear(width, kv_width)
        self.gate, self.up = linear(width, shape.mlp_width), linear(width, shape.mlp_width)
        self.down = linear(shape.mlp_width, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(1, (-1, self.head_width))
            for layer in (self.query, self.key, self.value)
        )
        mixed = self.attend(rotate(query, cos, sin), rotate(key, cos, sin), value, starts)
        x = x + self.output(mixed.flatten(1))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Loss(nn.Module):
    """The last norm, the output layer and the mean loss, which compile into one graph."""

    def __init__(self, width: int, is_frozen: bool) -> None:
        super().__init__()
        self.norm = Norm(width, is_frozen)

    def forward(self, x: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(self.norm(x), table.to(BF16)).float(), targets)


class Llama(nn.Module):
    def __init__(self, shape: Shape, lora_rank: int | None, attend: Attend) -> None:
        super().__init__()
        self.table = matrix(shape.vocabulary, shape.width, is_frozen=bool(lora_rank))
        self.blocks = nn.ModuleList(Block(shape, lora_rank, attend) for _ in range(shape.layers))
        self.loss = Loss(shape.width, is_frozen=bool(lora_rank))
        frequencies = 10000.0 ** -(torch.arange(0, shape.head_width, 2) / shape.head_width)
        angles = torch.outer(torch.arange(shape.length), frequencies).repeat(1, 2).unsqueeze(1)
        self.cos, self.sin = angles.cos().to(BF16), angles.sin().to(BF16)

    def forward(self, ids: Tensor, targets: Tensor, starts: Tensor) -> Tensor:
        _, positions = positions_in_samples(starts, ids.shape[0])
        cos, sin = self.cos[positions], self.sin[positions]
        x = F.embedding(ids, self.table).to(BF16)
        for block in self.blocks:
            x = block(x, cos, sin, starts)
        return self.loss(x, self.table, targets)
