"""Router biases that move while an adapter trains are part of that adapter, though peft knows only parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..layers.router import DeepseekV3TopkRouter
from ..training.routing import routers, trunk_of
from .patching import Original
from .peft_targets import unwrapped

Tensors = dict[str, Tensor]

_ATTRIBUTE = "_adapter_biases"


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


def start(model: nn.Module, adapter: str) -> None:
    """From the biases in force: TRL's reference is a new adapter, into which it copies the active one's parameters."""
    for biases in _biases_of(model).values():
        biases[adapter] = biases.in_force


def switch(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    layers = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
    active: list[str] = next(filter(None, (one.active_adapters for one in layers if not one.disable_adapters)), [])
    for biases in _biases_of(model).values():
        biases.activate(active)


def moved(model: nn.Module, adapter: str) -> Tensors:
    return {name: biases[adapter] for name, biases in _named_biases(model) if biases.has_moved(adapter)}


def take(model: nn.Module, adapter: str, tensors: Tensors) -> Tensors:
    """Returns the rest, and any bias of another shape, for peft to refuse. An adapter with none gets the base's."""
    rest = dict(tensors)
    stored = {unwrapped(name): name for name in rest if name.endswith(".e_score_correction_bias")}
    for name, biases in _named_biases(model):
        key = stored.get(unwrapped(name))
        biases[adapter] = rest.pop(key) if key and rest[key].shape == biases[None].shape else biases[None]
    return rest


def unload(original: Original, tuner: Any, merge: bool = True, **kwargs: Any) -> nn.Module:
    """Once peft's layers are removed, the biases of the merged adapters become the base's."""
    merged = (kwargs.get("adapter_names") or tuner.active_adapters) if merge else []
    found = _biases_of(tuner)
    model = original(tuner, merge, **kwargs)
    for biases in found.values():
        biases.activate(merged)
    for router in _biases_of(tuner):
        delattr(router, _ATTRIBUTE)
    return model


def _biases_of(model: nn.Module) -> dict[nn.Module, _Biases]:
    """By router. Not for the copies of `modules_to_save`, which peft switches and saves itself."""
    gates = routers(trunk_of(model)).values()
    originals = (next(one for one in gate.modules() if isinstance(one, DeepseekV3TopkRouter)) for gate in gates)
    return {
        router: vars(router).setdefault(_ATTRIBUTE, _Biases(router))
        for router in originals
        if router.e_score_correction_bias is not None
    }


def _named_biases(model: nn.Module) -> list[tuple[str, _Biases]]:
    found = _biases_of(model)
    return [(f"{name}.e_score_correction_bias", found[one]) for name, one in model.named_modules() if one in found]
