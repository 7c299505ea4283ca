"""A loaded model that lies on several devices, or partly on disk."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.tensors import owner_of
from ..layers.experts import Experts
from .hooks import connect, disconnect
from .plan import Placement, as_device
from .planner import extend, module_sizes
from .request import torch_device


def settle(model: Any, plan: Placement) -> None:
    """Move what is not yet where the plan has it, and let the tokens follow."""
    devices = list(plan.usage)
    if len(devices) == 1 and devices != ["disk"]:
        if devices != ["cpu"]:
            model.to(torch_device(devices[0]))
        return
    for name, tensor in _named_tensors(model):
        if (device := plan.get(name)) is not None and tensor.device != torch_device(device):
            model.get_submodule(owner_of(name)).to(torch_device(device))
    connect(model)
    _mark(model, plan)


def place_layer(model: Any, index: int) -> None:
    """One that was appended after loading."""
    prefix = "" if model.base_model is model else "model."
    path = f"{prefix}layers.{index}."  # a table that the layer shares is listed under the trunk's name only
    sizes = module_sizes((name, tensor.nbytes) for name, tensor in _named_tensors(model) if name.startswith(path))
    settle(model, extend(model._split, sizes, beside=model._split.device_of(f"{prefix}norm")))


def placement_of(model: Any) -> Placement:
    plan = model._split or Placement({}, {})
    tensors = dict(_named_tensors(model))
    device_map = {
        owner_of(name): "disk" if tensor.is_cpu and plan.get(name) == "disk" else as_device(tensor.device)
        for name, tensor in tensors.items()
    }
    sizes = module_sizes((name, tensor.nbytes) for name, tensor in tensors.items())
    return replace(plan, device_map=device_map, sizes=sizes)


def end_if_moved(model: Any, convert: Callable[[Tensor], Tensor]) -> None:
    """Moving a split model to one device makes it an ordinary one."""
    devices = map(torch_device, model._split.usage if model._split else ())
    if any(convert(torch.empty(0, device=device)).device != device for device in devices):
        disconnect(model)
        _mark(model, None)


def _mark(model: Any, plan: Placement | None) -> None:
    model._split = plan
    for layer in model.base_model.layers:
        if isinstance(experts := getattr(layer.mlp, "experts", None), Experts):
            experts.is_split = plan is not None


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The weights. A shared one comes once, under the trunk's name, though an MTP layer precedes `lm_head`."""
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers())
    seen = set()
    for name, tensor in sorted(named, key=lambda item: ".shared_head." in item[0]):
        if id(tensor) not in seen and "rotary_emb." not in name:
            seen.add(id(tensor))
            yield name, tensor
