"""The ways to store a matrix, one to a file. They import PyTorch only to compute."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Self

from ..errors import UnsupportedError
from .base import Entry, Format, Part
from .fp8 import BlockFp8
from .plain import FLOAT_DTYPES, PLAIN

__all__ = ["FLOAT_DTYPES", "METHODS", "PLAIN", "BlockFp8", "Format", "Part", "Scheme"]

# By the `quant_method` of a config. Each is also how files are read whose config does not admit to it.
METHODS: dict[str, Format] = {
    "fp8": BlockFp8(),
}


class Scheme:
    """The format of each projection, as a `quantization_config` states it."""

    def __init__(self, format: Format = PLAIN, entry: Entry | None = None) -> None:
        self.format, self.entry = format, entry or format.to_entry()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.format, self.entry)

    @classmethod
    def read(cls, entry: Entry | None) -> Self | None:
        """None for a method that is not ours."""
        if not entry:
            return cls()
        known = next((format for method, format in METHODS.items() if method == entry.get("quant_method")), None)
        return cls(known.from_entry(entry), entry) if known else None

    @classmethod
    def require(cls, entry: Entry | None) -> Self:
        if (scheme := cls.read(entry)) is None:
            method = entry and entry.get("quant_method")
            raise UnsupportedError(f"The weights are quantized with {method}, and not with {' or '.join(METHODS)}")
        return scheme

    @classmethod
    def describing(cls, formats: Mapping[str, Format], stated: "Scheme") -> "Scheme":
        """One that is true of projections in these formats: `stated`, if it is. Other readers trust it blindly."""
        packed = {format for format in formats.values() if format.is_packed}
        if len(packed) > 1:
            raise UnsupportedError(f"No config can describe a mixture of {' and '.join(sorted(map(str, packed)))}")
        if not packed:
            return cls()
        if all(stated.format_of(module) == format for module, format in formats.items()):
            return stated
        format = packed.pop()
        return cls(format, format.to_entry([module for module, own in formats.items() if own != format]))

    @cached_property
    def _is_exempt(self) -> Callable[[str], bool]:
        return self.format.exemptions(self.entry or {})

    def format_of(self, projection: str) -> Format:
        return PLAIN if self._is_exempt(projection) else self.format
