"""The last feed-forward need not run for positions that get no logits."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .decoder import DeepseekV3DecoderLayer
from .fusion import FUSIBLE, is_own, is_untouched

_PARTS_OF_ADAPTERS = (nn.Linear, nn.ModuleDict, nn.ParameterDict, nn.Identity, nn.Dropout)


def final_runs(trunk: Any, length: int, kept: int | Tensor, wants_last: bool, arguments: dict[str, Any]) -> list[slice]:
    """The last layer's `runs`, or none if anything but an output would notice them.

    Positions that only an output wants run apart, so that asking for it changes no bit of the logits.
    """

    def is_asked(output: str) -> bool:
        return bool(arguments.get(output, getattr(trunk.config, output, False)))

    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not (isinstance(kept, int) and 0 < kept < length):
        return []
    if not (_is_per_position(trunk) and 0 < trunk.config.num_hidden_layers <= len(trunk.layers)) or is_asked(
        "output_router_logits"
    ):
        return []
    layer = trunk.layers[trunk.config.num_hidden_layers - 1]
    modules = chain(trunk.norm.modules(), layer.modules())
    if type(layer) is not DeepseekV3DecoderLayer or not all(map(_is_per_position, modules)):
        return []
    return [slice(-kept)] * (wants_last or is_asked("output_hidden_states")) + [slice(-kept, None)]


def _is_per_position(module: nn.Module) -> bool:
    is_known = is_own(module) or type(module) in FUSIBLE or type(module) in _PARTS_OF_ADAPTERS
    return is_known and is_untouched(module, but_for_recorders=True)
