"""The terms of the paper's loss: next-token cross-entropy, sequence-wise balance, and multi-token prediction."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from ..errors import UnsupportedError
from ..layers.fusion import project, weight_of
from ..layers.mask import positions_and_mask
from ..ops.derivatives import with_all_derivatives
from .routing import PADDING, ahead, lasting, routed_sequences, sequence_ids, watch_routers

IGNORED = -100  # also PyTorch's default
_LOGITS_AT_ONCE = 2**26  # enough rows for the head's product to run at full speed
_WIDE_LOGITS_AT_ONCE = 2**22


def causal_lm_loss(
    logits: Tensor, labels: Tensor, vocab_size: int, head: nn.Module | None = None, **kwargs: Any
) -> Tensor:
    """Transformers' loss for a language model, on `cross_entropy`."""
    targets = next_tokens(labels, **kwargs)
    loss = cross_entropy(logits, targets, vocab_size, head)
    return loss * share_of_batch(targets, **kwargs).to(loss.device)


def next_tokens(labels: Tensor, shift_labels: Tensor | None = None, ignore_index: int = IGNORED, **_: Any) -> Tensor:
    targets = ahead(labels, 1, IGNORED) if shift_labels is None else shift_labels
    return targets.masked_fill(targets == ignore_index, IGNORED)


def share_of_batch(targets: Tensor, num_items_in_batch: Tensor | int | None = None, **_: Any) -> Tensor:
    """What makes a mean over these targets a part of the mean over a batch that is accumulated, or spread on ranks."""
    own = (targets != IGNORED).sum().clamp(min=1)
    return own / (
        own if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).to(own.device).clamp(min=1)
    )


def cross_entropy(rows: Tensor, targets: Tensor, vocab_size: int, head: nn.Module | None = None) -> Tensor:
    """The mean over the targets that are not IGNORED; zero if there is none. `rows` are logits, or inputs of `head`.

    Only a slice of the logits is in FP32 at a time, and with `head` only a slice exists: backward computes it again.
    """
    rows, targets = rows.flatten(0, -2), targets.flatten().to(rows.device)
    if len(rows) != len(targets):
        raise ValueError(f"There are {len(targets)} labels for {len(rows)} positions")
    counted = targets != IGNORED
    if head is not None:
        rows, targets = rows[counted], targets[counted]
        if dist.is_available() and dist.is_initialized() and weight_of(head) is None:
            rows, head = head(rows), None  # it may be sharded, and then each rank must call it equally often

    if head is None:
        total = _summed(rows, targets)
    else:
        size, summed = max(1, _LOGITS_AT_ONCE // vocab_size), partial(_summed_through_head, head)
        run = partial(checkpoint, summed, use_reentrant=False) if len(rows) > size else summed
        total = torch.stack(list(map(run, rows.split(size), targets.split(size)))).sum()
    return total / counted.sum().clamp(min=1).to(total.device)


def _summed_through_head(head: nn.Module, rows: Tensor, targets: Tensor) -> Tensor:
    return _summed(project(head, rows), targets)


def _summed(logits: Tensor, targets: Tensor) -> Tensor:
    return with_all_derivatives(_SummedCrossEntropy.apply, _summed_in_slices, logits, targets.to(logits.device))


def _summed_in_slices(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.stack([F.cross_entropy(wide, targets[rows], reduction="sum") for rows, wide in _widened(logits)]).sum()


class _SummedCrossEntropy(torch.autograd.Function):
    """Of logits (T, vocabulary). It keeps them as they are, and widens a few rows at a time, each way."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        return _summed_in_slices(logits, targets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        result, weights = torch.empty_like(logits), gradient * (targets != IGNORED)[:, None]
        for rows, wide in _widened(logits):
            scaled = wide.softmax(-1).mul_(weights[rows])
            result[rows] = scaled.scatter_add_(1, targets[rows, None].clamp(min=0), -weights[rows])
        return result, None


def _widened(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, _WIDE_LOGITS_AT_ONCE // logits.shape[1])
    for first in range(0, max(1, len(logits)), size):
        rows = slice(first, first + size)
        yield rows, logits[rows].to(torch.promote_types(logits.dtype, torch.float32))


def balance_loss(logits: Tensor, chosen: Tensor, sequences: Tensor, softmax: bool = False) -> Tensor:
    """Σ fᵢPᵢ of one layer, averaged over sequences: 1 when the load is even.

    Takes the router's logits (T, E), its choices (T, K) and each token's sequence (T,).
    """
    experts, top_k = logits.shape[1], chosen.shape[1]
    scores = logits.softmax(-1) if softmax else F.logsigmoid(logits).softmax(-1)  # sᵢ / Σs, where no sum underflows
    slots = sequences.to(logits.device) - PADDING

    def per_sequence(values: Tensor) -> Tensor:
        return values.new_zeros(len(values) + 1, values.shape[1]).index_add(0, slots, values)[1:]

    choices = per_sequence(torch.zeros_like(scores).scatter(1, chosen, 1))
    lengths = choices.sum(1) / top_k
    products = (choices * per_sequence(scores)).sum(1) * (experts / top_k) / lengths.clamp(min=1).square()
    return products.sum() / (lengths > 0).sum().clamp(min=1)


class BalanceLoss:
    """Collects what the routers do while it watches one forward pass, and sums their balance losses."""

    def __init__(self, trunk: Any) -> None:
        self.trunk = trunk
        self.needs_gradient = torch.is_grad_enabled()
        self.routings: dict[int, tuple[Tensor, Tensor]] = {}

    def watch(self) -> ExitStack:
        return watch_routers(self.trunk, self._observe)

    def _observe(self, layer: int, logits: Tensor, chosen: Tensor) -> None:
        if self.needs_gradient and not torch.is_grad_enabled():
            raise UnsupportedError(
                "Reentrant checkpointing gives the balance loss no gradient: set use_reentrant=False"
            )
        self.routings[layer] = logits, chosen

    def total(self, sequences: Tensor) -> Tensor:
        softmax = self.trunk.config.scoring_func == "softmax"
        total = torch.zeros((), device=sequences.device)
        for layer, (logits, chosen) in self.routings.items():
            loss = balance_loss(logits, chosen, routed_sequences(self.trunk, layer, sequences), softmax)
            total = total + loss.to(total.device)
        return total


def mtp_loss(
    trunk: Any,
    hidden: Tensor,
    input_ids: Tensor | None,
    targets: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
) -> Tensor:
    """The mean of each depth's cross-entropy. Depth k predicts the target k positions on, within a sequence.

    `hidden` is the trunk's last hidden state, and `targets` hold the token after each position.
    """
    layers = list(trunk.layers)[trunk.config.num_hidden_layers :]
    if not layers or input_ids is None:
        raise UnsupportedError("The MTP loss needs input_ids and an MTP layer: call load_mtp() or add_mtp() first")
    positions, mask = positions_and_mask(hidden, attention_mask, position_ids, None, {})
    angles = trunk.rotary_emb(hidden, positions)
    sequences, losses = sequence_ids(hidden, attention_mask, position_ids), []
    for depth, layer in enumerate(layers, 1):
        hidden = layer(hidden, ahead(input_ids, depth, 0), position_embeddings=angles, attention_mask=mask)
        is_past_end = lasting(sequences, depth + 1).to(targets.device) == PADDING
        own_targets = ahead(targets, depth, IGNORED).masked_fill(is_past_end, IGNORED)
        head = layer.shared_head.head
        losses.append(cross_entropy(hidden, own_targets, trunk.config.vocab_size, head).to(sequences.device))
    return torch.stack(losses).mean()
