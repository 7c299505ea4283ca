"""Weights as rows of a table that kernels read. Kernels trust addresses, so everything is checked here."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...formats.gguf import SplitUpProjection
from ..operands import FLOATS, LowRank, Weight
from .decoder import MOST_PARTS, Decoder, storage_of
from .language import F32, Value, item, read

# The adapter's a, b, rank and scaling; the decoder's place in the table; the words of a `Matrix`.
_ENTRY = struct.Struct(f"3qf4xq{5 + MOST_PARTS}q")
_B, _RANK, _KIND, _MATRIX, _TOP, _LEFT = 1, 2, 4, 5, 8, 9
NO_ADAPTER = 0, 0, 0, 0.0


class Table(NamedTuple):
    """Matrices of one shape, in any formats."""

    outputs: int
    inputs: int
    decoders: tuple[Decoder, ...]
    entries: bytes
    adapter_dtype: torch.dtype | None
    rank: int  # the largest
    may_round_input: bool = False
    is_turned: bool = False

    def turned(self) -> "Table":
        """The transposes, without adapters."""
        return Table(self.inputs, self.outputs, self.decoders, self.entries, None, 0, is_turned=not self.is_turned)

    def sums_across(self, decoder: Decoder) -> bool:
        """Whether the inputs are the stored rows."""
        return decoder.is_transposed != self.is_turned


def tabulate(weights: Iterable[Weight]) -> Table | None:
    """None unless the kernels can read all of the weights, and these have one shape."""
    decoders: dict[Decoder, int] = {}
    shapes, adapter_dtypes, entries, largest_rank, all_may_round = set(), set(), [], 0, True
    for data, scales, format, _, adapters, may_round in weights:
        all_may_round &= may_round
        facts: list[object] = []
        addresses = []
        for part in (data, *scales):
            if not (part.is_cpu and part.is_contiguous()):
                return None
            facts += part.dtype, part.shape
            addresses.append(part.data_ptr())
        if (storage := storage_of(format, *facts)) is None:
            return None
        decoder, shape, *sizes = storage
        shapes.add(shape)
        adapter = NO_ADAPTER
        if adapters:
            if not _is_readable(adapters, shape):
                return None
            adapter = adapter_words(adapters[0])
            adapter_dtypes.add(adapters[0].a.dtype)
            largest_rank = max(largest_rank, len(adapters[0].a))
        kind = decoders.setdefault(decoder, len(decoders))
        entries.append(_ENTRY.pack(*adapter, kind, *sizes, 0, 0, *(addresses + [0] * MOST_PARTS)[:MOST_PARTS]))
    if len(shapes) != 1 or len(adapter_dtypes) > 1:
        return None
    adapter_dtype = next(iter(adapter_dtypes), None)
    return Table(*shapes.pop(), tuple(decoders), b"".join(entries), adapter_dtype, largest_rank, all_may_round)


def adapted(table: Table, adapters: tuple[LowRank, ...], outputs: int) -> Table | None:
    """A table's one matrix, with the adapter of a larger one that has so many outputs. `windows` finds its rows."""
    if not _is_readable(adapters, (outputs, table.inputs)):
        return None
    entries = _ENTRY.pack(*adapter_words(adapters[0]), *_ENTRY.unpack(table.entries)[_KIND:])
    return table._replace(entries=entries, adapter_dtype=adapters[0].a.dtype, rank=len(adapters[0].a))


def adapter_words(adapter: LowRank) -> tuple[int, int, int, float]:
    return adapter.a.data_ptr(), adapter.b.data_ptr(), len(adapter.a), adapter.scaling


def _is_readable(adapters: tuple[LowRank, ...], shape: tuple[int, ...]) -> bool:
    (a, b, _, dropout), *others = adapters
    is_simple = not (others or dropout) and a.dtype in FLOATS
    return is_simple and is_plain(a, a.dtype, (len(a), shape[1])) and is_plain(b, a.dtype, (shape[0], len(a)))


def windows(table: Table, firsts: range, outputs: int, adapter_firsts: range | None = None) -> Table | None:
    """Some outputs at each of several places in a table's one matrix, as matrices of their own.

    None if one would begin within a span.
    """
    (decoder,), whole, entries = table.decoders, _ENTRY.unpack(table.entries), []
    field, unit = (_LEFT, decoder.span) if decoder.is_transposed else (_TOP, 1)
    if any(first % unit for first in firsts):
        return None
    for first, adapter_first in zip(firsts, adapter_firsts or firsts, strict=True):
        entry = list(whole)
        entry[field] += first // unit
        entry[_B] += adapter_first * entry[_RANK] * (table.adapter_dtype.itemsize if table.adapter_dtype else 0)
        entries.append(_ENTRY.pack(*entry))
    return table._replace(outputs=outputs, entries=b"".join(entries))


def halves(weight: Weight, format: SplitUpProjection) -> tuple[Weight, Weight]:
    """The stored matrices of keys and of values, without adapters."""
    bare = Weight(weight.data, format=format.key_format, may_round_input=weight.may_round_input)
    return bare, bare._replace(data=weight.scales[0], format=format.value_format)


def is_plain(tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()


class Entry:
    """A row of the table, as a kernel sees it."""

    def __init__(self, table: Value, index: Value | int) -> None:
        address = table + index * _ENTRY.size
        self.a, self.b, self.rank, self.kind = (item(address, field) for field in (0, _B, _RANK, _KIND))
        self.scaling = read(address + (_RANK + 1) * 8, F32)
        self.matrix = address + _MATRIX * 8
