"""Router biases that move while an adapter trains are part of the fine-tune, though peft knows only parameters."""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from ..layers.router import Router


def take_biases_as_base(model: nn.Module) -> None:
    for router in _routers(model).values():
        router.base_bias = router.disabled_bias = None


def expect_biases(model: nn.Module, is_loaded: Container[str]) -> None:
    """Before an adapter's tensors overwrite them."""
    for name, router in _routers(model).items():
        if name.removeprefix("base_model.model.") in is_loaded:
            router.remember_base_bias()


def moved_biases(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: router.e_score_correction_bias if router.disabled_bias is None else router.disabled_bias
        for name, router in _routers(model).items()
        if router.base_bias is not None
    }


def enable_moved_biases(model: nn.Module, enabled: bool) -> None:
    for router in _routers(model).values():
        bias = router.e_score_correction_bias
        if enabled and router.disabled_bias is not None:
            bias.copy_(router.disabled_bias)
            router.disabled_bias = None
        elif not enabled and router.disabled_bias is None and router.base_bias is not None:
            router.disabled_bias = bias.clone()
            bias.copy_(router.base_bias)


def _routers(model: nn.Module) -> dict[str, Any]:
    """By the name of its bias, each but those in `modules_to_save`, which peft copies, switches and saves itself."""
    return {
        f"{name}.e_score_correction_bias": module
        for name, module in model.named_modules()
        if isinstance(module, Router) and name.endswith((".gate", ".base_layer"))
    }
