"""A matrix of floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from .base import Entry, Format, Part, Shape

if TYPE_CHECKING:
    from torch import Tensor

FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class Plain(Format):
    keys = ("weight",)
    is_packed = False

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        return (Part("weight", shape, dtype, FLOAT_DTYPES),)

    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        return parts[0]

    def quantize(self, matrix: "Tensor") -> tuple["Tensor", ...]:
        return (matrix,)

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        return cls()

    def to_entry(self, plain: Sequence[str] = ()) -> None:
        return None


PLAIN = Plain()
