"""Transformers' masking rules as key ranges, since its own masks grow with the square of the length."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from ..ops import KeyMask


def positions_and_mask(
    hidden: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    arguments: dict[str, Any],
    layer_idx: int = 0,
) -> tuple[Tensor, KeyMask]:
    """Causal order and padding. With no mask and no history, positions that restart mark packed sequences."""
    batch, queries, _ = hidden.shape
    past = 0 if cache is None else cache.get_seq_length(layer_idx)
    is_first = isinstance(past, int) and past == 0
    order = torch.arange(queries, device=hidden.device)[None] + past
    end = (order + 1).expand(batch, -1).contiguous()
    positions = order if position_ids is None else position_ids

    if attention_mask is None:
        start = _sequence_starts(positions, order) if position_ids is not None and is_first else None
        start = None if start is None else start.expand(batch, -1).contiguous()
        return positions, KeyMask(end, start, is_plain_causal=is_first and start is None)
    if attention_mask.ndim == 4:
        return positions, KeyMask(end, custom=attention_mask.to(hidden.device))
    if attention_mask.ndim != 2 or len(attention_mask) != batch:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}, for a batch of {batch}")
    if isinstance(past, int) and attention_mask.shape[1] < past + queries:
        raise ValueError(f"attention_mask covers {attention_mask.shape[1]} tokens, but there are {past + queries}")
    valid = attention_mask.to(hidden.device, torch.bool).contiguous()
    if is_first and _may_read_values() and valid.all():
        return positions, KeyMask(end, is_plain_causal=True)
    return positions, KeyMask(end, valid=valid)


def _sequence_starts(positions: Tensor, order: Tensor) -> Tensor | None:
    restarts = positions.diff(prepend=positions[:, :1] - 1).to(order.device) != 1
    if _may_read_values() and not restarts.any():
        return None
    return (order * restarts).cummax(-1).values


def _may_read_values() -> bool:
    return not torch.compiler.is_compiling()
