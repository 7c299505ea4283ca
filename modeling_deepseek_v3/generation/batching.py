"""Transformers' continuous batching, without the memory that this model does not need."""

import math
from typing import Any

from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.utils import WorkloadHints

_HEADROOM = 1.5  # the scheduler admits no request once the cache is nearly full


class LatentBatchingManager(ContinuousBatchingManager):
    workload: WorkloadHints | None

    @classmethod
    def adopt(cls, manager: Any, workload: WorkloadHints | None) -> "LatentBatchingManager":
        """Transformers has no hook for the manager's class."""
        manager.__class__ = cls
        manager.workload = None if manager.batch_processor or hasattr(manager, "workload") else workload
        settings = manager.continuous_batching_config
        settings.use_cuda_graph = (False, settings.cuda_graph_booleans[1])  # prompts are told apart on the host
        return manager

    def _run_probe_and_infer_num_sectors(self, *args: Any) -> int:
        """No more cache than the requests can fill. Transformers takes most free memory, evicting mapped weights."""
        affordable, workload = super()._run_probe_and_infer_num_sectors(*args), self.workload
        if workload is None or not workload.max_generated_length or not workload.num_requests:
            return affordable
        settings = self.continuous_batching_config
        pages = math.ceil((workload.max_prompt_length + workload.max_generated_length) / settings.page_size) + 1
        return min(affordable, math.ceil(_HEADROOM * pages * workload.num_requests))

    def _build_cache_and_batch_processor(self, *args: Any) -> Any:
        """Under "sdpa" or "eager", Transformers keeps a mask of batch tokens × cache tokens. We read the lengths."""
        config = self.model.config
        implementation, config._attn_implementation = config._attn_implementation, None
        try:
            return super()._build_cache_and_batch_processor(*args)
        finally:
            config._attn_implementation = implementation
