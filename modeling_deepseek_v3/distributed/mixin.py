"""`from_pretrained(distributed_config=...)`. Transformers starts the process group and the mesh; we do the sharding.

The rest of this package is imported only by a model that is distributed.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import DistributedConfig

from ..checkpoint.loading import assign
from ..checkpoint.tensors import LM_HEAD, SCALE_SUFFIX
from ..errors import UnsupportedError
from ..layers.mtp import MtpLayer
from ..placement.mixin import PlacementMixin

_UNSUPPORTED_OPTIONS = ("enable_sequence_parallel", "fsdp_plan", "ep_plan", "fsdp_cpu_offload", "fsdp_mixed_precision")


class DistributedMixin(PlacementMixin):
    _sharding: Any = None
    _pipeline: Any = None

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("distributed_config") is not None and kwargs.get("device_map") is not None:
            raise UnsupportedError("Pass either device_map or distributed_config, which gives each rank one device")
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if model._pipeline:
            model.to(model._pipeline.device)
        elif model._sharding:
            model._sharding.finish()
            if model.can_generate():
                model.generate = _on_all_ranks(model, model.generate)
        return loaded

    @classmethod
    def prepare_distribute_model(cls, distributed_config: Any, device_map: Any = None) -> tuple[Any, Any, Any]:
        if isinstance(distributed_config, dict):
            distributed_config = DistributedConfig.from_dict(distributed_config)
        _refuse_unsupported(distributed_config)
        config, _, meshes = super().prepare_distribute_model(distributed_config)
        return config, None if meshes else device_map, meshes  # with no device map, the loader only maps the files

    @classmethod
    def maybe_distribute_model(cls, model: Any, distributed_config: DistributedConfig, mesh_manager: Any) -> Any:
        """Before any weight is loaded, drop the modules that other ranks hold."""
        if mesh_manager is None:
            return model
        if model.config.quantization:  # FP8 is hidden while loading
            raise UnsupportedError("distributed_config supports plain and FP8 weights, but no other quantization")
        from .adapters import patch_peft

        patch_peft()
        model._is_distributed_loading_by_transformers, model._fsdp_size = True, distributed_config.fsdp_size
        ranks = mesh_manager.get_mesh("pp")
        device = torch.device(ranks.device_type)
        if device.type != "cpu":
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if distributed_config.pp_size > 1:
            from .pipeline import Pipeline

            model._pipeline = Pipeline(model, ranks.get_group(), device)
        else:
            from .sharding import Sharding

            model._sharding = Sharding(model, distributed_config, mesh_manager, device)
        return model

    @cached_property
    def _ddp_params_and_buffers_to_ignore(self) -> set[str]:
        """DDP would broadcast FP8 codes, which gloo does not know, and send their scales again before every forward."""
        scales = [name for name, _ in self.named_buffers() if name.endswith(SCALE_SUFFIX)]
        names = scales + [name.removesuffix(SCALE_SUFFIX) for name in scales]
        return {prefix + name for name in names for prefix in ("", "base_model.model.")}  # peft's wrapper asks us too

    @contextmanager
    def independent_ranks(self) -> Iterator[None]:
        """Under expert parallelism: a block without gradients in which each rank runs as many forwards as it likes.

        All ranks must enter it. One that reaches the end serves the others with its experts until they do.
        """
        if self._pipeline or (self._sharding and self._sharding.needs_lockstep):
            raise UnsupportedError("independent_ranks needs expert parallelism: set ep_size")
        with torch.no_grad(), self._sharding.independent_ranks() if self._sharding else nullcontext():
            yield

    def pipeline_stages(self, batch: int, length: int) -> list[Any]:
        """This rank's two stages for microbatches of this shape, to run under `ScheduleDualPipeV`."""
        if not self._pipeline:
            raise UnsupportedError("pipeline_stages needs a model loaded with DistributedConfig(pp_size=N)")
        return self._pipeline.stages(batch, length)

    def _assign(self, root: nn.Module, prefix: str, tensors: dict[str, Tensor]) -> Iterable[str]:
        """Layer by layer, so that a load that casts or dequantizes never holds more than one layer whole."""
        if not self._sharding:
            return super()._assign(root, prefix, tensors)
        layers, missing = self.base_model.layers, set()
        for index, layer in enumerate(layers):
            missing |= assign(layer, f"model.layers.{index}", tensors, self.precision)
            self._sharding.distribute_layer(layer)
        self.base_model.layers = None
        missing |= assign(root, prefix, tensors, self.precision)
        self.base_model.layers = layers
        return missing

    def _load_and_finalize_distributed_pretrained_model(self, folder: str, *_: Any) -> NoReturn:
        raise UnsupportedError(f"{folder} is a distributed_checkpoint: join it with consolidate_distributed_checkpoint")

    def load_mtp(self) -> list[MtpLayer]:
        if self._pipeline:
            raise UnsupportedError("MTP layers do not run under pp_size. They are kept, and saved unchanged")
        if self.dormant_mtp and self._sharding and self._sharding.is_independent:
            raise UnsupportedError("Call load_mtp on every rank before independent_ranks")
        return super().load_mtp()

    def _holds_same(self, own: Tensor, trunks: Any) -> bool:
        return super()._holds_same(own, trunks.full_tensor() if hasattr(trunks, "full_tensor") else trunks)

    def _place_mtp(self, layer: MtpLayer, index: int) -> None:
        if self._sharding:
            self._sharding.distribute_mtp(layer, is_new=not self.dormant_mtp)
        else:
            super()._place_mtp(layer, index)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_distributed("load_adapter", "use PeftModel.from_pretrained")
        return super().load_adapter(*args, **kwargs)

    def add_adapter(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_distributed("add_adapter", "use get_peft_model")
        return super().add_adapter(*args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        self._refuse_if_distributed("resize_token_embeddings", "resize and save in one process")
        return super().resize_token_embeddings(*args, **kwargs)

    def _refuse_if_distributed(self, feature: str, advice: str) -> None:
        if self.is_distributed_loading_by_transformers:
            raise UnsupportedError(f"{feature} does not support distributed_config: {advice}")

    def save_pretrained(
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "5GB",
        variant: str | None = None,
        **kwargs: Any,
    ) -> None:
        """With `distributed_config`, every rank must call this. Rank 0 writes the published layout."""
        if kwargs.get("distributed_checkpoint"):
            raise UnsupportedError("distributed_checkpoint is not supported: the default layout needs no more memory")
        if not self.is_distributed_loading_by_transformers:
            return super().save_pretrained(
                save_directory, is_main_process, state_dict, push_to_hub, max_shard_size, variant, **kwargs
            )
        if push_to_hub:
            self._refuse_if_distributed("push_to_hub", "upload the saved folder")
        from .saving import save_model

        tensors = self._published_tensors(self.state_dict() if state_dict is None else state_dict)
        if (head := self.get_output_embeddings()) and head.weight is self.get_input_embeddings().weight:
            tensors.pop(LM_HEAD, None)
        return save_model(self, tensors, Path(save_directory), max_shard_size, variant)


def _refuse_unsupported(config: DistributedConfig) -> None:
    if config.tp_size > 1:
        raise UnsupportedError("Tensor parallelism (tp_size, tp_plan) is not supported: use fsdp_size=N, ep_size=N")
    if config.ep_size not in (1, config.fsdp_size):
        raise UnsupportedError("ep_size must equal fsdp_size: dp_replicate_size gives several copies of the experts")
    if config.ep_implementation not in ("auto", "all_to_all"):
        raise UnsupportedError(f"ep_implementation is {config.ep_implementation!r}, but must be all_to_all")
    for option in _UNSUPPORTED_OPTIONS:
        if getattr(config, option):
            raise UnsupportedError(f"DistributedConfig's {option} is not supported")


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
