"""Grouped-query attention as latent attention: all key heads are the one rotary key, and all value heads the latent."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from modeling_deepseek_v3.formats.base import Shape

_LATENT_ALIGNMENT = 64
# Constants in the latent's spare dimensions hold its root mean square here, which makes its norm linear.
_LATENT_RMS = 2**10
_LARGEST_CONSTANT = 2**15  # fits FP16


@dataclass(frozen=True)
class LatentAttention:
    config: PreTrainedConfig
    score_multiplier: float

    @property
    def _key_width(self) -> int:
        return self.config.num_key_value_heads * self.config.head_dim

    @property
    def _rank(self) -> int:
        return (math.ceil(self._key_width / _LATENT_ALIGNMENT) + 1) * _LATENT_ALIGNMENT

    def source_shapes(self) -> dict[str, Shape]:
        hidden, queries = self.config.hidden_size, self.config.num_attention_heads * self.config.head_dim
        return {
            "self_attn.q_proj.weight": (queries, hidden),
            "self_attn.k_proj.weight": (self._key_width, hidden),
            "self_attn.v_proj.weight": (self._key_width, hidden),
            "self_attn.o_proj.weight": (hidden, queries),
        }

    def fields(self) -> dict[str, Any]:
        config, groups = self.config, self.config.num_key_value_heads
        frequencies, rope_gain = ROPE_INIT_FUNCTIONS.get(config.rope_parameters["rope_type"], _plain_rope)(config)
        wavelengths = frequencies.reciprocal().tolist() * groups
        return {
            "num_key_value_heads": config.num_attention_heads,
            "attention_bias": True,
            "q_lora_rank": None,
            "kv_lora_rank": self._rank,
            "qk_nope_head_dim": 0,
            "qk_rope_head_dim": self._key_width,
            "v_head_dim": config.head_dim,
            # With a base of 1, longrope's factors state any list of frequencies.
            "rope_theta": 1.0,
            "rope_scaling": {
                "type": "longrope",
                "factor": 1.0,
                "original_max_position_embeddings": config.max_position_embeddings,
                "short_factor": wavelengths,
                "long_factor": wavelengths,
                # Scales both queries and keys. It also undoes the softmax scale of a head `groups` times as wide.
                "attention_factor": rope_gain * self.score_multiplier**0.5 * groups**0.25,
            },
        }

    def rewrite(self, part: str, layer: Mapping[str, Tensor]) -> Tensor:
        """The tensor `self_attn.<part>` of the result."""
        query, key, value, output = (layer[name] for name in self.source_shapes())
        heads, groups, width = self.config.num_attention_heads, self.config.num_key_value_heads, self.config.head_dim
        spare = self._rank - len(value)
        own_group = F.one_hot(torch.arange(heads) // (heads // groups)).bool()  # (heads, groups)

        def interleaved(rows: Tensor) -> Tensor:
            """(heads, width, hidden). Llama rotates dimension i with i + width / 2; DeepSeek rotates neighbours."""
            return rows.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(1, 2)

        match part:
            case "q_proj.weight":
                return torch.where(own_group[:, :, None, None], interleaved(query)[:, None], 0).flatten(0, 2)
            case "kv_a_proj_with_mqa.weight":
                return torch.cat([F.pad(value, (0, 0, 0, spare)), interleaved(key).flatten(0, 1)])
            case "kv_a_proj_with_mqa.bias":
                constants = torch.tensor(_integers_with_square_sum(self._rank)) * float(_LATENT_RMS)
                return F.pad(constants, (len(value), spare - len(constants) + len(key)))
            case "kv_a_layernorm.weight":
                return F.pad(torch.full((len(value),), float(_LATENT_RMS)), (0, spare))
            case "kv_b_proj.weight":
                return F.pad(torch.kron(own_group.float(), torch.eye(width)), (0, spare))
        return output if part == "o_proj.weight" else torch.zeros(len(output))


def _plain_rope(config: PreTrainedConfig) -> tuple[Tensor, float]:
    return 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, config.head_dim, 2) / config.head_dim), 1.0


def _integers_with_square_sum(total: int) -> list[int]:
    """Small integers are exact in BF16, which the square root of `total` seldom is."""
    integers = []
    while total:
        integers.append(min(math.isqrt(total), _LARGEST_CONSTANT // _LATENT_RMS))
        total -= integers[-1] ** 2
    return integers
