"""Whether a model's step can be captured, and everything that a capture of it takes for granted."""

from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ..layers.attention import registered_attention
from ..layers.experts import Experts
from ..layers.feed_forward import DeepseekV3MLP, swiglu_of
from ..layers.fusion import ORDINARY_TENSORS, is_own, is_untouched, weight_of
from ..layers.matrix import HoldsMatrix
from ..ops import LowRank, SwiGLU, can_capture

_SETTINGS = (Number, str, tuple, Tensor, type(None))


class _CannotCapture(Exception):
    pass


def fingerprint(model: Any) -> object | None:
    """Equal for two states of a model if a step captured in one is right in the other. None if none can be captured.

    It holds addresses and not values: a replay reads the weights anew, so a change in place needs no new capture.
    """
    modes = model.device, torch.is_inference_mode_enabled(), torch.get_num_threads()
    try:
        facts = _by_address((modes, _settings(model.config), _facts(model)), model.device)
    except _CannotCapture:
        return None
    return None if registered_attention(model.config) else facts


def _facts(module: Any, is_expert: bool = False) -> tuple[object, ...]:
    """A replay runs no Python, so a kernel must stand in for each module, unless it is an untouched one of ours."""
    must_fuse = is_expert or type(module) is DeepseekV3MLP
    if (operand := swiglu_of(module) if must_fuse else weight_of(module)) is not None:
        if not all(map(can_capture, operand if isinstance(operand, SwiGLU) else [operand])):
            raise _CannotCapture
        return operand
    if must_fuse or not (is_own(module) and is_untouched(module, but_for_recorders=True)):
        raise _CannotCapture
    if module.training or getattr(module, "depends_on_length", False):
        raise _CannotCapture
    if isinstance(module, HoldsMatrix) and not can_capture(module.operand()):
        raise _CannotCapture
    tensors = *module._parameters.values(), *module._buffers.values()
    children = (_facts(child, isinstance(module, Experts)) for child in module._modules.values())
    return id(module), type(module), _settings(module), tensors, *children


def _settings(owner: object) -> tuple[object, ...]:
    return tuple((name, x) for name, x in vars(owner).items() if name[0] != "_" and isinstance(x, _SETTINGS))


def _by_address(facts: tuple[Any, ...], device: torch.device) -> list[object]:
    """With each tensor's place in memory for the tensor. One flat loop, since a call of `generate` waits for it."""
    flat: list[object] = []
    waiting = [facts]
    for group in waiting:  # grows as nested ones are found
        if type(group) is LowRank and group.dropout:
            raise _CannotCapture
        flat += type(group), len(group)
        for fact in group:
            if isinstance(fact, tuple):
                waiting.append(fact)
                flat.append(tuple)
            elif not issubclass(type(fact), Tensor):
                flat.append(fact)
            elif fact.device == device and type(fact) in ORDINARY_TENSORS:
                flat += fact.data_ptr(), fact.dtype, fact.shape, fact.stride()
            else:
                raise _CannotCapture
    return flat
