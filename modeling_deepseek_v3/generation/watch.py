"""Notices between two steps that a model may have changed. Only its fingerprint tells whether the change matters."""

import gc
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch.utils.hooks import RemovableHandle

from ..layers.attention import registered_attention
from ..layers.experts import Experts
from ..layers.fusion import ORDINARY_TENSORS
from ..layers.origin import has_original_code

_MUTABLE = {dict, list, *ORDINARY_TENSORS}


class ExpertChanged(Exception):
    """Stops a replay before it reads the expert."""


class Watch:
    """Covers every module. With `experts_when_chosen`, a step pays only for the experts that it uses."""

    def __init__(self, model: Any, experts_when_chosen: bool) -> None:
        self._config, self._experts_when_chosen = model.config, experts_when_chosen
        self._experts: dict[nn.Module, list[_State]] = {}
        self._chosen: list[_State] = []  # by the latest step, if it was a replay
        self._trunk = _State([model.config, *self._walk(model)])
        owners = (owner for state in chain([self._trunk], *self._experts.values()) for owner in state.owners)
        self._classes = [cls for cls in set(map(type, owners)) if issubclass(cls, nn.Module)]
        self._surroundings = self._read_surroundings()

    def allows_next_step(self) -> bool:
        self._chosen = []
        return not self._trunk_has_changed()

    def check_chosen(self, experts: Experts, indices: Tensor) -> None:
        states = self._experts.get(experts, [])
        chosen = [states[index] for index in set(chain(*indices.tolist())) if index < len(states)]
        self._chosen += chosen
        if any(map(_State.has_changed, chosen)):
            raise ExpertChanged

    def latest_step_holds(self) -> bool:
        """Whether it would give the same results if it ran now."""
        used = self._chosen or chain(*self._experts.values())
        return not (self._trunk_has_changed() or any(map(_State.has_changed, used)))

    def _trunk_has_changed(self) -> bool:
        return self._read_surroundings() != self._surroundings or self._trunk.has_changed()

    def _read_surroundings(self) -> tuple[object, ...]:
        """The first counts all hooks that were ever registered, global ones included."""
        return RemovableHandle.next_id, registered_attention(self._config), *map(has_original_code, self._classes)

    def _walk(self, module: nn.Module) -> Iterator[nn.Module]:
        yield module
        if self._experts_when_chosen and isinstance(module, Experts):
            self._experts[module] = [_State(self._walk(expert)) for expert in module]
        else:
            for child in module._modules.values():
                yield from () if child is None else self._walk(child)


class _State:
    """The class of some objects, and every attribute, dictionary, list and tensor that they hold.

    Python stamps a dictionary at each write, whoever makes it. A tensor has no such stamp, so its address is read.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self.owners = list(owners)
        attributes = list(map(vars, self.owners))
        values = [x for x in gc.get_referents(*attributes) if type(x) in _MUTABLE]
        held = [x for x in values if type(x) is dict and x]
        self._dictionaries = attributes + held
        self._lists = [x for x in values if type(x) is list]
        self._items = gc.get_referents(*self._lists)  # kept, so that no other object takes an item's id
        self._tensors = [x for x in values + gc.get_referents(*held) if type(x) in ORDINARY_TENSORS]
        self._reading = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._reading

    def _read(self) -> list[object]:
        # The weights have just swept the processor's caches. A copy fetches many dictionaries at once, a call only one.
        return [
            *map(type, self.owners),
            *map(dict_version, self._dictionaries.copy()),
            *map(id, gc.get_referents(*self._lists)),
            *map(Tensor.data_ptr, self._tensors),
        ]
