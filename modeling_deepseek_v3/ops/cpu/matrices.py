"""Weights as rows of a table that kernels read. Kernels trust addresses, so everything is checked here."""

import struct
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch

from ...architecture import Block, scale_shape
from ..operands import FLOATS, Weight
from .language import F32, Value, item, read
from .tiles import SPAN, Matrix
from .vectors import FP8

_ENTRY = struct.Struct("6qf4x")
ENTRY_BYTES = _ENTRY.size


class Layout(NamedTuple):
    """What all the matrices of one launch have in common."""

    dtype: torch.dtype
    rows: int
    columns: int
    block: Block


class Table(NamedTuple):
    layout: Layout
    entries: bytes
    adapter_dtype: torch.dtype | None
    rank: int  # the largest


def tabulate(weights: Iterable[Weight]) -> Table | None:
    """None unless the kernels can read all of the weights, and read them alike."""
    kinds: set[tuple] = set()
    adapter_dtypes, entries, largest_rank = set(), [], 0
    for data, scale, block, _, _, adapters in weights:
        if not (data.is_cpu and data.is_contiguous()):
            return None
        if scale is None:
            kinds.add((data.dtype, data.shape, block, None, None))
        elif scale.is_cpu and scale.is_contiguous():
            kinds.add((data.dtype, data.shape, block, scale.dtype, scale.shape))
        else:
            return None
        adapter: tuple[float, ...] = (0, 0, 0, 0.0)
        if adapters:
            a, b, scaling, dropout = adapters[0]
            rank = a.shape[0]
            fits = (b.shape, a.shape) == ((data.shape[0], rank), (rank, data.shape[1]))
            if (
                len(adapters) > 1
                or dropout
                or not (fits and a.is_cpu and a.is_contiguous() and b.is_cpu and b.is_contiguous())
            ):
                return None
            adapter_dtypes |= {a.dtype, b.dtype}
            adapter, largest_rank = (a.data_ptr(), b.data_ptr(), rank, scaling), max(largest_rank, rank)
        entries.append(_ENTRY.pack(data.data_ptr(), 0 if scale is None else scale.data_ptr(), 0, *adapter))
    if len(kinds) != 1 or len(adapter_dtypes) > 1 or not adapter_dtypes.issubset(FLOATS):
        return None
    layout = _layout(*kinds.pop())
    if layout is None:
        return None
    return Table(layout, b"".join(entries), adapter_dtypes.pop() if adapter_dtypes else None, largest_rank)


def windows(table: Table, first_rows: range, rows: int) -> Table:
    """Some rows at each of several places in a table's one matrix, as matrices of their own."""
    data, scales, _, *adapter = _ENTRY.unpack(table.entries)
    entries = b"".join(_ENTRY.pack(data, scales, first, *adapter) for first in first_rows)
    return table._replace(layout=table.layout._replace(rows=rows), entries=entries)


def addresses(table: Table) -> list[tuple[int, int]]:
    """Of each matrix, and of its scales."""
    return [entry[:2] for entry in _ENTRY.iter_unpack(table.entries)]


def is_plain(tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()


@cache
def _layout(
    dtype: torch.dtype, shape: torch.Size, block: Block, scale_dtype: torch.dtype | None, scales: torch.Size | None
) -> Layout | None:
    if scales is None:
        readable = dtype in FLOATS
    else:
        readable = (dtype, scale_dtype, scales, block[1]) == (FP8, torch.float32, scale_shape(shape, block), SPAN)
    return Layout(dtype, shape[0], shape[1], block) if readable and all(shape) else None


class Entry:
    """A row of the table, as a kernel sees it."""

    def __init__(self, table: Value, index: Value | int, dtype: torch.dtype, width: Value, block_height: Value) -> None:
        address = table + index * ENTRY_BYTES
        data, scales, self.first_row, self.a, self.b, self.rank = (item(address, field) for field in range(6))
        self.scaling = read(address + 6 * 8, F32)
        self.matrix = Matrix(dtype, data, scales, width, block_height)
