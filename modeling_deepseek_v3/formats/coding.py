"""Formats whose rows are runs of small numbers. Each only says where its numbers lie, and all decoders read that.

    value = (level(code) - zero) × scales ÷ divisor + offsets

The scales are multiplied from the first, and the offsets likewise.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import TYPE_CHECKING, Literal, NamedTuple

from .base import Format

if TYPE_CHECKING:
    from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Bits(NamedTuple):
    """Fields of `width` bits, from byte `start` of a row or block.

    The bytes go in runs: a run gives the lowest field of each of its bytes, then the next of each, and so on.
    """

    width: int
    start: int = 0
    run: int = 1


class Number(NamedTuple):
    """One for `every` so many columns of a row; 0 for the whole row. A part of one element serves all rows too."""

    kind: Literal[
        "unsigned",  # its pieces, the lowest bits first, less `bias`
        "int8",
        "float16",
        "stored",  # an element of the part, in whatever dtype that has
        "exponent",  # 2 to the power of a byte less `bias`
        "low_nibbles",  # of successive bytes
        "high_nibbles",
        "six_scales",  # of the bytes A[4], B[4], C[4]: A & 63, then (C & 15) + 16 (A >> 6)
        "six_offsets",  # B & 63, then (C >> 4) + 16 (B >> 6)
        "down_rows",  # as "unsigned", but the fields of an int32 belong to successive rows
    ]
    pieces: tuple[Bits, ...] = ()
    part: int = 0
    every: int = 1
    bias: int = 0


class Coding(NamedTuple):
    code: Number
    scales: tuple[Number, ...]
    levels: tuple[float, ...] | None = None  # what the 16 codes stand for, if not for themselves
    zero: Number | None = None
    divisor: Number | None = None
    offsets: tuple[Number, ...] = ()
    subtracts_offsets: bool = False
    block: tuple[int, int] | None = None  # columns and bytes, where all numbers lie together in blocks of one part
    groups: int | None = None  # a part that names each column's scale and zero, if they are not in order


@dataclass(frozen=True)
class Coded(Format):
    @property
    @abstractmethod
    def coding(self) -> Coding: ...

    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        coding, (rows, columns) = self.coding, self.shape_of(parts[0].shape)

        def spread(number: Number) -> "Tensor":
            found = _read(number, parts, coding.block, rows)
            if number.every <= 1:
                return found
            if coding.groups is not None:
                return found[:, parts[coding.groups].long()]
            return found.repeat_interleave(number.every, 1)[:, :columns]

        codes = spread(coding.code)
        values = codes if coding.levels is None else codes.new_tensor(coding.levels)[codes.long()]
        scale = reduce(mul, map(spread, coding.scales))
        if coding.zero:
            values = values - spread(coding.zero)
        values = values * (scale / spread(coding.divisor) if coding.divisor else scale)
        if not coding.offsets:
            return values
        offset = reduce(mul, map(spread, coding.offsets))
        return values - offset if coding.subtracts_offsets else values + offset


def unpack(data: "Tensor", width: int, run: int = 1) -> "Tensor":
    """The fields of the bytes along the last axis."""
    import torch

    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (2**width - 1) for shift in range(0, 8, width)], -2).flatten(-3)


def _read(number: Number, parts: Sequence["Tensor"], block: tuple[int, int] | None, rows: int) -> "Tensor":
    """(rows or 1, numbers in a row), in FP32."""
    import torch

    part = parts[number.part]
    if number.kind == "stored":
        return part.float().reshape(len(part) if part.ndim else 1, -1)
    data = part.contiguous().view(torch.uint8)
    if number.kind == "down_rows":
        fields = unpack(data.unflatten(1, (-1, 4)), number.pieces[0].width)
        return fields.transpose(1, 2).flatten(0, 1)[:rows].float() - number.bias
    data = data.unflatten(1, (-1, block[1] if block else data.shape[1]))

    def bytes_of(bits: Bits) -> "Tensor":
        return data[..., bits.start :][..., : block[0] // number.every * bits.width // 8] if block else data

    first = bytes_of(number.pieces[0])
    match number.kind:
        case "int8" | "float16":
            return first.contiguous().view(getattr(torch, number.kind)).flatten(1).float()
        case "exponent":
            return (first.flatten(1).double() - number.bias).exp2().float()
        case "low_nibbles" | "high_nibbles":
            return (first & 15 if number.kind == "low_nibbles" else first >> 4).flatten(1).float()
        case "six_scales" | "six_offsets":
            a, b, c = data[..., number.pieces[0].start :][..., :12].split(4, -1)
            low, rest = (a, c & 15) if number.kind == "six_scales" else (b, c >> 4)
            return torch.cat([low & 63, rest | low >> 6 << 4], -1).flatten(1).float()
    total = torch.zeros((), device=data.device)
    for bits in reversed(number.pieces):
        total = total * 2**bits.width + unpack(bytes_of(bits), bits.width, bits.run).flatten(1)
    return total - number.bias
