"""What a `quantization_config` says about each projection."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from ..errors import require
from .base import Format
from .plain import PLAIN

Entry = Mapping[str, Any]  # a `quantization_config`


class Unreadable(Exception):
    """The entry asks for something that only its own library can run."""


class Scheme:
    """This one leaves all plain. Each `quant_method` has a subclass, which refuses an entry that it cannot honour."""

    formats: tuple[Format, ...] = ()  # all that it names
    listed: Mapping[str, Format] = {}  # by module, if the files name the formats; not only a projection's
    is_savable = True  # else the dtypes of the files mean nothing to a published checkpoint
    packs_any_linear = False  # not only projections, but also those of `is_other_linear`
    spare_endings: tuple[str, ...] = ()  # of the names of tensors that its tools may store, and that nothing here uses
    # Which weights it converts if it is asked of a checkpoint of its own method. Only with "all" do its settings win.
    converts: Literal["none", "plain", "all"] = "none"

    def __init__(self, entry: Entry | None = None) -> None:
        self.entry = entry

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.entry,)

    def format_of(self, projection: str) -> Format:
        return PLAIN

    def variants(self, format: Format) -> tuple[Format, ...]:
        """What files may hold where the entry says `format`, the one with the most parts first."""
        return (format,)

    def with_plain(self, projections: Sequence[str]) -> Entry | None:
        """The entry, changed to leave all these plain."""
        return self.entry

    def _still_packed(self, projections: Sequence[str]) -> list[str]:
        return [projection for projection in projections if self.format_of(projection).is_packed]


def is_other_linear(module: str) -> bool:
    """The head, and the two matrices of an MTP layer that are linear layers but no projections."""
    return module.endswith(("lm_head", ".shared_head.head", ".eh_proj"))


def names_in(entry: Entry, *fields: str) -> list[str]:
    """The list of modules under the first of these fields that is set."""
    field = next(filter(entry.get, fields), fields[0])
    listed = entry.get(field) or []
    is_list = isinstance(listed, list | tuple) and all(isinstance(item, str) for item in listed)
    require(is_list, f"quantization_config.{field}", listed, "a list of names")
    return list(listed)


def matcher(listed: Iterable[str], pattern_of: Callable[[str], str | None]) -> Callable[[str], bool]:
    """Whether a module is among these names and patterns. There may be V3's 45,000 names, so those are looked up."""
    sources = {item: pattern_of(item) for item in listed}
    patterns = []
    for item, source in sources.items():
        try:
            patterns += [re.compile(source)] if source else []
        except re.error:
            require(False, "an item of quantization_config", item, "a valid pattern")
    return lambda module: module in sources or any(pattern.match(module) for pattern in patterns)
