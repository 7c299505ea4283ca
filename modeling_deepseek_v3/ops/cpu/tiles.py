"""The FP32 results of some tokens for a range of outputs: what a product loop makes in one call."""

from dataclasses import dataclass
from typing import Any

from .language import Integer, Value
from .target import CACHE_LINE

# Up to this many tokens, each count has a loop of its own. One more stands for all larger counts.
FEW_TOKENS = 8
MANY_TOKENS = FEW_TOKENS + 1
TILE_TOKENS = 192

# The most outputs of a tile: for few tokens, and for many that sum along the rows of a matrix, or across them.
STREAMED_OUTPUTS, OUTPUTS_ALONG, OUTPUTS_ACROSS = 2048, 128, 512


def stride_for(outputs: Any) -> Any:
    return 4 * outputs + CACHE_LINE  # a power of two would crowd a few cache sets


TILE_BYTES = max(FEW_TOKENS * stride_for(STREAMED_OUTPUTS), TILE_TOKENS * stride_for(OUTPUTS_ACROSS))


@dataclass(frozen=True)
class Tile:
    """`length` outputs from `first`. A loop may also write beyond them, up to the most that a tile holds."""

    address: Value
    stride: Integer  # from one token's results to the next's
    first: Value
    length: Value

    def line(self, token: Integer) -> Value:
        return self.address + token * self.stride
