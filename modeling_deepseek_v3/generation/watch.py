"""Notices between two steps that a model may have changed. Only its fingerprint tells whether the change matters."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch.utils.hooks import RemovableHandle

from ..layers.attention import registered_attention
from ..layers.experts import Experts
from ..layers.fusion import ORDINARY_TENSORS, has_original_code

# Up to this many experts in a layer, reading all costs less than asking which were chosen.
_FEW_EXPERTS = 16


class ExpertChanged(Exception):
    """Stops a replay before it reads the expert."""


class Watch:
    """Covers every module. With `experts_at_use`, a step pays only for the experts that it chooses."""

    def __init__(self, model: Any, experts_at_use: bool) -> None:
        self._config = model.config
        self._experts: dict[nn.Module, list[_State]] = {}
        modules = list(self._walk(model, experts_at_use))
        self._trunk = _State([model.config, *modules])
        states = [self._trunk, *(state for layer in self._experts.values() for state in layer)]
        self._classes = {cls for state in states for cls in state.classes if issubclass(cls, nn.Module)}
        self._surroundings = self._read_surroundings()

    def trunk_has_changed(self) -> bool:
        """Anything but the experts that are checked at their use."""
        return self._read_surroundings() != self._surroundings or self._trunk.has_changed()

    def has_changed(self) -> bool:
        return self.trunk_has_changed() or any(x.has_changed() for layer in self._experts.values() for x in layer)

    def check_chosen(self, experts: Experts, indices: Tensor) -> None:
        if states := self._experts.get(experts):
            for index in {index for token in indices.tolist() for index in token}:
                if index < len(states) and states[index].has_changed():
                    raise ExpertChanged

    def _walk(self, module: nn.Module, experts_at_use: bool = False) -> Iterator[nn.Module]:
        yield module
        if experts_at_use and isinstance(module, Experts) and len(module) > _FEW_EXPERTS:
            self._experts[module] = [_State(self._walk(expert)) for expert in module]
        else:
            for child in module._modules.values():
                yield from () if child is None else self._walk(child, experts_at_use)

    def _read_surroundings(self) -> tuple[object, ...]:
        """The first counts all hooks that were ever registered, global ones included."""
        return RemovableHandle.next_id, registered_attention(self._config), *map(has_original_code, self._classes)


class _State:
    """The class of some objects, and every attribute, list, dictionary and tensor that they hold.

    Python stamps a dictionary at each write, whoever makes it. A tensor has no such stamp, so its address is read.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = list(owners)
        attributes = list(map(vars, self._owners))
        values = gc.get_referents(*attributes)
        held = [x for x in values if type(x) is dict and x]
        self._dictionaries = attributes + held
        self._lists = [x for x in values if type(x) is list]
        self._tensors = [x for x in values + gc.get_referents(*held) if type(x) in ORDINARY_TENSORS]
        self._items = gc.get_referents(*self._lists)  # kept, so that no other object takes an item's id
        self.classes = set(map(type, self._owners))
        self._reading = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._reading

    def _read(self) -> list[object]:
        return [
            *map(type, self._owners),
            *map(dict_version, self._dictionaries),
            *map(id, gc.get_referents(*self._lists)),
            *map(Tensor.data_ptr, self._tensors),
        ]
