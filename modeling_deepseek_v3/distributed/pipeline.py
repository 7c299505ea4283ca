"""Stages for `torch.distributed.pipelining`, in DualPipe's V: of 2N stages, rank r holds r and 2N − 1 − r."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from ..errors import UnsupportedError


class Pipeline:
    """Leaves a model only the modules of this rank's two stages."""

    def __init__(self, model: Any, group: dist.ProcessGroup, device: torch.device) -> None:
        self.model, self.group, self.device = model, group, device
        base, depth, self.count = model.base_model, model.config.num_hidden_layers, 2 * group.size()
        if model.get_output_embeddings() is None:
            raise UnsupportedError(f"pp_size needs the causal language model, not {type(model).__name__}")
        if model.config.tie_word_embeddings:
            raise UnsupportedError("pp_size does not support tie_word_embeddings")
        if depth < self.count:
            raise UnsupportedError(f"pp_size={group.size()} needs {self.count} layers, but the model has {depth}")
        runs = [range(*ends) for ends in pairwise(stage * depth // self.count for stage in range(self.count + 1))]
        self.own = {stage: runs[stage] for stage in (group.rank(), self.count - 1 - group.rank())}
        for index in set(range(depth)).difference(*self.own.values()):
            base.layers._modules[str(index)] = None
        if group.rank() > 0:
            base.embed_tokens = base.norm = model.lm_head = None
        base.register_forward_pre_hook(_refuse_to_run)
        model.generate = _refuse_to_run

    def stages(self, batch: int, length: int, make: Callable[[range], nn.Module]) -> list[PipelineStage]:
        """With its shapes given, a stage is spared a trial run on made-up values, which the routers would count."""
        config, dtype = self.model.config, self.model.dtype

        def activations(width: int) -> tuple[Tensor, Tensor]:
            states = torch.empty(batch, length, width, dtype=dtype, device="meta", requires_grad=True)
            return states, torch.empty(1, dtype=torch.float32, device="meta", requires_grad=True)

        ids = (torch.empty(batch, length, dtype=torch.int64, device="meta"),)
        edges = [ids, *[activations(config.hidden_size)] * (self.count - 1), activations(config.vocab_size)]
        # An empty weight pass makes each backward whole. Split, the experts' products would be computed in both halves.
        common: dict[str, Any] = {
            "num_stages": self.count,
            "device": self.device,
            "group": self.group,
            "dw_builder": lambda: lambda: None,
        }
        return [
            PipelineStage(make(layers), i, input_args=edges[i], output_args=edges[i + 1], **common)
            for i, layers in self.own.items()
        ]


def _refuse_to_run(*_: Any, **__: Any) -> None:
    raise UnsupportedError("With pp_size, a rank holds only some layers: run `pipeline_stages()` under a schedule")
