"""Four-bit floats, two to a byte with the even column low."""

from dataclasses import dataclass

from .base import Part, Shape
from .coding import E2M1, Bits, Coded, Coding, Number

_CODE = Number("unsigned", (Bits(4),))


@dataclass(frozen=True)
class _Fp4(Coded):
    def shape_of(self, first_part: Shape) -> Shape:
        return first_part[0], 2 * first_part[1]


@dataclass(frozen=True)
class Nvfp4(_Fp4):
    """An e4m3 scale for every 16 columns, and an FP32 one for the matrix. compressed-tensors divides by that."""

    is_modelopt: bool = False  # which multiplies, and has other names
    unused: tuple[Part, ...] = ()  # kept only to be saved again

    tile = (1, 16)

    def __str__(self) -> str:
        return "NVFP4"

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        rows, columns = shape
        codes, whole = ("weight", "weight_scale_2") if self.is_modelopt else ("weight_packed", "weight_global_scale")
        return (
            Part(codes, (rows, columns // 2), "uint8"),
            Part("weight_scale", (rows, columns // 16), "float8_e4m3fn"),
            Part(whole, (1,), "float32", is_whole=True),
            *self.unused,
        )

    @property
    def coding(self) -> Coding:
        scale, whole = Number("stored", part=1, every=16), Number("stored", part=2, every=0)
        return Coding(_CODE, (scale, whole), E2M1) if self.is_modelopt else Coding(_CODE, (scale,), E2M1, divisor=whole)


@dataclass(frozen=True)
class Mxfp4(_Fp4):
    """A power of two for every 32 columns."""

    tile = (1, 32)

    def __str__(self) -> str:
        return "MXFP4"

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        rows, columns = shape
        return Part("weight_packed", (rows, columns // 2), "uint8"), Part(
            "weight_scale", (rows, columns // 32), "uint8"
        )

    @property
    def coding(self) -> Coding:
        return Coding(_CODE, (Number("exponent", (Bits(8),), part=1, every=32, bias=127),), E2M1)
