"""The shape of a model, read from its config and validated. Imports neither PyTorch nor Transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from .errors import require

MODEL_TYPES = ("deepseek_v3", "kimi_k2", "deepseek_v2")

# What null means, for the fields where published configs use it.
_NULL_MEANS: dict[str, Any] = {
    "q_lora_rank": 0,
    "n_shared_experts": 0,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 0,
    "norm_topk_prob": False,
}
_MAY_BE_ZERO = {name for name, value in _NULL_MEANS.items() if value == 0}
_CHOICES = {"scoring_func": ("sigmoid", "softmax"), "topk_method": ("noaux_tc", "group_limited_greedy", "greedy")}


@dataclass(frozen=True)
class Architecture:
    """The config fields that decide a model's tensors and routing. The defaults are DeepSeek-V3's."""

    vocab_size: int = 129280
    hidden_size: int = 7168
    intermediate_size: int = 18432
    moe_intermediate_size: int = 2048
    num_hidden_layers: int = 61
    num_nextn_predict_layers: int = 1
    tie_word_embeddings: bool = False

    num_attention_heads: int = 128
    q_lora_rank: int = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    attention_bias: bool = False

    first_k_dense_replace: int = 3
    moe_layer_freq: int = 1
    n_routed_experts: int = 256
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int = 8
    topk_group: int = 4
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    norm_topk_prob: bool = True

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json."""
        config = with_implied_routing(config)
        given = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        return cls(**given | {name: meant for name, meant in _NULL_MEANS.items() if given.get(name, meant) is None})

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                least = 0 if name in _MAY_BE_ZERO or name == "qk_nope_head_dim" else 1
                require(type(value) is int and value >= least, name, value, f"an integer of at least {least}")
            elif field.type is bool:
                require(type(value) is bool, name, value, "true or false")
            else:
                require(value in _CHOICES[name], name, value, f"one of {', '.join(_CHOICES[name])}")
        require(self.qk_rope_head_dim % 2 == 0, "qk_rope_head_dim", self.qk_rope_head_dim, "even")
        self._validate_routing()

    def _validate_routing(self) -> None:
        reachable = self.n_routed_experts
        if self.topk_method != "greedy" and self.n_group > 1:
            group_size, rest = divmod(self.n_routed_experts, self.n_group)
            require(not rest, "n_group", self.n_group, f"a divisor of n_routed_experts ({self.n_routed_experts})")
            require(self.topk_group <= self.n_group, "topk_group", self.topk_group, f"at most {self.n_group}")
            if self.topk_method == "noaux_tc":
                require(group_size > 1, "n_group", self.n_group, "small enough for two experts a group")
            reachable = group_size * self.topk_group
        top_k = self.num_experts_per_tok
        require(top_k <= reachable, "num_experts_per_tok", top_k, f"at most the {reachable} experts within reach")

    def is_moe(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0

    @property
    def mtp_layers(self) -> range:
        return range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)

    @property
    def has_router_bias(self) -> bool:
        return self.topk_method == "noaux_tc"


def with_implied_routing(config: Mapping[str, Any]) -> dict[str, Any]:
    """V2's configs may leave out the routing fields that only V3 sets otherwise."""
    is_v2 = config.get("model_type") == "deepseek_v2"
    return ({"scoring_func": "softmax", "topk_method": "greedy"} if is_v2 else {}) | dict(config)


def published_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config under the published names, which Transformers 4 and 5 and inference servers all read."""
    fields = {name: value for name, value in config.items() if name not in ("head_dim", "qk_head_dim")}  # derived
    # Like Transformers, take `rope_scaling` over `rope_parameters`, and a base within either over `rope_theta`.
    parameters = fields.pop("rope_parameters", None)
    if rope := dict(fields.get("rope_scaling") or parameters or {}):
        if "rope_theta" in rope:
            fields["rope_theta"] = rope.pop("rope_theta")
        rope["type"] = rope.pop("rope_type", rope.get("type", "default"))
        fields["rope_scaling"] = None if rope["type"] == "default" else rope
    if dtype := fields.pop("dtype", None):
        fields["torch_dtype"] = dtype
    return fields
