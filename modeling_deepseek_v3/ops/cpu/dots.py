"""Products of bytes, four to a lane, in each processor's instructions."""

from collections.abc import Sequence

from llvmlite import ir

from .language import I8, I16, I32, Value, call, constant, where
from .target import HAS_VNNI, IS_ARM, LANES, VECTOR_BYTES

PER_LANE = 4
WORDS, BYTES = ir.VectorType(I32, LANES), ir.VectorType(I8, VECTOR_BYTES)

_BYTE_PAIRS, _WORD_PAIRS, _LOOK_UP = {
    4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd", "ssse3.pshuf.b.128"),
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx2.pshuf.b"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.pshuf.b.512"),
}[LANES]


def needs_sign(largest: int) -> bool:
    """Whether codes from 0 to `largest` must be made signed. Only VNNI multiplies all unsigned bytes exactly."""
    return largest > 127 and not HAS_VNNI


def add_dots(total: Value, codes: Value, activations: Value, is_signed: bool) -> Value:
    """total + the products of a lane's four bytes. Activations are signed, and never -128."""
    if IS_ARM:
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, total, codes, activations)
    if HAS_VNNI:
        return call(
            f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, codes.view(I32, LANES), activations.view(I32, LANES)
        )
    if is_signed:
        codes, activations = (where(codes < 0, 0 - factor, factor) for factor in (codes, activations))
    pairs = call(f"llvm.x86.{_BYTE_PAIRS}", ir.VectorType(I16, 2 * LANES), codes, activations)
    return total + call(f"llvm.x86.{_WORD_PAIRS}", WORDS, pairs, constant(I16, [1] * 2 * LANES))


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """Entries of a table of 16."""
    name = "aarch64.neon.tbl1.v16i8" if IS_ARM else f"x86.{_LOOK_UP}"
    return call(f"llvm.{name}", BYTES, constant(I8, list(table) * (LANES // 4)), indices)
