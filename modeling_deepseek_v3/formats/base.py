"""What a way to store a matrix must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from ..errors import UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
Entry = Mapping[str, Any]  # a `quantization_config`


class Part(NamedTuple):
    """One of the tensors that store a matrix."""

    key: str  # its name within the module
    shape: Shape
    dtype: str  # as it is held and written
    other_dtypes: tuple[str, ...] = ()  # which a file may have instead


@dataclass(frozen=True)
class Format(ABC):
    """A value: equal formats store a matrix alike. The first part has a row for each of the matrix's."""

    keys: ClassVar[tuple[str, ...]]  # of the parts
    is_packed: ClassVar[bool] = True  # the parts are not the values, so they can be neither cast nor trained
    by_name: ClassVar[dict[str, "Format"]] = {}

    def __post_init__(self) -> None:
        # A compiled graph can pass a string to a kernel, but no object.
        self.name: str
        object.__setattr__(self, "name", repr(self))
        self.by_name[self.name] = self

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), astuple(self)

    @abstractmethod
    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        """The tensors that store a matrix, in a model whose plain weights are `dtype`."""

    @abstractmethod
    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        """The matrix. A packed one is computed in FP32."""

    def quantize(self, matrix: "Tensor") -> tuple["Tensor", ...]:
        raise UnsupportedError(f"Weights can be read as {self}, but not converted to it")

    def shape_of(self, first_part: Shape) -> Shape:
        """That of the matrix."""
        return first_part

    @property
    def tile(self) -> tuple[int, int]:
        """A matrix can be cut at multiples of so many rows and columns."""
        return 1, 1

    def windows(self, *ranges: range) -> list[tuple[slice, ...]]:
        """Where these rows and columns lie in each part. They must begin a tile."""
        before, through = self.parts(tuple(r.start for r in ranges)), self.parts(tuple(r.stop for r in ranges))
        return [tuple(map(slice, first.shape, last.shape)) for first, last in zip(before, through, strict=True)]

    @classmethod
    @abstractmethod
    def from_entry(cls, entry: Entry) -> Self:
        """Refuses, by name, a setting that it cannot honour."""

    @abstractmethod
    def to_entry(self, plain: Sequence[str] = ()) -> dict[str, Any] | None:
        """The entry of a model whose projections have this format, but for the `plain` ones."""

    @staticmethod
    def exemptions(entry: Entry) -> Callable[[str], bool]:
        """Tells by a projection's name whether the entry leaves it plain."""
        return lambda module: False
