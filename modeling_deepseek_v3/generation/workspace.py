"""The memory that captured steps read and write, at addresses that never change."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from .. import ops
from ..layers.cache import Buffers, LatentLayer, capacity_for, history_of
from .graphs import Graph

# However short the prompts, a batch gets room for this many tokens in all, so that later calls fit too.
_LEAST_TOKENS = 2048


class Workspace:
    """The buffers of some cache layers, their length and padding mask, and the graphs captured over them.

    A static cache's buffers are its own. A dynamic cache borrows them, so that its successor can reuse the graphs.
    """

    def __init__(self, layers: dict[int, Any], end: int) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self.buffers: dict[int, Buffers] = {}
        first = next(iter(layers.values()))
        self.batch, self.is_static = len(first.keys), type(first) is StaticLayer
        self.capacity = first.max_cache_len if self.is_static else max(capacity_for(end), _LEAST_TOKENS // self.batch)
        for index, layer in layers.items():  # one at a time, so that two copies of the whole cache never coexist
            if self.is_static:
                self.buffers[index] = Buffers({name: x.detach() for name, x in history_of(layer).items()})
            else:
                self.buffers[index] = Buffers.like(history_of(layer), self.capacity)
                layer.move_to(self.buffers[index])
        self._borrowers = WeakSet(layers.values())
        self.length = first.keys.new_zeros((), dtype=torch.int64)
        self.valid = first.keys.new_zeros(self.batch, self.capacity, dtype=torch.bool)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for buffers in self.buffers.values() for x in buffers.tensors.values())

    def holds(self, layers: dict[int, Any], end: int) -> bool:
        """Whether a replay would write into these layers, and over nothing that a caller has kept."""
        pairs = zip(layers.values(), self.buffers.values(), strict=True)
        if self.is_static:
            return all(x.is_set_to(own.tensors[name]) for layer, own in pairs for name, x in history_of(layer).items())
        return all(getattr(layer, "buffers", None) is own and own.may_write(layer.length, end) for layer, own in pairs)

    def lend_to(self, layers: dict[int, Any], end: int) -> bool:
        """Move the layers here, if they fit and the last borrower has left, with all views of its keys."""
        first = next(iter(layers.values()))
        fits = type(first) is LatentLayer and first.buffers.batch == self.batch
        is_taken = any(layer.buffers in self.buffers.values() for layer in self._borrowers)
        if not fits or is_taken or not all(own.may_write(0, end) for own in self.buffers.values()):
            return False
        self._borrowers.update(layers.values())
        for index, layer in layers.items():
            for tensor in self.buffers[index].tensors.values():
                tensor.zero_()
            layer.move_to(self.buffers[index])
        return True

    def prepare(self, length: int | Tensor, mask: Tensor | None) -> None:
        self.length.fill_(length)
        if mask is not None:
            self.valid[:, : mask.shape[1]] = mask[:, : self.capacity]
            self.valid[:, mask.shape[1] :] = False

    def capture(self, function: Callable[..., Any], inputs: dict[str, Any], is_masked: bool) -> Graph:
        def step(**arguments: Any) -> Any:
            layers = {index: _CapturedLayer(buffers, self.length) for index, buffers in self.buffers.items()}
            cache = Cache([layers.get(index, DynamicLayer()) for index in range(max(layers) + 1)])
            return function(cache=cache, attention_mask=self.valid if is_masked else None, **arguments)

        return Graph(step, inputs, self.length.device)


class _CapturedLayer(LatentLayer):
    """A layer within one captured step. Its `length` counts from a start that the step reads from memory."""

    def __init__(self, buffers: Buffers, start: Tensor) -> None:
        self.buffers, self.start, self.length = buffers, start, 0

    def get_seq_length(self) -> Any:
        return self.start + self.length if self.length else self.start

    def extend(self, new: Mapping[str, Tensor]) -> ops.Slots:
        slots = self.buffers.slots(self.get_seq_length())
        self.length += new["latents"].shape[1]
        return slots
