# mypy: allow-untyped-defs
"""The decoder of every format that declares a `Coding`.

Codes are nearly all of the bytes, so they are loaded in words and split in registers. Factors are read one by one.
"""

import math
from dataclasses import dataclass, make_dataclass
from functools import cache
from typing import Any

import triton
import triton.language as tl

from ....formats.coding import E2M1, Coding
from .floats import convert
from .packed import WIDEST_STEP, Packing, code_rows, halve, multiple_of, named_groups, spread, steps_of, to_float


@dataclass(frozen=True)
class _Plan:
    """A `Coding`, and what follows from it."""

    numbers: Any  # the `Coding`, as records
    is_e2m1: bool
    table: tuple[int, ...]  # other levels: each plus 128 is a byte of these four words


def packing_of(coding: Coding) -> Packing:
    factors = [*coding.scales, *coding.offsets, *filter(None, (coding.zero, coding.divisor))]
    is_e2m1 = coding.levels == E2M1
    levels = bytes(int(level) + 128 for level in (() if is_e2m1 else coding.levels or ()))
    table = tuple(int.from_bytes(levels[at : at + 4], "little", signed=True) for at in range(0, len(levels), 4))
    return Packing(
        "coded",
        _Plan(_as_records(coding), is_e2m1, table),
        part_count=1 + max(coding.groups or 0, *(number.part for number in factors)),
        step=1 if coding.groups else math.gcd(WIDEST_STEP, *(number.every for number in factors)),
        span=max((bits.run * 8 // bits.width for bits in coding.code.pieces), default=1),
        least_alignment=2 if any(number.kind == "float16" for number in factors) else 1,
    )


def _as_records(value: Any) -> Any:
    """With dataclasses for named tuples, whose names Triton 3.6 drops from a constant."""
    if not isinstance(value, tuple):
        return value
    items = tuple(map(_as_records, value))
    return _record_type(type(value).__name__, value._fields)(*items) if hasattr(value, "_fields") else items


@cache
def _record_type(name: str, fields: tuple[str, ...]) -> type:
    return make_dataclass(name, fields, frozen=True)


@triton.constexpr_function
def _constant(value):
    """Triton 3.6 passes a tuple or a record to a function only if it is marked as a constant."""
    return value


@triton.jit
def decode(parts, strides, row, row_end, column, column_end, layout: tl.constexpr, ROWS: tl.constexpr,
           COLUMNS: tl.constexpr):  # fmt: skip
    """The operations are those of `Coded.values`, in its order, so that the results have the same bits."""
    coding: tl.constexpr = layout.packing.coding.numbers
    block: tl.constexpr = coding.block
    rows = tl.minimum(row + tl.arange(0, ROWS), row_end - 1)[:, None]  # repeating the last row spares a mask
    values = _levels(code_rows(parts, strides, rows, layout), column, column_end, layout, COLUMNS)

    columns = steps_of(column, COLUMNS, layout.packing.step)
    inside = columns < column_end
    if coding.groups is not None:
        GROUP: tl.constexpr = coding.scales[0].every
        if GROUP > 0:
            columns = GROUP * named_groups(parts[coding.groups], columns, column_end, GROUP)
    if coding.zero is not None:
        values -= spread(_read(parts, strides, rows, columns, inside, _constant(coding.zero), block), ROWS, COLUMNS)
    scale = _product(parts, strides, rows, columns, inside, _constant(coding.scales), block)
    if coding.divisor is not None:
        scale = tl.div_rn(scale, _read(parts, strides, rows, columns, inside, _constant(coding.divisor), block))
    values *= spread(scale, ROWS, COLUMNS)
    if len(coding.offsets) > 0:  # the product above is exact in every such format, so fusing it changes nothing
        offset = _product(parts, strides, rows, columns, inside, _constant(coding.offsets), block)
        offset = spread(offset, ROWS, COLUMNS)
        values = values - offset if coding.subtracts_offsets else values + offset
    return values


@triton.jit
def _levels(rows, column, column_end, layout: tl.constexpr, COLUMNS: tl.constexpr):
    """What the codes of a tile stand for, in FP32."""
    plan: tl.constexpr = layout.packing.coding
    code: tl.constexpr = plan.numbers.code
    if code.kind == "stored":
        columns = column + tl.arange(0, COLUMNS)[None, :]
        levels = convert(tl.load(rows + columns, columns < column_end, 0.0), tl.float32)
    else:
        codes = _load_fields(rows, column, column_end, _window(layout, 0, COLUMNS))
        if len(code.pieces) > 1:
            codes |= _load_fields(rows, column, column_end, _window(layout, 1, COLUMNS)) << code.pieces[0].width
        if plan.is_e2m1:  # sign, exponent and mantissa in FP32's places give the value over 2¹²⁶
            levels = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
        elif len(plan.table) > 0:
            is_odd = codes & 4 != 0
            low, high = tl.where(is_odd, plan.table[1], plan.table[0]), tl.where(is_odd, plan.table[3], plan.table[2])
            levels = to_float(tl.where(codes < 8, low, high) >> (codes & 3) * 8 & 255, 128)
        elif code.kind == "int8":
            levels = to_float(codes ^ 128, 128)
        else:
            levels = to_float(codes, code.bias)
    return levels


@dataclass(frozen=True)
class _Window:
    """Where one piece of a tile's codes lies. A tile covers several whole blocks, or a share of one."""

    width: int  # this and the next two are those of `Bits`
    start: int
    run: int
    block_columns: int
    block_bytes: int
    blocks: int  # that the tile touches
    size: int  # bytes that it takes from each
    fields: int  # that it takes from each byte
    word: int  # bytes in an element of the load
    halvings: tuple[int, ...]  # the shifts that split a word into bytes, and then each into those fields


@triton.constexpr_function
def _window(layout, piece, columns):
    coding = layout.packing.coding.numbers
    bits = coding.code.pieces[piece]
    width, start, run = bits.width, bits.start, bits.run
    block_columns, block_bytes = coding.block or (layout.granule, layout.granule * width // 8)
    taken = min(columns, block_columns)
    fields = min(8 // width, max(taken // run, 1))
    size = taken // fields
    word = math.gcd(4, layout.alignment, block_bytes, start, size)
    halvings = [shift for shift in (16, 8, 4, 2, 1) if 8 <= shift < 8 * word or width <= shift < width * fields]
    return _Window(width, start, run, block_columns, block_bytes, columns // taken, size, fields, word, (*halvings,))


@triton.jit
def _load_fields(rows, column, column_end, window: tl.constexpr):
    """int32 (rows, columns), in the order of the columns."""
    WORD: tl.constexpr = window.word
    WORDS: tl.constexpr = window.size // WORD
    element: tl.constexpr = tl.int32 if WORD == 4 else tl.uint16 if WORD == 2 else tl.uint8
    every = tl.arange(0, window.blocks * WORDS)[None, :]
    blocks = column // window.block_columns + every // WORDS
    offsets = blocks * (window.block_bytes // WORD) + every % WORDS + window.start // WORD
    shift = 0
    if window.size * window.fields < window.block_columns:
        byte, shift = _place(column % window.block_columns, window.width, window.run)
        offsets += multiple_of(byte // WORD, WORDS)
    words = tl.load(rows.to(tl.pointer_type(element)) + offsets, blocks < column_end // window.block_columns, 0)

    fields = words.to(tl.int32) >> shift
    for step in tl.static_range(len(window.halvings)):
        fields = halve(fields, window.halvings[step])
    if window.run > 1 and window.fields > 1:
        RUNS: tl.constexpr = window.blocks * window.size // window.run
        by_field = tl.permute(tl.reshape(fields, (rows.shape[0], RUNS, window.run, window.fields)), (0, 1, 3, 2))
        fields = tl.reshape(by_field, fields.shape)
    return fields & (1 << window.width) - 1


@triton.jit
def _place(index, WIDTH: tl.constexpr, RUN: tl.constexpr):
    """The byte and the bit at which a field of `Bits` begins."""
    SPAN: tl.constexpr = RUN * 8 // WIDTH
    return index // SPAN * RUN + index % RUN, index % SPAN // RUN * WIDTH


@triton.jit
def _product(parts, strides, rows, columns, inside, numbers: tl.constexpr, block: tl.constexpr):
    product = _read(parts, strides, rows, columns, inside, _constant(numbers[0]), block)
    for index in tl.static_range(1, len(numbers)):
        product *= _read(parts, strides, rows, columns, inside, _constant(numbers[index]), block)
    return product


@triton.jit
def _read(parts, strides, rows, columns, inside, number: tl.constexpr, block: tl.constexpr):
    """FP32: the number that serves each of these rows and columns."""
    part, stride = parts[number.part], strides[number.part]
    if number.every == 0:
        index, inside = tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    else:
        index = columns // number.every
    if number.kind == "stored":
        found = convert(tl.load(part + rows.to(tl.int64) * stride + index, inside, 0.0), tl.float32)
    elif number.kind == "down_rows":
        WIDTH: tl.constexpr = number.pieces[0].width
        words = tl.load(part + (rows // (32 // WIDTH)).to(tl.int64) * stride + index, inside, 0)
        found = to_float(words >> rows % (32 // WIDTH) * WIDTH & (1 << WIDTH) - 1, number.bias)
    else:
        origins = part + rows.to(tl.int64) * stride
        if block is not None:
            origins += columns // block[0] * block[1]
            index %= block[0] // number.every
        found = _read_bytes(origins, index, inside, number)
    return found


@triton.jit
def _read_bytes(origins, index, inside, number: tl.constexpr):
    """The number at `index` of the blocks, or rows, that begin at `origins`."""
    first = origins + number.pieces[0].start
    if number.kind == "float16":
        found = tl.load((first + 2 * index).to(tl.pointer_type(tl.float16)), inside, 0.0).to(tl.float32)
    elif number.kind == "int8":
        found = to_float(_byte(first + index, inside) ^ 128, 128)
    elif number.kind == "exponent":  # in two normal halves, since the power itself may be subnormal
        power = _byte(first + index, inside) - number.bias
        found = _power_of_two(power >> 1) * _power_of_two(power - (power >> 1))
    elif number.kind == "low_nibbles":
        found = to_float(_byte(first + index, inside) & 15, 0)
    elif number.kind == "high_nibbles":
        found = to_float(_byte(first + index, inside) >> 4, 0)
    elif number.kind == "six_scales" or number.kind == "six_offsets":
        SKIP: tl.constexpr = 4 if number.kind == "six_offsets" else 0  # bytes to B, and bits to C's high nibble
        own, shared = _byte(first + SKIP + index % 4, inside), _byte(first + 8 + index % 4, inside)
        found = to_float(tl.where(index < 4, own & 63, shared >> SKIP & 15 | own >> 6 << 4), 0)
    else:
        tl.static_assert(number.kind == "unsigned")
        total = 0
        for piece in tl.static_range(len(number.pieces) - 1, -1, -1):
            total <<= number.pieces[piece].width
            total |= _field(origins, index, inside, _constant(number.pieces[piece]))
        found = to_float(total, number.bias)
    return found


@triton.jit
def _field(origins, index, inside, bits: tl.constexpr):
    byte, shift = _place(index, bits.width, bits.run)
    return _byte(origins + bits.start + byte, inside) >> shift & (1 << bits.width) - 1


@triton.jit
def _byte(pointers, inside):
    return tl.load(pointers, inside, 0).to(tl.int32)


@triton.jit
def _power_of_two(power):
    return (power + 127 << 23).to(tl.float32, bitcast=True)
