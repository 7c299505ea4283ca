"""Notices between two steps that a model may have changed. Its fingerprint takes far too long for that."""

import gc
from collections.abc import Hashable
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class Watch:
    """Holds the objects that the modules' attributes refer to, and compares them by identity, with no loop in Python.

    To cost the same at any size of model, the first layer or expert stands for all that are built and adapted like it.
    """

    def __init__(self, model: Any) -> None:
        kinds: dict[Hashable, nn.Module] = {"model": model}
        _collect(model, "", kinds)
        attributes = [vars(model.config), *map(vars, kinds.values())]
        held = [x for each in attributes for x in each.values() if type(x) is list or (type(x) is dict and x)]
        self._containers = attributes + held
        self._contents = gc.get_referents(*self._containers)
        self._tensors = [x for x in self._contents if isinstance(x, Tensor)]
        self._numbers = self._read_numbers()

    def has_changed(self) -> bool:
        contents = gc.get_referents(*self._containers)
        is_same = len(contents) == len(self._contents) and all(map(is_, contents, self._contents))
        return not is_same or self._read_numbers() != self._numbers

    def _read_numbers(self) -> list[int]:
        """How many hooks were ever registered, and the addresses, which assigning to `.data` changes."""
        return [RemovableHandle.next_id, *map(Tensor.data_ptr, self._tensors)]


def _collect(parent: Any, path: str, kinds: dict[Hashable, nn.Module]) -> None:
    for name, module in parent._modules.items():
        if module is not None:
            place = f"{path}.{'*' if name.isdigit() else name}"
            kinds.setdefault((place, type(module), *module._modules.get("lora_A", ())), module)
            _collect(module, place, kinds)
