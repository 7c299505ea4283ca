"""The paper's training recipe under Transformers' `Trainer`."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_callback import TrainerCallback

from ..errors import UnsupportedError
from .load import ExpertLoad, Load, relative_load, sum_over_ranks, update_router_bias
from .losses import IGNORED, next_tokens

_TERMS = ("lm_loss", "balance_loss", "mtp_loss")


class RecipeCallback(TrainerCallback):
    """Updates the router biases after each step, adds the losses that have a weight, and logs each term and the load.

    The paper's values are 1e-3, 1e-4, and 0.3 then 0.1. They may be changed while training runs.
    `load` holds the counts between the last two logs, for `plot_expert_load`.
    """

    def __init__(
        self, bias_update_speed: float = 1e-3, balance_loss_weight: float = 0.0, mtp_loss_weight: float = 0.0
    ) -> None:
        self.bias_update_speed = bias_update_speed
        self.balance_loss_weight = balance_loss_weight
        self.mtp_loss_weight = mtp_loss_weight
        self.load: Load = {}
        self._hooks = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        self._hooks.close()  # of a run that failed
        self._unlogged_load: dict[int, Tensor] = {}
        self._sums: dict[str, Any] = Counter()
        self._counter = self._hooks.enter_context(ExpertLoad(model))
        self._hooks.callback(model.register_forward_pre_hook(self._ask_for_terms, with_kwargs=True).remove)
        self._hooks.callback(model.register_forward_hook(self._note_terms, with_kwargs=True).remove)

    def on_step_end(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        load = self._counter.take()
        if self.bias_update_speed:
            update_router_bias(model, load, self.bias_update_speed)
        self._unlogged_load = {layer: counts + self._unlogged_load.get(layer, 0) for layer, counts in load.items()}

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not self._unlogged_load or not logs.keys() & {"loss", "train_loss"}:
            return
        self.load, self._unlogged_load = self._unlogged_load, {}
        relative = relative_load(self.load)
        found = {f"expert_load/layer_{layer}_max": load.max().item() for layer, load in relative.items()}
        found["expert_load/max"] = max(found.values())
        found["expert_load/min"] = min(load.min().item() for load in relative.values())
        sums = {name: sum_over_ranks(total).item() for name, total in self._sums.items()}
        found |= {name: sums[name] / max(sums["targets"], 1) for name in _TERMS if name in sums}
        self._sums.clear()
        logs |= found
        state.log_history[-1] |= found

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._hooks.close()

    def _ask_for_terms(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        weights = {"balance_loss_weight": self.balance_loss_weight, "mtp_loss_weight": self.mtp_loss_weight}
        return args, (weights if self._wants_terms(model) else {}) | kwargs

    def _note_terms(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if not self._wants_terms(model):
            return
        if getattr(output, "lm_loss", None) is None:
            raise UnsupportedError("The balance and MTP losses need a trainer that uses the model's own `loss`")
        targets = (next_tokens(**kwargs) != IGNORED).sum()
        self._sums["targets"] += targets
        for name in _TERMS:
            if name in output:
                self._sums[name] += output[name].detach() * targets

    def _wants_terms(self, model: nn.Module) -> bool:
        return model.training and torch.is_grad_enabled() and bool(self.balance_loss_weight or self.mtp_loss_weight)
