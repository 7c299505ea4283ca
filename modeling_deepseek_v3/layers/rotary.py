"""Rotary angles, for each of Transformers' RoPE types."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, dynamic_rope_update

from ..configuration import DeepseekV3Config
from .precision import KeepsPrecision


class DeepseekV3RotaryEmbedding(KeepsPrecision):
    """Transformers' initialization and `dynamic_rope_update` read and write these attributes by name."""

    inv_freq: Tensor

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        self.config = config
        rope = config.rope_parameters
        self.rope_type = rope["rope_type"]
        self.depends_on_length = self.rope_type == "dynamic" or rope.get("short_factor") != rope.get("long_factor")
        self.max_seq_len_cached = self.original_max_seq_len = config.max_position_embeddings
        compute = ROPE_INIT_FUNCTIONS.get(self.rope_type, self.compute_default_rope_parameters)
        frequencies, self.attention_scaling = compute(config)
        self.register_buffer("inv_freq", frequencies, persistent=False)
        self.register_buffer("original_inv_freq", frequencies.clone(), persistent=False)

    @staticmethod
    def compute_default_rope_parameters(config: DeepseekV3Config) -> tuple[Tensor, float]:
        exponents = torch.arange(0, config.qk_rope_head_dim, 2, dtype=torch.float32) / config.qk_rope_head_dim
        return (config.rope_parameters["rope_theta"] ** exponents).reciprocal(), 1.0

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """FP32 cosines and sines, (B or 1, Q, P / 2), on the device of `x`."""
        if self.depends_on_length:
            self._fit_frequencies(x, position_ids)
        angles = position_ids.to(x.device).unsqueeze(-1) * self.inv_freq.to(x.device)
        if self.attention_scaling == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.attention_scaling, angles.sin() * self.attention_scaling

    @dynamic_rope_update
    def _fit_frequencies(self, x: Tensor, position_ids: Tensor) -> None:
        """The decorator does the work."""
