"""The memory that captured steps read and write, at addresses that never change."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack, to_dlpack
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from ..layers.cache import Buffers, CapturedLayer, GrowingLayer, capacity_for, lies_in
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
        self._loans: list[StorageWeakRef] = []
        first = next(iter(layers.values()))
        self.batch, self.is_static = len(first.keys), type(first) is StaticLayer
        self.capacity = first.max_cache_len if self.is_static else max(capacity_for(end), _LEAST_TOKENS // self.batch)
        for index, layer in layers.items():  # one at a time, so that two copies of the whole cache never coexist
            if self.is_static:
                self.buffers[index] = layer.keys, layer.values
            else:
                keys, values = (
                    x.new_zeros(self.batch, 1, self.capacity, x.shape[3]) for x in (layer.keys, layer.values)
                )
                self.buffers[index] = keys, values
                self._lend(index, layer)
        self.length = first.keys.new_zeros((), dtype=torch.int64)
        self.valid = first.keys.new_zeros(self.batch, self.capacity, dtype=torch.bool)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for pair in self.buffers.values() for buffer in pair)

    def holds(self, layers: dict[int, Any], end: int) -> bool:
        return end <= self.capacity and all(lies_in(layer, self.buffers[index]) for index, layer in layers.items())

    def lend_to(self, layers: dict[int, Any], end: int) -> bool:
        """Move the layers here, if they fit and nothing refers any more to the last borrower's keys."""
        first = next(iter(layers.values()))
        fits = type(first) is GrowingLayer and len(first.keys) == self.batch and end <= self.capacity
        if not fits or not all(loan.expired() for loan in self._loans):
            return False
        self._loans = []
        for index, layer in layers.items():
            for buffer in self.buffers[index]:
                buffer.zero_()
            self._lend(index, layer)
        return True

    def _lend(self, index: int, layer: GrowingLayer) -> None:
        """The same memory under a storage of its own, whose end shows that no view of it is left."""
        keys, values = (from_dlpack(to_dlpack(buffer)) for buffer in self.buffers[index])
        self._loans += [StorageWeakRef(keys.untyped_storage()), StorageWeakRef(values.untyped_storage())]
        layer.move_to((keys, values))

    def prepare(self, length: int | Tensor, mask: Tensor | None) -> None:
        self.length.fill_(length)
        if mask is not None:
            self.valid[:, : mask.shape[1]] = mask[:, : self.capacity]
            self.valid[:, mask.shape[1] :] = False

    def capture(self, function: Callable[..., Any], inputs: dict[str, Any], is_masked: bool) -> Graph:
        layers = {index: CapturedLayer(buffers, self.length) for index, buffers in self.buffers.items()}
        cache = Cache([layers.get(index, DynamicLayer()) for index in range(max(layers) + 1)])

        def step(**arguments: Any) -> Any:
            for layer in layers.values():
                layer.appended = 0
            return function(cache=cache, attention_mask=self.valid if is_masked else None, **arguments)

        return Graph(step, inputs, self.length.device)
