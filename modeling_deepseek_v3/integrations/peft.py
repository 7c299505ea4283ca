"""Replacements for functions of peft.

It goes by `model_type`, and so expects stock's fused experts. It knows neither packed weights, nor router biases that
train, nor ranks that hold different modules.
"""

import gc
import inspect
from typing import Any

import peft
import torch.distributed as dist
from peft.tuners import tuners_utils
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils.loading_report import LoadStateDictInfo

from ..distributed.saving import Collector
from ..errors import CheckpointError, UnsupportedError
from ..layers.linear import Linear, packed_keys
from ..placement.plan import lineage
from ..training.adapters import split_fused_experts
from ..training.routing import trunk_of
from . import ours, peft_biases, peft_packed
from .patching import Original
from .peft_layer import LoraLinear
from .peft_targets import resolve_targets, state_fused_ranks

Tensors = dict[str, Tensor]

_PREFIX = "base_model.model."


def inject(original: Original, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    config, sharding = tuner.peft_config[adapter_name], getattr(model, "_sharding", None)
    copied = set(getattr(config, "modules_to_save", None) or ()) - {"score", "classifier"}
    if sharding and sharding.shards_weights and copied:
        raise UnsupportedError(f"modules_to_save cannot copy {min(copied)}, which FSDP2 has sharded")
    peft_packed.refuse_to_compute_with_codes(config, model)
    if config.peft_type == "LORA":
        resolve_targets(config, model)
        config._register_custom_module({Linear: LoraLinear} | (config._custom_modules or {}))

    was_collecting = gc.isenabled()
    gc.disable()  # each projection gains ten modules, which it would search again and again as they grow
    try:
        original(tuner, model, adapter_name, *args, **kwargs)
    finally:
        if was_collecting:
            gc.enable()

    peft_packed.make_mergeable(model)
    peft_biases.start(model, adapter_name)
    if sharding:
        sharding.hold_new_parameters()


def keep_targets(original: Original, *_: Any, **__: Any) -> None:
    """peft would rewrite them for fused experts."""


def expand_copies(original: Original, holder: Any, *args: Any, **kwargs: Any) -> None:
    """peft copies a module in order to train it whole, and a packed weight cannot be trained."""
    before = set(holder.modules())
    original(holder, *args, **kwargs)
    for module in holder.modules():
        if module not in before and packed_keys(module):
            module.expand(module.compute_dtype)


def refuse_to_merge(original: Original, tuner: Any) -> None:
    raise UnsupportedError("An adapter cannot be merged into a sharded model: save it, and merge in one process")


def split_experts(original: Original, model: nn.Module, adapter_state_dict: Tensors, **_: Any) -> Tensors:
    split = split_fused_experts(adapter_state_dict, trunk_of(model).config.architecture)
    # With `low_cpu_mem_usage` these become the parameters, so none may be a view of another.
    return {
        name: tensor if name in adapter_state_dict else tensor.contiguous().clone() for name, tensor in split.items()
    }


def tensors_to_load(
    original: Original, cls: type, model: nn.Module, config: Any, adapter_name: str, state_dict: Tensors
) -> Tensors:
    given = _of_this_rank(model, state_dict) if ours.distributed_model(model) else state_dict
    given = peft_packed.with_plain_copies(model, peft_biases.take(model, adapter_name, given))
    peft_packed.expand_overwritten(model, given)
    renamed = original(cls, model, config, adapter_name, given)
    # peft renames the LoRA tensors that have a place. It drops those that have none, with at most a warning.
    rest = {name.removeprefix(_PREFIX) for name in renamed.keys() & given} if issubclass(cls, peft.LoraModel) else set()
    if rest and (homeless := rest - {name.removeprefix(_PREFIX) for name in model.state_dict()}):
        raise CheckpointError(
            f"{len(homeless)} of the adapter's tensors have no place in this model, such as {min(homeless)}. "
            "It may be for another model, or need load_mtp() first."
        )
    return renamed


def _of_this_rank(model: nn.Module, tensors: Tensors) -> Tensors:
    elsewhere = {
        f"{path}.{name}".removeprefix(_PREFIX)
        for path, module in model.named_modules()
        for name, child in module._modules.items()
        if child is None
    }
    return {name: x for name, x in tensors.items() if elsewhere.isdisjoint(lineage(name.removeprefix(_PREFIX)))}


def hotswap(
    original: Original, model: nn.Module, state_dict: Tensors, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    original(model, peft_biases.take(model, adapter_name, state_dict), adapter_name, *args, **kwargs)


def load_adapter_tensors(model: Any, tensors: Tensors | None, files: list[str], keys: list[str]) -> LoadStateDictInfo:
    """For Transformers' own `load_adapter`, whose loader would go around the replacements above."""
    if tensors is None:
        if not files[0].endswith(".safetensors"):
            raise CheckpointError(f"{files[0]} is a pickle; only safetensors files are read")
        tensors = load_file(files[0])
    name = next(part for part in reversed(keys[0].split(".")) if part in model.peft_config)
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items()}  # no PeftModel wraps this model
    missing = peft.set_peft_model_state_dict(model, tensors, name).missing_keys
    return LoadStateDictInfo(set(missing) & set(keys), set(), set(), [], {}, set())


def tensors_to_save(
    original: Original, cls: type, model: nn.Module, config: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Tensors:
    if config.peft_type == "LORA":
        state_fused_ranks(config, model, adapter_name)
    return original(cls, model, config, adapter_name, *args, **kwargs) | peft_biases.moved(model, adapter_name)


def with_tables(original: Original, *args: Any, **kwargs: Any) -> Tensors:
    """peft learns of a resized vocabulary from the base's config.json, which a GGUF file lacks."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if call.arguments.get("save_embedding_layers", "auto") == "auto":
        call.arguments["save_embedding_layers"] = True
    return original(*call.args, **call.kwargs)


def without_other_adapters(original: Original, state_dict: Tensors, others: list[str], model: nn.Module) -> Tensors:
    """peft compares every key with every adapted module."""
    holders = tuners_utils._get_tuner_state_dict_key_prefixes(model)
    prefixes = {f"{holder}.{name}" for holder in holders for name in others}
    return {
        key: tensor
        for key, tensor in state_dict.items()
        if key.rpartition(".")[2] not in others and not tuners_utils._is_key_under_prefixes(key, prefixes)
    }


def tensors_of_all_ranks(original: Original, model: Any, *args: Any, **kwargs: Any) -> Tensors:
    collector = Collector(original(model, *args, **kwargs), model.device)
    return collector.collect(collector.placeholders)


def save_from_rank_0(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs | {"is_main_process": dist.get_rank() == 0})
    dist.barrier()
