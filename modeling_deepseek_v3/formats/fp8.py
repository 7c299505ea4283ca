"""DeepSeek's block FP8: an e4m3 code for each value, times an FP32 scale for each block."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import require
from .base import FLOAT_DTYPES, Format, Part, Shape
from .plain import PLAIN
from .scheme import Entry, Scheme, names_in

if TYPE_CHECKING:
    from torch import Tensor

LARGEST = 448.0
UE8M0_LEAST_AMAX = 1e-4

_SETTINGS = {
    "fmt": ("e4m3",),
    "activation_scheme": ("dynamic",),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8",),
}


@dataclass(frozen=True)
class BlockFp8(Format):
    block: tuple[int, int] = (128, 128)
    ue8m0: bool = False  # scales are powers of two, also those of activations where a kernel quantizes them
    scale_key: str = "weight_scale_inv"

    widens_scales = True

    def __str__(self) -> str:
        return f"FP8 in blocks of {self.block[0]} × {self.block[1]}" + " with ue8m0 scales" * self.ue8m0

    @property
    def tile(self) -> tuple[int, int]:
        return self.block

    def grid(self, shape: Shape) -> tuple[int, int]:
        """The last block of either axis may be partial."""
        return -(-shape[0] // self.block[0]), -(-shape[1] // self.block[1])

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        scales = Part(self.scale_key, self.grid(shape), "float32", (*FLOAT_DTYPES, "float8_e8m0fnu"))
        return Part("weight", shape, "float8_e4m3fn"), scales

    def fits(self, shape: Shape) -> bool:
        return True

    def values(self, parts: Sequence["Tensor"]) -> "Tensor":
        codes, scales = parts
        rows, columns = codes.shape
        by_row = scales.repeat_interleave(self.block[0], 0)[:rows]
        return codes.float() * by_row.repeat_interleave(self.block[1], 1)[:, :columns]

    def quantize(self, matrix: "Tensor") -> tuple["Tensor", ...]:
        """Each block's largest magnitude maps to the largest code."""
        import torch

        (rows, columns), (height, width) = matrix.shape, self.block
        padded = torch.nn.functional.pad(matrix.float(), (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales = self.scales_for(blocks.abs().amax((1, 3)))
        codes = (blocks / scales[:, None, :, None]).clamp(-LARGEST, LARGEST).reshape(padded.shape)[:rows, :columns]
        return codes.to(torch.float8_e4m3fn).contiguous(), scales

    def scales_for(self, amax: "Tensor") -> "Tensor":
        if not self.ue8m0:
            return (amax / LARGEST).clamp_min(2.0**-126)  # the least normal FP32
        fraction, exponent = (amax.clamp_min(UE8M0_LEAST_AMAX) / LARGEST).frexp()  # exact, unlike ceil(log2(x))
        return (exponent - (fraction == 0.5).int()).float().exp2().where(amax.isfinite(), amax)

    @staticmethod
    def read_block(block: Any) -> tuple[int, int]:
        is_pair = isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
        require(is_pair, "quantization_config.weight_block_size", block, "two positive integers")
        return block[0], block[1]

    def to_entry(self, plain: Sequence[str] = ()) -> dict[str, Any]:
        entry: dict[str, Any] = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
        entry["weight_block_size"] = list(self.block)
        if self.ue8m0:
            entry["scale_fmt"] = "ue8m0"
        if plain:
            entry["modules_to_not_convert"] = ["lm_head", *plain]
        return entry


class Fp8Scheme(Scheme):
    converts = "plain"  # the only one of Transformers' that quantizes while loading

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        for name, allowed in _SETTINGS.items():
            value = entry.get(name)
            require(value is None or value in allowed, f"quantization_config.{name}", value, " or ".join(allowed))
        block = BlockFp8.read_block(entry.get("weight_block_size", BlockFp8.block))
        self.formats = (BlockFp8(block, entry.get("scale_fmt") == "ue8m0"),)
        self._plain = names_in(entry, "modules_to_not_convert", "ignored_layers")
        # A list may hold V3's 45,000 names, so those are looked up, and not tried one by one as patterns.
        self._names = {item for item in self._plain if re.fullmatch(r"[\w.]*", item)}
        self._lengths = set(map(len, self._names))
        self._patterns = [_compile(item) for item in self._plain if item not in self._names]

    def format_of(self, projection: str) -> Format:
        """As in Transformers, an item is the end of a name, or a pattern for its start, up to a dot."""
        starts = (projection[:n] for n in self._lengths if "." in projection[n - 1 : n + 1])
        ends = (projection[-n:] for n in self._lengths)
        is_plain = not self._names.isdisjoint((*starts, *ends)) or any(one.match(projection) for one in self._patterns)
        return PLAIN if is_plain else self.formats[0]

    def with_plain(self, projections: Sequence[str]) -> Entry:
        """The list is written anew, since layers that it names may have been renumbered."""
        kept = {name: value for name, value in (self.entry or {}).items() if name != "ignored_layers"}
        return kept | {"modules_to_not_convert": ["lm_head", *projections]}


def _compile(item: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(?:{item})(?:(?<=\.)|(?=\.)|$)")
    except re.error:  # other tools write globs, such as "*self_attn*"
        return re.compile(fnmatch.translate(item))
