"""peft on a distributed model. It knows nothing of ranks that hold different modules, and has no hook to tell it by.

Each wrapper leaves every other model to the original. peft's models pass attribute look-ups on to ours.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..errors import UnsupportedError
from ..integrations.patching import after_import, wrap
from .saving import Collector

Original = Callable[..., Any]


@cache
def patch_peft() -> None:
    after_import("peft", _patch)


def _patch() -> None:
    import peft
    from peft.tuners.tuners_utils import BaseTuner

    wrap(BaseTuner, "inject_adapter", _inject_and_distribute)
    wrap(BaseTuner, "_check_merge_allowed", _refuse_to_merge)
    wrap(peft.LoraModel, "_remap_adapter_state_dict_for_load", _load_own_tensors)
    wrap(peft.peft_model, "get_peft_model_state_dict", _tensors_of_all_ranks)
    wrap(peft.PeftModel, "save_pretrained", _save_from_rank_0)


def _inject_and_distribute(
    original: Original, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    sharding = getattr(model, "_sharding", None)
    copied = set(getattr(tuner.peft_config[adapter_name], "modules_to_save", None) or ()) - {"score", "classifier"}
    if sharding and sharding.shards_weights and copied:
        raise UnsupportedError(f"modules_to_save cannot copy {min(copied)}, which FSDP2 has sharded")
    original(tuner, model, adapter_name, *args, **kwargs)
    if sharding:
        sharding.hold_new_parameters()


def _refuse_to_merge(original: Original, tuner: Any) -> None:
    if getattr(tuner.model, "_sharding", None):
        raise UnsupportedError("An adapter cannot be merged into a sharded model: save it, and merge in one process")
    original(tuner)


def _load_own_tensors(
    original: Original, cls: type, model: Any, config: Any, adapter_name: str, state_dict: dict[str, Tensor]
) -> Any:
    if _is_distributed(model):
        elsewhere = {
            f"{path}.{name}".removeprefix("base_model.model.")
            for path, module in model.named_modules()
            for name, child in module._modules.items()
            if child is None
        }
        state_dict = {name: tensor for name, tensor in state_dict.items() if elsewhere.isdisjoint(_parents(name))}
    return original(cls, model, config, adapter_name, state_dict)


def _tensors_of_all_ranks(original: Original, model: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    tensors = original(model, *args, **kwargs)
    if not _is_distributed(model):
        return tensors
    collector = Collector(tensors, model.device)
    return collector.collect(collector.placeholders)


def _save_from_rank_0(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_distributed(model):
        return original(model, *args, **kwargs)
    original(model, *args, **kwargs | {"is_main_process": dist.get_rank() == 0})
    return dist.barrier()


def _is_distributed(model: Any) -> bool:
    return bool(getattr(model, "_sharding", None) or getattr(model, "_pipeline", None))


def _parents(name: str) -> list[str]:
    parts = name.removeprefix("base_model.model.").split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]
