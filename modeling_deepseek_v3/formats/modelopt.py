"""The configs of NVIDIA's ModelOpt, for NVFP4. Activations and the cache stay exact."""

import fnmatch
from collections.abc import Sequence

from ..errors import require
from .base import FLOAT_DTYPES, Format, Part
from .fp4 import Nvfp4
from .plain import PLAIN
from .scheme import Entry, Scheme, Unreadable, matcher, names_in

# Older checkpoints state their quantization only here.
SIDE_FILE = "hf_quant_config.json"
_INPUT_SCALE = Part("input_scale", (1,), "float32", FLOAT_DTYPES, is_whole=True)


def entry_from_side_file(contents: Entry) -> Entry:
    """As newer checkpoints have it in their config."""
    settings = contents.get("quantization")
    require(isinstance(settings, dict), f"quantization in {SIDE_FILE}", settings, "a dictionary")
    entry = {"quant_method": "modelopt", **contents["quantization"]}
    entry["ignore"] = entry.pop("exclude_modules", [])
    return entry


class ModelOptScheme(Scheme):
    formats = (Nvfp4(is_modelopt=True, unused=(_INPUT_SCALE,)),)
    packs_any_linear = True
    # For rounding the cache. ModelOpt files them under a `k_proj` and a `v_proj`, though latent attention has neither.
    spare_endings = (".k_scale", ".v_scale", ".k_bias", ".v_bias")

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        if entry.get("quant_algo") not in ("NVFP4", "W4A16_NVFP4") or entry.get("group_size", 16) != 16:
            raise Unreadable
        self._plain = names_in(entry, "ignore")
        globs = [item.removeprefix("language_model.") for item in self._plain]
        self._is_plain = matcher(globs, lambda item: fnmatch.translate(item) if "*" in item else None)

    def format_of(self, projection: str) -> Format:
        return PLAIN if self._is_plain(projection) else self.formats[0]

    def variants(self, format: Format) -> tuple[Format, ...]:
        return (format, Nvfp4(is_modelopt=True)) if format.is_packed else (format,)

    def with_plain(self, projections: Sequence[str]) -> Entry:
        return {**(self.entry or {}), "ignore": [*self._plain, *self._still_packed(projections)]}
