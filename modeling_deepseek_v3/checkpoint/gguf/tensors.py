"""GGUF's tensors under the published names. Each stays a view of its file: an expert is a run of a stack's rows."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...architecture import Architecture
from ...errors import CheckpointError
from ...formats import Format
from ...formats.gguf import SplitUpProjection
from ..reading import Shard, StoredTensor
from ..tensors import EMBEDDING, LM_HEAD, owner_of
from .container import GgufTensor

_NORM = "model.norm.weight"
_OUTER = {"token_embd.weight": EMBEDDING, "output_norm.weight": _NORM, "output.weight": LM_HEAD}
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    **{f"ffn_{role}_shexp": f"mlp.shared_experts.{role}_proj" for role in ("gate", "up", "down")},
    **{f"nextn.{module}": module for module in ("eh_proj", "embed_tokens", "enorm", "hnorm")},
    **{f"nextn.shared_head_{module}": f"shared_head.{module}" for module in ("head", "norm")},
}
_IN_LAYER = {f"{own}.weight": f"{published}.weight" for own, published in _MODULES.items()}
_IN_LAYER["exp_probs_b.bias"] = "mlp.gate.e_score_correction_bias"
_HALVES = {"attn_k_b.weight": "weight", "attn_v_b.weight": "value_weight"}
_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_STACK = re.compile(r"ffn_(gate|up|down|gate_up)_exps\.weight")


def as_published(
    stored: Mapping[str, GgufTensor], config: Mapping[str, Any]
) -> tuple[dict[str, StoredTensor], dict[str, Format]]:
    """The tensors, and the format of each module's matrix. An unknown name is kept, for validation to report."""
    a = Architecture.from_dict(config)
    found: dict[str, GgufTensor] = {}
    for name in stored:
        for published, tensor in _published(name, stored, a):
            if found.setdefault(published, tensor) is not tensor:
                raise CheckpointError(f"{tensor.stored.shard.path}: {name} repeats {published}")
    for layer in a.mtp_layers:
        prefix = f"model.layers.{layer}"
        if f"{prefix}.eh_proj.weight" in found:  # it borrows from the model what it does not store
            head = EMBEDDING if a.tie_word_embeddings else LM_HEAD
            borrowed = {"embed_tokens": EMBEDDING, "shared_head.head": head, "shared_head.norm": _NORM}
            for module, name in borrowed.items():
                if name in found:
                    found.setdefault(f"{prefix}.{module}.weight", _second_view(found[name]))
    formats = {
        owner_of(name): format
        for name, (tensor, format) in found.items()
        if format.is_packed and len(tensor.shape) == 2 and not owner_of(name).endswith(".mlp.gate")
    }
    return {name: tensor.stored for name, tensor in found.items()}, formats


def _published(name: str, stored: Mapping[str, GgufTensor], a: Architecture) -> Iterator[tuple[str, GgufTensor]]:
    tensor = stored[name]
    if not (match := _LAYER.fullmatch(name)):
        yield _OUTER.get(name, name), tensor
        return
    block, prefix, own = f"blk.{match[1]}", f"model.layers.{match[1]}", match[2]
    if stack := _STACK.fullmatch(own):
        for expert, role, matrix in _unstacked(name, tensor, stack[1].split("_"), a.n_routed_experts):
            yield f"{prefix}.mlp.experts.{expert}.{role}_proj.weight", matrix
    elif own not in _HALVES:
        yield f"{prefix}.{_IN_LAYER[own]}" if own in _IN_LAYER else name, tensor
    elif f"{block}.attn_kv_b.weight" not in stored:  # else the halves are ik_llama.cpp's copies of it
        for half in _HALVES:
            if f"{block}.{half}" not in stored:
                raise CheckpointError(f"{tensor.stored.shard.path}: {block}.{half} is missing")
        keys, values = (stored[f"{block}.{half}"].format for half in _HALVES)
        format = SplitUpProjection(keys, values, a.qk_nope_head_dim, a.v_head_dim, a.kv_lora_rank)
        yield f"{prefix}.self_attn.kv_b_proj.{_HALVES[own]}", GgufTensor(_flat(tensor.stored), format)


def _unstacked(name: str, stack: GgufTensor, roles: list[str], experts: int) -> Iterator[tuple[int, str, GgufTensor]]:
    """A stack is (experts, rows, columns). With two roles, each expert's first lies above its second."""
    shape = stack.stored.shape
    if len(shape) != 3 or shape[0] != experts or shape[1] % len(roles):
        raise CheckpointError(f"{stack.stored.shard.path}: {name} is no stack of {experts} experts")
    flat, height = _flat(stack.stored), shape[1] // len(roles)
    for index in range(experts * len(roles)):
        expert, role = divmod(index, len(roles))
        yield expert, roles[role], GgufTensor(flat.rows(index * height, (index + 1) * height), stack.format)


def _second_view(tensor: GgufTensor) -> GgufTensor:
    """In a map of its own, so that training the first does not change it."""
    return tensor._replace(stored=tensor.stored._replace(shard=Shard(tensor.stored.shard.path)))


def _flat(tensor: StoredTensor) -> StoredTensor:
    return tensor._replace(shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
