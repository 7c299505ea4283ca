# mypy: allow-untyped-defs
"""A whole matrix from its decoder, with the bits that the reference gives."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import PLAIN
from ...formats.gguf import SplitUpProjection
from .. import reference
from ..operands import Weight
from .decoders import decode_tile, locate
from .device import cdiv, launch
from .matrices import can_decode, halves_of, matrix_of


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight.format, SplitUpProjection):
        keys, values = (dequantize(half, dtype) for half in halves_of(weight))
        keys, values = keys.unflatten(0, (-1, weight.format.rank)), values.unflatten(0, (-1, weight.format.value_width))
        return torch.cat([keys.mT, values], 1).flatten(0, 1)
    if not (weight.format.is_packed and can_decode([weight])):
        return reference.dequantize(weight, dtype)
    rows, columns = weight.shape
    out = weight.data.new_empty(rows, columns, dtype=dtype)
    # A tile has its inputs first, so those of the transpose are rows.
    launch(_dequantize, (cdiv(rows, 16), cdiv(columns, 256)), out, matrix_of(weight).transposed(), ROWS=16, COLUMNS=256)
    return out


def as_plain(weight: Weight, dtype: torch.dtype) -> Weight:
    """The same map, for an operation that cannot decode it."""
    return weight._replace(data=dequantize(weight, dtype), scales=(), format=PLAIN)


@triton.jit
def _dequantize(out, transpose, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    height, width = transpose.inputs, transpose.outputs
    parts = locate(transpose, None)
    values = decode_tile(transpose, parts, column, width, row, height, tl.float32, COLUMNS, ROWS, False, False)
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + rows.to(tl.int64) * width + columns, values, (rows < height) & (columns < width))
