"""GGUF's types: each row is a run of blocks, which hold their own scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from .base import Format, Part, Shape
from .coding import E2M1, Bits, Coded, Coding, Number
from .scheme import Scheme

if TYPE_CHECKING:
    from torch import Tensor

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _codes(*pieces: Bits, bias: int = 0) -> Number:
    return Number("unsigned", pieces, bias=bias)


def _half(start: int, every: int) -> Number:
    return Number("float16", (Bits(16, start),), every=every)


def _small(code: Number, size: int, has_offset: bool = False, levels: Any = None) -> Coding:
    """32 columns after an FP16 scale, and perhaps an FP16 offset."""
    return Coding(code, (_half(0, 32),), levels, offsets=(_half(2, 32),) * has_offset, block=(32, size))


def _six_bit(code: Number, size: int) -> Coding:
    """256 columns after two FP16 factors, for eight scales and eight offsets."""
    scales = _half(0, 256), Number("six_scales", (Bits(6, 4),), every=32)
    offsets = _half(2, 256), Number("six_offsets", (Bits(6, 4),), every=32)
    return Coding(code, scales, offsets=offsets, subtracts_offsets=True, block=(256, size))


CODINGS = {
    "Q8_0": _small(Number("int8", (Bits(8, 2),)), 34),
    "Q4_0": _small(_codes(Bits(4, 2, 16), bias=8), 18),
    "Q4_1": _small(_codes(Bits(4, 4, 16)), 20, has_offset=True),
    "Q5_0": _small(_codes(Bits(4, 6, 16), Bits(1, 2), bias=16), 22),
    "Q5_1": _small(_codes(Bits(4, 8, 16), Bits(1, 4)), 24, has_offset=True),
    "IQ4_NL": _small(_codes(Bits(4, 2, 16)), 18, levels=_NONLINEAR),
    "MXFP4": Coding(
        _codes(Bits(4, 1, 16)),
        (Number("exponent", (Bits(8),), every=32, bias=128),),
        tuple(int(2 * level) for level in E2M1),
        block=(32, 17),
    ),
    "IQ4_XS": Coding(
        _codes(Bits(4, 8, 16)),
        (_half(0, 256), Number("unsigned", (Bits(4, 4), Bits(2, 2)), every=32, bias=32)),
        _NONLINEAR,
        block=(256, 136),
    ),
    "Q2_K": Coding(
        _codes(Bits(2, 16, 32)),
        (_half(80, 256), Number("low_nibbles", (Bits(8),), every=16)),
        offsets=(_half(82, 256), Number("high_nibbles", (Bits(8),), every=16)),
        subtracts_offsets=True,
        block=(256, 84),
    ),
    "Q3_K": Coding(
        _codes(Bits(2, 32, 32), Bits(1, 0, 32), bias=4),
        (_half(108, 256), Number("unsigned", (Bits(4, 96, 8), Bits(2, 104, 4)), every=16, bias=32)),
        block=(256, 110),
    ),
    "Q4_K": _six_bit(_codes(Bits(4, 16, 32)), 144),
    "Q5_K": _six_bit(_codes(Bits(4, 48, 32), Bits(1, 16, 32)), 176),
    "Q6_K": Coding(
        _codes(Bits(4, 0, 64), Bits(2, 128, 32), bias=32),
        (_half(208, 256), Number("int8", (Bits(8, 192),), every=16)),
        block=(256, 210),
    ),
}


@dataclass(frozen=True)
class GgufBlocks(Format):
    """Any quantized type, decoded by the `gguf` package. `gguf_format` gives the common ones a decoder of ours."""

    type: str
    block: tuple[int, int]  # columns and bytes

    is_savable = False

    def __str__(self) -> str:
        return self.type

    @property
    def tile(self) -> tuple[int, int]:
        return 1, self.block[0]

    @property
    def decodes_on_host(self) -> bool:
        return not isinstance(self, Coded)

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        return (Part("weight", (shape[0], shape[1] // self.block[0] * self.block[1]), "uint8"),)

    def shape_of(self, first_part: Shape) -> Shape:
        return first_part[0], first_part[1] // self.block[1] * self.block[0]

    def shown_shape(self, key: str, shape: Shape) -> Shape:
        return self.shape_of(shape)

    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        import gguf
        import torch

        blocks = parts[0].detach().cpu().contiguous().numpy()
        return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[self.type])).to(parts[0].device)


@dataclass(frozen=True)
class CodedGgufBlocks(Coded, GgufBlocks):
    @property
    def coding(self) -> Coding:
        return CODINGS[self.type]


@cache
def gguf_format(type: str) -> GgufBlocks:
    """That of a quantized type, by GGUF's name for it."""
    if (coding := CODINGS.get(type)) and coding.block:
        return CodedGgufBlocks(type, coding.block)
    import gguf

    return GgufBlocks(type, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]])


@cache
def is_decodable(type: str) -> bool:
    """The `gguf` package lists more types than it has decoders for."""
    import gguf
    import numpy

    try:
        gguf.dequantize(numpy.zeros((1, gguf_format(type).block[1]), numpy.uint8), gguf.GGMLQuantizationType[type])
    except NotImplementedError:
        return False
    return True


class GgufScheme(Scheme):
    """No config states these formats: the file names the type of each tensor."""

    is_savable = False

    def __init__(self, listed: Mapping[str, Format]) -> None:
        super().__init__()
        self.listed = listed

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.listed,)


@dataclass(frozen=True)
class SplitUpProjection(Format):
    """`kv_b_proj` as newer GGUF files hold it, whose halves cannot be joined while they are packed.

    `weight` has for each head the transpose of its key rows, and `value_weight` its value rows. Either may be plain.
    """

    key_format: Format
    value_format: Format
    key_width: int  # N
    value_width: int  # V
    rank: int  # R

    is_savable = False

    def __str__(self) -> str:
        return f"{self.key_format} for keys and {self.value_format} for values"

    @property
    def tile(self) -> tuple[int, int]:
        return self.key_width + self.value_width, self.rank

    @property
    def is_quantized(self) -> bool:
        return self.key_format.is_packed or self.value_format.is_packed

    @property
    def decodes_on_host(self) -> bool:
        return self.key_format.decodes_on_host or self.value_format.decodes_on_host

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        heads = shape[0] // self.tile[0]
        (keys,) = self.key_format.parts((heads * self.rank, self.key_width), dtype)
        (values,) = self.value_format.parts((heads * self.value_width, self.rank), dtype)
        return keys, values._replace(key="value_weight")

    def shape_of(self, first_part: Shape) -> Shape:
        return first_part[0] // self.rank * self.tile[0], self.rank

    def shown_shape(self, key: str, shape: Shape) -> Shape:
        return (self.key_format if key == "weight" else self.value_format).shown_shape(key, shape)

    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        import torch

        keys = self.key_format.values(parts[:1]).float().unflatten(0, (-1, self.rank)).mT
        values = self.value_format.values(parts[1:]).float().unflatten(0, (-1, self.value_width))
        return torch.cat([keys, values], 1).flatten(0, 1)
