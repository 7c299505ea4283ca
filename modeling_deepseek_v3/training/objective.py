"""How the language model's `forward` puts the terms of its loss together."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..layers.fusion import project
from .losses import BalanceLoss, causal_lm_loss, mtp_loss, next_tokens, share_of_batch
from .routing import sequence_ids


def logits_and_loss(
    model: Any, hidden: Tensor, labels: Tensor | None, skip_logits: bool | None, arguments: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """The head's output, and with `labels` the cross-entropy. A user's own `loss_function` always gets the logits."""
    if labels is None:
        return project(model.lm_head, hidden), None
    if skip_logits is None:
        skip_logits = model.training and "num_items_in_batch" in arguments
    if skip_logits and model.loss_function is causal_lm_loss:
        return None, causal_lm_loss(hidden, labels, model.config.vocab_size, model.lm_head, **arguments)
    logits = project(model.lm_head, hidden)
    return logits, model.loss_function(logits, labels, model.config.vocab_size, **arguments)


class AuxiliaryLosses:
    """The terms that have a weight, for one batch. The trunk's pass and `measure` run within `watch()`."""

    def __init__(self, trunk: Any, balance_weight: float, mtp_weight: float) -> None:
        self._trunk = trunk
        self._weights = {"balance_loss": balance_weight, "mtp_loss": mtp_weight}
        self._balance = BalanceLoss(trunk) if balance_weight else None
        self._terms: dict[str, Tensor] = {}

    def watch(self) -> AbstractContextManager[object]:
        return nullcontext() if self._balance is None else self._balance.watch()

    def measure(
        self,
        hidden: Tensor,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        is_packed: bool,
        labels: Tensor | None,
        arguments: dict[str, Any],
    ) -> None:
        """MTP comes first, since its routers count in the balance loss."""
        if attention_mask is None and not is_packed and any(self._weights.values()):
            attention_mask = hidden.new_ones(hidden.shape[:2])  # under a mask each row is one sequence, as in the trunk
        if labels is not None and self._weights["mtp_loss"]:
            targets = next_tokens(labels, **arguments)
            self._terms["mtp_loss"] = mtp_loss(self._trunk, hidden, input_ids, targets, attention_mask, position_ids)
        if self._balance is not None:
            self._terms["balance_loss"] = self._balance.total(sequence_ids(hidden, attention_mask, position_ids))

    def added_to(self, loss: Tensor | None, labels: Tensor | None, arguments: dict[str, Any]) -> dict[str, Any]:
        """The output's `loss`, in which each term has this batch's share of an accumulated one, and each term."""
        if loss is None or labels is None or not self._terms:
            return {"loss": loss, **self._terms}
        added = sum(self._weights[name] * term.to(loss.device) for name, term in self._terms.items())
        share = share_of_batch(next_tokens(labels, **arguments), **arguments).to(loss.device)
        return {"loss": loss + share * added, "lm_loss": loss / share, **self._terms}
