"""What peft must do differently on our model. It goes by `model_type`, and so expects stock's fused experts.

Each wrapper leaves every other model to the original.
"""

import gc
from collections.abc import Callable
from typing import Any

import peft
from peft.tuners.lora import LoraModel
from peft.tuners.tuners_utils import (
    BaseTuner,
    _get_tuner_state_dict_key_prefixes,
    _is_key_under_prefixes,
)
from peft.utils import save_and_load, transformers_weight_conversion
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils.loading_report import LoadStateDictInfo

from ..errors import CheckpointError, UnsupportedError
from ..layers.linear import Linear, packed_keys
from ..training.adapters import split_fused_experts
from ..training.routing import find_trunk
from . import peft_biases
from .patching import wrap
from .peft_layer import LoraLinear
from .peft_targets import resolve_targets, state_fused_ranks

Tensors = dict[str, Tensor]
Original = Callable[..., Any]

# The other methods compute with the base's matrix, and would take its codes for values.
_FP8_METHODS = ("LORA", "IA3", "LN_TUNING", "TRAINABLE_TOKENS")
_PREFIX = "base_model.model."


def patch() -> None:
    wrap(BaseTuner, "inject_adapter", _inject_without_collecting)
    wrap(transformers_weight_conversion, "convert_peft_config_for_transformers", _prepare_config)
    wrap(transformers_weight_conversion, "convert_peft_adapter_state_dict_for_transformers", _split_experts)
    wrap(LoraModel, "_remap_adapter_state_dict_for_load", _place_every_tensor)
    wrap(LoraModel, "_get_adapter_state_dict", _state_ranks_for_stock)
    wrap(save_and_load, "_filter_state_dict_for_adapter_name", _without_other_adapters)
    peft_biases.patch()


def load_adapter_tensors(model: Any, tensors: Tensors | None, files: list[str], keys: list[str]) -> LoadStateDictInfo:
    """For Transformers' own `load_adapter`, whose loader would go around the wrappers above."""
    if tensors is None:
        if not files[0].endswith(".safetensors"):
            raise CheckpointError(f"{files[0]} is a pickle; only safetensors files are read")
        tensors = load_file(files[0])
    name = next(part for part in reversed(keys[0].split(".")) if part in model.peft_config)
    missing = peft.set_peft_model_state_dict(model, tensors, name).missing_keys
    return LoadStateDictInfo(set(missing) & set(keys), set(), set(), [], {}, set())


def _inject_without_collecting(original: Original, tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Each projection gains ten modules, which the garbage collector would search again and again as they grow."""
    pauses = gc.isenabled() and find_trunk(model) is not None
    if pauses:
        gc.disable()
    try:
        original(tuner, model, *args, **kwargs)
    finally:
        if pauses:
            gc.enable()


def _prepare_config(original: Original, config: Any, model: Any, conversions: Any) -> None:
    if find_trunk(model) is None:
        original(config, model, conversions)
    elif config.peft_type == "LORA":
        resolve_targets(config, model)
        if Linear not in (config._custom_modules or ()):
            config._register_custom_module({Linear: LoraLinear})
    elif any(map(packed_keys, model.modules())) and config.peft_type not in _FP8_METHODS:
        raise UnsupportedError(f"{type(config).__name__} needs a base that is not FP8; LoraConfig does not")


def _split_experts(
    original: Original, model: nn.Module, peft_config: Any, adapter_state_dict: Tensors, adapter_name: str = "default"
) -> Tensors:
    if (trunk := find_trunk(model)) is None:
        return original(model, peft_config, adapter_state_dict, adapter_name)
    split = split_fused_experts(adapter_state_dict, trunk.config.architecture)
    # With `low_cpu_mem_usage` these become the parameters, so none may be a view of another.
    return {
        name: tensor if name in adapter_state_dict else tensor.contiguous().clone() for name, tensor in split.items()
    }


def _place_every_tensor(
    original: Original, cls: type, model: nn.Module, config: Any, adapter_name: str, state_dict: Tensors
) -> Tensors:
    """peft drops a tensor that has no place, with at most a warning."""
    tensors = original(cls, model, config, adapter_name, state_dict)
    if find_trunk(model) is None:
        return tensors
    # peft has renamed the LoRA tensors that have a place, and no others.
    unrenamed = {
        name.removeprefix(_PREFIX)
        for name in tensors
        if name in state_dict or name.removesuffix(".weight") in state_dict
    }
    if unrenamed and (homeless := unrenamed - {name.removeprefix(_PREFIX) for name in model.state_dict()}):
        raise CheckpointError(
            f"{len(homeless)} of the adapter's tensors have no place in this model, such as {min(homeless)}. "
            "It may be for another model, or need load_mtp() first."
        )
    return tensors


def _state_ranks_for_stock(
    original: Original, cls: type, model: nn.Module, config: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Tensors:
    if config.peft_type == "LORA" and find_trunk(model) is not None:  # AdaLoRA's tuner is a subclass
        state_fused_ranks(config, model, adapter_name)
    return original(cls, model, config, adapter_name, *args, **kwargs)


def _without_other_adapters(original: Original, state_dict: Tensors, others: list[str], model: nn.Module) -> Tensors:
    """peft compares every key with every adapted module."""
    if find_trunk(model) is None:
        return original(state_dict, others, model)
    prefixes = {f"{prefix}.{name}" for prefix in _get_tuner_state_dict_key_prefixes(model) for name in others}
    return {
        key: tensor
        for key, tensor in state_dict.items()
        if key.rpartition(".")[2] not in others and not _is_key_under_prefixes(key, prefixes)
    }
