"""Any config of the family as a Transformers config, and the translation to and from DeepSeek's inference code."""

import warnings
from pathlib import Path
from typing import Any

from modeling_deepseek_v3.architecture import MODEL_TYPES, Architecture, published_fields
from modeling_deepseek_v3.errors import ConfigError, UnsupportedError
from modeling_deepseek_v3.formats import PLAIN, BlockFp8, Format, Scheme, modelopt, require_scheme

from .source import KEPT_CONFIG, read_json

Config = dict[str, Any]

_DISTILLED = ("llama", "qwen2", "qwen3")
_TYPES: dict[str, type] = {"architectures": list, "max_position_embeddings": int}
_TYPES |= dict.fromkeys(("auto_map", "quantization_config", "rope_parameters", "rope_scaling"), dict)

# The inference code's `ModelArgs`: each key's default, and its name in a Transformers config if it has a plain one.
_ARGUMENTS: dict[str, tuple[Any, str | None]] = {
    "vocab_size": (102400, "vocab_size"),
    "dim": (2048, "hidden_size"),
    "inter_dim": (10944, "intermediate_size"),
    "moe_inter_dim": (1408, "moe_intermediate_size"),
    "n_layers": (27, "num_hidden_layers"),
    "n_dense_layers": (1, "first_k_dense_replace"),
    "n_heads": (16, "num_attention_heads"),
    "n_routed_experts": (64, "n_routed_experts"),
    "n_shared_experts": (2, "n_shared_experts"),
    "n_activated_experts": (6, "num_experts_per_tok"),
    "n_expert_groups": (1, "n_group"),
    "n_limited_groups": (1, "topk_group"),
    "score_func": ("softmax", "scoring_func"),
    "route_scale": (1.0, "routed_scaling_factor"),
    "q_lora_rank": (0, "q_lora_rank"),
    "kv_lora_rank": (512, "kv_lora_rank"),
    "qk_nope_head_dim": (128, "qk_nope_head_dim"),
    "qk_rope_head_dim": (64, "qk_rope_head_dim"),
    "v_head_dim": (128, "v_head_dim"),
    "rope_theta": (10000.0, "rope_theta"),
    "max_seq_len": (16384, None),
    "original_seq_len": (4096, None),
    "rope_factor": (40, None),
    "beta_fast": (32, None),
    "beta_slow": (1, None),
    "mscale": (1.0, None),
    "dtype": ("bf16", None),
    "scale_fmt": (None, None),
}
_DEFAULTS = {key: default for key, (default, _) in _ARGUMENTS.items()}
_RENAMED = {key: field for key, (_, field) in _ARGUMENTS.items() if field}
# The formats that it reads. Only the code published with V3.1 knows `scale_fmt`.
_FORMATS: dict[Format, Config] = {
    PLAIN: {"dtype": "bf16"},
    BlockFp8(): {"dtype": "fp8"},
    BlockFp8(ue8m0=True): {"dtype": "fp8", "scale_fmt": "ue8m0"},
}
# Written into the inference code itself.
_NORM_EPS = 1e-6
_WIDTH_WITH_ROUTER_BIAS = 7168


def read_config(path: Path, has_router_bias: bool | None = None, nested: bool = False) -> Config:
    """Refuses other architectures. With `nested`, a multimodal model's config stands for its language model."""
    config = read_json(path)
    if nested and isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    _check_family(config, path)
    for field, kind in _TYPES.items():
        if not isinstance(config.get(field), kind | None):
            raise ConfigError(f"{field} is {config[field]!r}, but must be of type {kind.__name__}")
    if "dim" not in config:
        if not config.get("quantization_config") and (side := path.with_name(modelopt.SIDE_FILE)).exists():
            config["quantization_config"] = modelopt.entry_from_side_file(read_json(side))
        return published_fields(config)
    translated = _from_inference(config, has_router_bias)
    if not (kept_path := path.with_name(KEPT_CONFIG)).exists():
        return translated
    kept = read_json(kept_path)
    as_written = _from_inference(_to_arguments(kept), has_router_bias)
    return kept | {field: value for field, value in translated.items() if value != as_written.get(field)}


def architecture_of(config: Config) -> Architecture:
    """A config that does not mention MTP, such as V2's, has none."""
    return Architecture.from_dict({"num_nextn_predict_layers": 0} | config)


def scheme_of(config: Config) -> Scheme:
    return require_scheme(config.get("quantization_config"))


def _format_of(config: Config) -> Format:
    return next(iter(scheme_of(config).formats), PLAIN)


def _check_family(config: Config, path: Path) -> None:
    model_type = config.get("model_type")
    if model_type == "deepseek_v32" or config.get("index_topk"):
        what = "DeepSeek-V3.2, whose sparse attention makes it another architecture than DeepSeek-V3"
    elif model_type in _DISTILLED:
        what = f"a dense {model_type} model, as the R1-Distill ones are, not the DeepSeek-V3 architecture"
    elif model_type is not None and model_type not in MODEL_TYPES:
        what = f"a {model_type} model, not the DeepSeek-V3 architecture"
    elif model_type is None and not config.keys() & {"kv_lora_rank", "n_dense_layers"}:
        what = "no model of the DeepSeek-V3 family: it has no model_type"
    else:
        return
    raise UnsupportedError(f"{path} describes {what}")


