"""The base class of every head: Transformers' interface, each part of which is passed to the package that does it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.utils.output_capturing import OutputRecorder

from . import integrations, ops
from .checkpoint.tensors import is_projection
from .configuration import DeepseekV3Config
from .distributed import ranks
from .errors import UnsupportedError
from .integrations.transformers import is_building_another_model
from .layers.attention import DeepseekV3Attention
from .layers.decoder import DeepseekV3DecoderLayer
from .layers.linear import Linear, packed_keys
from .layers.mtp import MtpLayer
from .layers.router import DeepseekV3TopkRouter
from .loading import loader, mtp, saving
from .loading.plan import LoadPlan
from .loading.precision import Precision
from .placement import split
from .placement.plan import Placement
from .training.stage import Stage


class DeepseekV3PreTrainedModel(PreTrainedModel):
    config: DeepseekV3Config
    config_class = DeepseekV3Config
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["DeepseekV3DecoderLayer"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _supports_sdpa = True
    _can_compile_fullgraph = True
    _can_record_outputs = {
        "hidden_states": DeepseekV3DecoderLayer,
        "attentions": DeepseekV3Attention,
        "router_logits": OutputRecorder(DeepseekV3TopkRouter, index=0),
    }

    # At most one of these is set: the model lies on several devices, is sharded over ranks, or is a pipeline.
    _split: Placement | None = None
    _sharding: Any = None
    _pipeline: Any = None

    def __init__(self, config: DeepseekV3Config) -> None:
        integrations.require("modeling")
        super().__init__(config)
        # Stored MTP layers wait here, outside the module tree, so that nothing moves, adapts or trains them unasked.
        self.dormant_mtp: dict[str, Tensor] = {}
        self._precision = Precision()
        self._unusually_stored: dict[str, Tensor] = {}
        self._spare: dict[str, Tensor] = {}  # stored and unused, and kept only to be saved again
        self._gguf_vocab_size: int | None = None

    def post_init(self) -> None:
        if self.base_model is self and (scheme := self.config.scheme) and scheme.formats:
            if is_building_another_model():
                raise UnsupportedError(
                    "Another model's loader cannot fill quantized weights of ours: subclass DeepseekV3PreTrainedModel "
                    "or one of its heads, or load this part with its own from_pretrained"
                )
            for path, module in self.named_modules(prefix="model"):
                if isinstance(module, Linear) and is_projection(path):
                    module.allocate(scheme.format_of(path))
        super().post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        std = self.config.initializer_range
        if isinstance(module, DeepseekV3TopkRouter):
            initialization.normal_(module.weight, std=std)
            if module.e_score_correction_bias is not None:
                initialization.zeros_(module.e_score_correction_bias)
        elif not (isinstance(module, Linear) and module.format.is_packed):
            super()._init_weights(module)
        elif not module.weight.is_meta:
            drawn = torch.randn(module.out_features, module.in_features, device=module.weight.device) * std
            module.set_weight(ops.quantize(drawn, module.format))

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        with loader.refusing(pretrained_model_name_or_path):
            plan = LoadPlan.read(cls.config_class, pretrained_model_name_or_path, kwargs)
            return loader.Loader(plan).run(super().from_pretrained, *args)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        if expected_keys is None:
            return loader.current.get().fill(model, state_dict, checkpoint_files, load_config)
        from .integrations.peft import load_adapter_tensors

        return load_adapter_tensors(model, state_dict, checkpoint_files, expected_keys), None

    def _load_and_finalize_distributed_pretrained_model(self, folder: str, *_: Any) -> NoReturn:
        raise UnsupportedError(f"{folder} is a distributed_checkpoint: join it with consolidate_distributed_checkpoint")

    def save_pretrained(
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "5GB",
        variant: str | None = None,
        token: str | bool | None = None,
        save_peft_format: bool = True,
        save_original_format: bool = True,  # ours are the original names either way
        distributed_checkpoint: bool = False,
        **hub_options: Any,
    ) -> None:
        """Write the published layout, MTP included. Saving over the folder that the model came from is safe.

        With `distributed_config`, every rank must call this, and rank 0 writes.
        """
        if distributed_checkpoint:
            raise UnsupportedError("distributed_checkpoint is not supported: the default layout needs no more memory")
        folder = Path(save_directory)
        if getattr(self, "_hf_peft_config_loaded", False):
            files = saving.save_adapter(
                self, folder, is_main_process, state_dict=state_dict, save_peft_format=save_peft_format
            )
        else:
            files = saving.save_weights(self, folder, state_dict, max_shard_size, variant, is_main_process)
        if push_to_hub and files:
            saving.upload(self, folder, files, token=token, **hub_options)

    def load_mtp(self) -> list[MtpLayer]:
        """The MTP layers. On the first call the stored ones join `layers`, after the last decoder layer."""
        if self._pipeline:
            raise UnsupportedError("MTP layers do not run under pp_size. They are kept, and saved unchanged")
        if self.dormant_mtp and self._sharding and self._sharding.is_independent:
            raise UnsupportedError("Call load_mtp on every rank before independent_ranks")
        return mtp.wake(self)

    def add_mtp(self) -> MtpLayer:
        """Append a new, randomly initialized MTP layer that shares the model's embedding and head."""
        return mtp.add(self)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """A packed matrix counts as its values, and not as the bytes or words that hold them."""
        count = super().num_parameters(only_trainable, exclude_embeddings)
        packed: dict[Tensor, Any] = {}
        for module in () if only_trainable else self.modules():
            if packed_keys(module):
                packed.setdefault(module.weight, module)  # a tied head's is the embedding's
        counted = (
            module for module in packed.values() if not (exclude_embeddings and isinstance(module, nn.Embedding))
        )
        return count + sum(math.prod(module.operand().shape) - module.weight.numel() for module in counted)

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        super().tie_weights(*args, **kwargs)
        head = self.get_output_embeddings()
        if isinstance(head, Linear) and head.weight is (table := self.get_input_embeddings()).weight:
            head.share(table)  # Transformers gave it the tensor, but not its format

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Resizes the tables of the MTP layers too. Packed tables become plain if their size changes."""
        self._refuse_if_distributed("resize_token_embeddings", "resize and save in one process")
        rows = len(self.get_input_embeddings().weight)
        if new_num_tokens not in (None, rows) or rows % (pad_to_multiple_of or 1):
            mtp.expand_tables(self)
        resize = partial(super().resize_token_embeddings, new_num_tokens, pad_to_multiple_of, mean_resizing)
        return mtp.resize_tables(self, resize)

    def add_adapter(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_distributed("add_adapter", "use get_peft_model")
        return super().add_adapter(*args, **kwargs)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_distributed("load_adapter", "use PeftModel.from_pretrained")
        loaded = super().load_adapter(*args, **kwargs)
        if self._split:  # Transformers goes by `hf_device_map`, which does not list each expert
            split.settle(self, self._split)
        return loaded

    set_adapter = integrations.switching_adapters(PreTrainedModel.set_adapter)
    enable_adapters = integrations.switching_adapters(PreTrainedModel.enable_adapters)
    disable_adapters = integrations.switching_adapters(PreTrainedModel.disable_adapters)
    delete_adapter = integrations.switching_adapters(PreTrainedModel.delete_adapter)

    def placement(self) -> Placement:
        """Where the model's weights are at this moment."""
        return split.placement_of(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        super()._apply(fn, *args, **kwargs)
        split.end_if_moved(self, fn)
        return self

    def independent_ranks(self) -> AbstractContextManager[None]:
        """Under expert parallelism: a block without gradients in which each rank runs as many forwards as it likes.

        All ranks must enter it. One that reaches the end serves the others with its experts until they do.
        """
        return ranks.independent(self)

    def pipeline_stages(self, batch: int, length: int) -> list[Any]:
        """This rank's two stages for microbatches of this shape, to run under `ScheduleDualPipeV`."""
        if not self._pipeline:
            raise UnsupportedError("pipeline_stages needs a model loaded with DistributedConfig(pp_size=N)")
        return self._pipeline.stages(batch, length, partial(Stage, self))

    @cached_property
    def _ddp_params_and_buffers_to_ignore(self) -> set[str]:
        """DDP would broadcast FP8 codes, which gloo does not know, and send their scales again before every forward."""
        names = [f"{path}.{key}" for path, module in self.named_modules() for key in packed_keys(module)]
        return {prefix + name for name in names for prefix in ("", "base_model.model.")}  # peft's wrapper asks us too

    def _refuse_if_distributed(self, feature: str, advice: str) -> None:
        if self.is_distributed_loading_by_transformers:
            raise UnsupportedError(f"{feature} does not support distributed_config: {advice}")
