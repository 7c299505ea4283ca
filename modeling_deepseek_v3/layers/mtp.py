"""The multi-token prediction layer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from ..configuration import DeepseekV3Config
from ..ops import KeyMask
from .decoder import DeepseekV3DecoderLayer
from .embedding import Embedding
from .fusion import project
from .linear import Linear
from .norm import DeepseekV3RMSNorm


class SharedHead(nn.Module):
    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        self.norm = DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = Linear(config, config.hidden_size, config.vocab_size)


class MtpLayer(DeepseekV3DecoderLayer):
    """From the hidden state at position i and token i + 1, the hidden state that predicts token i + 2."""

    def __init__(self, config: DeepseekV3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.enorm = DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hnorm = DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.eh_proj = Linear(config, 2 * config.hidden_size, config.hidden_size)
        self.shared_head = SharedHead(config)

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, next_ids: Tensor, last_only: bool = False, **attention_arguments: Any
    ) -> Tensor:
        """Takes and gives hidden states after their final norm; `shared_head.head` turns the result into logits.

        With `last_only`, the earlier positions only enter the cache, which needs neither attention nor experts.
        """
        # The embedding comes first: the weights were trained so, though the paper writes the reverse.
        joined = torch.cat([self.enorm(self.embed_tokens(next_ids)), self.hnorm(hidden_states)], -1)
        hidden = project(self.eh_proj, joined)
        if last_only and hidden.shape[1] > 1:
            hidden, attention_arguments = self._cache_all_but_last(hidden, **attention_arguments)
        return self.shared_head.norm(super().forward(hidden, **attention_arguments))

    def _cache_all_but_last(
        self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: KeyMask, cache: Cache
    ) -> tuple[Tensor, dict[str, Any]]:
        cos, sin = position_embeddings
        angles = cos[:, :-1].contiguous(), sin[:, :-1].contiguous()
        self.self_attn.remember(self.input_layernorm(hidden[:, :-1].contiguous()), angles, cache)
        hidden, cos, sin, end = (x[:, -1:].contiguous() for x in (hidden, cos, sin, attention_mask.end))
        mask = KeyMask(end, valid=attention_mask.valid)
        return hidden, {"position_embeddings": (cos, sin), "attention_mask": mask, "cache": cache}
