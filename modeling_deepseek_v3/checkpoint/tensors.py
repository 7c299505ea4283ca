"""The one description of a checkpoint: every tensor's name, shape and dtype, from the architecture."""

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..architecture import Architecture, Fp8Format, scale_shape

FP8 = "float8_e4m3fn"
SCALE_SUFFIX = "_scale_inv"
EMBEDDING, LM_HEAD, SCORE_HEAD = "model.embed_tokens.weight", "lm_head.weight", "score.weight"
ITEM_SIZES = {FP8: 1, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}

Component = Literal["embedding", "attention", "dense", "router", "shared_experts", "routed_experts", "norm", "head"]
# "projection" is what DeepSeek stores as FP8. "scale" and "router_bias" are always FP32, and are not parameters.
Kind = Literal["projection", "parameter", "scale", "router_bias"]

_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class TensorSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    component: Component
    kind: Kind

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


def layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def is_projection(name: str) -> bool:
    """Whether a tensor is of the kind "projection", by its name alone."""
    return name.endswith(("_proj.weight", "_proj_with_mqa.weight")) and not name.endswith(".eh_proj.weight")


def expected_tensors(
    architecture: Architecture, fp8: Fp8Format | None = None, dtype: str = "bfloat16"
) -> Iterator[TensorSpec]:
    """The tensors of a causal language model with its MTP layers, in model order. A scale follows its weight."""
    for name, shape, component, kind in _model(architecture):
        if kind == "projection" and fp8:
            yield TensorSpec(name, shape, FP8, component, kind)
            yield TensorSpec(name + SCALE_SUFFIX, scale_shape(shape, fp8.block), "float32", component, "scale")
        else:
            yield TensorSpec(name, shape, "float32" if kind == "router_bias" else dtype, component, kind)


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
