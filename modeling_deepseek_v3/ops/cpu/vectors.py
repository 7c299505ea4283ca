"""Vector arithmetic, and loading and storing each float format. Only the BF16 pairs are particular to a processor."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import add
from typing import Any

import numpy as np
import torch
from llvmlite import ir

from .language import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Integer,
    Value,
    Variable,
    broadcast,
    builder,
    call,
    constant,
    loop,
    maximum,
    minimum,
    pointer,
    read,
    shuffle,
    where,
    write,
)
from .target import LANES, VECTOR_BYTES

FP8 = torch.float8_e4m3fn
# `load` gives an e4m3 code as its value divided by this, which the block's scale makes up for.
FP8_GAIN = 256.0
LOG2_E = math.log2(math.e)
VECTOR = ir.VectorType(F32, LANES)

_BITS = {1: I8, 2: I16, 4: I32}


# The low and the high byte of each positive code's value as BF16.
_E4M3_VALUES = [(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)] + [math.nan]
_BF16_BYTES = np.array(_E4M3_VALUES, "<f4").view(np.int8).reshape(128, 4).T[2:].tolist()


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat()


def filled(number: float) -> Value:
    return constant(F32, [number] * LANES)


def strips(length: Integer, lanes: int = LANES) -> Iterator[tuple[Value, Value | None]]:
    """Walk an axis a vector at a time. Gives each offset with None, and a partial last one with its lane count."""
    whole = length // lanes * lanes
    for offset in loop(0, whole, lanes):
        yield offset, None
    if not isinstance(length, int) or whole < length:
        for offset in loop(whole, length, lanes):
            yield offset, length - offset


def load_bits(dtype: torch.dtype, address: Value, count: Value | None = None, lanes: int = LANES) -> Value:
    """Lanes past `count` are zero, and their memory is not touched."""
    kind = ir.VectorType(_BITS[dtype.itemsize], lanes)
    if count is None:
        return read(address, kind)
    name = f"llvm.masked.load.v{lanes}{kind.element}.p0"
    return call(name, kind, pointer(address, kind), Value(I32(1)), _first(count, lanes), Value(kind(None)))


def store_bits(address: Value, bits: Value, count: Value | None = None) -> None:
    if count is None:
        write(address, bits)
        return
    kind = bits.llvm.type
    name = f"llvm.masked.store.v{kind.count}{kind.element}.p0"
    call(name, ir.VoidType(), bits, pointer(address, kind), Value(I32(1)), _first(count, kind.count))


def load(dtype: torch.dtype, address: Value, count: Value | None = None, lanes: int = LANES) -> Value:
    return widen(dtype, load_bits(dtype, address, count, lanes))


def load_scalar(dtype: torch.dtype, address: Value) -> Value:
    return widen(dtype, read(address, _BITS[dtype.itemsize]))


def store(dtype: torch.dtype, address: Value, value: Value, count: Value | None = None) -> None:
    store_bits(address, narrow(dtype, value), count)


def copy(source_dtype: torch.dtype, source: Value, target_dtype: torch.dtype, target: Value, length: Integer) -> None:
    for offset, count in strips(length):
        bits = load_bits(source_dtype, source + offset * source_dtype.itemsize, count)
        if source_dtype != target_dtype:
            bits = narrow(target_dtype, widen(source_dtype, bits))
        store_bits(target + offset * target_dtype.itemsize, bits, count)


def clear(address: Value, words: Integer) -> None:
    for offset, count in strips(words):
        store(torch.float32, address + offset * 4, filled(0), count)


def widen(dtype: torch.dtype, bits: Value) -> Value:
    if dtype == FP8:  # with the sign moved up and the rest moved to meet it, e4m3 is FP16, subnormals included
        bits = bits.cast("sext", I16) << 7
        # Bit 14, the exponent's highest, is a copy of the sign. This clears it, but for the carry that only NaN makes.
        bits = bits ^ ((bits + 0x80) & 0x4000)
    if dtype in (FP8, torch.float16):
        return bits.view(F16).cast("fpext", F32)
    return (bits.cast("zext", I32) << 16 if dtype == torch.bfloat16 else bits).view(F32)


def narrow(dtype: torch.dtype, value: Value) -> Value:
    """The bits of the nearest value of `dtype`, ties to even, as PyTorch rounds."""
    if dtype == torch.float16:
        return value.cast("fptrunc", F16).view(I16)
    bits = value.view(I32)
    if dtype == torch.bfloat16:
        return where(value.equals(value), _round_off(bits, 16), 0x7FC0).cast("trunc", I16)
    if dtype == FP8:
        size = (bits & 0x7FFFFFFF).view(F32)
        normal = _round_off(size.view(I32), 20) - (120 << 3)  # the exponent's bias goes from 127 to 7
        subnormal = (size + 2.0**14).view(I32) & 0xF  # the sum's last bit is worth 2⁻⁹, as e4m3's is
        code = where(value.equals(value), where(size < 2.0**-6, subnormal, normal), 0x7F)
        return (code | ((bits >> 24) & 0x80)).cast("trunc", I8)
    return bits


def fma(a: Value, b: Value, c: Value) -> Value:
    return call(f"llvm.fma.v{LANES}f32", VECTOR, a, b, c)


def spread(scalar: Value) -> Value:
    return broadcast(scalar, LANES)


def multiply_add(operand: torch.dtype, a: Value, b: Value, total: Value) -> Value:
    """total + a × b, where a lane holds one FP32 value or two BF16 ones."""
    if operand == torch.float32:
        return fma(a, b, total)
    a, b = (pairs.view(_BF16, 2 * LANES) for pairs in (a, b))
    return call("llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, a, b)


def to_pairs(first: Value, second: Value, interleave: bool = False) -> Value:
    """Two FP32 vectors rounded to BF16: end to end, or with a lane of each in every pair."""
    halves = call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_BF16, 2 * LANES), second, first)
    halves = halves.view(I16)
    if interleave:
        halves = shuffle(halves, halves, (lane + side * LANES for lane in range(LANES) for side in (0, 1)))
    return halves.view(F32, LANES)


def fp8_to_pairs(address: Value) -> list[Value]:
    """64 e4m3 codes as two vectors of BF16, exactly, by looking up each result's two bytes."""
    # Bytes interleave cheaply only within 16-byte lanes. This order of the codes makes up for that.
    words = load_bits(FP8, address, lanes=64).view(I64, 8)
    codes = shuffle(words, words, [0, 4, 1, 5, 2, 6, 3, 7]).view(I8, 64)
    low, high = (
        call(
            "llvm.x86.avx512.vpermi2var.qi.512",
            codes.llvm.type,
            constant(I8, table[:64]),
            codes,
            constant(I8, table[64:]),
        )
        for table in _BF16_BYTES
    )
    return [half.view(F32, LANES) for half in _interleave(low, high | (codes & -0x80))]


