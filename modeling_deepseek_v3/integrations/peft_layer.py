"""peft's LoRA layer for our projections: kernels can stand in for it, and it knows a packed base."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora.dora import DoraLinearLayer
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn

from .. import ops
from ..errors import UnsupportedError
from ..layers.fusion import FUSIBLE, is_untouched, weight_of
from .peft_packed import ExpandsToMerge

# The others compute with the base's matrix or rewrite it, and would take its codes for values.
_PACKED_INITIALIZATIONS = (True, False, "gaussian", "eva", "nora")
_PACKED_VARIANTS = ((), ("alora_invocation_tokens",))


class LoraLinear(ExpandsToMerge, lora.Linear):
    def operand(self) -> ops.Weight | None:
        """What `forward` computes, if a kernel can. It reads the state afresh, avoiding nn.Module.__getattr__."""
        modules: dict[str, Any] = self._modules
        base = weight_of(modules["base_layer"])
        if base is None or (self._disable_adapters and self.merged_adapters):  # `forward` would unmerge first
            return None
        if self._disable_adapters or self.merged_adapters:
            return base
        adapters, downs = base.adapters, modules["lora_A"]._modules
        for name in self.active_adapters:
            if name not in downs:
                continue
            a, b = _bare_matrix(downs[name]), _bare_matrix(modules["lora_B"]._modules[name])
            dropout = _dropout_rate(modules["lora_dropout"]._modules[name])
            if a is None or b is None or dropout is None or name in self.lora_variant:
                return None
            adapters += (ops.LowRank(a, b, self.scaling[name], dropout),)
        return base._replace(adapters=adapters)

    @property
    def has_packed_base(self) -> bool:
        return self.get_base_layer().format.is_packed or self.packed_base is not None

    @property
    def lora_variants(self) -> dict[tuple[str, ...], Any]:
        variants = super().lora_variants
        if not self.has_packed_base:
            return variants
        return {key: variants[key] for key in _PACKED_VARIANTS} | {("use_dora",): _PackedDora}

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **kwargs: Any) -> None:
        if self.has_packed_base and config.init_lora_weights not in _PACKED_INITIALIZATIONS:
            raise UnsupportedError(f"init_lora_weights={config.init_lora_weights!r} needs a base that is not quantized")
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)

    def _unmerged_base_weight(self, safe_merge: bool = False) -> AbstractContextManager[Tensor]:
        """DoRA's merge asks for this. peft would unmerge to find it, and meet the codes."""
        if self.packed_base is None:
            return super()._unmerged_base_weight(safe_merge)
        return nullcontext(ops.dequantize(self.packed_base, torch.float32))


FUSIBLE.add(LoraLinear)


class _PackedDora(DoraLinearVariant):
    """DoRA that keeps no dequantized matrix for backward."""

    @staticmethod
    def init(module: LoraLinear, adapter_name: str, **_: Any) -> None:
        magnitude = DoraLinearLayer(fan_in_fan_out=False)
        magnitude.weight = nn.Parameter(_row_norms(module, adapter_name))
        module.lora_magnitude_vector[adapter_name] = magnitude

    @staticmethod
    def forward(module: LoraLinear, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        base, dropped = module.get_base_layer(), module.lora_dropout[active_adapter](x)
        unscaled = result if dropped is x else base(dropped.to(result.dtype))
        if base.bias is not None:
            unscaled = unscaled - base.bias
        update = module.lora_B[active_adapter](module.lora_A[active_adapter](dropped)) * module.scaling[active_adapter]
        factor = module.lora_magnitude_vector[active_adapter].weight / _row_norms(module, active_adapter)
        return result + (factor - 1) * unscaled + factor * update


@torch.no_grad()
def _row_norms(module: LoraLinear, name: str) -> Tensor:
    update = module.get_delta_weight(name)
    return (ops.dequantize(module.get_base_layer().operand(), torch.float32).to(update.device) + update).norm(dim=1)


def _bare_matrix(module: Any) -> Tensor | None:
    if type(module) is not nn.Linear or module._parameters["bias"] is not None or not is_untouched(module):
        return None
    matrix = module._parameters.get("weight")
    return matrix if type(matrix) is nn.Parameter and matrix.is_contiguous() else None


def _dropout_rate(module: nn.Module) -> float | None:
    if not is_untouched(module):
        return None
    if type(module) is nn.Dropout:
        return module.p if module.training else 0.0
    return 0.0 if type(module) is nn.Identity else None
