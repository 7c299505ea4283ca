"""The latent history in Transformers' caches: latents are its keys, and rotary keys its values, for one head."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from .. import ops

_LEAST_SPARE_KEYS = 256


class GrowingLayer(DynamicLayer):
    """A dynamic layer whose keys and values are views of buffers with room to spare, so appending copies nothing."""

    keys: Any
    values: Any
    _buffers: tuple[Tensor, Tensor] | None = None

    def extend(self, latent: Tensor, rope_key: Tensor) -> ops.Slots:
        """Grow by as many positions as `latent` has, and say where they are."""
        if not self.is_initialized:
            self.lazy_initialization(latent, rope_key)
        start = self.get_seq_length()
        end = start + latent.shape[1]
        if self._buffers is None or not self._has_room(self._buffers[0], end):
            capacity = end + max(end // 4, _LEAST_SPARE_KEYS)
            self._buffers = _buffer(latent, capacity), _buffer(rope_key, capacity)
            if start:
                self._buffers[0][:, :, :start] = self.keys
                self._buffers[1][:, :, :start] = self.values
        self.keys, self.values = self._buffers[0][:, :, :end], self._buffers[1][:, :, :end]
        return ops.Slots(self.keys.squeeze(1), self.values.squeeze(1), start)

    def _has_room(self, buffer: Tensor, end: int) -> bool:
        # Beam search and its like replace `keys` by a tensor of their own.
        is_view = self.keys.data_ptr() == buffer.data_ptr() and len(self.keys) == len(buffer)
        return is_view and end <= buffer.shape[2] and buffer.is_inference() == torch.is_inference_mode_enabled()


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
    layer = _writable_layer(cache, layer_idx, latent)
    if isinstance(layer, GrowingLayer):
        slots = layer.extend(latent, rope_key)
    elif layer is not None:
        if not layer.is_initialized:
            layer.lazy_initialization(latent[:, None], rope_key[:, None])
        slots = ops.Slots(layer.keys.squeeze(1), layer.values.squeeze(1), layer.cumulative_length)
    else:
        slots = ops.Slots(latent.new_empty(latent.shape), latent.new_empty(rope_key.shape), 0)

    query = ops.rope_and_store(query, latent, rope_key, *angles, interleaved, slots)

    if isinstance(layer, StaticLayer):
        layer.cumulative_length.add_(latent.shape[1])
    elif layer is None and cache is not None:
        keys, values = cache.update(slots.latents[:, None], slots.rope_keys[:, None], layer_idx, kwargs=cache_arguments)
        return query, keys.squeeze(1), values.squeeze(1)
    return query, slots.latents, slots.rope_keys


def _writable_layer(cache: Cache | None, layer_idx: int, latent: Tensor) -> GrowingLayer | StaticLayer | None:
    """The layer, if a kernel may write into it. Any other goes through `Cache.update`."""
    if cache is None or latent.requires_grad or type(cache).update is not Cache.update or cache.offloading:
        return None
    if cache.layer_class_to_replicate is not None:
        cache.layers += [cache.layer_class_to_replicate() for _ in range(len(cache.layers), layer_idx + 1)]
    layer = cache.layers[layer_idx]
    if type(layer) is StaticLayer:
        return layer
    if torch.compiler.is_compiling():
        return None
    if type(layer) is DynamicLayer:
        layer.__class__ = GrowingLayer
    return layer if type(layer) is GrowingLayer else None


def _buffer(new: Tensor, capacity: int) -> Tensor:
    return new.new_empty(new.shape[0], 1, capacity, new.shape[2])
