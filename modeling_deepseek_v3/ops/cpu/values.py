"""A whole matrix as floats, bit for bit as `reference` makes it."""

from dataclasses import replace

import torch
from torch import Tensor

from ...formats import PLAIN
from ...formats.gguf import SplitUpProjection
from .. import reference
from ..operands import FLOATS, Weight
from .decoder import Decoder
from .language import Value, ceil_div, loop, minimum, when, where
from .launch import Kernel, address_of
from .matrices import Entry, halves, tabulate
from .rows import Matrix
from .vectors import copy, store

_ROWS_PER_TASK = 32


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(format := weight.format, SplitUpProjection):
        plain = replace(format, key_format=PLAIN, value_format=PLAIN)
        return plain.values([dequantize(half, dtype) for half in halves(weight, format)]).to(dtype)
    table = tabulate((weight._replace(adapters=()),)) if format.is_packed and dtype in FLOATS else None
    if table is None:
        return reference.dequantize(weight, dtype)
    (decoder,) = table.decoders
    rows, columns = (table.inputs, table.outputs) if decoder.is_transposed else (table.outputs, table.inputs)
    stored = weight.data.new_empty(rows, columns, dtype=dtype)
    _decode(
        ceil_div(rows, _ROWS_PER_TASK), decoder.span * dtype.itemsize, address_of(table.entries), rows,
        stored.data_ptr(), decoder=decoder, dtype=dtype,
    )  # fmt: skip
    return stored.T.contiguous() if decoder.is_transposed else stored


@Kernel
def _decode(
    task: Value, scratch: Value, table: Value, rows: Value, out: Value, *, decoder: Decoder, dtype: torch.dtype
) -> None:
    matrix, size = Matrix.at(decoder, Entry(table, 0).matrix), dtype.itemsize
    for index in loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, rows)):
        row = matrix.row(index)
        for place in loop(0, ceil_div(matrix.width, decoder.span)):
            span, rest = row.span(place), matrix.width - place * decoder.span
            target = out + (index * matrix.width + place * decoder.span) * size
            start = where(rest < decoder.span, scratch, target)
            for columns in decoder.in_order():
                store(dtype, start + columns[0] * size, span.values(columns))
            with when(rest < decoder.span):
                copy(dtype, scratch, dtype, target, rest)
