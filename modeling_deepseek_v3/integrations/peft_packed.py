"""Adapters on packed weights. Whatever peft trains or rewrites must first become a plain matrix."""

import re
from typing import Any

import torch
from peft.tuners import ia3
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn

from .. import ops
from ..errors import UnsupportedError
from ..layers.linear import packed_keys
from .peft_targets import unwrapped

# These call the base or copy it. The other methods compute with its matrix, and would take its codes for values.
_METHODS = ("LORA", "IA3", "LN_TUNING", "TRAINABLE_TOKENS")
_COPY = re.compile(r"\.ln_tuning_layers|\.modules_to_save\.[^.]+")  # in the name of an adapter's own copy of a module


class ExpandsToMerge:
    """For a layer of peft's. A packed base becomes plain: most of a fine-tune is less than the step between codes."""

    packed_base: ops.Weight | None = None  # what a merge replaced

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        base = self.get_base_layer()
        if not packed_keys(base):
            super().merge(safe_merge, adapter_names)  # type: ignore[misc]
            return
        self.packed_base = ops.Weight.of(base.format, [part.detach() for part in base.operand().parts])
        expand(base, torch.float32)
        try:
            super().merge(safe_merge, adapter_names)  # type: ignore[misc]
        finally:
            base.weight.data = base.weight.data.to(base.compute_dtype)
            if not self.merged:
                self._restore_codes()

    def unmerge(self) -> None:
        super().unmerge()  # type: ignore[misc]
        self._restore_codes()

    def _restore_codes(self: Any) -> None:
        if (packed := self.packed_base) is not None:
            base = self.get_base_layer()
            base.set_weight(packed.to(base.weight.device))
            self.packed_base = None


class Ia3Linear(ExpandsToMerge, ia3.Linear):
    pass


def make_ia3_mergeable(model: Any) -> None:
    """Unlike LoRA's, IA³'s config takes no class for its layers."""
    for layer in model.modules():
        if type(layer) is ia3.Linear and packed_keys(layer.get_base_layer()):
            layer.__class__ = Ia3Linear


def expand(linear: Any, dtype: torch.dtype) -> None:
    """Replace the packed matrix by its values."""
    trains = linear.weight.requires_grad
    with torch.no_grad():
        linear.set_weight(ops.Weight(ops.dequantize(linear.operand(), dtype)))
    linear.weight.requires_grad_(trains)


def with_plain_copies(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's tensors, with the values of each copy of a projection that it holds packed."""
    plain, names = dict(tensors), {_COPY.sub("", unwrapped(name)): name for name in tensors}
    for path, module in model.named_modules():
        stored = [names.get(f"{unwrapped(path)}.{key}", "") for key in packed_keys(module)]
        if stored and all(name in plain for name in stored):
            packed = ops.Weight.of(module.format, [plain.pop(name) for name in stored])
            plain[stored[0]] = ops.dequantize(packed, module.compute_dtype)
    return plain


def refuse_to_compute_with_codes(config: Any, model: nn.Module) -> None:
    packed = [unwrapped(path) for path, module in model.named_modules() if packed_keys(module)]
    if packed and config.peft_type not in _METHODS:
        raise UnsupportedError(f"{type(config).__name__} needs a base that is not quantized; LoraConfig does not")
    if path := next((path for path in packed if _reads_matrix(config, path)), None):
        raise UnsupportedError(f"{path} is quantized: adapt it through LoRA's target_modules or modules_to_save")


def _reads_matrix(config: Any, path: str) -> bool:
    """Trainable tokens and LoRA on a parameter do, though their methods otherwise leave a packed base alone."""
    if config.peft_type == "TRAINABLE_TOKENS":
        return bool(config.target_modules and check_target_module_exists(config, path))
    tables, parameters = getattr(config, "trainable_token_indices", None), getattr(config, "target_parameters", None)
    is_table = isinstance(tables, dict) and path.endswith(tuple(tables))
    return is_table or any(f".{path}.weight".endswith(f".{name}") for name in parameters or ())
