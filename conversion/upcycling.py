"""Rewrite a Llama-style checkpoint as DeepSeek-V3 without changing its function.

Every source weight is copied or reordered, never rescaled, so a BF16 source loses nothing as BF16.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.reading import read_shards
from modeling_deepseek_v3.checkpoint.tensors import EMBEDDING, LM_HEAD, TensorSpec, expected_tensors
from modeling_deepseek_v3.checkpoint.validation import find_problems, refuse
from modeling_deepseek_v3.errors import ConfigError, UnsupportedError
from modeling_deepseek_v3.formats import PLAIN, BlockFp8, Scheme
from modeling_deepseek_v3.ops import Weight

from .encoding import TARGETS, encode
from .output import check_output, published, write_folder
from .source import CONFIG, fingerprint, locate, read_json, shard_paths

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
    if to not in ("fp8", "bf16"):
        raise ConfigError(f"to is {to!r}, but must be fp8 or bf16")
    llama = _read_config(read_json(locate(source, [CONFIG]) / CONFIG))  # refuse before any weight is downloaded
    config, format = _deepseek_config(llama, experts, dense_layers), next(iter(TARGETS[to].scheme.formats), PLAIN)
    if entry := format.to_entry():
        config["quantization_config"] = entry

    check_output(Path(out).expanduser(), overwrite, [Path(source).expanduser()])  # before a long download
    folder = locate(source)
    stored = read_shards(shard_paths(folder), source)
    refuse(find_problems(_llama_tensors(llama, LM_HEAD in stored), stored, Scheme()), source)
    weights = {name: tensor.map() for name, tensor in stored.items()}
    if LM_HEAD in weights and llama.tie_word_embeddings:  # as in Transformers, a stored head that differs is used
        config["tie_word_embeddings"] = torch.equal(weights[LM_HEAD], weights[EMBEDDING])

    target = Architecture.from_dict(config)

    def bands(name: str) -> list[Weight]:
        return [Weight(_rewrite(name, weights, target).contiguous())]

    entries = [
        encode(spec, format if spec.kind == "projection" else PLAIN, partial(bands, spec.name))
        for spec in expected_tensors(target)
    ]
    job = f"upcycle {fingerprint(folder)} {config}"
    return write_folder(out, published(entries), {CONFIG: config}, folder, overwrite, job)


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
    if llama.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError("partial_rotary_factor is set, but upcycling needs whole heads to rotate")
    return llama


def _llama_tensors(llama: PreTrainedConfig, stores_head: bool) -> Iterator[TensorSpec]:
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
    if stores_head or not llama.tie_word_embeddings:
        shapes["lm_head"] = table
    return (TensorSpec(f"{name}.weight", shape, "bfloat16") for name, shape in shapes.items())


def _deepseek_config(llama: PreTrainedConfig, experts: int, dense_layers: int) -> dict[str, Any]:
    if experts < _EXPERTS_PER_TOKEN:
        raise ConfigError(f"experts is {experts}, but must be at least {_EXPERTS_PER_TOKEN}")
    if not 0 <= dense_layers <= llama.num_hidden_layers:
        raise ConfigError(f"dense_layers is {dense_layers}, but must be from 0 to {llama.num_hidden_layers}")
    groups, key_width = llama.num_key_value_heads, llama.num_key_value_heads * llama.head_dim
    expert_width = _round_up(llama.intermediate_size * _EXPERT_SHARE, BlockFp8().tile[0])
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS.get(llama.rope_parameters["rope_type"], _plain_rope)(llama)
    wavelengths = frequencies.reciprocal().tolist() * groups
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
            "attention_factor": attention_factor * groups**0.25,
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


def _plain_rope(llama: PreTrainedConfig) -> tuple[Tensor, float]:
    return 1 / llama.rope_parameters["rope_theta"] ** (torch.arange(0, llama.head_dim, 2) / llama.head_dim), 1.0


def _rewrite(name: str, weights: Mapping[str, Tensor], target: Architecture) -> Tensor:
    """One tensor of the result, so that memory holds one at a time."""
    match name.split("."):
        case ["model", "layers", layer, "self_attn", *part]:
            projections = (weights[f"model.layers.{layer}.self_attn.{letter}_proj.weight"] for letter in "qkvo")
            return _attention(".".join(part), target, *projections)
        case ["model", "layers", layer, "mlp", "gate", "weight"]:
            noise = torch.randn(target.n_routed_experts, target.hidden_size, generator=_seeded(int(layer)))
            return noise * target.hidden_size**-0.5
        case ["model", "layers", _, "mlp", "gate", _]:
            return torch.zeros(target.n_routed_experts)
        case ["model", "layers", layer, "mlp", "shared_experts" | "experts", *expert, projection, "weight"]:
            matrix = weights[f"model.layers.{layer}.mlp.{projection}.weight"]
            neurons = matrix.T if projection == "down_proj" else matrix
            neurons = _share_of(neurons, target, int(expert[0]) if expert else None)
            return neurons.T if projection == "down_proj" else neurons
    return weights[name]


def _attention(part: str, target: Architecture, *projections: Tensor) -> Tensor:
    """All key heads together are the one rotary key, and all value heads together the latent."""
    query, key, value, output = projections
    heads, width, rank = target.num_attention_heads, target.v_head_dim, target.kv_lora_rank
    groups, spare = len(key) // width, rank - len(value)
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
            constants = torch.tensor(_integers_with_square_sum(rank)) * float(_LATENT_RMS)
            return F.pad(constants, (len(value), spare - len(constants) + len(key)))
        case "kv_a_layernorm.weight":
            return F.pad(torch.full((len(value),), float(_LATENT_RMS)), (0, spare))
        case "kv_b_proj.weight":
            return F.pad(torch.kron(own_group.float(), torch.eye(width)), (0, spare))
    return output if part == "o_proj.weight" else torch.zeros(len(output))


def _integers_with_square_sum(total: int) -> list[int]:
    """Small integers are exact in BF16, which the square root of `total` seldom is."""
    integers = []
    while total:
        integers.append(min(math.isqrt(total), _LARGEST_CONSTANT // _LATENT_RMS))
        total -= integers[-1] ** 2
    return integers


def _share_of(neurons: Tensor, target: Architecture, expert: int | None) -> Tensor:
    """The shared experts take most of a feed-forward's rows. Each routed one takes the rest, in an order of its own."""
    width = target.moe_intermediate_size
    shared = target.n_shared_experts * width
    if expert is None:
        return neurons[:shared]
    rest = F.pad(neurons[shared:], (0, 0, 0, shared + width - len(neurons)))
    return rest[torch.randperm(width, generator=_seeded(expert))]


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
