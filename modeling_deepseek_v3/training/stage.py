"""One stage of a training pipeline."""

from typing import Any

from torch import Tensor, nn

from ..layers.mask import positions_and_mask
from .losses import BalanceLoss
from .routing import sequence_ids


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
        balance = BalanceLoss(self)
        with balance.watch():
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=angles, attention_mask=mask)
        # A schedule sends a gradient back for each output, so even dense layers' zero must be in the graph.
        zero = hidden[0, 0, :1].float() * 0
        own = zero + balance.total(sequence_ids(hidden, attention_mask, position_ids))
        return self.head(hidden), sum(balance_so_far, own)
