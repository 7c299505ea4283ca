"""Weights as rows of a table that kernels read. Kernels trust addresses, so everything is checked here."""

import struct
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch

from ...formats import BlockFp8, Format
from ..operands import FLOATS, Weight
from .language import F32, Value, item, read
from .tiles import SPAN, Matrix

_ENTRY = struct.Struct("6qf4x")
ENTRY_BYTES = _ENTRY.size


class Layout(NamedTuple):
    """What all the matrices of one launch have in common."""

    dtype: torch.dtype
    rows: int
    columns: int
    block: tuple[int, int]


class Table(NamedTuple):
    layout: Layout
    entries: bytes
    adapter_dtype: torch.dtype | None
    rank: int  # the largest


def tabulate(weights: Iterable[Weight]) -> Table | None:
    """None unless the kernels can read all of the weights, and read them alike."""
    kinds: set[tuple] = set()
    adapter_dtypes, entries, largest_rank = set(), [], 0
    for data, scales, format, _, adapters in weights:
        if not (data.is_cpu and data.is_contiguous()):
            return None
        kind, scale_address = (format, data.dtype, data.shape), 0
        for scale in scales:
            if not (scale.is_cpu and scale.is_contiguous()):
                return None
            kind, scale_address = (*kind, scale.dtype, scale.shape), scale.data_ptr()  # type: ignore[assignment]
        kinds.add(kind)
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
        entries.append(_ENTRY.pack(data.data_ptr(), scale_address, 0, *adapter))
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


def lies_as_declared(weight: Weight) -> bool:
    declared = _declared(weight.format, weight.shape)
    return all(map(is_plain, weight.parts, declared[::2], declared[1::2]))


@cache
def _declared(format: Format, shape: tuple[int, ...]) -> tuple:
    """The dtype and the shape of each part."""
    return tuple(fact for part in format.parts(shape) for fact in (getattr(torch, part.dtype), part.shape))


@cache
def _layout(format: Format, dtype: torch.dtype, shape: torch.Size, *scales: object) -> Layout | None:
    """The kernels have a decoder for floats, and for FP8 in blocks that are one span wide."""
    if format.is_packed:
        has_decoder = isinstance(format, BlockFp8) and format.block[1] == SPAN
        readable = has_decoder and (dtype, shape, *scales) == _declared(format, shape)
    else:
        readable = dtype in FLOATS
    return Layout(dtype, shape[0], shape[1], format.tile) if readable and all(shape) else None


class Entry:
    """A row of the table, as a kernel sees it."""

    def __init__(self, table: Value, index: Value | int, dtype: torch.dtype, width: Value, block_height: Value) -> None:
        address = table + index * ENTRY_BYTES
        data, scales, self.first_row, self.a, self.b, self.rank = (item(address, field) for field in range(6))
        self.scaling = read(address + 6 * 8, F32)
        self.matrix = Matrix(dtype, data, scales, width, block_height)
