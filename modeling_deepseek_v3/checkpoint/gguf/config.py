"""A file's keys as a config.json and a generation_config.json."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...architecture import Architecture
from ...errors import CheckpointError, UnsupportedError
from .container import GgufTensor, Metadata

ARCHITECTURE = "deepseek2"

_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
}
_SCORING = {1: "softmax", 2: "sigmoid"}
# Ignoring one of these would compute another function. Mistral Large 3 has the first.
_FOREIGN_KEYS = ("attention.temperature_scale", "attention.sliding_window")
_SPECIAL_IDS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
_SAMPLING = {"temperature": ("temp", float), "top_k": ("top_k", int), "top_p": ("top_p", float)}
_SAMPLING |= {"min_p": ("min_p", float)}
# These end a turn of a chat. Many files name only the end of a document.
_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>")
_MOST_EXPERTS = 2**12


class _Unstated(NamedTuple):
    """What a model was trained with, if its file is older than the key that would say so."""

    groups: tuple[int, int] = (1, 1)  # all, and those used
    scoring: int = 1
    beta_fast: float = 32.0


# By the size of the vocabulary and the number of experts, which tell the published models apart.
_PUBLISHED = {
    (129280, 256): _Unstated(groups=(8, 4)),  # DeepSeek-V3 and R1
    (102400, 160): _Unstated(groups=(8, 3)),  # DeepSeek-V2
    (163840, 384): _Unstated(beta_fast=1.0),  # Kimi-K2
    (154880, 64): _Unstated(scoring=2),  # GLM-4.7-Flash
}


class _Keys(NamedTuple):
    """Those under the architecture's name."""

    metadata: Metadata

    def __call__(self, key: str, kind: type, *default: Any) -> Any:
        return self.metadata.get(f"{ARCHITECTURE}.{key}", kind, *default)

    def refuse(self, key: str, value: object) -> UnsupportedError:
        return UnsupportedError(
            f"{self.metadata.path}: {ARCHITECTURE}.{key} is {value!r}, which DeepSeek-V3's model cannot honour"
        )


def read_config(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    keys = _Keys(metadata)
    for key in _FOREIGN_KEYS:
        if value := keys(key, float, 0):
            raise keys.refuse(key, value)
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{metadata.path}: token_embd.weight is missing")
    vocabulary, experts = embedding.stored.shape[0], keys("expert_count", int, 0) or 1
    blocks, mtp_layers = keys("block_count", int), keys("nextn_predict_layers", int, 0)
    if blocks > len(tensors) or experts > _MOST_EXPERTS:  # which would take long to find out from the tensors
        raise CheckpointError(f"{metadata.path} is damaged: it claims {blocks:,} layers of {experts:,} experts")
    unstated = _PUBLISHED.get((vocabulary, experts), _Unstated())

    config = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "vocab_size": vocabulary}
    config |= {field: keys(key, int) for field, key in _SIZES.items()}
    # In the newer layout the plain keys describe the cache, and no longer a head.
    key_width, value_width = (
        keys(f"attention.{side}_length_mla", int, 0) or keys(f"attention.{side}_length", int)
        for side in ("key", "value")
    )
    config |= {
        "num_hidden_layers": blocks - mtp_layers,
        "num_nextn_predict_layers": mtp_layers,
        "first_k_dense_replace": keys("leading_dense_block_count", int, 0),
        "q_lora_rank": keys("attention.q_lora_rank", int, 0) or None,
        "qk_nope_head_dim": key_width - keys("rope.dimension_count", int),
        "v_head_dim": value_width,
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon", float),
        "rope_theta": keys("rope.freq_base", float, 10000.0),
        "rope_scaling": _rope_scaling(keys, unstated),
        "n_routed_experts": experts,
        **_routing(keys, unstated, any(name.endswith(".exp_probs_b.bias") for name in tensors)),
        "tie_word_embeddings": "output.weight" not in tensors,
        **_special_ids(metadata),
        "torch_dtype": _dtype(tensors),
    }
    Architecture.from_dict(config)
    return config


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    config = {field: id for field, id in _special_ids(metadata).items() if id is not None}
    tokens = metadata.get("tokenizer.ggml.tokens", list[str], [])
    ends = [metadata.get(f"tokenizer.ggml.{end}_token_id", int, None) for end in ("eos", "eot", "eom")]
    ends += [tokens.index(token) for token in _ENDS_OF_TURN if token in tokens]
    if ends := [end for end in dict.fromkeys(ends) if end is not None]:
        config["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    stated = {field: metadata.get(f"general.sampling.{key}", kind, None) for field, (key, kind) in _SAMPLING.items()}
    sampling = {field: value for field, value in stated.items() if value is not None}
    if sampling and sampling.get("temperature") != 0:
        config |= sampling | {"do_sample": True}
    if penalty := metadata.get("general.sampling.penalty_repeat", float, None):
        config["repetition_penalty"] = penalty
    return config


def _special_ids(metadata: Metadata) -> dict[str, Any]:
    return {field: metadata.get(f"tokenizer.ggml.{key}_token_id", int, None) for field, key in _SPECIAL_IDS.items()}


def _routing(keys: _Keys, unstated: _Unstated, has_bias: bool) -> dict[str, Any]:
    scoring = keys("expert_gating_func", int, 0) or unstated.scoring
    if scoring not in _SCORING:
        raise keys.refuse("expert_gating_func", scoring)
    groups = keys("expert_group_count", int, 0)
    groups, used = (groups, keys("expert_group_used_count", int, 0) or groups) if groups else unstated.groups
    return {
        "num_experts_per_tok": keys("expert_used_count", int, 0) or 1,
        "n_shared_experts": keys("expert_shared_count", int, 0),
        "n_group": groups,
        "topk_group": used,
        "scoring_func": _SCORING[scoring],
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy" if groups > 1 else "greedy",
        "norm_topk_prob": keys("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys("expert_weights_scale", float, 0) or 1.0,
    }


def _rope_scaling(keys: _Keys, unstated: _Unstated) -> dict[str, Any] | None:
    factor = keys("rope.scaling.factor", float, 0)
    kind = keys("rope.scaling.type", str, "linear" if factor else "none")
    if kind == "none":
        return None
    if kind not in ("linear", "yarn"):
        raise keys.refuse("rope.scaling.type", kind)
    scaling = {"type": kind, "factor": factor or 1.0}
    if kind == "linear":
        return scaling
    scaling |= {
        "original_max_position_embeddings": keys("rope.scaling.original_context_length", int, 0)
        or keys("context_length", int),
        "beta_fast": keys("rope.scaling.yarn_beta_fast", float, unstated.beta_fast),
        "beta_slow": keys("rope.scaling.yarn_beta_slow", float, 1.0),
    }
    # The key holds a tenth of `mscale_all_dim`. None holds `mscale`, which every published model sets equal.
    if tenth := keys("rope.scaling.yarn_log_multiplier", float, 0):
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    if attention_factor := keys("rope.scaling.yarn_attn_factor", float, 0):
        scaling["attention_factor"] = attention_factor
    return scaling


def _dtype(tensors: Mapping[str, GgufTensor]) -> str:
    """A file of floats keeps their dtype, and so stays mapped. Any other runs in BF16, as these models were trained."""
    sizes = Counter[str]()
    for stored, format in tensors.values():
        sizes["bfloat16" if format.is_packed else stored.dtype] += stored.nbytes
    return sizes.most_common(1)[0][0]
