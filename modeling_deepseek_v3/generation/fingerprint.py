"""Whether a model's step can be captured, and everything that a capture of it takes for granted."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from ..layers.experts import Experts
from ..layers.feed_forward import swiglu_of
from ..layers.fusion import is_untouched, weight_of
from ..ops import Weight

_PACKAGE = __name__.partition(".")[0]
_OWN_CODE = (f"{_PACKAGE}.layers.", f"{_PACKAGE}.modeling")
_SETTINGS = (bool, int, float, str, tuple, type(None))


class _CannotCapture(Exception):
    pass


def fingerprint(model: Any) -> list[object] | None:
    """Equal for two states of a model if a step captured in one is right in the other. None if none can be captured.

    It holds addresses and not values: a replay reads the weights anew, so a change in place needs no new capture.
    """
    device = model.device
    facts: list[object] = [device, torch.is_inference_mode_enabled(), torch.get_num_threads(), _settings(model.config)]

    def note(tensor: Tensor | None) -> None:
        if tensor is None:
            facts.append(None)
        elif tensor.device == device and type(tensor) in (Tensor, nn.Parameter):
            facts.extend((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
        else:
            raise _CannotCapture

    try:
        _visit(model, facts.append, note)
    except _CannotCapture:
        return None
    return facts


def _visit(module: nn.Module, add: Callable[[object], None], note: Callable[[Tensor | None], None]) -> None:
    if weights := _fused_weights(module):
        for weight in weights:
            add((weight.format, *((low.scaling, low.dropout) for low in weight.adapters)))
            for tensor in (*weight.scales, *weight.tensors()):
                note(tensor)
            if any(low.dropout for low in weight.adapters):
                raise _CannotCapture
        return
    if not _runs_only_known_code(module) or module.training or getattr(module, "depends_on_length", False):
        raise _CannotCapture
    add((type(module), type(module).forward, _settings(module)))
    for own in (*module._parameters.values(), *module._buffers.values()):
        note(own)
    for child in module._modules.values():
        # The host must pick the tokens of an expert that no kernel can stand in for.
        if child is None or (isinstance(module, Experts) and swiglu_of(child) is None):
            raise _CannotCapture
        _visit(child, add, note)


def _fused_weights(module: nn.Module) -> tuple[Weight, ...] | None:
    weight = weight_of(module)
    return swiglu_of(module) if weight is None else (weight,)


def _runs_only_known_code(module: nn.Module) -> bool:
    """A replay runs no Python. It may skip Transformers' own hooks, which stay once hidden states are asked for."""
    is_known = type(module) in (nn.Embedding, nn.ModuleList) or type(module).__module__.startswith(_OWN_CODE)
    hooks = [
        hook for hook in module._forward_hooks.values() if getattr(hook, "__module__", "") != output_capturing.__name__
    ]
    others: Any = SimpleNamespace(**vars(module) | {"_forward_hooks": hooks})
    return is_known and is_untouched(others) and module._compiled_call_impl is None


def _settings(owner: object) -> list[tuple[str, object]]:
    return [(name, value) for name, value in vars(owner).items() if isinstance(value, _SETTINGS) and name[0] != "_"]
