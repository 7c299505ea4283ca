"""Rewrite a Llama-style checkpoint as DeepSeek-V3 without changing its function.

Every source weight is copied or reordered, never rescaled, so a BF16 source loses nothing as BF16.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from modeling_deepseek_v3.architecture import DEFAULT_BLOCK, Architecture, Fp8Format
from modeling_deepseek_v3.checkpoint.reading import StoredTensor, read_shards
from modeling_deepseek_v3.checkpoint.tensors import TensorSpec
from modeling_deepseek_v3.checkpoint.validation import find_problems, refuse
from modeling_deepseek_v3.errors import ConfigError, UnsupportedError

_MODEL_TYPES = ("llama", "mistral")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_COPIED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("hidden_act", "rms_norm_eps", "max_position_embeddings", "initializer_range", "attention_dropout"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)
_EXPERTS_PER_TOKEN = 2
_EXPERT_SHARE = 1 / 8  # of a feed-forward's neurons, before rounding up to whole FP8 blocks
_LATENT_ALIGNMENT = 64
# Constants in the latent's spare dimensions hold its root mean square here, which makes its norm linear.
_LATENT_RMS = 2**10
_LARGEST_CONSTANT = 2**15  # fits FP16

Tensors = Iterator[tuple[str, Tensor]]


def upcycle(
    source: str | Path,
    out: str | Path,
    *,
    to: Literal["fp8", "bf16"] = "fp8",
    experts: int = 8,
    dense_layers: int = 1,
    overwrite: bool = False,
) -> Path:
    """Write the Llama-style model in the folder or hub id `source` to `out`, as a DeepSeek-V3 checkpoint.

    All layers after the first `dense_layers` get `experts` routed experts, which are equal until they are trained.
    """
    import shutil

    from huggingface_hub import snapshot_download
    from safetensors.torch import save_file

    from modeling_deepseek_v3 import ops

    folder = Path(
        source
        if Path(source).is_dir()
        else snapshot_download(
            str(source), allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"], ignore_patterns="*/*"
        )
    )
    llama = _read_config(json.loads((folder / "config.json").read_text()))
    stored = read_shards(sorted(folder.glob("model*.safetensors")))
    _check_tensors(llama, stored, source)
    config = _deepseek_config(llama, experts, dense_layers)
    tensors = {}
    for name, tensor in _tensors(llama, Architecture.from_dict(config), stored):
        if to == "fp8" and "_proj" in name and name.endswith("weight"):
            tensors[name], tensors[name + "_scale_inv"] = ops.quantize(tensor, DEFAULT_BLOCK)
        else:
            tensors[name] = (tensor if "correction" in name else tensor.bfloat16()).contiguous()
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors", "config.json"), dirs_exist_ok=True)
    save_file(tensors, Path(out) / "model.safetensors", {"format": "pt"})
    config |= {"quantization_config": Fp8Format().to_dict()} if to == "fp8" else {}
    (Path(out) / "config.json").write_text(json.dumps(config, indent=2))
    return Path(out)


def _read_config(fields: Mapping[str, Any]) -> PreTrainedConfig:
    if (model_type := fields.get("model_type")) not in _MODEL_TYPES:
        raise UnsupportedError(f"model_type is {model_type!r}, but upcycling needs {' or '.join(_MODEL_TYPES)}")
    llama = AutoConfig.for_model(**fields)
    for name in ("attention_bias", "mlp_bias", "rope_interleaved", "quantization_config"):
        if getattr(llama, name, None):
            raise UnsupportedError(f"{name} is set, which upcycling cannot rewrite exactly")
    if (getattr(llama, "sliding_window", None) or math.inf) < llama.max_position_embeddings:
        raise UnsupportedError("sliding_window is set, and DeepSeek-V3 attends to the whole history")
    if (rope_type := llama.rope_parameters["rope_type"]) not in _FIXED_ROPE_TYPES:
        raise UnsupportedError(f"rope_type is {rope_type!r}, but upcycling needs {', '.join(_FIXED_ROPE_TYPES)}")
    return llama


def _check_tensors(llama: PreTrainedConfig, stored: Mapping[str, StoredTensor], source: object) -> None:
    hidden, width, table = llama.hidden_size, llama.intermediate_size, (llama.vocab_size, llama.hidden_size)
    queries, keys = llama.num_attention_heads * llama.head_dim, llama.num_key_value_heads * llama.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(llama.num_hidden_layers) for name in layer}
    shapes |= {"model.embed_tokens": table, "model.norm": (hidden,)}
    if "lm_head.weight" in stored or not llama.tie_word_embeddings:
        shapes["lm_head"] = table
    expected = (TensorSpec(f"{name}.weight", shape, "bfloat16", "dense", "parameter") for name, shape in shapes.items())
    refuse(find_problems(expected, stored, DEFAULT_BLOCK), source)


def _deepseek_config(llama: PreTrainedConfig, experts: int, dense_layers: int) -> dict[str, Any]:
    if experts < _EXPERTS_PER_TOKEN:
        raise ConfigError(f"experts is {experts}, but must be at least {_EXPERTS_PER_TOKEN}")
    if not 0 <= dense_layers <= llama.num_hidden_layers:
        raise ConfigError(f"dense_layers is {dense_layers}, but must be from 0 to {llama.num_hidden_layers}")
    groups, key_width = llama.num_key_value_heads, llama.num_key_value_heads * llama.head_dim
    expert_width = _round_up(llama.intermediate_size * _EXPERT_SHARE, DEFAULT_BLOCK[0])
    rotary = LlamaRotaryEmbedding(llama)
    wavelengths = rotary.inv_freq.reciprocal().tolist() * groups
    return {name: getattr(llama, name) for name in _COPIED_FIELDS} | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "torch_dtype": "bfloat16",
        "num_nextn_predict_layers": 0,
        "num_key_value_heads": llama.num_attention_heads,
        "attention_bias": True,
        "q_lora_rank": None,
        "kv_lora_rank": _round_up(key_width, _LATENT_ALIGNMENT) + _LATENT_ALIGNMENT,
        "qk_nope_head_dim": 0,
        "qk_rope_head_dim": key_width,
        "v_head_dim": llama.head_dim,
        # With a base of 1, longrope's factors state any list of frequencies.
        "rope_theta": 1.0,
        "rope_scaling": {
            "type": "longrope",
            "factor": 1.0,
            "original_max_position_embeddings": llama.max_position_embeddings,
            "short_factor": wavelengths,
            "long_factor": wavelengths,
            # Scales both queries and keys, and so undoes the smaller softmax scale of a head `groups` times as wide.
            "attention_factor": rotary.attention_scaling * groups**0.25,
        },
        "first_k_dense_replace": dense_layers,
        "moe_layer_freq": 1,
        "moe_intermediate_size": expert_width,
        "n_shared_experts": math.ceil(llama.intermediate_size / expert_width) - 1,
        "n_routed_experts": experts,
        "num_experts_per_tok": _EXPERTS_PER_TOKEN,
        "n_group": 1,
        "topk_group": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        # Gates sum to one, so any choice of equal experts gives the same result.
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }


def _tensors(llama: PreTrainedConfig, target: Architecture, stored: Mapping[str, StoredTensor]) -> Tensors:
    weights = {name.removesuffix(".weight"): tensor.map() for name, tensor in stored.items()}
    for name in ("model.embed_tokens", "model.norm", *([] if target.tie_word_embeddings else ["lm_head"])):
        yield f"{name}.weight", weights[name]
    for index in range(target.num_hidden_layers):
        layer = f"model.layers.{index}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"{layer}.{name}.weight", weights[f"{layer}.{name}"]
        query, key, value, output = (weights[f"{layer}.self_attn.{part}_proj"] for part in "qkvo")
        for name, tensor in _attention(target, query, key, value, output):
            yield f"{layer}.self_attn.{name}", tensor
        gate, up, down = (weights[f"{layer}.mlp.{part}_proj"] for part in ("gate", "up", "down"))
        parts = _mixture(target, gate, up, down, seed=index) if target.is_moe(index) else _swiglu("", gate, up, down)
        for name, tensor in parts:
            yield f"{layer}.mlp.{name}", tensor


def _attention(target: Architecture, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> Tensors:
    """All key heads together are the one rotary key, and all value heads together the latent."""
    heads, width, rank = target.num_attention_heads, target.v_head_dim, target.kv_lora_rank
    groups, spare = len(key) // width, rank - len(value)
    own_group = F.one_hot(torch.arange(heads) // (heads // groups)).bool()  # (heads, groups)

    def interleaved(rows: Tensor) -> Tensor:
        """(heads, width, hidden). Llama rotates dimension i with i + width / 2; DeepSeek rotates neighbours."""
        return rows.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(1, 2)

    yield "q_proj.weight", torch.where(own_group[:, :, None, None], interleaved(query)[:, None], 0).flatten(0, 2)
    yield "kv_a_proj_with_mqa.weight", torch.cat([F.pad(value, (0, 0, 0, spare)), interleaved(key).flatten(0, 1)])
    constants = torch.tensor(_integers_with_square_sum(rank)) * float(_LATENT_RMS)
    yield "kv_a_proj_with_mqa.bias", F.pad(constants, (len(value), spare - len(constants) + len(key)))
    yield "kv_a_layernorm.weight", F.pad(torch.full((len(value),), float(_LATENT_RMS)), (0, spare))
    yield "kv_b_proj.weight", F.pad(torch.kron(own_group.float(), torch.eye(width)), (0, spare))
    yield "o_proj.weight", output
    yield "o_proj.bias", torch.zeros(len(output))


def _integers_with_square_sum(total: int) -> list[int]:
    """Small integers are exact in BF16, which the square root of `total` seldom is."""
    integers = []
    while total:
        integers.append(min(math.isqrt(total), _LARGEST_CONSTANT // _LATENT_RMS))
        total -= integers[-1] ** 2
    return integers


def _mixture(target: Architecture, gate: Tensor, up: Tensor, down: Tensor, seed: int) -> Tensors:
    """The shared experts take most neurons. Each routed expert takes the rest, in an order of its own."""
    generator = torch.Generator().manual_seed(seed)
    experts, width, hidden = target.n_routed_experts, target.moe_intermediate_size, target.hidden_size
    shared = target.n_shared_experts * width
    yield "gate.weight", torch.randn(experts, hidden, generator=generator) * hidden**-0.5
    yield "gate.e_score_correction_bias", torch.zeros(experts)
    if shared:
        yield from _swiglu("shared_experts.", gate[:shared], up[:shared], down[:, :shared])
    gate, up, down = (F.pad(rows[shared:], (0, 0, 0, shared + width - len(rows))) for rows in (gate, up, down.T))
    for expert in range(experts):
        order = torch.randperm(width, generator=generator)
        yield from _swiglu(f"experts.{expert}.", gate[order], up[order], down[order].T)


def _swiglu(prefix: str, gate: Tensor, up: Tensor, down: Tensor) -> Tensors:
    yield f"{prefix}gate_proj.weight", gate
    yield f"{prefix}up_proj.weight", up
    yield f"{prefix}down_proj.weight", down


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
