"""What the operations take besides tensors.

Shape legend, for the whole package: B sequences, Q queries, S keys, T tokens, D hidden size, H heads, R latent rank,
N no-position width of a head, P rotary width, V value width, E experts, K experts per token.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..architecture import DEFAULT_BLOCK, Block

# What kernels take as activations and as plain weights.
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class LowRank(NamedTuple):
    """An unmerged adapter: it adds scaling × dropout(x) aᵀ bᵀ."""

    a: Tensor  # (rank, in)
    b: Tensor  # (out, rank)
    scaling: float
    dropout: float = 0.0


class Weight(NamedTuple):
    """An affine map. With a `scale`, `data` holds e4m3 codes and the matrix is code × the scale of its block."""

    data: Tensor  # (out, in)
    scale: Tensor | None = None  # FP32, one per block
    block: Block = DEFAULT_BLOCK
    ue8m0: bool = False  # where activations are quantized, their scales are powers of two
    bias: Tensor | None = None
    adapters: tuple[LowRank, ...] = ()

    def tensors(self) -> Iterator[Tensor]:
        """Those that can take a gradient."""
        yield self.data
        if self.bias is not None:
            yield self.bias
        for adapter in self.adapters:
            yield adapter.a
            yield adapter.b

    def rows(self, start: int, stop: int) -> "Weight":
        """A view of some outputs. For FP8, `start` must begin a block."""
        height = self.block[0]
        return self._replace(
            data=self.data[start:stop],
            scale=None if self.scale is None else self.scale[start // height : -(-stop // height)],
            bias=None if self.bias is None else self.bias[start:stop],
            adapters=tuple(adapter._replace(b=adapter.b[start:stop]) for adapter in self.adapters),
        )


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
