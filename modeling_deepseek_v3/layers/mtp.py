"""The multi-token prediction layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ..configuration import DeepseekV3Config
from .decoder import DecoderLayer
from .fusion import project
from .linear import Linear
from .norm import RMSNorm


class SharedHead(nn.Module):
    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = Linear(config.hidden_size, config.vocab_size)


class MtpLayer(DecoderLayer):
    """From the hidden state at position i and token i + 1, the hidden state that predicts token i + 2."""

    def __init__(self, config: DeepseekV3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.enorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hnorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.eh_proj = Linear(2 * config.hidden_size, config.hidden_size)
        self.shared_head = SharedHead(config)

    def forward(self, hidden_states: Tensor, next_ids: Tensor, **attention_arguments: Any) -> Tensor:  # type: ignore[override]
        """Takes and gives hidden states after their final norm; `shared_head.head` turns the result into logits."""
        # The embedding comes first: the weights were trained so, though the paper writes the reverse.
        joined = torch.cat([self.enorm(self.embed_tokens(next_ids)), self.hnorm(hidden_states)], -1)
        return self.shared_head.norm(super().forward(project(self.eh_proj, joined), **attention_arguments))
