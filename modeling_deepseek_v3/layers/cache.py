"""The latent history in Transformers' caches: latents are its keys, and rotary keys its values, for one head."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from .. import ops

Buffers = tuple[Tensor, Tensor]  # latents (B, 1, S, R) and rotary keys (B, 1, S, P)


def capacity_for(length: int) -> int:
    return length + max(length // 4, 256)


class GrowingLayer(DynamicLayer):
    """A dynamic layer whose keys and values are views of buffers with room to spare, so appending copies nothing."""

    keys: Any
    values: Any
    _buffers: Buffers | None = None

    def __copy__(self) -> DynamicLayer:
        """Two layers must not append to the same buffers, so a shallow copy gets its own when it first grows."""
        twin = DynamicLayer()
        vars(twin).update(vars(self), _buffers=None)
        return twin

    def extend(self, latent: Tensor, rope_key: Tensor) -> ops.Slots:
        """Grow by as many positions as `latent` has, and say where they are."""
        if not self.is_initialized:
            self.lazy_initialization(latent, rope_key)
        start = self.get_seq_length()
        end = start + latent.shape[1]
        if self._buffers is None or not self._has_room(self._buffers, end):
            self.move_to((_buffer(latent, capacity_for(end)), _buffer(rope_key, capacity_for(end))))
        self.resize(end)
        return ops.Slots(self.keys.squeeze(1), self.values.squeeze(1), start)

    def move_to(self, buffers: Buffers) -> None:
        if length := self.get_seq_length():
            buffers[0][:, :, :length], buffers[1][:, :, :length] = self.keys, self.values
        self._buffers = buffers
        self.resize(length)

    def resize(self, length: int) -> None:
        assert self._buffers is not None
        self.keys, self.values = self._buffers[0].narrow(2, 0, length), self._buffers[1].narrow(2, 0, length)

    def _has_room(self, buffers: Buffers, end: int) -> bool:
        is_writable = buffers[0].is_inference() == torch.is_inference_mode_enabled()
        return lies_in(self, buffers) and end <= buffers[0].shape[2] and is_writable


class CapturedLayer(StaticLayer):
    """A layer as a captured step sees it. All share one length, which the step only reads."""

    appended = 0  # in this step

    def __init__(self, buffers: Buffers, length: Tensor) -> None:
        super().__init__(buffers[0].shape[2])
        (self.keys, self.values), self.cumulative_length, self.is_initialized = buffers, length, True

    def get_seq_length(self) -> Tensor:
        return self.cumulative_length + self.appended if self.appended else self.cumulative_length

    def extend(self, latent: Tensor, rope_key: Tensor) -> ops.Slots:
        slots = ops.Slots(self.keys.squeeze(1), self.values.squeeze(1), self.get_seq_length())
        self.appended += latent.shape[1]
        return slots


def lies_in(layer: Any, buffers: Buffers) -> bool:
    """Beam search and its like replace a layer's tensors by ones of their own."""
    keys, values = layer.keys, layer.values
    is_same_batch = keys.shape[0] == buffers[0].shape[0]
    return is_same_batch and keys.data_ptr() == buffers[0].data_ptr() and values.data_ptr() == buffers[1].data_ptr()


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
    layer: Any = _writable_layer(cache, layer_idx, latent)
    if isinstance(layer, (GrowingLayer, CapturedLayer)):
        slots = layer.extend(latent, rope_key)
    elif layer is not None:
        if not layer.is_initialized:
            layer.lazy_initialization(latent[:, None], rope_key[:, None])
        slots = ops.Slots(layer.keys.squeeze(1), layer.values.squeeze(1), layer.cumulative_length)
    else:
        slots = ops.Slots(latent.new_empty(latent.shape), latent.new_empty(rope_key.shape), 0)

    query = ops.rope_and_store(query, latent, rope_key, *angles, interleaved, slots)

    if type(layer) is StaticLayer:
        layer.cumulative_length.add_(latent.shape[1])
    elif layer is None and cache is not None:
        keys, values = cache.update(slots.latents[:, None], slots.rope_keys[:, None], layer_idx, kwargs=cache_arguments)
        return query, keys.squeeze(1), values.squeeze(1)
    return query, slots.latents, slots.rope_keys


def _writable_layer(cache: Cache | None, layer_idx: int, latent: Tensor) -> GrowingLayer | StaticLayer | None:
    """The layer, if a kernel may write into it. Any other goes through `Cache.update`."""
    if cache is None or latent.requires_grad or not is_plain(cache):
        return None
    if cache.layer_class_to_replicate is not None:
        cache.layers += [cache.layer_class_to_replicate() for _ in range(len(cache.layers), layer_idx + 1)]
    layer = cache.layers[layer_idx]
    if type(layer) in (StaticLayer, CapturedLayer):
        return layer
    if torch.compiler.is_compiling():
        return None
    if type(layer) is DynamicLayer:
        layer.__class__ = GrowingLayer
    return layer if type(layer) is GrowingLayer else None


def _buffer(new: Tensor, capacity: int) -> Tensor:
    return new.new_empty(new.shape[0], 1, capacity, new.shape[2])
