"""What the operations take besides tensors.

Shape legend, for the whole package: B sequences, Q queries, S keys, T tokens, D hidden size, H heads, R latent rank,
N no-position width of a head, P rotary width, V value width, E experts, K experts per token.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import PLAIN, Format

# What kernels take as activations and as plain weights.
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class LowRank(NamedTuple):
    """An unmerged adapter: it adds scaling × dropout(x) aᵀ bᵀ."""

    a: Tensor  # (rank, in)
    b: Tensor  # (out, rank)
    scaling: float
    dropout: float = 0.0


class Weight(NamedTuple):
    """An affine map, whose (out, in) matrix is stored in `format`."""

    data: Tensor  # the format's first part
    scales: tuple[Tensor, ...] = ()  # its others
    format: Format = PLAIN
    bias: Tensor | None = None
    adapters: tuple[LowRank, ...] = ()
    may_round_input: bool = False  # to int8 in small blocks, where that is faster

    @classmethod
    def of(cls, format: Format, parts: Sequence[Tensor]) -> "Weight":
        return cls(parts[0], tuple(parts[1:]), format)

    @classmethod
    def read(cls, format: Format, stored: Sequence[Tensor]) -> "Weight":
        """From parts as a file has them, whose scales may be of another dtype than kernels take."""
        data, *scales = stored
        if format.widens_scales:
            scales = [x.to(dtype) for x, dtype in zip(scales, _held_dtypes(format)[1:], strict=True)]
        return cls(data, tuple(scales), format)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.data, *self.scales

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.shape_of(self.data.shape)

    def tensors(self) -> Iterator[Tensor]:
        """Those that can take a gradient."""
        yield self.data
        if self.bias is not None:
            yield self.bias
        for adapter in self.adapters:
            yield adapter.a
            yield adapter.b

    def rows(self, start: int, stop: int) -> "Weight":
        """A view of some outputs. `start` must begin one of the format's tiles."""
        return self.window(range(start, stop), range(self.shape[1]))._replace(
            bias=None if self.bias is None else self.bias[start:stop],
            adapters=tuple(adapter._replace(b=adapter.b[start:stop]) for adapter in self.adapters),
            may_round_input=self.may_round_input,
        )

    def window(self, rows: range, columns: range) -> "Weight":
        """A view of the bare matrix, from the corner of a tile."""
        windows = self.format.windows(rows, columns)
        return Weight.of(self.format, [part[window] for part, window in zip(self.parts, windows, strict=True)])

    def to(self, device: torch.device | str) -> "Weight":
        return self._replace(
            data=self.data.to(device),
            scales=tuple(part.to(device) for part in self.scales),
            bias=None if self.bias is None else self.bias.to(device),
            adapters=tuple(low._replace(a=low.a.to(device), b=low.b.to(device)) for low in self.adapters),
        )


@cache
def _held_dtypes(format: Format) -> list[torch.dtype]:
    return [getattr(torch, part.dtype) for part in format.parts(format.tile)]


class SwiGLU(NamedTuple):
    """down(silu(gate(x)) × up(x)). None of the three has a bias."""

    gate: Weight
    up: Weight
    down: Weight


class Routing(NamedTuple):
    """How scores become a choice of experts."""

    top_k: int
    groups: int  # 1 for no groups
    top_groups: int
    group_rank: int  # a group is ranked by the sum of this many of its best scores: 1 or 2
    softmax: bool  # else sigmoid
    normalize: bool
    scaling: float


class KeyMask(NamedTuple):
    """Which keys each query sees, in memory linear in the length.

    Query q of sequence b sees key s if start[b, q] <= s < end[b, q] and valid[b, s]. One that sees none gives zeros.
    """

    end: Tensor  # (B, Q) int64, contiguous
    start: Tensor | None = None  # the same; None for all zeros
    valid: Tensor | None = None  # (B, at least max(end)) bool, contiguous; None for all true
    is_plain_causal: bool = False  # known on the host: query q sees exactly keys 0..q
    custom: Tensor | None = None  # a caller's own (B, 1 or H, Q, S) mask, bool or additive, in place of the rest


class Slots(NamedTuple):
    """Where new keys go: positions `start` onwards of two buffers whose last axis is contiguous."""

    latents: Tensor  # (B, S, R)
    rope_keys: Tensor  # (B, S, P)
    start: int | Tensor  # a 0-d tensor for a static cache, so that no host reads it
