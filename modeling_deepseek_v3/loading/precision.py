"""How a checkpoint's projections are stored, and how the caller wants them held."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from .. import ops
from ..checkpoint.tensors import is_projection
from ..checkpoint.validation import Described, stored_format
from ..errors import ConfigError, UnsupportedError
from ..formats import PLAIN, Format, Scheme
from ..formats.base import Entry


@dataclass(frozen=True)
class Precision:
    stated: Scheme = field(default_factory=Scheme)  # by the checkpoint's config, though its files decide
    wanted: Scheme | None = None  # None to hold each matrix as it is stored

    @classmethod
    def choose(cls, stated_entry: Entry | None, wanted_entry: Entry | None) -> Self | None:
        """From the `quantization_config` of the checkpoint and of the caller. None if another quantizer must run."""
        stated, wanted = Scheme.read(stated_entry), Scheme.read(wanted_entry)
        if stated_entry and wanted_entry and (stated is None) != (wanted is None):
            raise UnsupportedError("quantization_config names another method than the checkpoint's: convert it first")
        if stated is None or wanted is None:
            return None
        if not wanted_entry:
            return cls(stated)
        if wanted_entry.get("modules_to_convert"):
            raise ConfigError("quantization_config.modules_to_convert is set, but only projections can be quantized")
        if wanted_entry.get("dequantize"):
            return cls(stated, Scheme())
        return cls(stated, Scheme(stated.format, wanted_entry) if stated.format.is_packed else wanted)

    def stored_format(self, module: str, tensors: Mapping[str, Described]) -> Format:
        return stored_format(module, tensors, self.stated.format) if is_projection(module) else PLAIN

    def held_format(self, module: str, stored: Format) -> Format:
        """What is packed already is never rounded a second time."""
        if self.wanted is None or not is_projection(module) or (stored.is_packed and self.wanted.format.is_packed):
            return stored
        return self.wanted.format_of(module)

    def read(
        self, module: str, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device | str | None = None
    ) -> ops.Weight:
        """A module's matrix as it is to be held. One that needs no change stays a view of its file."""
        held = self.held_format(module, stored := self.stored_format(module, tensors))
        weight = ops.Weight.read(stored, [tensors[f"{module}.{key}"] for key in stored.keys])
        weight = weight if device is None else weight.to(device)
        return weight if held is stored else ops.repack(weight, held, dtype)
