"""A matrix of floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .base import FLOAT_DTYPES, Format, Part, Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Plain(Format):
    is_packed = False

    def __str__(self) -> str:
        return "plain floats"

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        return (Part("weight", shape, dtype, FLOAT_DTYPES),)

    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        return parts[0]

    def quantize(self, matrix: "Tensor") -> tuple["Tensor", ...]:
        return (matrix,)

    def to_entry(self, plain: Sequence[str] = ()) -> None:
        return None


PLAIN = Plain()
