"""Accelerate's hooks carry activations between devices. Its `dispatch_model` is not used.

That would turn "cpu" and "disk" weights into meta tensors that are copied in for each token, and would hook every
projection, which no fused kernel could then stand in for.
"""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import Tensor, nn

from ..layers.experts import Experts

_CACHE_ARGUMENTS = ["cache", "past_key_values"]  # each layer's part of a cache stays with that layer


class _Visit(AlignDevicesHook):
    """Takes a call's inputs to the module's device, and brings its outputs back."""

    def __init__(self, device: torch.device, returns: bool = True) -> None:
        super().__init__(device, io_same_device=returns, skip_keys=_CACHE_ARGUMENTS)

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module  # the weights are in place already


class _Entrance(_Visit):
    """For the transformer as a whole. Before each call, it hooks whatever has since replaced a hooked module."""

    def __init__(self, device: torch.device, borders: list[tuple[nn.Module, str, torch.device]]) -> None:
        super().__init__(device, returns=False)
        self.borders = borders
        self.hook_borders()

    def hook_borders(self) -> None:
        for parent, name, device in self.borders:
            child: Any = parent._modules[name]
            if "_hf_hook" not in vars(child):  # peft's wrappers also answer for the attributes of what they wrap
                add_hook_to_module(child, _Visit(device))

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self.hook_borders()
        return super().pre_forward(module, *args, **kwargs)


def connect(model: Any) -> None:
    """Hook each module that lies on another device than its caller. Between modules, activations are on one device."""
    disconnect(model)
    devices = list(_devices(model.base_model.layers))
    home = next((device for device in devices if device.type != "cpu"), devices[0])
    model.base_model.rotary_emb.to(home)
    if (borders := list(_borders(model, home))) or home.type != "cpu":
        add_hook_to_module(model.base_model, _Entrance(home, borders))
    model.hf_device_map = _summary(model)


def disconnect(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("_hf_hook"), _Visit):
            remove_hook_from_module(module)
    vars(model).pop("hf_device_map", None)


def _borders(parent: nn.Module, here: torch.device) -> Iterator[tuple[nn.Module, str, torch.device]]:
    for name, child in parent.named_children():
        devices = list(_devices(child))
        if isinstance(parent, Experts):  # which itself brings each expert its tokens
            if len(set(devices)) > 1:
                yield from _borders(child, devices[0])
        elif here in devices or not devices or isinstance(child, nn.ModuleList):
            yield from _borders(child, here)
        else:
            yield parent, name, devices[0]
            yield from _borders(child, devices[0])


def _devices(module: nn.Module) -> Iterator[torch.device]:
    """Those of the module's parameters, in order, without the routed experts'."""
    if not isinstance(module, Experts):
        yield from (tensor.device for tensor in module._parameters.values() if isinstance(tensor, Tensor))
        for child in module.children():
            yield from _devices(child)


def _summary(model: Any) -> dict[str, torch.device]:
    """An `hf_device_map` that makes other libraries leave the model where it is.

    - `pipeline` sends its inputs to the first entry's device.
    - Given the strings "cpu" or "disk", peft would dispatch the model again. These values are `torch.device`s.
    - `Trainer` and accelerate need to see every device, and at least two entries.
    - peft looks for each layer's cache at the last entry that holds the layer's number.
    - Transformers' adapter loader takes tensors × entries, so an entry for each expert would cost hours.
    """
    first_on: dict[torch.device, str] = {}
    for name, parameter in model.named_parameters():
        first_on.setdefault(parameter.device, name.rpartition(".")[0])
    prefix = "" if model.base_model is model else "model."
    layers = {f"{prefix}layers.{i}": next(_devices(layer.self_attn)) for i, layer in enumerate(model.base_model.layers)}
    return {name: device for device, name in first_on.items()} | layers | {"": model.device}
