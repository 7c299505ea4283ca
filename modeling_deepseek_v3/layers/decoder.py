"""One transformer block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from .. import ops
from ..configuration import DeepseekV3Config
from .attention import DeepseekV3Attention
from .feed_forward import DeepseekV3MLP
from .linear import projection_maker
from .moe import DeepseekV3MoE
from .norm import DeepseekV3RMSNorm, add_and_normalize


class DeepseekV3DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: DeepseekV3Config, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = DeepseekV3Attention(config, layer_idx)
        self.post_attention_layernorm = DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = (
            DeepseekV3MoE(config)
            if config.architecture.is_moe(layer_idx)
            else DeepseekV3MLP(
                config.hidden_size, config.intermediate_size, config.hidden_act, projection_maker(config)
            )
        )

    def forward(self, hidden_states: Tensor, runs: Sequence[slice] = (), **attention_arguments: Any) -> Tensor:
        """With `runs`, only these positions go on from attention, and each run by itself."""
        attended, _ = self.self_attn(self.input_layernorm(hidden_states), **attention_arguments)
        if runs:
            return torch.cat([self._feed_forward(attended[:, run], hidden_states[:, run]) for run in runs], 1)
        return self._feed_forward(attended, hidden_states)

    def _feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        hidden_states, normalized = add_and_normalize(self.post_attention_layernorm, attended, residual)
        return ops.add(hidden_states, self.mlp(normalized))
