"""The latent history in Transformers' caches, laid out as stock lays it out: one head, and no spare room in sight."""

import copy
from collections.abc import Mapping
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import from_dlpack, to_dlpack
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from .. import ops

# Each buffer's name in `ops.Slots`, and the attribute of a cache layer that shows it.
ATTRIBUTES = {"latents": "keys", "rope_keys": "values"}


def capacity_for(length: int) -> int:
    return length + max(length // 4, 256)


def history_of(layer: Any) -> dict[str, Tensor]:
    return {name: getattr(layer, attribute) for name, attribute in ATTRIBUTES.items()}


class Buffers:
    """One layer's memory: a tensor (B, 1, capacity, width) for each name. It knows which views of it are still held."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        first = next(iter(tensors.values()))
        self.batch, _, self.capacity, _ = first.shape
        self.device, self.is_inference = first.device, first.is_inference()
        self._loans: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()

    @classmethod
    def like(cls, samples: Mapping[str, Tensor], capacity: int) -> Self:
        """Zeros, since saving a view saves the memory around it too."""
        return cls({name: x.new_zeros(len(x), 1, capacity, x.shape[-1]) for name, x in samples.items()})

    def slots(self, start: int | Tensor, end: int | None = None) -> ops.Slots:
        return ops.Slots(**{name: x[:, 0, :end] for name, x in self.tensors.items()}, start=start)

    def lend(self, name: str, length: int) -> Tensor:
        """The first positions, under a storage of their own, which lives as long as any view of them."""
        view = self.tensors[name].narrow(2, 0, length)
        if torch.compiler.is_compiling():
            return view
        if view.is_cpu or view.is_cuda:  # on a device that may lack DLPack, the loan never ends
            view = from_dlpack(to_dlpack(view))
        self._loans[view.untyped_storage()] = max(length, self._loans.get(view.untyped_storage(), 0))
        return view

    def may_write(self, start: int, end: int) -> bool:
        is_lent = self._loans and max(self._loans.values(), default=0) > start
        return end <= self.capacity and self.is_inference == torch.is_inference_mode_enabled() and not is_lent


class LatentLayer(DynamicLayer):
    """A dynamic layer that appends in place, into buffers with room to spare.

    Reading `keys` or `values` borrows a view of a buffer. Assigning to them, as the inherited methods do, hides the
    buffers until the next `extend` moves the history into new ones.
    """

    buffers: Buffers
    length: int

    def __getattr__(self, attribute: str) -> Tensor:
        for name, shown_as in ATTRIBUTES.items():
            if attribute == shown_as:
                return self.buffers.lend(name, self.length)
        raise AttributeError(attribute)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a stock layer that holds the history alone."""
        state = {key: value for key, value in vars(self).items() if key not in ("buffers", "length")}
        if self.is_initialized:
            state |= {ATTRIBUTES[name]: x.clone() for name, x in history_of(self).items()}
        return DynamicLayer, (), state

    def __deepcopy__(self, memo: object) -> DynamicLayer:
        return copy.copy(self)

    @property
    def is_buffered(self) -> bool:
        return not any(map(vars(self).__contains__, ATTRIBUTES.values()))

    def get_seq_length(self) -> int:
        return self.length if self.is_buffered else super().get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        if self.is_buffered and tokens_to_remove <= 0:
            self.length = max(0, self.length + int(tokens_to_remove))
        else:
            super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Any) -> None:
        """With the spare room, so that a step of beam search copies the history once."""
        if self.is_buffered:
            tensors = self.buffers.tensors.items()
            self.buffers = Buffers({name: x.index_select(0, beam_idx.to(x.device)) for name, x in tensors})
        else:
            super().reorder_cache(beam_idx)

    def extend(self, new: Mapping[str, Tensor]) -> ops.Slots:
        """Grow by as many positions as the new tensors (B, Q, width) have, and say where they are."""
        batch, count, _ = new["latents"].shape
        start = self.get_seq_length()
        if start and batch != (held := self.buffers.batch if self.is_buffered else len(self.keys)):
            raise ValueError(f"The cache holds {held} sequences, but the input has {batch}")
        if not (start and self.is_buffered and self.buffers.may_write(start, start + count)):
            self.move_to(Buffers.like(new, capacity_for(start + count)))
        self.length = start + count
        return self.buffers.slots(start, self.length)

    def move_to(self, buffers: Buffers) -> None:
        if length := self.get_seq_length():
            for name, history in history_of(self).items():
                buffers.tensors[name][:, :, :length] = history
        self.buffers, self.length, self.device, self.is_initialized = buffers, length, buffers.device, True
        for attribute in ATTRIBUTES.values():
            self.__dict__.pop(attribute, None)


def is_plain(cache: Any) -> bool:
    """Whether `update` does no more than hand the new keys to a layer."""
    return isinstance(cache, Cache) and type(cache).update is Cache.update and not cache.offloading


def rotate_and_append(
    cache: Cache | None,
    layer_idx: int,
    query: Tensor,
    latent: Tensor,
    rope_key: Tensor,
    angles: tuple[Tensor, Tensor],
    interleaved: bool,
    cache_arguments: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated query, and the latents (B, S, R) and rotary keys (B, S, P) of the whole history."""
    layer = _writable_layer(cache, layer_idx)
    if isinstance(layer, LatentLayer):
        slots = layer.extend({"latents": latent, "rope_keys": rope_key})
    elif layer is not None:
        if not layer.is_initialized:
            layer.lazy_initialization(latent[:, None], rope_key[:, None])
        slots = ops.Slots(**{name: x[:, 0] for name, x in history_of(layer).items()}, start=layer.cumulative_length)
    else:
        slots = ops.Slots(latent.new_empty(latent.shape), latent.new_empty(rope_key.shape), 0)

    query = ops.rope_and_store(query, latent, rope_key, *angles, interleaved, slots)

    if isinstance(layer, StaticLayer):
        layer.cumulative_length.add_(latent.shape[1])
    elif layer is None and cache is not None:
        keys, values = cache.update(slots.latents[:, None], slots.rope_keys[:, None], layer_idx, kwargs=cache_arguments)
        return query, keys.squeeze(1), values.squeeze(1)
    return query, slots.latents, slots.rope_keys


def _writable_layer(cache: Cache | None, layer_idx: int) -> LatentLayer | StaticLayer | None:
    """The layer, if a kernel may write into it. Any other goes through `Cache.update`, as does what backward reads."""
    if cache is None or torch.is_grad_enabled() or not is_plain(cache):
        return None
    if cache.layer_class_to_replicate is not None:
        cache.layers += [cache.layer_class_to_replicate() for _ in range(len(cache.layers), layer_idx + 1)]
    layer = cache.layers[layer_idx]
    if type(layer) is StaticLayer:
        return layer
    if torch.compiler.is_compiling():
        return None
    if type(layer) is DynamicLayer:
        layer.__class__ = LatentLayer
    return layer if isinstance(layer, LatentLayer) else None
