"""Router biases that move while an adapter trains are part of the fine-tune, though peft knows only parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from ..layers.router import Router

BIAS = "e_score_correction_bias"


def remember_base_biases(model: nn.Module) -> None:
    for router in _routers(model).values():
        router.base_bias, router.disabled_bias = getattr(router, BIAS).clone(), None


def moved_biases(model: nn.Module) -> dict[str, Tensor]:
    """By their names in the model."""
    moved = {}
    for name, router in _routers(model).items():
        bias = getattr(router, BIAS) if router.disabled_bias is None else router.disabled_bias
        if router.base_bias is None or not torch.equal(bias, router.base_bias.to(bias.device)):
            moved[f"{name}.{BIAS}"] = bias
    return moved


def enable_moved_biases(model: nn.Module, enabled: bool) -> None:
    for router in _routers(model).values():
        bias = getattr(router, BIAS)
        if enabled and router.disabled_bias is not None:
            bias.copy_(router.disabled_bias)
            router.disabled_bias = None
        elif not enabled and router.disabled_bias is None and router.base_bias is not None:
            router.disabled_bias = bias.clone()
            bias.copy_(router.base_bias)


def _routers(model: nn.Module) -> dict[str, Any]:
    """Those with a bias, but for the ones in `modules_to_save`, which peft copies, switches and saves itself."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Router) and name.endswith((".gate", ".base_layer")) and getattr(module, BIAS) is not None
    }
