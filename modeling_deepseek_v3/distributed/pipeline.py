"""Stages for `torch.distributed.pipelining`, in DualPipe's V: of 2N stages, rank r holds r and 2N − 1 − r."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from ..errors import UnsupportedError
from ..layers.mask import positions_and_mask
from ..training.losses import BalanceLoss
from ..training.routing import sequence_ids


class Stage(nn.Module):
    """A run of layers, from token ids or hidden states to hidden states or logits.

    Beside them it passes on the balance loss of all layers so far. `ExpertLoad` and `update_router_bias` take a stage
    as they take a model.
    """

    is_pipeline_stage = True

    def __init__(self, model: Any, layers: range) -> None:
        super().__init__()
        base, self.config = model.base_model, model.config
        is_last = layers.stop == self.config.num_hidden_layers
        self.embed_tokens = base.embed_tokens if layers.start == 0 else nn.Identity()
        self.rotary_emb = base.rotary_emb
        self.layers = nn.ModuleList(base.layers[index] for index in layers)
        self.head = nn.Sequential(base.norm, model.lm_head) if is_last else nn.Identity()
        self.training = model.training

    def forward(
        self,
        x: Tensor,
        *balance_so_far: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        hidden = self.embed_tokens(x)
        positions, mask = positions_and_mask(hidden, attention_mask, position_ids, None, {})
        angles = self.rotary_emb(hidden, positions)
        with BalanceLoss(self) as balance:
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=angles, attention_mask=mask)
        # A schedule sends a gradient back for each output, so even dense layers' zero must be in the graph.
        zero = hidden[0, 0, :1].float() * 0
        own = zero + balance.total(sequence_ids(hidden, attention_mask, position_ids))
        return self.head(hidden), sum(balance_so_far, own)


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

    def stages(self, batch: int, length: int) -> list[PipelineStage]:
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
            PipelineStage(Stage(self.model, layers), i, input_args=edges[i], output_args=edges[i + 1], **common)
            for i, layers in self.own.items()
        ]


def _refuse_to_run(*_: Any, **__: Any) -> None:
    raise UnsupportedError("With pp_size, a rank holds only some layers: run `pipeline_stages()` under a schedule")
