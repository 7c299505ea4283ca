"""Transformers' continuous batching, without the memory that this model does not need."""

import copy
import math
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig, GenerationMixin
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown

_HEADROOM = 1.25  # the scheduler admits no request once the cache is nearly full
_SMALL_SHARE = 0.25  # of free memory: such a cache surely leaves room for the activations


class _MasklessManager(ContinuousBatchingManager):
    def _build_cache_and_batch_processor(self, *args: Any) -> Any:
        """Under "sdpa" or "eager", Transformers keeps a mask of batch tokens × cache tokens. We read the lengths."""
        config = self.model.config
        implementation, config._attn_implementation = config._attn_implementation, None
        try:
            return super()._build_cache_and_batch_processor(*args)
        finally:
            config._attn_implementation = implementation


class ContinuousBatchingMixin(GenerationMixin):
    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> ContinuousBatchingManager:
        manager = super().init_continuous_batching(*args, **kwargs)
        manager.__class__ = _MasklessManager  # Transformers has no hook for the class
        settings = manager.continuous_batching_config
        settings.use_cuda_graph = (False, settings.cuda_graph_booleans[1])  # prompts are told apart on the host
        return manager

    def generate_batch(
        self,
        inputs: list[list[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Takes no more cache than the requests can fill. Transformers takes most memory, evicting mapped weights."""
        config = generation_config or self.generation_config
        settings = copy.copy(
            continuous_batching_config or config.continuous_batching_config or ContinuousBatchingConfig()
        )
        new_tokens = kwargs.get("max_new_tokens") or config.max_new_tokens
        if new_tokens and not (persistent_manager or settings.num_blocks or settings.max_memory_percent):
            pages = sum((len(prompt) + new_tokens) // settings.page_size + 1 for prompt in inputs)
            pages = math.ceil(pages * (config.num_return_sequences or 1) * _HEADROOM)
            settings.num_blocks = pages if self._is_small_cache(pages * settings.page_size) else None
        return super().generate_batch(
            inputs, generation_config, settings, record_timestamps, progress_bar, persistent_manager, *args, **kwargs
        )

    def _is_small_cache(self, tokens: int) -> bool:
        width = self.config.num_hidden_layers * (self.config.kv_lora_rank + self.config.qk_rope_head_dim)
        _, total, reserved, allocated = get_device_and_memory_breakdown()
        return tokens * width * self.dtype.itemsize < _SMALL_SHARE * (total - max(reserved, allocated))
