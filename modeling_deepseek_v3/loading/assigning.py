"""Choose a checkpoint's tensors, and give them to a model that was built without any."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from .. import ops
from ..checkpoint.reading import map_together
from ..checkpoint.tensors import HEADS, LM_HEAD, TensorSpec, dtype_of, is_projection, layer_of, owner_of
from ..checkpoint.validation import Stored, find_problems, packed_others, refuse, stored_format
from ..errors import CheckpointError
from ..formats import Scheme
from ..layers.linear import Linear
from ..layers.router import DeepseekV3TopkRouter
from ..placement.plan import Placement
from ..placement.request import torch_device
from .precision import Precision

logger = logging.get_logger("transformers." + __name__)


def head_tensors(model: Any) -> dict[str, Tensor]:
    """Whatever the model holds outside its transformer."""
    if model.base_model is model:
        return {}
    heads = nn.ModuleDict({name: child for name, child in model.named_children() if child is not model.base_model})
    own = model._parameters | {
        key: x for key, x in model._buffers.items() if key not in model._non_persistent_buffers_set
    }
    return {key: x for key, x in own.items() if x is not None} | heads.state_dict()


def select_tensors(
    model: Any, specs: Sequence[TensorSpec], stored: Mapping[str, Stored], stated: Scheme, settings: Any, source: object
) -> dict[str, Stored]:
    """The tensors of this model, MTP layers included. Refuses a checkpoint that differs in more than its head."""
    if fused := next((name for name in stored if name.endswith("experts.gate_up_proj")), None):
        raise CheckpointError(f"{source}: {fused} holds fused experts; `deepseek-v3 convert` splits them")
    architecture, head = model.config.architecture, head_tensors(model)
    kept = {name: tensor for name, tensor in stored.items() if (layer_of(name) or 0) < architecture.mtp_layers.stop}
    if len(kept) < len(stored):
        logger.warning(f"num_hidden_layers is {architecture.num_hidden_layers}: the later layers are left out.")

    other_heads, lm_head = set(HEADS) - head.keys(), owner_of(LM_HEAD)
    if packed_others([lm_head], kept, stated):
        if LM_HEAD not in head:
            other_heads |= {f"{lm_head}.{key}" for key in stored_format(lm_head, kept, stated).keys}
        elif architecture.tie_word_embeddings:
            raise CheckpointError(f"{source}: {lm_head} is quantized, and so not tied: pass tie_word_embeddings=False")
    for name in (head.keys() & kept.keys()) - {LM_HEAD}:
        if kept[name].shape != head[name].shape:
            if not settings.ignore_mismatched_sizes:
                raise CheckpointError(
                    f"{source}: {name} has shape {list(kept[name].shape)}, but num_labels={model.config.num_labels} "
                    f"needs {list(head[name].shape)}; pass ignore_mismatched_sizes=True for a new head"
                )
            other_heads.add(name)
    kept = {name: tensor for name, tensor in kept.items() if name not in other_heads}

    needed = set() if architecture.tie_word_embeddings else {LM_HEAD}
    own = [TensorSpec(name, tuple(x.shape), dtype_of(x)) for name, x in head.items() if name in kept or name in needed]
    refuse(find_problems([spec for spec in specs if spec.name != LM_HEAD] + own, kept, stated, map_together), source)
    return kept


def assign(
    root: nn.Module, prefix: str, tensors: Mapping[str, Tensor], precision: Precision, plan: Placement | None = None
) -> set[str]:
    """Give each module under `root` its tensors, uncopied where the dtype allows. Returns the names not found.

    A tensor goes to its device before it is converted. On "disk", a matrix stays as it is stored.
    """
    missing = set()
    module: Any
    for path, module in root.named_modules(prefix=prefix):
        slots: dict[str, Any] = module._parameters | module._buffers
        keys = [key for key in slots if slots[key] is not None and key not in module._non_persistent_buffers_set]
        if not keys:
            continue
        home = plan.get(path.removeprefix(f"{prefix}.")) if plan else None
        device, absent = None if home is None else torch_device(home), set()
        for key in keys:
            name = f"{path}.{key}" if path else key
            is_matrix = isinstance(module, Linear) or path in precision.stated.listed
            if is_matrix and key == "weight" and (is_projection(path) or _is_stored(path, tensors, precision)):
                weight = precision.read(path, tensors, module.compute_dtype, device)
                is_cast = not weight.format.is_packed and home != "disk"
                module.set_weight(ops.Weight(weight.data.to(module.compute_dtype)) if is_cast else weight)
            elif name in tensors:
                _assign_plain(module, key, tensors[name].to(device), slots[key])
            else:
                absent.add(name)
        vars(module)["_is_hf_initialized"] = not absent  # or Transformers would draw its weights
        missing |= absent
    return missing


def _is_stored(module: str, tensors: Mapping[str, Tensor], precision: Precision) -> bool:
    return f"{module}.{precision.stored_format(module, tensors).keys[0]}" in tensors


def _assign_plain(module: nn.Module, key: str, tensor: Any, placeholder: Tensor) -> None:
    # Routing is decided in FP32, so a router that was stored so is not rounded.
    is_exact = isinstance(module, DeepseekV3TopkRouter) and tensor.dtype == torch.float32
    tensor = tensor if is_exact and placeholder.dtype != torch.float64 else tensor.to(placeholder.dtype)
    tensor = nn.Parameter(tensor, placeholder.requires_grad) if isinstance(placeholder, nn.Parameter) else tensor
    tensor._is_hf_initialized = True  # also if the rest of its module is drawn
    setattr(module, key, tensor)
