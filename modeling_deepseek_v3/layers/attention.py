"""Multi-head latent attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_rope_utils import yarn_apply_mscale
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import ops
from ..configuration import DeepseekV3Config
from ..errors import UnsupportedError
from .cache import rotate_and_append
from .fusion import home_of, project, weight_of
from .linear import projection_maker
from .mask import is_continuous_batch, split_requests
from .norm import DeepseekV3RMSNorm

# DeepSeek's modeling code and Transformers both leave the two inner norms at this value, whatever rms_norm_eps says.
LATENT_NORM_EPS = 1e-6
_BUILT_IN_ATTENTION = ("sdpa", "flash_attention_", "flex_attention", "paged|")


def registered_attention(config: DeepseekV3Config) -> Callable[..., Any] | None:
    """The function that a user put under the config's `attn_implementation`. Our kernels replace Transformers' own."""
    name = config._attn_implementation
    if name is None or (function := ALL_ATTENTION_FUNCTIONS.get(name)) is None:
        return None
    return None if name.startswith(_BUILT_IN_ATTENTION) and home_of(function).startswith("transformers.") else function


class DeepseekV3Attention(nn.Module):
    """Keys and values of all heads come from one low-rank latent, and position from one shared rotary key."""

    # Registered attention functions read these.
    is_causal = True
    num_key_value_groups = 1

    def __init__(self, config: DeepseekV3Config, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.heads = heads = config.num_attention_heads
        self.latent_widths = (config.kv_lora_rank, config.qk_rope_head_dim)
        self.compresses_query = bool(config.q_lora_rank)
        self.attention_dropout = config.attention_dropout or 0.0
        query_width = config.qk_nope_head_dim + config.qk_rope_head_dim
        self.scaling = yarn_apply_mscale(config.rope_parameters, query_width**-0.5)

        linear = projection_maker(config)
        if self.compresses_query:
            self.q_a_proj = linear(config.hidden_size, config.q_lora_rank, config.attention_bias)
            self.q_a_layernorm = DeepseekV3RMSNorm(config.q_lora_rank, LATENT_NORM_EPS)
            self.q_b_proj = linear(config.q_lora_rank, heads * query_width)
        else:
            self.q_proj = linear(config.hidden_size, heads * query_width)
        self.kv_a_proj_with_mqa = linear(config.hidden_size, sum(self.latent_widths), config.attention_bias)
        self.kv_a_layernorm = DeepseekV3RMSNorm(config.kv_lora_rank, LATENT_NORM_EPS)
        self.kv_b_proj = linear(config.kv_lora_rank, heads * (config.qk_nope_head_dim + config.v_head_dim))
        self.o_proj = linear(heads * config.v_head_dim, config.hidden_size, config.attention_bias)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: ops.KeyMask | Any,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        batch, length, _ = hidden_states.shape
        if type(attention_mask) is tuple:  # compressed-tensors' wrapper rebuilds a module's arguments
            attention_mask = ops.KeyMask(*attention_mask)
        if self.compresses_query:
            query = project(self.q_b_proj, self.q_a_layernorm(project(self.q_a_proj, hidden_states)))
        else:
            query = project(self.q_proj, hidden_states)
        query = query.view(batch, length, self.heads, -1)
        query, latents, rope_keys = self._append(query, hidden_states, position_embeddings, cache, kwargs)
        if function := registered_attention(self.config):
            output, weights = self._attend_with(function, query, latents, rope_keys, attention_mask, kwargs)
        elif not self.is_causal and kwargs.get("is_causal") is not False:
            raise UnsupportedError("One mask serves all layers: set is_causal=False in the config or in the call")
        elif is_continuous_batch(kwargs):
            parts = [
                self._attend(query[:, rows], latents[:, keys], rope_keys[:, keys], mask, False)[0]
                for rows, keys, mask in split_requests(attention_mask, kwargs)
            ]
            output, weights = torch.cat(parts, 1), None
        else:
            wants_weights = bool(kwargs.get("output_attentions", self.config.output_attentions))
            output, weights = self._attend(query, latents, rope_keys, attention_mask, wants_weights)
        return project(self.o_proj, output.reshape(batch, length, -1)), weights

    def remember(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], cache: Cache) -> None:
        """Put positions into the cache without attending from them."""
        no_query = hidden_states.new_zeros(*hidden_states.shape[:2], 1, self.latent_widths[1])
        self._append(no_query, hidden_states, position_embeddings, cache, {})

    def _append(
        self, query: Tensor, hidden: Tensor, angles: tuple[Tensor, Tensor], cache: Cache | None, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor]:
        latent, rope_key = project(self.kv_a_proj_with_mqa, hidden).split_with_sizes(self.latent_widths, -1)
        latent = self.kv_a_layernorm(latent)
        interleaved = bool(self.config.rope_interleave)
        return rotate_and_append(cache, self.layer_idx, query, latent, rope_key, angles, interleaved, kwargs)

    def _attend(
        self, query: Tensor, latents: Tensor, rope_keys: Tensor, mask: ops.KeyMask, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        needs_weights = output_attentions or self._dropout > 0
        up = weight_of(self.kv_b_proj)
        if up is not None and up.bias is None and not needs_weights:
            return ops.latent_attention(query, latents, rope_keys, up, mask, self.scaling), None
        expanded = self._expand(latents)
        if needs_weights:
            return ops.reference.attention_with_weights(query, expanded, rope_keys, mask, self.scaling, self._dropout)
        return ops.expanded_attention(query, expanded, rope_keys, mask, self.scaling), None

    def _attend_with(
        self, function: Callable[..., Any], query: Tensor, latents: Tensor, rope_keys: Tensor, mask: Any, kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The trunk brings the mask that Transformers builds for the function. MTP and pipeline stages bring ranges."""
        if isinstance(mask, ops.KeyMask):
            mask = ops.reference.dense_mask(mask, latents.shape[1])
            if not mask.is_floating_point():
                mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
        states = ops.reference.heads_first(query, self._expand(latents), rope_keys)
        return function(self, *states, mask, dropout=self._dropout, scaling=self.scaling, **kwargs)

    def _expand(self, latents: Tensor) -> Tensor:
        """From a copy, which a hook may keep while the cache is overwritten."""
        return self.kv_b_proj(latents if torch.is_grad_enabled() else latents.clone()).unflatten(-1, (self.heads, -1))

    @property
    def _dropout(self) -> float:
        return self.attention_dropout if self.training else 0.0
