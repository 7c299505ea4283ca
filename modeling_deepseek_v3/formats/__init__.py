"""The ways to store a matrix, and the configs that state them. They import PyTorch only to compute."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from ..errors import UnsupportedError
from .base import FLOAT_DTYPES, Format, Part
from .compressed_tensors import CompressedTensorsScheme
from .fp8 import BlockFp8, Fp8Scheme
from .integers import Int4Config, PackedIntegers
from .modelopt import SIDE_FILE, ModelOptScheme
from .plain import PLAIN
from .scheme import Entry, Scheme, Unreadable, is_other_linear
from .transposed import AwqScheme, GptqScheme

__all__ = [
    "FLOAT_DTYPES",
    "METHODS",
    "PLAIN",
    "BlockFp8",
    "Entry",
    "Format",
    "Fp8Scheme",
    "Int4Config",
    "PackedIntegers",
    "Part",
    "Scheme",
    "is_other_linear",
]

# By the `quant_method` of a config.
METHODS: dict[str, Callable[[Entry], Scheme]] = {
    "fp8": Fp8Scheme,
    "compressed-tensors": CompressedTensorsScheme,
    "modelopt": ModelOptScheme,
    "awq": AwqScheme,
    "gptq": GptqScheme,
}
# Where other readers also look for the quantization: ModelOpt's, GPTQ's and AWQ's.
QUANTIZATION_FILES = (SIDE_FILE, "quantize_config.json", "quant_config.json")
# What files may hold even if their config does not admit to it.
UNDECLARED = (BlockFp8(),)


def read_scheme(entry: Entry | None) -> Scheme | None:
    """None for a method, or a variant of one, that only its own library can run."""
    if not entry:
        return Scheme()
    for method, read in METHODS.items():
        if method == entry.get("quant_method"):
            with suppress(Unreadable):
                return read(entry)
    return None


def require_scheme(entry: Entry | None) -> Scheme:
    if (scheme := read_scheme(entry)) is None:
        method = entry and entry.get("quant_method")
        raise UnsupportedError(f"The weights are quantized with {method}, in a way that only its own library reads")
    return scheme


def true_entry(formats: Mapping[str, Format], stated: Scheme) -> Entry | None:
    """A `quantization_config` that is true of projections in these formats. Other readers trust it blindly."""
    packed = {format for format in formats.values() if format.is_packed and format.is_savable}
    if not packed:
        return None
    differing = [module for module, own in formats.items() if own not in stated.variants(stated.format_of(module))]
    # Those in an undeclared format are left out of the method too, as an FP8 MTP layer beside NVFP4 is.
    is_of_method = not packed.isdisjoint(one for format in stated.formats for one in stated.variants(format))
    exceptions = {PLAIN, *UNDECLARED} - set(stated.formats)
    if is_of_method and all(formats[module] in exceptions for module in differing):
        plain = [module for module, own in formats.items() if own in exceptions]
        return stated.with_plain(plain) if differing else stated.entry
    if len(packed) > 1:
        raise UnsupportedError(f"No config can describe a mixture of {' and '.join(sorted(map(str, packed)))}")
    plain = [module for module, own in formats.items() if not own.is_packed]
    return packed.pop().to_entry([module for module in plain if not is_other_linear(module)])  # it packs none of those