def fp8_to_floats(address: Value) -> list[Value]:
    """32 e4m3 codes as `load` gives them, in fewer of AVX2's instructions: FP16's bits are 128 × a sum of two bytes."""
    codes, factors = load_bits(FP8, address, lanes=32), constant(I8, [0x80] * 32)
    low, high = (
        split(widen(torch.float16, call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), factors, pairs)))
        for pairs in _interleave(codes, (codes + 1) & -0x80)  # the sign again, which only NaN turns over
    )
    return [low[0], high[0], low[1], high[1]]


def _interleave(first: Value, second: Value) -> list[Value]:
    """The lower halves of each 16 bytes, and then the upper halves."""
    count = len(first)
    places = [lane + index + side for lane in range(0, count, 16) for index in range(8) for side in (0, count)]
    return [shuffle(first, second, (place + half for place in places)) for half in (0, 8)]


def split(wide: Value) -> list[Value]:
    return [shuffle(wide, wide, range(first, first + LANES)) for first in range(0, len(wide), LANES)]


def totals(vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = add) -> Value:
    """Lane i is the sum of vector i. Each sum is made in the same order however many vectors there are."""
    level, width = list(vectors), LANES
    while width > 1:
        merging = len(level) > 1
        lanes = len(level[0]) * (2 if merging else 1)
        lower = [lane for lane in range(lanes) if lane % width < width // 2]
        upper = [lane + width // 2 for lane in lower]
        pairs = zip(level[::2], level[1::2] if merging else level, strict=True)
        level, width = [combine(shuffle(a, b, lower), shuffle(a, b, upper)) for a, b in pairs], width // 2
    while len(level) > 1:
        level = [shuffle(a, b, range(2 * len(a))) for a, b in zip(level[::2], level[1::2], strict=True)]
    return level[0]


def total(vector: Value) -> Value:
    return totals([vector]).lane(0)


def exp2(x: Value) -> Value:
    """To FP32 precision; exactly 0 from -127 down."""
    rounder = 1.5 * 2**23 + 127  # adding it leaves the biased exponent of the nearest power of two in the last bits
    x = minimum(maximum(x, -127.0), 127.0)
    shifted = x + rounder
    fraction = x - (shifted - rounder)
    series = filled(math.log(2) ** 6 / math.factorial(6))
    for power in reversed(range(6)):
        series = fma(series, fraction, filled(math.log(2) ** power / math.factorial(power)))
    return series * (shifted.view(I32) << 23).view(F32)


def outer_sums(
    operand: torch.dtype, sums: list[list[Variable]], steps: Integer, words: Value, word_strides: tuple[int, int],
    lines: Value, stride: int,
) -> None:  # fmt: skip
    """sums[row] += Σ words[row, step] × lines[step], where a line is as many vectors as a row of sums"""
    for step in loop(0, steps):
        line = [read(lines + step * stride + index * VECTOR_BYTES, VECTOR) for index in range(len(sums[0]))]
        for row, own in enumerate(sums):
            word = spread(read(words + row * word_strides[0] + step * word_strides[1], F32))
            for vector, running in zip(line, own, strict=True):
                running.set(multiply_add(operand, vector, word, running))


def outer_tile(
    operand: torch.dtype, corner: Value, stride: Integer, size: tuple[int, int], adds: bool, *terms: Any
) -> None:
    """`outer_sums` of these `terms`, written or added to a tile in memory of so many rows and vectors."""
    cells = [[corner + row * stride + index * VECTOR_BYTES for index in range(size[1])] for row in range(size[0])]
    sums = [[Variable(read(cell, VECTOR) if adds else filled(0)) for cell in line] for line in cells]
    outer_sums(operand, sums, *terms)
    for line, results in zip(cells, sums, strict=True):
        for cell, result in zip(line, results, strict=True):
            write(cell, result)


def dot(dtype: torch.dtype, a: Value, other_dtype: torch.dtype, b: Value, length: Integer) -> Value:
    running = Variable(filled(0))
    for offset, count in strips(length):
        left = load(dtype, a + offset * dtype.itemsize, count)
        running.set(fma(left, load(other_dtype, b + offset * other_dtype.itemsize, count), running))
    return total(running)


def gather(address: Value, stride: int) -> Value:
    """FP32 values that lie `stride` bytes apart."""
    vector = VECTOR(ir.Undefined)
    for lane in range(LANES):
        vector = builder.get().insert_element(vector, read(address + lane * stride, F32).llvm, I32(lane))
    return Value(vector)


def prefetch(address: Value, keep: bool) -> None:
    """Into the second-level cache to `keep`. Otherwise non-temporally, so that a stream does not flush the caches."""
    for_reading, locality, as_data = (Value(I32(flag)) for flag in (0, 2 if keep else 0, 1))
    call("llvm.prefetch.p0", ir.VoidType(), pointer(address, I8), for_reading, locality, as_data)


def _round_off(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def _first(count: Value, lanes: int) -> Value:
    if LANES < 16:
        return constant(I32, range(lanes)) < count.cast("trunc", I32)
    return constant(I8, range(lanes)) < minimum(maximum(count, 0), lanes).cast("trunc", I8)
