"""DeepSeek's block FP8: an e4m3 code for each value, times an FP32 scale for each block."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from ..errors import require
from .base import Entry, Format, Part, Shape
from .plain import FLOAT_DTYPES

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

    keys = ("weight", "weight_scale_inv")

    @property
    def tile(self) -> tuple[int, int]:
        return self.block

    def grid(self, shape: Shape) -> tuple[int, int]:
        """The last block of either axis may be partial."""
        return -(-shape[0] // self.block[0]), -(-shape[1] // self.block[1])

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        codes, scales = self.keys
        other_scales = (*FLOAT_DTYPES, "float8_e8m0fnu")
        return Part(codes, shape, "float8_e4m3fn"), Part(scales, self.grid(shape), "float32", other_scales)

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

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        for name, allowed in _SETTINGS.items():
            value = entry.get(name)
            require(value is None or value in allowed, f"quantization_config.{name}", value, " or ".join(allowed))
        block = entry.get("weight_block_size", cls.block)
        is_pair = isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
        require(is_pair, "quantization_config.weight_block_size", block, "two positive integers")
        return cls((block[0], block[1]), entry.get("scale_fmt") == "ue8m0")

    def to_entry(self, plain: Sequence[str] = ()) -> dict[str, Any]:
        entry: dict[str, Any] = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
        entry["weight_block_size"] = list(self.block)
        if self.ue8m0:
            entry["scale_fmt"] = "ue8m0"
        if plain:
            entry["modules_to_not_convert"] = ["lm_head", *plain]
        return entry

    @staticmethod
    def exemptions(entry: Entry) -> Callable[[str], bool]:
        """As in Transformers, an item is the end of a name, or a pattern for its start, up to a dot."""
        listed = entry.get("modules_to_not_convert") or entry.get("ignored_layers") or []
        is_list = isinstance(listed, list | tuple) and all(isinstance(item, str) for item in listed)
        require(is_list, "quantization_config.modules_to_not_convert", listed, "a list of names")
        # A list may hold V3's 45,000 names, so those are looked up, and not tried one by one as patterns.
        names = {item for item in listed if re.fullmatch(r"[\w.]*", item)}
        lengths, patterns = set(map(len, names)), [_compile(item) for item in listed if item not in names]

        def is_exempt(module: str) -> bool:
            starts = (module[:n] for n in lengths if "." in module[n - 1 : n + 1])
            ends = (module[-n:] for n in lengths)
            return not names.isdisjoint((*starts, *ends)) or any(pattern.match(module) for pattern in patterns)

        return is_exempt


def _compile(item: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(?:{item})(?:(?<=\.)|(?=\.)|$)")
    except re.error:  # other tools write globs, such as "*self_attn*"
        return re.compile(fnmatch.translate(item))
