"""Router biases that move while an adapter trains are part of that adapter, though peft knows only parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import hotswap
from torch import Tensor, nn
from transformers.integrations.peft import PeftAdapterMixin

from ..layers.router import DeepseekV3TopkRouter
from ..training.routing import find_trunk, routers
from .patching import wrap

Tensors = dict[str, Tensor]
Original = Callable[..., Any]

_ATTRIBUTE = "_adapter_biases"
_WRAPPING = ("base_model.model.", ".base_layer", ".original_module")


def patch() -> None:
    wrap(BaseTuner, "inject_adapter", _start_from_biases_in_force)
    wrap(BaseTuner, "_get_adapter_state_dict", _save_moved_biases)
    wrap(BaseTuner, "_remap_adapter_state_dict_for_load", _load_biases)
    wrap(BaseTuner, "_unload_and_optionally_merge", _keep_merged_biases)
    wrap(hotswap, "hotswap_adapter_from_state_dict", _swap_biases)
    for name in ("set_adapter", "_enable_adapter_layers", "delete_adapter"):
        wrap(BaseTuner, name, _follow_active_adapters)
    for name in ("set_adapter", "enable_adapters", "disable_adapters", "delete_adapter"):
        wrap(PeftAdapterMixin, name, _follow_active_adapters)


class _Biases:
    """A router's bias under each adapter, and under None the base's. The one in force is the router's buffer."""

    def __init__(self, router: Any) -> None:
        self._router = router
        self._owner: str | None = None
        self._others: dict[str | None, Tensor] = {}

    @property
    def in_force(self) -> Tensor:
        return self._router.e_score_correction_bias

    def __getitem__(self, adapter: str | None) -> Tensor:
        if adapter == self._owner:
            return self.in_force
        return self._others[adapter] if adapter in self._others else self[None]

    def __setitem__(self, adapter: str, bias: Tensor) -> None:
        if adapter == self._owner:
            self.in_force.copy_(bias)
        else:
            self._others[adapter] = bias.to(self.in_force, copy=True)

    def has_moved(self, adapter: str) -> bool:
        return not torch.equal(self[adapter].cpu(), self[None].cpu())

    def activate(self, adapters: Sequence[str]) -> None:
        """Of several, the first that has moved the bias decides."""
        moved = filter(self.has_moved, adapters if len(adapters) > 1 else ())
        owner = next(moved, adapters[0] if adapters else None)
        if owner != self._owner:
            self._others[self._owner] = self.in_force.clone()
            self.in_force.copy_(self[owner])
            self._owner = owner


def _start_from_biases_in_force(
    original: Original, tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    """TRL makes its reference by adding an adapter, and copying the active one's parameters into it."""
    original(tuner, model, adapter_name, *args, **kwargs)
    for biases in _biases_of(model).values():
        biases[adapter_name] = biases.in_force


def _follow_active_adapters(original: Original, holder: Any, *args: Any, **kwargs: Any) -> None:
    original(holder, *args, **kwargs)
    if found := _biases_of(holder):
        layers = (module for module in holder.modules() if isinstance(module, BaseTunerLayer))
        active: list[str] = next(filter(None, (one.active_adapters for one in layers if not one.disable_adapters)), [])
        for biases in found.values():
            biases.activate(active)


def _save_moved_biases(
    original: Original, cls: type, model: nn.Module, config: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Tensors:
    moved = {name: biases[adapter_name] for name, biases in _named_biases(model) if biases.has_moved(adapter_name)}
    return original(cls, model, config, adapter_name, *args, **kwargs) | moved


def _load_biases(
    original: Original, cls: type, model: nn.Module, config: Any, adapter_name: str, state_dict: Tensors
) -> Tensors:
    return original(cls, model, config, adapter_name, _take_biases(model, adapter_name, state_dict))


def _swap_biases(
    original: Original, model: nn.Module, state_dict: Tensors, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    original(model, _take_biases(model, adapter_name, state_dict), adapter_name, *args, **kwargs)


def _take_biases(model: nn.Module, adapter_name: str, state_dict: Tensors) -> Tensors:
    """Returns the rest, and any bias of another shape, for peft to refuse. An adapter with none gets the base's."""
    rest = dict(state_dict)
    stored = {_unwrapped(name): name for name in rest if name.endswith(".e_score_correction_bias")}
    for name, biases in _named_biases(model):
        key = stored.get(_unwrapped(name))
        biases[adapter_name] = rest.pop(key) if key and rest[key].shape == biases[None].shape else biases[None]
    return rest


def _keep_merged_biases(original: Original, tuner: Any, merge: bool = True, **kwargs: Any) -> nn.Module:
    found, merged = _biases_of(tuner), kwargs.get("adapter_names") or tuner.active_adapters
    model = original(tuner, merge, **kwargs)
    for biases in found.values():
        biases.activate(merged if merge else [])
    for router in _biases_of(model):
        delattr(router, _ATTRIBUTE)
    return model


def _biases_of(model: nn.Module) -> dict[nn.Module, _Biases]:
    """By router. Not for the copies of `modules_to_save`, which peft switches and saves itself."""
    gates = () if (trunk := find_trunk(model)) is None else routers(trunk).values()
    originals = (next(one for one in gate.modules() if isinstance(one, DeepseekV3TopkRouter)) for gate in gates)
    return {
        router: vars(router).setdefault(_ATTRIBUTE, _Biases(router))
        for router in originals
        if router.e_score_correction_bias is not None
    }


def _named_biases(model: nn.Module) -> list[tuple[str, _Biases]]:
    found = _biases_of(model)
    return [(f"{name}.e_score_correction_bias", found[one]) for name, one in model.named_modules() if one in found]


def _unwrapped(name: str) -> str:
    for part in _WRAPPING:
        name = name.replace(part, "")
    return name
