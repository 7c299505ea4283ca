"""How a checkpoint's projections are stored, and how the caller wants them held."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from .. import ops
from ..checkpoint.tensors import is_projection
from ..checkpoint.validation import Described, may_be_packed, stored_format
from ..errors import ConfigError, UnsupportedError
from ..formats import PLAIN, Entry, Format, Scheme, read_scheme
from ..formats.compressed_tensors import unapplied_setting


@dataclass(frozen=True)
class Precision:
    stated: Scheme = field(default_factory=Scheme)  # by the checkpoint's config, though its files decide
    wanted: Scheme | None = None  # None to hold each matrix as it is stored
    keeps_packed: bool = False  # `wanted` then only tells which plain ones to pack as the others are

    @classmethod
    def choose(cls, stated_entry: Entry | None, wanted_entry: Entry | None) -> Self | None:
        """From the `quantization_config` of the checkpoint and of the caller. None if another quantizer must run.

        As in Transformers, the checkpoint's settings win if both name one method, unless the caller's converts all.
        """
        if wanted_entry and wanted_entry.get("modules_to_convert"):
            raise ConfigError("quantization_config.modules_to_convert is set, but only projections can be quantized")
        if setting := unapplied_setting(stated_entry or {}):
            raise UnsupportedError(f"quantization_config.{setting} is applied neither here nor by Transformers")
        stated, wanted = read_scheme(stated_entry), read_scheme(wanted_entry)
        if stated and wanted_entry and wanted_entry.get("dequantize"):
            return cls(stated, Scheme())
        methods = [entry.get("quant_method") for entry in (stated_entry, wanted_entry) if entry]
        converts = wanted.converts if wanted else "none"
        if len(methods) == 2 and methods[0] == methods[1] and converts != "all":
            if stated and converts == "plain":
                return cls(stated, wanted, keeps_packed=True)
            return cls(stated) if stated else None
        if stated_entry and wanted_entry and (stated is None) != (wanted is None):
            raise UnsupportedError("quantization_config names another method than the checkpoint's: convert it first")
        return cls(stated, wanted if wanted_entry else None) if stated and wanted else None

    @classmethod
    def for_gguf(cls, stored: Scheme, wanted_entry: Entry | None) -> Self:
        """Transformers' `GgufConfig` asks for nothing, unless it dequantizes."""
        if wanted_entry and wanted_entry.get("quant_method") == "gguf" and not wanted_entry.get("dequantize"):
            wanted_entry = None
        if (precision := cls.choose(None, wanted_entry)) is None:
            raise UnsupportedError("quantization_config names a method that cannot read gguf_file: convert it first")
        return replace(precision, stated=stored)

    def stored_format(self, module: str, tensors: Mapping[str, Described]) -> Format:
        return stored_format(module, tensors, self.stated) if may_be_packed(module, self.stated) else PLAIN

    def held_format(self, module: str, stored: Format) -> Format:
        if self.wanted is None or (self.keeps_packed and stored.is_packed):
            return stored if stored.is_quantized else PLAIN
        if not is_projection(module):
            return PLAIN
        wanted = self.wanted.format_of(module)
        return self.stated.formats[0] if self.keeps_packed and wanted.is_packed else wanted

    def read(
        self, module: str, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device | str | None = None
    ) -> ops.Weight:
        """A module's matrix as it is to be held. One that needs no change stays a view of its file."""
        held = self.held_format(module, stored := self.stored_format(module, tensors))
        weight = ops.Weight.read(stored, [tensors[f"{module}.{key}"] for key in stored.keys])
        weight = weight if device is None else weight.to(device)
        return weight if held == stored else ops.repack(weight, held, dtype)
