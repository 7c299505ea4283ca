"""Transformers' masking rules as key ranges, since its own masks grow with the square of the length."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from ..errors import UnsupportedError
from ..ops import KeyMask

# Few enough queries for `ops.latent_attention` to choose the absorbed form, and so expand no request's history.
_DECODING_REQUESTS_PER_CALL = 32


def positions_and_mask(
    hidden: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    arguments: dict[str, Any],
    layer_idx: int = 0,
) -> tuple[Tensor, KeyMask]:
    """Causal order and padding. With no mask and no cache, positions that restart mark packed sequences."""
    batch, queries, _ = hidden.shape
    causal = arguments.get("is_causal") is not False
    if is_continuous_batch(arguments) and position_ids is not None:
        if not causal:
            raise UnsupportedError("Continuous batching reads a prompt in parts, so is_causal cannot be false")
        return position_ids, _mask_of_requests(queries, arguments)
    past = 0 if cache is None else cache.get_query_offset(layer_idx)
    starts_causally = causal and isinstance(past, int) and past == 0
    order = torch.arange(queries, device=hidden.device)[None] + past
    end = ((order if causal else order[:, -1:]) + 1).expand(batch, queries).contiguous()
    positions = order if position_ids is None else position_ids

    if attention_mask is None:
        start = _sequence_starts(positions, order) if position_ids is not None and may_pack(cache, causal) else None
        start = None if start is None else start.expand(batch, -1).contiguous()
        return positions, KeyMask(end, start, is_plain_causal=starts_causally and start is None)
    if attention_mask.ndim == 4:
        return positions, KeyMask(end, custom=attention_mask.to(hidden.device))
    if attention_mask.ndim != 2 or len(attention_mask) != batch:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}, for a batch of {batch}")
    if isinstance(past, int) and attention_mask.shape[1] < past + queries:
        raise ValueError(f"attention_mask covers {attention_mask.shape[1]} tokens, but there are {past + queries}")
    valid = attention_mask.to(hidden.device, torch.bool).contiguous()
    if starts_causally and _may_read_values() and valid.all():
        return positions, KeyMask(end, is_plain_causal=True)
    return positions, KeyMask(end, valid=valid)


def is_causal(config: Any, arguments: dict[str, Any]) -> bool:
    """For code outside the trunk. Within it, Transformers has put the config's value among the arguments."""
    return arguments.get("is_causal", getattr(config, "is_causal", None)) is not False


def may_pack(cache: Cache | None, causal: bool) -> bool:
    """Whether a break in `position_ids` starts a new sequence."""
    return cache is None and causal


def is_continuous_batch(arguments: dict[str, Any]) -> bool:
    """Then requests lie end to end in one sequence, and so do the histories that the paged cache returns."""
    return "read_index" in arguments


def _mask_of_requests(queries: int, arguments: dict[str, Any]) -> KeyMask:
    query_bounds, key_bounds = arguments["cu_seq_lens_q"].long(), arguments["cu_seq_lens_k"]["full_attention"].long()
    order = torch.arange(queries, device=query_bounds.device)[None]
    request = torch.searchsorted(query_bounds[1:-1], order, right=True)
    start = key_bounds[request]
    end = key_bounds[request + 1] - (query_bounds[request + 1] - 1 - order)
    return KeyMask(torch.where(order < query_bounds[-1], end, start), start)  # padding sees nothing


def split_requests(mask: Any, arguments: dict[str, Any]) -> Iterator[tuple[slice, slice, KeyMask]]:
    """The queries, keys and mask of each attention call: requests that decode share calls; each prompt has its own."""

    def decoding(first: int, stop: int) -> Iterator[tuple[slice, slice, KeyMask]]:
        for run in pairwise([*range(first, stop, _DECODING_REQUESTS_PER_CALL), stop]):
            yield slice(*run), slice(None), KeyMask(mask.end[:, slice(*run)], mask.start[:, slice(*run)])

    done = 0
    if arguments["max_length_q"] > 1:  # else nothing is read on the host, so a CUDA graph can hold the step
        for first, stop in pairwise(arguments["cu_seq_lens_q"].tolist()):
            if stop - first > 1:
                keys = slice(int(mask.start[0, first]), int(mask.end[0, stop - 1]))
                is_whole = keys.stop - keys.start == stop - first
                yield from decoding(done, first)
                yield slice(first, stop), keys, KeyMask(mask.end[:, first:stop] - keys.start, is_plain_causal=is_whole)
                done = stop
    yield from decoding(done, mask.end.shape[1])


def _sequence_starts(positions: Tensor, order: Tensor) -> Tensor | None:
    restarts = positions.diff(prepend=positions[:, :1] - 1).to(order.device) != 1
    if _may_read_values() and not restarts.any():
        return None
    return (order * restarts).cummax(-1).values


def _may_read_values() -> bool:
    return not torch.compiler.is_compiling()
