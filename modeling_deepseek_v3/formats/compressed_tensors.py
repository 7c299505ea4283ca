"""The configs of the compressed-tensors library. Activations stay exact, whatever a config says of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..errors import require
from .base import FLOAT_DTYPES, Format, Part
from .channels import ScaledBytes
from .fp4 import Mxfp4, Nvfp4
from .fp8 import BlockFp8
from .integers import GROUP_SIZES, Int4Config, PackedIntegers
from .plain import PLAIN
from .scheme import Entry, Scheme, Unreadable, matcher, names_in

_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "input_global_scale")


class CompressedTensorsScheme(Scheme):
    packs_any_linear = True

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        groups = entry.get("config_groups")
        if not groups or unapplied_setting(entry) or entry.get("kv_cache_scheme"):
            raise Unreadable
        is_table = isinstance(groups, dict) and all(isinstance(group, dict) for group in groups.values())
        require(is_table, "quantization_config.config_groups", groups, "a dictionary of dictionaries")
        self._ignored = names_in(entry, "ignore")
        self._is_ignored = matcher(self._ignored, _pattern_of)
        listed = [(names_in(group, "targets"), _format_of(group, entry.get("format"))) for group in groups.values()]
        self._targets = {target: format for targets, format in listed for target in targets}
        self._patterns = [(matcher([item], _pattern_of), item) for item in sorted(self._targets) if _pattern_of(item)]
        self.formats = tuple(dict.fromkeys(format for _, format in listed))
        if any(entry == Int4Config(size).to_dict() for size in GROUP_SIZES):
            self.converts = "all"

    def format_of(self, projection: str) -> Format:
        """The library's order, whatever that of the groups: the name, then patterns alphabetically, then the class."""
        if self._is_ignored(projection):
            return PLAIN
        if projection in self._targets:
            return self._targets[projection]
        return self._targets.get(next((item for fits, item in self._patterns if fits(projection)), "Linear"), PLAIN)

    def variants(self, format: Format) -> tuple[Format, ...]:
        return (format, replace(format, unused=())) if getattr(format, "unused", ()) else (format,)  # type: ignore[call-arg]

    def with_plain(self, projections: Sequence[str]) -> Entry:
        return {**(self.entry or {}), "ignore": [*self._ignored, *self._still_packed(projections)]}


def unapplied_setting(entry: Entry) -> str | None:
    """One that changes the result, and that Transformers drops. A rotation of weights is in the files already."""
    if (entry.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparsity_config"
    rotations = (entry.get("transform_config") or {}).get("config_groups", {}).values()
    places = {use.get("location") for rotation in rotations for use in rotation.get("apply", ())}
    return "transform_config" if places - {"weight_input", "weight_output"} else None


def _pattern_of(item: str) -> str | None:
    return item.removeprefix("re:") if item.startswith("re:") else None


def _format_of(group: dict[str, Any], default_layout: str | None) -> Format:
    weights, layout = group.get("weights") or {}, group.get("format") or default_layout
    require(isinstance(weights, dict), "quantization_config's weights", weights, "a dictionary")
    size, is_symmetric = weights.get("group_size"), weights.get("symmetric", True)
    size = size if type(size) is int and size > 0 else 0
    strategy = weights.get("strategy") or ("group" if size else "tensor")
    unused = _unused_parts(group.get("input_activations") or {})
    match layout, weights.get("type", "int"), weights.get("num_bits"), strategy:
        case "pack-quantized", "int", 4 | 8 as bits, "group" | "channel" if size % 8 == 0:
            is_reordered = weights.get("actorder") in ("group", "dynamic", True)
            return PackedIntegers(bits, size if strategy == "group" else 0, not is_symmetric, is_reordered, unused)
        case "nvfp4-pack-quantized", "float", 4, "tensor_group" if size == 16:
            return Nvfp4(unused=unused)
        case "mxfp4-pack-quantized", "float", 4, "group" if size == 32:
            return Mxfp4()
        case "float-quantized" | "int-quantized" | "naive-quantized", kind, 8, "channel" | "tensor" if is_symmetric:
            return ScaledBytes("int8" if kind == "int" else "float8_e4m3fn", strategy == "channel", unused)
        case "float-quantized", "float", 8, "block" if not unused:
            return BlockFp8(BlockFp8.read_block(weights.get("block_structure")), scale_key="weight_scale")
    raise Unreadable


def _unused_parts(activations: dict[str, Any]) -> tuple[Part, ...]:
    """Static settings for rounding the input, which a server would use."""
    scale, zero, whole = (Part(key, (1,), "float32", (*FLOAT_DTYPES, "int8"), True) for key in _OF_ACTIVATIONS)
    if activations.get("strategy") == "tensor_group":
        return (whole,)
    if not activations or activations.get("dynamic"):
        return ()
    return (scale,) if activations.get("symmetric", True) else (scale, zero)
