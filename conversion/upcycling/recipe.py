"""The whole model: which tensors the source must hold, and the config and the tensors that they become."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.tensors import EMBEDDING, LM_HEAD, TensorSpec, expected_tensors

from .attention import LatentAttention
from .feed_forward import OTHER_NAMES, FeedForward
from .multipliers import Multipliers

_COPIED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("hidden_act", "max_position_embeddings", "initializer_range", "attention_dropout"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)
_FINAL_NORM = "model.norm.weight"


class Recipe:
    def __init__(self, config: PreTrainedConfig, multipliers: Multipliers, feed_forward: FeedForward) -> None:
        self._config, self._multipliers, self._feed_forward = config, multipliers, feed_forward
        self._attention = LatentAttention(config, multipliers.scores)
        norms = dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (config.hidden_size,))
        self._layer_shapes = norms | self._attention.source_shapes() | feed_forward.source_shapes()

    def source_tensors(self, stored: Container[str]) -> Iterator[TensorSpec]:
        """Under the names that a source with the tensors `stored` uses."""
        config = self._config
        table = (config.vocab_size, config.hidden_size)
        shapes = {
            _stored_name(index, part, stored): shape
            for index in range(config.num_hidden_layers)
            for part, shape in self._layer_shapes.items()
        }
        shapes |= {EMBEDDING: table, _FINAL_NORM: (config.hidden_size,)}
        if LM_HEAD in stored or not config.tie_word_embeddings:
            shapes[LM_HEAD] = table
        return (TensorSpec(name, shape, "bfloat16") for name, shape in shapes.items())

    def fields(self) -> dict[str, Any]:
        """The result's config, but for its precision."""
        return {name: getattr(self._config, name) for name in _COPIED_FIELDS} | {
            "architectures": ["DeepseekV3ForCausalLM"],
            "model_type": "deepseek_v3",
            "num_nextn_predict_layers": 0,
            "rms_norm_eps": self._config.rms_norm_eps * self._multipliers.epsilon,
            **self._attention.fields(),
            **self._feed_forward.fields(),
            "moe_layer_freq": 1,
            "n_group": 1,
            "topk_group": 1,
            # A token's gates sum to one, and then take the multiplier.
            "norm_topk_prob": True,
            "routed_scaling_factor": self._multipliers.branch,
        }

    def tensors(self, architecture: Architecture, dtype: str) -> Iterator[TensorSpec]:
        """Those of the result. The gains that take a multiplier are FP32, since `dtype` would round the product."""
        for spec in expected_tensors(architecture, dtype=dtype):
            yield spec if self._multiplier_of(spec.name) == 1 else spec._replace(dtype="float32")

    def rewrite(self, name: str, weights: Mapping[str, Tensor]) -> Tensor:
        """One tensor of the result, so that memory holds one at a time."""
        tensor, multiplier = self._unscaled(name, weights), self._multiplier_of(name)
        return tensor if multiplier == 1 else tensor.float() * multiplier

    def _multiplier_of(self, name: str) -> float:
        if name.endswith(".kv_a_layernorm.weight"):  # the latent holds only values, so its gain scales the output
            return self._multipliers.branch
        return self._multipliers.logits if name == _FINAL_NORM else 1

    def _unscaled(self, name: str, weights: Mapping[str, Tensor]) -> Tensor:
        match name.split(".", 4):
            case ["model", "layers", index, "self_attn", part]:
                return self._attention.rewrite(part, self._layer(int(index), weights))
            case ["model", "layers", index, "mlp", part]:
                return self._feed_forward.rewrite(part, self._layer(int(index), weights), int(index))
        return weights[name]

    def _layer(self, index: int, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {part: weights[_stored_name(index, part, weights)] for part in self._layer_shapes}


def _stored_name(index: int, part: str, stored: Container[str]) -> str:
    published, other = (f"model.layers.{index}.{name}" for name in (part, OTHER_NAMES.get(part, part)))
    return other if other in stored else published
