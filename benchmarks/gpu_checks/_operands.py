"""Random operands on the card, at DeepSeek-V3's widths."""

from typing import NamedTuple

import torch
from torch import Tensor

from modeling_deepseek_v3.formats import BlockFp8, Format
from modeling_deepseek_v3.ops import KeyMask, LowRank, SwiGLU, Weight
from tests.formats.samples import random_weight

from . import Card

_DRAWN_ROWS = 1024


class Widths(NamedTuple):
    hidden: int = 7168
    expert: int = 2048
    rank: int = 512
    plain: int = 128
    rotary: int = 64
    value: int = 128


def widths(card: Card) -> Widths:
    return card.pick(Widths(), Widths(32, 16, 16, 16, 16, 16))


def normal(card: Card, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=card.dtype, device=card.device)


def weight(card: Card, rows: int, columns: int, fp8: bool = True, rank: int = 0, ue8m0: bool = False) -> Weight:
    matrix = normal(card, rows, columns) * columns**-0.5
    a, b = normal(card, rank, columns).float() * columns**-0.5, normal(card, rows, rank).float()
    adapters = (LowRank(a, b, 0.3),) if rank else ()
    if not fp8:
        return Weight(matrix, adapters=adapters)
    codes, scale = BlockFp8().quantize(matrix)
    return Weight(codes, (scale * (0.5 + torch.rand_like(scale)),), BlockFp8(ue8m0=ue8m0), adapters=adapters)


def feed_forward(card: Card, **options: int) -> SwiGLU:
    hidden, width = widths(card)[:2]
    return SwiGLU(*(weight(card, *shape, **options) for shape in [(width, hidden), (width, hidden), (hidden, width)]))


def packed_weight(card: Card, format: Format, rows: int, columns: int) -> Weight:
    """Of at least this shape. The host is slow to draw a large one, so its rows repeat."""
    rows, columns = (-(-length // unit) * unit for length, unit in zip((rows, columns), format.tile, strict=True))
    drawn = random_weight(format, rows if rows % _DRAWN_ROWS else _DRAWN_ROWS, columns).to(card.device)
    parts = [
        part.repeat([whole // some for whole, some in zip(declared.shape, part.shape, strict=True)])
        for part, declared in zip(drawn.parts, format.parts((rows, columns)), strict=True)
    ]
    return Weight.of(format, parts)


def packed_feed_forward(card: Card, format: Format) -> SwiGLU:
    hidden, width = (max(length, *format.tile) for length in widths(card)[:2])
    gate, up = (packed_weight(card, format, width, hidden) for _ in range(2))
    return SwiGLU(gate, up, packed_weight(card, format, hidden, width))


def choices(card: Card, tokens: int, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
    gates, indices = torch.rand(tokens, experts, device=card.device).topk(top_k)
    return indices, gates


def causal(card: Card, batch: int, queries: int, keys: int) -> KeyMask:
    return KeyMask(torch.arange(keys - queries + 1, keys + 1, device=card.device).repeat(batch, 1))


def latent_history(
    card: Card, batch: int, queries: int, heads: int, keys: int
) -> tuple[Tensor, Tensor, Tensor, Weight]:
    """The query, the latents, the rotary keys and `kv_b_proj`."""
    _, _, rank, plain, rotary, value = widths(card)
    query, up = normal(card, batch, queries, heads, plain + rotary), weight(card, heads * (plain + value), rank)
    return query, normal(card, batch, keys, rank), normal(card, batch, keys, rotary), up
