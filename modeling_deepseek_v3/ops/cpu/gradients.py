"""The grouped products of training."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...formats import PLAIN
from .. import reference
from ..operands import FLOATS, Weight
from .across import SCRATCH_BYTES, STRIP, combine_rows
from .decoder import LEAST_SPAN, Decoder, storage_of
from .groups import consecutive_groups
from .language import Value, ceil_div, item, loop, minimum, write
from .launch import Kernel, address_of
from .matrices import tabulate
from .packing import Rows
from .product import multiply
from .rows import Matrix
from .tiles import OUTPUTS_ACROSS, TILE_BYTES, TILE_TOKENS, Tile, stride_for
from .vectors import copy, load_scalar, narrow


def grouped_linear(x: Tensor, weights: Mapping[int, Weight], bounds: Tensor, transposed: bool = False) -> Tensor:
    table, edges = tabulate(weights.values()), bounds.tolist()
    table = table.turned() if table and transposed else table
    if table is None or x.shape[1] != table.inputs or not 0 <= edges[0] <= edges[-1] <= len(x):
        return reference.grouped_linear(x, weights, bounds, transposed)
    is_plain = not any(weight.format.is_packed for weight in weights.values())
    if is_plain and not transposed and table.inputs <= LEAST_SPAN // 4:
        # An adapter's second matrix, whose spans would be mostly padding.
        turned = {group: Weight(weight.data.to(x.dtype).T.contiguous()) for group, weight in weights.items()}
        return grouped_linear(x, turned, bounds, transposed=True)

    ranges = [(edges[group], edges[group + 1]) for group in weights]
    x, is_covered = x.contiguous(), sum(stop - start for start, stop in ranges) == len(x)
    out = (x.new_empty if is_covered else x.new_zeros)(len(x), table.outputs)
    source = Rows(x.data_ptr(), x.dtype, len(x), table.inputs * x.itemsize)
    multiply(source, table, consecutive_groups(ranges, len(x)), out.data_ptr())
    return out


def grouped_outer(left: Tensor, right: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
    edges, height, width = bounds.tolist(), left.shape[1], right.shape[1]
    storage = storage_of(PLAIN, right.dtype, torch.Size((1, width))) if left.dtype == right.dtype else None
    if storage is None or dtype not in FLOATS or not 0 <= edges[0] <= edges[-1] <= len(left) == len(right):
        return reference.grouped_outer(left, right, bounds, dtype)
    if width < min(STRIP, height):  # lanes belong on the longer side
        return grouped_outer(right, left, bounds, dtype).mT.contiguous()
    left, right, out = left.contiguous(), right.contiguous(), left.new_empty(len(edges) - 1, height, width, dtype=dtype)
    blocks = [
        (_at(left, start, top), _at(right, start), _at(out, group, top), min(height - top, TILE_TOKENS), stop - start)
        for group, (start, stop) in enumerate(pairwise(edges))
        for top in range(0, height, TILE_TOKENS)
    ]
    table = np.array(blocks, np.int64).tobytes()
    _outer(
        len(blocks) * ceil_div(width, OUTPUTS_ACROSS), SCRATCH_BYTES + TILE_BYTES, address_of(table), height, width,
        decoder=storage.decoder, out_dtype=dtype,
    )  # fmt: skip
    return out


def _at(tensor: Tensor, first: int, second: int = 0) -> int:
    return tensor.data_ptr() + (first * tensor.stride(0) + second * tensor.stride(1)) * tensor.itemsize


@Kernel
def _outer(
    task: Value, scratch: Value, blocks: Value, left_width: Value, width: Value,
    *, decoder: Decoder, out_dtype: torch.dtype,
) -> None:  # fmt: skip
    """out[i, j] = Σ left[k, i] × right[k, j]"""
    (dtype,), chunks = decoder.dtypes, ceil_div(width, OUTPUTS_ACROSS)
    left, right, out, height, depth = (item(blocks, task // chunks * 5 + field) for field in range(5))
    operand, first = decoder.operand(dtype), task % chunks * OUTPUTS_ACROSS
    tile = Tile(scratch + SCRATCH_BYTES, stride_for(OUTPUTS_ACROSS), first, minimum(width - first, OUTPUTS_ACROSS))

    def stage(column: Value, top: Value, steps: Value, target: Value) -> None:
        for step in loop(0, steps):
            value = load_scalar(dtype, left + ((top + step) * left_width + column) * dtype.itemsize)
            write(target + step * operand.itemsize, narrow(operand, value))

    combine_rows(Matrix(decoder, [right], width), depth, stage, height, operand, tile, scratch)
    for row in loop(0, height):
        copy(torch.float32, tile.line(row), out_dtype, out + (row * width + first) * out_dtype.itemsize, tile.length)
