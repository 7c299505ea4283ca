# mypy: allow-untyped-defs
"""The grouped products of training, on rows that are sorted by expert."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..operands import Weight
from .activations import Rows
from .dequantization import dequantize
from .device import cdiv, launch, packed, padded
from .matrices import banks_of, can_decode
from .products import Groups, dot, multiply
from .projections import check_input


def grouped_linear(x: Tensor, weights: Mapping[int, Weight], bounds: Tensor, transposed: bool = False) -> Tensor:
    if not can_decode(weights.values()):
        return reference.grouped_linear(x, weights, bounds, transposed)
    groups = Groups(len(bounds) - 1, bounds=bounds.contiguous())
    banks = [bank.transposed() if transposed else bank for bank in banks_of(weights.items(), groups.size)]
    out = x.new_zeros(len(x), banks[0].outputs)
    for bank in banks:
        check_input(x, bank.inputs, bank.data)
        multiply(Rows(packed(x)), bank, out, groups)
    return out


def input_gradient(gradient: Tensor, weight: Weight) -> Tensor:
    return reference.input_gradient(gradient, weight, dequantize)


def grouped_outer(left: Tensor, right: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
    left, right = packed(left), packed(right)
    groups, height, width = len(bounds) - 1, left.shape[1], right.shape[1]
    out = left.new_empty(groups, height, width, dtype=dtype)
    most = 256 // left.element_size()
    tile_height, tile_width = min(padded(height, 16), most), min(padded(width, 16), most)
    launch(
        _outer,
        (cdiv(width, tile_width), cdiv(height, tile_height), groups),
        *(out, left, right, bounds.contiguous(), height, width, left.stride(0), right.stride(0)),
        ROWS=32,
        HEIGHT=tile_height,
        WIDTH=tile_width,
        num_warps=8 if tile_height * tile_width > 8192 else 4,
    )
    return out


@triton.jit
def _outer(
    out, left, right, bounds, height, width, left_stride, right_stride,
    ROWS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2).to(tl.int64)
    down = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    across = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    first, last = tl.load(bounds + group), tl.load(bounds + group + 1)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for offset in range(0, (last - first).to(tl.int32), ROWS):
        rows = first + offset + tl.arange(0, ROWS)
        columns = tl.load(left + rows[None, :] * left_stride + down, (rows < last)[None, :] & (down < height), 0.0)
        values = tl.load(right + rows[:, None] * right_stride + across, (rows < last)[:, None] & (across < width), 0.0)
        total = dot(columns, values, total)
    tl.store(out + (group * height + down) * width + across, total, (down < height) & (across < width))
