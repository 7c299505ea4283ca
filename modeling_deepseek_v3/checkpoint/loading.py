"""Choose a checkpoint's tensors, bring them to the precision asked for, and give them to a model built without any."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import logging

from .. import ops
from ..architecture import Architecture, Block, Fp8Format
from ..errors import CheckpointError, ConfigError, UnsupportedError
from ..layers.linear import Linear
from ..layers.router import DeepseekV3TopkRouter
from .tensors import LM_HEAD, SCALE_SUFFIX, SCORE_HEAD, expected_tensors, is_projection, layer_of
from .validation import Stored, find_problems, refuse, with_stored_mtp

logger = logging.get_logger("transformers." + __name__)


@dataclass(frozen=True)
class Precision:
    """How a checkpoint's projections are stored, and how the caller wants them held."""

    # The `quantization_config` of those that are, or become, FP8.
    config: dict[str, Any] = field(default_factory=Fp8Format().to_dict)
    quantize: bool = False
    dequantize: bool = False
    keep_plain: tuple[str, ...] = ()

    @classmethod
    def choose(cls, stored: dict[str, Any] | None, requested: dict[str, Any] | None) -> Self:
        """From the `quantization_config` of the checkpoint and that of the caller."""
        fp8, wanted = Fp8Format.from_dict(stored), Fp8Format.from_dict(requested)
        if stored and requested and (fp8 is None) != (wanted is None):
            raise UnsupportedError("quantization_config names another method than the checkpoint's: convert it first")
        config = (fp8 or wanted or Fp8Format()).to_dict()
        if not requested or not wanted:  # else the stored list of plain modules would no longer be true
            return cls(stored if stored and fp8 else config)
        if requested.get("modules_to_convert"):
            raise ConfigError("quantization_config.modules_to_convert is set, but only projections can be FP8")
        dequantize = bool(requested.get("dequantize"))
        return cls(config, not dequantize, dequantize, tuple(requested.get("modules_to_not_convert") or ()))

    @cached_property
    def format(self) -> Fp8Format:
        return Fp8Format.from_dict(self.config) or Fp8Format()

    def convert(
        self, name: str, data: Tensor, scale: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """A stored tensor and its scale, quantized or dequantized if the caller wants that."""
        if self.dequantize and scale is not None:
            return ops.dequantize(ops.Weight(data, scale.float(), self.format.block), dtype), None
        if self.quantize and scale is None and is_projection(name) and is_quantizable(name, self.keep_plain):
            return ops.quantize(data, self.format.block, self.format.ue8m0)
        return data, scale


def is_quantizable(name: str, modules_to_not_convert: Any) -> bool:
    return should_convert_module(name.removesuffix(".weight"), modules_to_not_convert)


def select_tensors(
    stored: Mapping[str, Stored], architecture: Architecture, block: Block, head: str | None, source: object
) -> dict[str, Stored]:
    """The tensors of the model with this `head`, MTP layers included. Refuses a checkpoint that differs."""
    if fused := next((name for name in stored if name.endswith("experts.gate_up_proj")), None):
        raise CheckpointError(f"{source}: {fused} holds fused experts; `deepseek-v3 convert` splits them")

    architecture = with_stored_mtp(architecture, stored)
    kept = {name: tensor for name, tensor in stored.items() if (layer_of(name) or 0) < architecture.mtp_layers.stop}
    if len(kept) < len(stored):
        logger.warning(f"num_hidden_layers is {architecture.num_hidden_layers}: the later layers are left out.")
    kept = {name: tensor for name, tensor in kept.items() if name not in (LM_HEAD, SCORE_HEAD)}
    expected = [spec for spec in expected_tensors(architecture) if spec.name != LM_HEAD]
    if head == LM_HEAD and (head in stored or not architecture.tie_word_embeddings):
        expected.append(expected[0]._replace(name=head))  # the embedding's shape
    heads = {head: stored[head]} if head and head in stored else {}
    refuse(find_problems(expected, kept | heads if head == LM_HEAD else kept, block), source)
    return kept | heads


def assign(
    root: nn.Module,
    prefix: str,
    tensors: Mapping[str, Tensor],
    precision: Precision,
    device_of: Callable[[str], torch.device | str] | None = None,
) -> set[str]:
    """Give each module under `root` its tensors, uncopied where the dtype allows. Returns the names not found.

    A tensor goes to `device_of(its module's path)` before it is converted. On "disk", a matrix stays as it is stored.
    """
    missing = set()
    for path, module in root.named_modules(prefix=prefix):
        slots: dict[str, Any] = module._parameters | module._buffers
        for key, placeholder in slots.items():
            name = f"{path}.{key}"
            if placeholder is None or key in module._non_persistent_buffers_set or key.endswith(SCALE_SUFFIX):
                continue
            if name not in tensors:
                missing.add(name)
                continue
            tensor, scale = tensors[name], tensors.get(name + SCALE_SUFFIX)
            device = device_of(path) if device_of else None
            if device is not None and device != "disk":
                tensor, scale = tensor.to(device), None if scale is None else scale.to(device)
            if isinstance(module, Linear) and key == "weight":
                tensor, scale = precision.convert(name, tensor, scale, module.compute_dtype)
                if scale is None:
                    module.set_weight(tensor if device == "disk" else tensor.to(module.compute_dtype))
                else:
                    module.set_weight(tensor, scale.float(), precision.format)
            else:
                _assign_plain(module, key, tensor, placeholder)
            vars(module)["_is_hf_initialized"] = True  # or Transformers would draw its weights
    return missing


def _assign_plain(module: nn.Module, key: str, tensor: Tensor, placeholder: Tensor) -> None:
    # Routing is decided in FP32, so a router that was stored so is not rounded.
    exact = (
        isinstance(module, DeepseekV3TopkRouter)
        and tensor.dtype == torch.float32
        and placeholder.dtype != torch.float64
    )
    tensor = tensor if exact else tensor.to(placeholder.dtype)
    setattr(module, key, nn.Parameter(tensor) if isinstance(placeholder, nn.Parameter) else tensor)
