"""A byte for each value, FP8 or INT8, times one scale for each row or one for all."""

from dataclasses import dataclass

from .base import FLOAT_DTYPES, Part, Shape
from .coding import Coded, Coding, Number


@dataclass(frozen=True)
class ScaledBytes(Coded):
    dtype: str = "float8_e4m3fn"  # or "int8"
    by_row: bool = True
    unused: tuple[Part, ...] = ()  # kept only to be saved again

    def __str__(self) -> str:
        return f"{'INT8' if self.dtype == 'int8' else 'FP8'} by {'row' if self.by_row else 'tensor'}"

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        scale = Part("weight_scale", (shape[0], 1) if self.by_row else (1,), dtype, FLOAT_DTYPES, not self.by_row)
        return Part("weight", shape, self.dtype), scale, *self.unused

    @property
    def coding(self) -> Coding:
        return Coding(Number("stored"), (Number("stored", part=1, every=0),))
