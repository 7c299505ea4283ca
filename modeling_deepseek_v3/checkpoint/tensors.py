"""The one description of a checkpoint: every tensor's name, shape and dtype, from the architecture."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ..architecture import Architecture
from ..formats import Format

EMBEDDING, LM_HEAD, SCORE_HEAD = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
HEADS = (LM_HEAD, SCORE_HEAD, "score.bias")
MTP_TABLES = ("embed_tokens", "shared_head.head")  # an MTP layer's own copies of the embedding and the head
# By PyTorch's name for a dtype: that of safetensors, and its bytes.
DTYPES = {
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "bfloat16": ("BF16", 2),
    "bool": ("BOOL", 1),
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}

Component = Literal["embedding", "attention", "dense", "router", "shared_experts", "routed_experts", "norm", "head"]
# We pack only a "projection", and a "scale" is any further part of one. The last two are not parameters.
Kind = Literal["projection", "parameter", "scale", "router_bias"]

# Smaller bands spend their time in Python, and larger ones fall out of the processor's cache.
_BAND_ELEMENTS = 2**22
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class TensorSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    component: Component = "dense"
    kind: Kind = "parameter"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


def layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def dtype_of(tensor: Any) -> str:
    """Of a tensor, or of the description of one."""
    return str(tensor.dtype).removeprefix("torch.")


def bands(rows: range, shape: tuple[int, ...], unit: int, shrink: int = 1) -> Iterator[range]:
    """`rows` of a tensor of this shape, in runs that are a multiple of `unit` high."""
    step = max(1, _BAND_ELEMENTS // (math.prod(shape[1:]) * unit * shrink)) * unit
    return (rows[top : top + step] for top in range(0, len(rows), step))


def is_projection(module: str) -> bool:
    """Whether a module's matrix is of the kind "projection", by its name alone."""
    return module.endswith(("_proj", "_proj_with_mqa")) and not module.endswith(".eh_proj")


def expected_tensors(
    architecture: Architecture, format_of: Callable[[str], Format] | None = None, dtype: str = "bfloat16"
) -> Iterator[TensorSpec]:
    """The tensors of a causal language model with its MTP layers, in model order. Projections are plain by default."""
    for name, shape, component, kind in _model(architecture):
        spec = TensorSpec(name, shape, "float32" if kind == "router_bias" else dtype, component, kind)
        yield from stored_as(spec, format_of(owner_of(name))) if format_of and kind == "projection" else [spec]


def as_held(
    specs: Iterable[TensorSpec], formats: Mapping[str, Format], stored: Mapping[str, Any]
) -> Iterator[TensorSpec]:
    """What a model holds for these plain tensors: each module's matrix in its format, and an FP32 router as FP32."""
    for spec in specs:
        if spec.component == "router" and spec.dtype != "float64" and dtype_of(stored[spec.name]) == "float32":
            yield spec._replace(dtype="float32")
        else:
            format = formats.get(owner_of(spec.name)) if len(spec.shape) == 2 else None
            yield from stored_as(spec, format) if format else [spec]


def stored_as(spec: TensorSpec, format: Format) -> list[TensorSpec]:
    """The tensors that hold a plain matrix in `format`."""
    if not format.is_packed:
        return [spec]
    module, parts = owner_of(spec.name), format.parts(spec.shape, spec.dtype)
    return [
        TensorSpec(f"{module}.{part.key}", part.shape, part.dtype, spec.component, "scale" if place else spec.kind)
        for place, part in enumerate(parts)
    ]


_Entries = Iterator[tuple[str, tuple[int, ...], Component, Kind]]


def _model(a: Architecture) -> _Entries:
    table = (a.vocab_size, a.hidden_size)
    yield EMBEDDING, table, "embedding", "parameter"
    for layer in range(a.num_hidden_layers):
        yield from _decoder_layer(a, layer)
    yield "model.norm.weight", (a.hidden_size,), "norm", "parameter"
    if not a.tie_word_embeddings:
        yield LM_HEAD, table, "head", "parameter"
    for layer in a.mtp_layers:
        prefix = f"model.layers.{layer}"
        yield f"{prefix}.embed_tokens.weight", table, "embedding", "parameter"
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            yield f"{prefix}.{norm}.weight", (a.hidden_size,), "norm", "parameter"
        yield f"{prefix}.eh_proj.weight", (a.hidden_size, 2 * a.hidden_size), "dense", "parameter"
        yield from _decoder_layer(a, layer)
        yield f"{prefix}.shared_head.head.weight", table, "head", "parameter"


def _decoder_layer(a: Architecture, layer: int) -> _Entries:
    prefix = f"model.layers.{layer}"
    yield f"{prefix}.input_layernorm.weight", (a.hidden_size,), "norm", "parameter"
    yield from _attention(a, f"{prefix}.self_attn")
    yield f"{prefix}.post_attention_layernorm.weight", (a.hidden_size,), "norm", "parameter"
    if not a.is_moe(layer):
        yield from _feed_forward(a, f"{prefix}.mlp", a.intermediate_size, "dense")
        return
    yield f"{prefix}.mlp.gate.weight", (a.n_routed_experts, a.hidden_size), "router", "parameter"
    if a.has_router_bias:
        yield f"{prefix}.mlp.gate.e_score_correction_bias", (a.n_routed_experts,), "router", "router_bias"
    if a.n_shared_experts:
        width = a.n_shared_experts * a.moe_intermediate_size
        yield from _feed_forward(a, f"{prefix}.mlp.shared_experts", width, "shared_experts")
    for expert in range(a.n_routed_experts):
        yield from _feed_forward(a, f"{prefix}.mlp.experts.{expert}", a.moe_intermediate_size, "routed_experts")


def _attention(a: Architecture, prefix: str) -> _Entries:
    def projection(name: str, rows: int, columns: int, bias: bool = False) -> _Entries:
        yield f"{prefix}.{name}.weight", (rows, columns), "attention", "projection"
        if bias:
            yield f"{prefix}.{name}.bias", (rows,), "attention", "parameter"

    heads = a.num_attention_heads
    query_width = heads * (a.qk_nope_head_dim + a.qk_rope_head_dim)
    if a.q_lora_rank:
        yield from projection("q_a_proj", a.q_lora_rank, a.hidden_size, a.attention_bias)
        yield f"{prefix}.q_a_layernorm.weight", (a.q_lora_rank,), "attention", "parameter"
        yield from projection("q_b_proj", query_width, a.q_lora_rank)
    else:
        yield from projection("q_proj", query_width, a.hidden_size)
    yield from projection("kv_a_proj_with_mqa", a.kv_lora_rank + a.qk_rope_head_dim, a.hidden_size, a.attention_bias)
    yield f"{prefix}.kv_a_layernorm.weight", (a.kv_lora_rank,), "attention", "parameter"
    yield from projection("kv_b_proj", heads * (a.qk_nope_head_dim + a.v_head_dim), a.kv_lora_rank)
    yield from projection("o_proj", a.hidden_size, heads * a.v_head_dim, a.attention_bias)


def _feed_forward(a: Architecture, prefix: str, width: int, component: Component) -> _Entries:
    yield f"{prefix}.gate_proj.weight", (width, a.hidden_size), component, "projection"
    yield f"{prefix}.up_proj.weight", (width, a.hidden_size), component, "projection"
    yield f"{prefix}.down_proj.weight", (a.hidden_size, width), component, "projection"
