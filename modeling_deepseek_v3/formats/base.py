"""What a way to store a matrix must answer, and what a config's statement of it must."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..errors import UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")


class Part(NamedTuple):
    """One of the tensors that store a matrix."""

    key: str  # its name within the module
    shape: Shape
    dtype: str  # as it is written
    other_dtypes: tuple[str, ...] = ()  # which a file may have instead
    is_whole: bool = False  # it is about the whole matrix, and not about some rows and columns
    choices: int | None = None  # it holds indices, each below this

    def admits(self, values: "Tensor") -> bool:
        """Kernels read by an index without checking it."""
        if self.choices is None or values.is_meta:
            return True
        least, most = values.aminmax()
        return least.item() >= 0 and most.item() < self.choices


@dataclass(frozen=True)
class Format(ABC):
    """A value: equal formats store a matrix alike. The first part holds the floats, or the codes."""

    is_packed: ClassVar[bool] = True  # the parts are not the values, so they can be neither cast nor trained
    is_savable: ClassVar[bool] = True  # else no safetensors reader knows it, and it is saved as plain floats
    widens_scales: ClassVar[bool] = False  # the other parts are held in their declared dtype, whatever the file's
    by_name: ClassVar[dict[str, "Format"]] = {}

    def __post_init__(self) -> None:
        self.keys: tuple[str, ...]
        self.name: str  # a compiled graph can pass a string to a kernel, but no object
        vars(self).update(keys=tuple(part.key for part in self.parts(self.tile)), name=repr(self))
        self.by_name[self.name] = self

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __str__(self) -> str:
        """A short name, for messages."""
        return type(self).__name__

    @abstractmethod
    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        """The tensors that store a matrix, in a model whose plain weights are `dtype`."""

    @abstractmethod
    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        """The matrix. A packed one is computed in FP32."""

    def quantize(self, matrix: "Tensor") -> tuple["Tensor", ...]:
        raise UnsupportedError(f"Weights can be read as {self}, but not converted to it")

    def to_entry(self, plain: Sequence[str] = ()) -> dict[str, Any] | None:
        """The `quantization_config` of a model whose projections have this format, but for the `plain` ones."""
        raise UnsupportedError(f"No quantization_config is known for weights in {self}")

    def shape_of(self, first_part: Shape) -> Shape:
        """That of the matrix."""
        return first_part

    def shown_shape(self, key: str, shape: Shape) -> Shape:
        """That of a part, as its file lists it."""
        return shape

    @property
    def tile(self) -> tuple[int, int]:
        """A matrix can be cut at multiples of so many rows and columns."""
        return 1, 1

    @property
    def is_quantized(self) -> bool:
        """A packed format that is not only arranges floats in another way, so nothing is gained by keeping it."""
        return self.is_packed

    @property
    def decodes_on_host(self) -> bool:
        """`values` leaves PyTorch, so a step that calls it cannot be captured."""
        return False

    def fits(self, shape: Shape) -> bool:
        """Whether a matrix of this shape can be stored."""
        return all(length % unit == 0 for length, unit in zip(shape, self.tile, strict=False))

    def windows(self, *ranges: range) -> list[tuple[Any, ...]]:
        """Where these rows and columns lie in each part. They must begin a tile."""
        before, through = self.parts(tuple(r.start for r in ranges)), self.parts(tuple(r.stop for r in ranges))
        return [
            (...,) if last.is_whole else tuple(map(_span, first.shape, last.shape))
            for first, last in zip(before, through, strict=True)
        ]


def _span(start: int, stop: int) -> slice:
    """An axis that does not grow with the matrix is taken whole."""
    return slice(start, stop) if start < stop else slice(0, stop)
