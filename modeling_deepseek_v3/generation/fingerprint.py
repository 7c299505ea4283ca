"""Whether a model's step can be captured, and everything that a capture of it takes for granted."""

from collections.abc import Iterator
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.attention import registered_attention
from ..layers.experts import Experts
from ..layers.feed_forward import DeepseekV3MLP, swiglu_of
from ..layers.fusion import ORDINARY_TENSORS, is_untouched, weight_of
from ..ops import Weight

_PACKAGE = __name__.partition(".")[0]
_OWN_CODE = (f"{_PACKAGE}.layers.", f"{_PACKAGE}.modeling")
_SETTINGS = (Number, str, tuple, Tensor, type(None))


class _CannotCapture(Exception):
    pass


def fingerprint(model: Any) -> list[object] | None:
    """Equal for two states of a model if a step captured in one is right in the other. None if none can be captured.

    It holds addresses and not values: a replay reads the weights anew, so a change in place needs no new capture.
    """
    if registered_attention(model.config):
        return None
    device = model.device
    try:
        facts = [_place(x, device) if isinstance(x, Tensor) else x for x in (*_settings(model.config), *_facts(model))]
    except _CannotCapture:
        return None
    return [device, torch.is_inference_mode_enabled(), torch.get_num_threads(), *facts]


def _facts(module: Any, is_expert: bool = False) -> Iterator[object]:
    """A replay runs no Python, so a kernel must stand in for each module, unless it is an untouched one of ours."""
    if is_expert or type(module) is DeepseekV3MLP:
        for weight in swiglu_of(module) or (None,):
            yield from _fields(weight)
    elif (weight := weight_of(module)) is not None:
        yield from _fields(weight)
    elif _is_known(module) and is_untouched(module, but_for_recorders=True) and not module.training:
        yield from (
            id(module),
            type(module),
            *_settings(module),
            *module._parameters.values(),
            *module._buffers.values(),
        )
        for child in module._modules.values():
            yield from _facts(child, isinstance(module, Experts))
    else:
        raise _CannotCapture


def _fields(weight: Weight | None) -> Iterator[object]:
    if weight is None or any(adapter.dropout for adapter in weight.adapters):
        raise _CannotCapture
    yield from _flatten(weight)


def _flatten(values: tuple[object, ...]) -> Iterator[object]:
    yield type(values)
    for value in values:
        if isinstance(value, tuple):
            yield from _flatten(value)
        else:
            yield value


def _is_known(module: nn.Module) -> bool:
    is_known = type(module) in (nn.Embedding, nn.ModuleList) or type(module).__module__.startswith(_OWN_CODE)
    return is_known and not getattr(module, "depends_on_length", False)


def _settings(owner: object) -> Iterator[object]:
    return _flatten(tuple(item for item in vars(owner).items() if isinstance(item[1], _SETTINGS) and item[0][0] != "_"))


def _place(tensor: Tensor, device: torch.device) -> tuple[object, ...]:
    if tensor.device != device or type(tensor) not in ORDINARY_TENSORS:
        raise _CannotCapture
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
