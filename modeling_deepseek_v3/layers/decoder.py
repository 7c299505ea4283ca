"""One transformer block."""

from typing import Any

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration import DeepseekV3Config
from .attention import LatentAttention
from .feed_forward import FeedForward
from .linear import projection_maker
from .moe import MixtureOfExperts
from .norm import RMSNorm, add_and_normalize


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: DeepseekV3Config, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = LatentAttention(config, layer_idx)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = (
            MixtureOfExperts(config)
            if config.architecture.is_moe(layer_idx)
            else FeedForward(config.hidden_size, config.intermediate_size, config.hidden_act, projection_maker(config))
        )

    def forward(self, hidden_states: Tensor, **attention_arguments: Any) -> Tensor:
        attended, _ = self.self_attn(self.input_layernorm(hidden_states), **attention_arguments)
        hidden_states, normalized = add_and_normalize(self.post_attention_layernorm, attended, hidden_states)
        return hidden_states + self.mlp(normalized)
