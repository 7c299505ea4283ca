"""Put a checkpoint's tensors into a model that was built without weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import logging

from .. import ops
from ..architecture import Architecture, Fp8Format
from ..errors import CheckpointError
from ..layers.linear import Linear
from ..layers.router import Router
from .reading import StoredTensor
from .tensors import SCALE_SUFFIX, expected_tensors, layer_of
from .validation import find_problems, refuse, with_stored_mtp

logger = logging.get_logger("transformers." + __name__)


@dataclass(frozen=True)
class Precision:
    """How projections are stored, and how the caller wants them held."""

    stored: Fp8Format = field(default_factory=Fp8Format)
    quantize: Fp8Format | None = None
    dequantize: bool = False
    keep_plain: tuple[str, ...] = ()


def select_tensors(
    stored: Mapping[str, StoredTensor], architecture: Architecture, precision: Precision, head: str | None, source: str
) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """The tensors of the model with this `head`, and those of its MTP layers. Refuses a checkpoint that differs."""
    if "embed_tokens.weight" in stored:  # saved from the model without a head
        stored = {f"model.{name}": tensor for name, tensor in stored.items()}
    if fused := next((name for name in stored if name.endswith("experts.gate_up_proj")), None):
        raise CheckpointError(f"{source}: {fused} holds fused experts; `deepseek-v3 convert` splits them")

    architecture = with_stored_mtp(architecture, stored)
    depth = architecture.mtp_layers.stop
    layers = {name: layer_of(name) or 0 for name in stored}
    if max(layers.values(), default=0) >= depth:
        logger.warning(f"num_hidden_layers is {architecture.num_hidden_layers}: the later layers are left out.")
    heads = ("lm_head.weight", "score.weight")
    kept = {name: tensor for name, tensor in stored.items() if layers[name] < depth and name not in heads}
    expected = [spec for spec in expected_tensors(architecture) if spec.name not in heads or spec.name == head]
    if head == "lm_head.weight" and head in stored and not architecture.tie_word_embeddings:
        kept[head] = stored[head]
    refuse(find_problems(expected, kept, precision.stored.block), source)
    if head == "score.weight" and head in stored:
        kept[head] = stored[head]

    mtp = {name: kept.pop(name) for name in list(kept) if layers[name] in architecture.mtp_layers}
    return kept, mtp


def assign(root: nn.Module, prefix: str, tensors: Mapping[str, Tensor], precision: Precision) -> list[str]:
    """Give each module under `root` its tensors, uncopied where the dtype allows. Returns the names not found."""
    missing = []
    for path, module in root.named_modules(prefix=prefix):
        for slots in (module._parameters, module._buffers):
            for key, placeholder in list(slots.items()):
                name = f"{path}.{key}"
                if placeholder is None or key in module._non_persistent_buffers_set or key.endswith(SCALE_SUFFIX):
                    continue
                if name not in tensors:
                    missing.append(name)
                    continue
                if isinstance(module, Linear) and key == "weight":
                    _assign_projection(module, path, tensors[name], tensors.get(name + SCALE_SUFFIX), precision)
                else:
                    _assign_plain(module, key, tensors[name], placeholder)
                loaded: Any = slots[key]
                loaded._is_hf_initialized = True
    return missing


def _assign_plain(module: nn.Module, key: str, tensor: Tensor, placeholder: Tensor) -> None:
    # Routing is decided in FP32, so a router that was stored so is not rounded.
    exact = isinstance(module, Router) and tensor.dtype == torch.float32 and placeholder.dtype != torch.float64
    tensor = tensor if exact else tensor.to(placeholder.dtype)
    setattr(module, key, nn.Parameter(tensor) if isinstance(placeholder, nn.Parameter) else tensor)


def _assign_projection(module: Linear, path: str, data: Tensor, scale: Tensor | None, precision: Precision) -> None:
    if scale is not None and precision.dequantize:
        module.set_weight(ops.dequantize(ops.Weight(data, scale.float(), precision.stored.block), module.compute_dtype))
    elif scale is not None:
        module.set_weight(data, scale.float(), precision.stored)
    elif precision.quantize and _is_quantized_by_deepseek(path) and should_convert_module(path, precision.keep_plain):
        module.set_weight(*ops.quantize(data, precision.quantize.block, precision.quantize.ue8m0), precision.quantize)
    else:
        module.set_weight(data.to(module.compute_dtype))


def _is_quantized_by_deepseek(path: str) -> bool:
    return ".self_attn." in path or ".mlp." in path
