"""Bytes and table entries to lanes. All but the look-ups are patterns that are known while compiling."""

from collections.abc import Sequence

import numpy as np
import torch
from llvmlite import ir

from .language import F32, I8, I16, I32, Value, builder, call, constant, shuffle, where
from .target import LANES, VECTOR_BYTES
from .vectors import VECTOR, load_bits


class Bytes:
    """So many bytes of memory, none beyond which is read. Loads are remembered, so use it in straight-line code.

    If only some are `present`, the others are zeros.
    """

    def __init__(self, address: Value, length: int, present: Value | None = None) -> None:
        self.address, self._length, self._present = address, length, present
        self._loaded: dict[tuple[int, int], Value] = {}

    def pick(self, starts: Sequence[int], size: int) -> Value:
        """A vector of the integers of `size` bytes that lie at these offsets."""
        wanted = [start + byte for start in starts for byte in range(size)]
        window = min(VECTOR_BYTES, 1 << (max(wanted) - min(wanted)).bit_length(), 1 << self._length.bit_length() - 1)
        missing, picked = set(wanted), None
        # Loads that straddle cache lines slow a stream from memory, so picks from such spans share theirs.
        grid = window if self._length % 16 and max(wanted) - min(wanted) >= window else 1
        while missing:
            first = min(min(missing) // grid * grid, self._length - window)
            found = {byte for byte in missing if byte < first + window}
            loaded = self._load(first, window)
            moved = shuffle(loaded, loaded, (byte - first if byte in found else 0 for byte in wanted))
            blend = (lane + len(wanted) * (byte in found) for lane, byte in enumerate(wanted))
            picked = moved if picked is None else shuffle(picked, moved, blend)
            missing -= found
        assert picked is not None
        return picked.view(ir.IntType(8 * size), len(starts))

    def _load(self, first: int, count: int) -> Value:
        if (first, count) not in self._loaded:
            present = None if self._present is None else self._present - first
            self._loaded[first, count] = load_bits(torch.uint8, self.address + first, present, count)
        return self._loaded[first, count]


def shift_right(vector: Value, distances: Sequence[int]) -> Value:
    """Each lane by its own distance, which may be negative. Too few distances repeat. Any bits may move in."""
    element, distances = vector.llvm.type.element, list(distances) * (len(vector) // len(distances))
    if element == I8 and distances == [distance for distance in distances[::4] for _ in range(4)]:
        words = vector.view(I32, len(vector) // 4)  # x86 shifts no bytes
        return shift_right(words, distances[::4]).view(I8, len(vector))
    if max(distances) > 0:
        vector = vector >> constant(element, [max(distance, 0) for distance in distances])
    if min(distances) < 0:
        vector = vector << constant(element, [max(-distance, 0) for distance in distances])
    return vector


def merge_bits(low: Value, high: Value, count: int) -> Value:
    """So many low bits of each lane from one vector, and the others from another."""
    kind = low.llvm.type
    mask = constant(kind.element, [2**count - 1] * kind.count)
    if kind.count * kind.element.width != 512 or LANES < 16:
        return (low & mask) | (high & (mask ^ -1))
    operands = [vector.view(I32, LANES) for vector in (mask, low, high)]  # LLVM would make two instructions of it
    merged = call("llvm.x86.avx512.pternlog.d.512", operands[0].llvm.type, *operands, Value(I32(0xCA)))
    return merged.view(kind.element, kind.count)


def joined(vectors: list[Value]) -> Value:
    """End to end."""
    while len(vectors) > 1:
        vectors = [shuffle(a, b, range(2 * len(a))) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def padded(vector: Value) -> Value:
    """FP32 lanes, with zeros after them up to a whole vector."""
    count = len(vector)
    return shuffle(vector, constant(F32, [0] * count), (min(lane, count) for lane in range(max(count, LANES))))


def look_up(table: Sequence[float], indices: Value) -> Value:
    """FP32 entries of a table of 2, 4, 8 or 16. The bits of an index beyond those do not count."""
    entries = list(table) * (16 // len(table))
    if LANES == 16:
        return call("llvm.x86.avx512.permvar.sf.512", VECTOR, constant(F32, entries), indices)
    if LANES == 8:
        low, high = (call("llvm.x86.avx2.permps", VECTOR, constant(F32, entries[at:][:8]), indices) for at in (0, 8))
        return where(indices << 28 < 0, high, low)
    code, found, indices = builder.get(), VECTOR(ir.Undefined), indices & 15
    for lane in range(LANES):
        entry = code.extract_element(constant(F32, entries).llvm, indices.lane(lane).llvm)
        found = code.insert_element(found, entry, I32(lane))
    return Value(found)


def look_up_pairs(table: Sequence[float], indices: Value) -> Value:
    """The same for 16-bit indices into up to 64 BF16 values."""
    entries, kind = np.array(list(table) * (64 // len(table)), "<f4").view("<i2")[1::2].tolist(), indices.llvm.type
    low, high = constant(I16, entries[:32]), constant(I16, entries[32:])
    if len(table) <= 32:
        return call("llvm.x86.avx512.permvar.hi.512", kind, low, indices).view(F32, LANES)
    return call("llvm.x86.avx512.vpermi2var.hi.512", kind, low, indices, high).view(F32, LANES)
