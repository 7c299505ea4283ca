"""`from_pretrained(distributed_config=...)`. Transformers starts the process group and the mesh; we do the sharding.

The rest of this package is imported only by a model that is distributed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Any, Self

import torch
from torch import nn
from transformers import DistributedConfig, PreTrainedModel

from ..errors import UnsupportedError

_UNSUPPORTED_OPTIONS = ("enable_sequence_parallel", "fsdp_plan", "ep_plan", "fsdp_cpu_offload", "fsdp_mixed_precision")


@dataclass(frozen=True)
class Ranks:
    config: DistributedConfig

    @classmethod
    def take(cls, arguments: dict[str, Any]) -> Self | None:
        """Out of the arguments of `from_pretrained`. None for one process."""
        config = arguments.pop("distributed_config", None)
        config = DistributedConfig.from_dict(config) if isinstance(config, dict) else config
        sizes = arguments.pop("tp_size", None) or 1, config.tp_size if config else 1
        if max(sizes) > 1 or arguments.pop("tp_plan", None):
            raise UnsupportedError("Tensor parallelism (tp_size, tp_plan) is not supported: use fsdp_size=N, ep_size=N")
        if config is None:
            return None
        if arguments.get("device_map") is not None or arguments.get("max_memory"):
            raise UnsupportedError("Pass either device_map or distributed_config, which gives each rank one device")
        if config.ep_size not in (1, config.fsdp_size):
            raise UnsupportedError(
                "ep_size must equal fsdp_size: dp_replicate_size gives several copies of the experts"
            )
        if config.ep_implementation not in ("auto", "all_to_all"):
            raise UnsupportedError(f"ep_implementation is {config.ep_implementation!r}, but must be all_to_all")
        for option in _UNSUPPORTED_OPTIONS:
            if getattr(config, option):
                raise UnsupportedError(f"DistributedConfig's {option} is not supported")
        return cls(config) if config.dp_size * config.pp_size > 1 else None

    def fill(self, model: Any, prefix: str, assign: Callable[[nn.Module, str], set[str]]) -> set[str]:
        """Drop the modules that other ranks hold, and `assign` the rest their tensors. Returns the names not found."""
        from .pipeline import Pipeline
        from .sharding import Sharding

        config, _, meshes = PreTrainedModel.prepare_distribute_model(self.config)
        model.config.distributed_config = config
        model._is_distributed_loading_by_transformers, model._fsdp_size = True, config.fsdp_size
        stages = meshes.get_mesh("pp")
        device = torch.device(stages.device_type)
        if device.type != "cpu":
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if config.pp_size > 1:
            model._pipeline = Pipeline(model, stages.get_group(), device)
            return assign(model, prefix)

        # Layer by layer, so that a load that casts or dequantizes never holds more than one layer whole.
        model._sharding = Sharding(model, config, meshes, device)
        layers, missing = model.base_model.layers, set()
        for index, layer in enumerate(layers):
            missing |= assign(layer, f"model.layers.{index}")
            model._sharding.distribute_layer(layer)
        model.base_model.layers = None
        missing |= assign(model, prefix)
        model.base_model.layers = layers
        return missing

    def finish(self, model: Any) -> None:
        """Once Transformers has tied the tables and drawn any new head."""
        if model._pipeline:
            model.to(model._pipeline.device)
            return
        model._sharding.finish()
        if model.can_generate():
            model.generate = _on_all_ranks(model, model.generate)


@contextmanager
def independent(model: Any) -> Iterator[None]:
    if model._pipeline or (model._sharding and model._sharding.needs_lockstep):
        raise UnsupportedError("independent_ranks needs expert parallelism: set ep_size")
    with torch.no_grad(), model._sharding.independent_ranks() if model._sharding else nullcontext():
        yield


def _on_all_ranks(model: Any, generate: Any) -> Any:
    """`generate`, for ranks that finish at different times."""

    @wraps(generate)
    def generate_together(*args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get("assistant_model"), "_sharding", None):
            raise UnsupportedError("assistant_model must be loaded without distributed_config")
        sharding, lockstep = model._sharding, model._sharding.needs_lockstep
        if model.dormant_mtp and not sharding.is_independent:
            drafts = kwargs.get("use_mtp", (kwargs.get("generation_config") or model.generation_config).use_mtp)
            if sharding.any_rank(bool(drafts)):  # the others serve it with their experts of the MTP layer
                model.load_mtp()
        with nullcontext() if lockstep else model.independent_ranks():
            return generate(*args, **kwargs | {"synced_gpus": lockstep, "disable_compile": True})

    return generate_together
