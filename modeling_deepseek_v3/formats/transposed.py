"""AWQ and GPTQ at 4 bits, which store the transpose: a row of their tensors is an input, or a group of inputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .base import FLOAT_DTYPES, Format, Part, Shape
from .coding import unpack
from .plain import PLAIN
from .scheme import Entry, Scheme, Unreadable, matcher, names_in

if TYPE_CHECKING:
    from torch import Tensor

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word holds each of its eight outputs
_BIASES = ("_proj.bias", "_mqa.bias")  # some tools give every projection one, of zeros


@dataclass(frozen=True)
class _Transposed(Format):
    """value = (code - zero) × scale, with a zero and a scale for each output and group of inputs."""

    group: int = 128  # 0 for all inputs

    def __str__(self) -> str:
        return type(self).__name__.upper() + (f" in groups of {self.group}" if self.group else " by row")

    @property
    def tile(self) -> tuple[int, int]:
        return 8, self.group or 8

    def _group_parts(self, shape: Shape) -> tuple[Part, Part]:
        outputs, groups = shape[0], shape[1] // self.group if self.group else 1
        return Part("scales", (groups, outputs), "float16", FLOAT_DTYPES), Part(
            "qzeros", (groups, outputs // 8), "int32"
        )

    def _scaled(self, codes: "Tensor", scales: "Tensor", zeros: "Tensor", groups: "Tensor | None" = None) -> "Tensor":
        import torch

        if groups is None:
            groups = torch.arange(len(codes), device=codes.device) // (self.group or len(codes))
        return ((codes.float() - zeros[groups.long()]) * scales.float()[groups.long()]).T.contiguous()


def _nibbles(words: "Tensor") -> "Tensor":
    """(rows, words, 8), the lowest first."""
    import torch

    return unpack(words.contiguous().view(torch.uint8), 4).unflatten(1, (-1, 8))


@dataclass(frozen=True)
class Awq(_Transposed):
    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        return Part("qweight", (shape[1], shape[0] // 8), "int32"), *self._group_parts(shape)

    def shape_of(self, first_part: Shape) -> Shape:
        return first_part[1] * 8, first_part[0]

    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        codes, zeros = (_nibbles(words)[..., list(AWQ_PLACES)].flatten(1) for words in parts[::2])
        return self._scaled(codes, parts[1], zeros)

    def to_entry(self, plain: Sequence[str] = ()) -> dict[str, Any]:
        entry = {"quant_method": "awq", "bits": 4, "group_size": self.group or -1, "version": "gemm"}
        return entry | {"zero_point": True, "modules_to_not_convert": list(plain)}


@dataclass(frozen=True)
class Gptq(_Transposed):
    """A word holds eight inputs of one output. Zeros are packed along the outputs."""

    zero_bias: int = 1  # added to a stored zero, modulo 16
    has_groups: bool = True  # `g_idx` names each input's group

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        scales, zeros = self._group_parts(shape)
        groups = (Part("g_idx", (shape[1],), "int32", ("int64",), choices=scales.shape[0]),) * self.has_groups
        return Part("qweight", (shape[1] // 8, shape[0]), "int32"), scales, zeros, *groups

    def shape_of(self, first_part: Shape) -> Shape:
        return first_part[1], first_part[0] * 8

    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        codes, zeros = _nibbles(parts[0]).mT.flatten(0, 1), _nibbles(parts[2]).flatten(1)
        return self._scaled(codes, parts[1], (zeros + self.zero_bias) & 15, *parts[3:])


def _group_of(entry: Entry) -> int:
    group = entry.get("group_size", 128)
    if entry.get("bits", 4) != 4 or type(group) is not int or not (group == -1 or (group > 0 and group % 8 == 0)):
        raise Unreadable
    return max(group, 0)


class AwqScheme(Scheme):
    spare_endings = _BIASES

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        if str(entry.get("version") or entry.get("format") or "gemm").lower() != "gemm" or not entry.get(
            "zero_point", True
        ):
            raise Unreadable
        self.formats = (Awq(_group_of(entry)),)
        self._plain = names_in(entry, "modules_to_not_convert")
        # An item may be any part of a name. A whole name is part of no other, and needs no pattern.
        self._is_plain = matcher(self._plain, lambda item: None if _is_whole(item) else f".*{re.escape(item)}")

    def format_of(self, projection: str) -> Format:
        return PLAIN if self._is_plain(projection) else self.formats[0]

    def with_plain(self, projections: Sequence[str]) -> Entry:
        return {**(self.entry or {}), "modules_to_not_convert": [*self._plain, *self._still_packed(projections)]}


def _is_whole(item: str) -> bool:
    return item.startswith("model.layers.") and item.endswith(("_proj", "_mqa"))


class GptqScheme(Scheme):
    spare_endings = _BIASES

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        layout, self._rules = (
            entry.get("checkpoint_format") or entry.get("format") or "gptq",
            entry.get("dynamic") or {},
        )
        if layout not in ("gptq", "gptq_v2") or entry.get("lm_head") or not isinstance(self._rules, dict):
            raise Unreadable
        if any(not rule.startswith("-:") for rule in self._rules):  # the others give some modules settings of their own
            raise Unreadable
        self.formats = (Gptq(_group_of(entry), zero_bias=int(layout == "gptq")),)
        self._is_reordered = entry.get("desc_act") and entry.get("group_size") != -1
        self._is_plain = matcher(map(_skipped, self._rules), lambda item: None if _is_whole(item) else item)

    def format_of(self, projection: str) -> Format:
        return PLAIN if self._is_plain(projection) else self.formats[0]

    def variants(self, format: Format) -> tuple[Format, ...]:
        if isinstance(format, Gptq) and not self._is_reordered:  # `g_idx` then only counts, and some tools omit it
            return format, replace(format, has_groups=False)
        return (format,)

    def with_plain(self, projections: Sequence[str]) -> Entry:
        skipping: dict[str, object] = {f"-:{module}": {} for module in self._still_packed(projections)}
        return {**(self.entry or {}), "dynamic": skipping | self._rules}


def _skipped(rule: str) -> str:
    return rule.removeprefix("-:")