def _from_inference(given: Config, has_router_bias: bool | None) -> Config:
    arguments = _DEFAULTS | given
    for key, default in _DEFAULTS.items():
        if isinstance(default, int | float) and not isinstance(arguments[key], int | float):
            raise ConfigError(f"{key} is {arguments[key]!r}, but must be a number")
    if has_router_bias is None:
        has_router_bias = arguments["dim"] == _WIDTH_WITH_ROUTER_BIAS
    without_bias = "group_limited_greedy" if arguments["n_expert_groups"] > 1 else "greedy"
    sigmoid = arguments["score_func"] == "sigmoid"
    version = 3 if sigmoid or has_router_bias else 2
    config = {field: arguments[key] for key, field in _RENAMED.items()} | {
        "architectures": [f"DeepseekV{version}ForCausalLM"],
        "model_type": f"deepseek_v{version}",
        "num_key_value_heads": arguments["n_heads"],
        "q_lora_rank": arguments["q_lora_rank"] or None,
        "topk_method": "noaux_tc" if has_router_bias else without_bias,
        "norm_topk_prob": sigmoid,
        "rms_norm_eps": _NORM_EPS,
        "max_position_embeddings": arguments["max_seq_len"],
        "rope_scaling": None,
        "torch_dtype": "bfloat16",
    }
    if arguments["max_seq_len"] > arguments["original_seq_len"] and arguments["rope_factor"] != 1:
        config["max_position_embeddings"] = int(arguments["original_seq_len"] * arguments["rope_factor"])
        config["rope_scaling"] = {
            "type": "yarn",
            "factor": arguments["rope_factor"],
            "original_max_position_embeddings": arguments["original_seq_len"],
            "beta_fast": arguments["beta_fast"],
            "beta_slow": arguments["beta_slow"],
            "mscale": arguments["mscale"],
            "mscale_all_dim": arguments["mscale"],
        }
    for format, settings in _FORMATS.items():
        if format.is_packed and settings.items() <= arguments.items():
            config["quantization_config"] = format.to_entry()
    return config


def to_inference(config: Config) -> Config:
    """The arguments of DeepSeek's inference code. Refuses a model for which that code would compute something else."""
    architecture, rope = architecture_of(config), config.get("rope_scaling") or {}
    if (format := _format_of(config)) not in _FORMATS:
        raise UnsupportedError(
            f"the weights are {format}, but DeepSeek's inference code needs BF16, or a weight_block_size of 128"
        )
    needs = [
        ("moe_layer_freq", architecture.moe_layer_freq, 1),
        ("attention_bias", architecture.attention_bias, False),
        ("tie_word_embeddings", architecture.tie_word_embeddings, False),
        ("norm_topk_prob", architecture.norm_topk_prob, architecture.scoring_func == "sigmoid"),
        ("n_shared_experts", architecture.n_shared_experts, architecture.n_shared_experts or 1),
        ("hidden_act", config.get("hidden_act", "silu"), "silu"),
        ("rope_interleave", config.get("rope_interleave", True), True),
    ]
    if rope:
        needs += [
            ("the type of rope_scaling", rope.get("rope_type", rope.get("type")), "yarn"),
            ("mscale_all_dim", rope.get("mscale_all_dim"), rope.get("mscale") or 1.0),
            ("mscale", rope.get("mscale"), rope.get("mscale_all_dim")),
            ("attention_factor", rope.get("attention_factor"), None),
        ]
    for field, value, needed in needs:
        if value != needed:
            raise UnsupportedError(f"{field} is {value!r}, but DeepSeek's inference code needs {needed!r}")
    if architecture.has_router_bias != (architecture.hidden_size == _WIDTH_WITH_ROUTER_BIAS):
        warnings.warn("DeepSeek's model.py gives the router a bias only if dim is 7168: edit its Gate", stacklevel=1)
    if (eps := config.get("rms_norm_eps", _NORM_EPS)) != _NORM_EPS:
        warnings.warn(f"DeepSeek's model.py fixes eps at {_NORM_EPS}: set the layer norms' to {eps}", stacklevel=1)
    return _to_arguments(config)


def _to_arguments(config: Config) -> Config:
    architecture = architecture_of(config)
    fields = {"routed_scaling_factor": 2.5, "rope_theta": 10000.0} | config | vars(architecture)
    if architecture.topk_method == "greedy":
        fields |= {"n_group": 1, "topk_group": 1}
    arguments = {key: fields[field] for key, field in _RENAMED.items()} | {"rope_factor": 1}
    if rope := config.get("rope_scaling"):
        original = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        arguments |= {"original_seq_len": original, "rope_factor": rope["factor"], "mscale": rope["mscale"]}
        arguments |= {beta: rope[beta] for beta in ("beta_fast", "beta_slow") if rope.get(beta)}
        if original >= _DEFAULTS["max_seq_len"]:  # which would turn YaRN off
            arguments["max_seq_len"] = original + 1
    return arguments | _FORMATS[_format_of(config)]
