"""Adapters on packed weights. Whatever peft trains or rewrites must first become a plain matrix."""

import re
from typing import Any

import torch
from peft.tuners import ia3, lora
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn

from .. import ops
from ..errors import UnsupportedError
from ..layers.linear import packed_keys
from .patching import Original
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
            # On "disk", it has the dtype of its file, which may be narrower than the model's.
            base.weight.data = base.weight.data.to(torch.promote_types(base.weight.dtype, base.compute_dtype))
            super().merge(safe_merge, adapter_names)  # type: ignore[misc]
            return
        self.packed_base = ops.Weight.of(base.format, [part.detach() for part in base.operand().parts])
        base.expand(torch.float32)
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


class LoraEmbedding(ExpandsToMerge, lora.Embedding):
    pass


_MERGEABLE = {ia3.Linear: Ia3Linear, lora.Embedding: LoraEmbedding}


def make_mergeable(model: Any) -> None:
    """Those of peft's own layers that lie on a packed base."""
    for layer in model.modules():
        if type(layer) in _MERGEABLE and packed_keys(layer.get_base_layer()):
            layer.__class__ = _MERGEABLE[type(layer)]


def with_plain_copies(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's tensors, with the values of each copy of a projection that it holds packed."""
    plain, names = dict(tensors), {_COPY.sub("", unwrapped(name)): name for name in tensors}
    for path, module in model.named_modules():
        stored = [names.get(f"{unwrapped(path)}.{key}", "") for key in packed_keys(module)]
        if stored and all(name in plain for name in stored) and plain[stored[0]].dtype == module.weight.dtype:
            packed = ops.Weight.of(module.format, [plain.pop(name) for name in stored])
            plain[stored[0]] = ops.dequantize(packed, module.compute_dtype)
    return plain


def expand_overwritten(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """peft saves a plain table along with an adapter on it. A packed one must become plain to take those values."""
    given = {unwrapped(name) for name in tensors if name.endswith(".base_layer.weight")}
    module: Any
    for path, module in model.named_modules():
        if packed_keys(module) and f"{unwrapped(path)}.weight" in given:
            module.expand(module.compute_dtype)


def leave_table_out(original: Original, layer: nn.Module) -> bool:
    """A packed table cannot have changed, and its bytes would mean nothing on another base."""
    return False


def refuse_to_compute_with_codes(config: Any, model: nn.Module) -> None:
    packed = [unwrapped(path) for path, module in model.named_modules() if packed_keys(module)]
    if packed and config.peft_type not in _METHODS:
        raise UnsupportedError(f"{type(config).__name__} needs a base that is not quantized; LoraConfig does not")
    if path := next((path for path in packed if _reads_matrix(config, path)), None):
        raise UnsupportedError(f"{path} is quantized: adapt it through LoRA's target_modules or modules_to_save")


def _reads_matrix(config: Any, path: str) -> bool:
    """Trainable tokens, LoRA on a parameter and DoRA on a table do, though their methods otherwise do not."""
    is_embedding = path.rpartition(".")[2] == "embed_tokens"
    if config.peft_type == "TRAINABLE_TOKENS":
        return bool(check_target_module_exists(config, path)) if config.target_modules else is_embedding
    tables, parameters = getattr(config, "trainable_token_indices", None), getattr(config, "target_parameters", None)
    if is_embedding and getattr(config, "use_dora", False) and check_target_module_exists(config, path):
        return True
    is_table = path.endswith(tuple(tables)) if isinstance(tables, dict) else bool(tables) and is_embedding
    return is_table or any(f".{path}.weight".endswith(f".{name}") for name in parameters or ())
