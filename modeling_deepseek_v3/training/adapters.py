"""LoRA adapter files, in stock's fused layout or per expert. Imports neither peft nor Transformers."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..architecture import Architecture
from ..checkpoint.tensors import expected_tensors
from ..errors import CheckpointError, UnsupportedError

# Stock's two parameters for all the experts of a layer, and the projections that each stacks.
FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

_FUSED_FACTOR = re.compile(r"(.*\.experts)(?:\.base_layer)?\.lora_A\.weight")
_EXPERT_PROJECTION = re.compile(r"(?<=\.experts\.)\d+\.(\w+)$")
_PEFT_PREFIX = "base_model.model."
# Settings under which an adapter is more than an update of the base that it names.
_NOT_MERGEABLE = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "use_bdlora")
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Update(NamedTuple):
    """What an adapter does to one matrix."""

    a: Tensor  # (rank, in)
    b: Tensor  # (out, rank)
    scaling: float
    magnitude: Tensor | None = None  # DoRA's length of each row

    def merged(self, matrix: Tensor) -> Tensor:
        """The adapted matrix, in FP32."""
        total = torch.addmm(matrix.float(), self.b.float(), self.a.float(), alpha=self.scaling)
        return total if self.magnitude is None else total * (self.magnitude / total.norm(dim=1))[:, None]


class Adapter(NamedTuple):
    """Both go by the names of a checkpoint's tensors. A tensor in both is first replaced, then updated."""

    updates: dict[str, Update]
    replacements: dict[str, Tensor]  # `modules_to_save`, saved embeddings, and router biases that training moved


def read_adapter(folder: Path, architecture: Architecture) -> Adapter:
    """What peft saved in `folder`. Refuses a tensor that has no place in a model of this architecture."""
    config, stored = _read_files(folder)
    stored = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in stored.items()}
    tensors = split_fused_experts(stored, architecture)
    shapes = {spec.name: spec.shape for spec in expected_tensors(architecture)}

    updates = {}
    for path in sorted({name.rpartition(".lora_")[0] for name in tensors}):
        if (factors := _take_factors(tensors, path)) is None:
            continue
        a, b, magnitude = factors
        if (len(b), a.shape[1]) != shapes.get(f"{path}.weight") or len(a) != b.shape[1]:
            raise CheckpointError(f"{folder}: the adapter of {path} fits no weight of this model")
        is_fused = f"{path}.lora_A.weight" not in stored
        updates[f"{path}.weight"] = Update(a, b, _scaling(config, path, len(a), is_fused), magnitude)

    replacements = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
    for name, tensor in replacements.items():
        if tensor.shape != shapes.get(name):
            raise CheckpointError(f"{folder}: the adapter tensor {name} has no place in this model")
    return Adapter(updates, replacements)


def split_fused_experts(tensors: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """An adapter's tensors, with each of stock's fused pairs as views for each projection of each expert."""
    split = dict(tensors)
    for name in tensors:
        if (match := _FUSED_FACTOR.fullmatch(name)) and (partner := name.replace(".lora_A.", ".lora_B.")) in split:
            split.update(_split_pair(match[1], split.pop(name), split.pop(partner), architecture))
    return split


def _split_pair(path: str, a: Tensor, b: Tensor, architecture: Architecture) -> Iterator[tuple[str, Tensor]]:
    """`a` is laid out (expert, rank, in) and `b` (out, rank, expert). Gate and up share their `a`."""
    experts, hidden, width = architecture.n_routed_experts, architecture.hidden_size, architecture.moe_intermediate_size
    # The name does not tell: it says only how many wrappers peft had put on the experts before this one.
    fused = {(2 * width, hidden): "gate_up_proj", (hidden, width): "down_proj"}.get((len(b), a.shape[1]))
    if fused is None or len(a) % experts or len(a) != b.shape[1]:
        raise CheckpointError(f"The adapter of {path}, {list(b.shape)} × {list(a.shape)}, does not fit these experts")
    for expert, (own_a, own_b) in enumerate(
        zip(a.chunk(experts), b.unflatten(1, (-1, experts)).unbind(2), strict=True)
    ):
        for projection, part in zip(FUSED[fused], own_b.chunk(len(FUSED[fused])), strict=True):
            yield f"{path}.{expert}.{projection}.lora_A.weight", own_a
            yield f"{path}.{expert}.{projection}.lora_B.weight", part


def _read_files(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        tensors = load_file(folder / "adapter_model.safetensors")
    except (OSError, ValueError, SafetensorError) as error:
        raise CheckpointError(f"{folder} holds no readable adapter: {error}") from error
    if config.get("peft_type") != "LORA":
        raise UnsupportedError(f"{folder}: peft_type is {config.get('peft_type')!r}, but only LORA can be merged")
    if setting := next(filter(config.get, _NOT_MERGEABLE), None):
        raise UnsupportedError(f"{folder}: an adapter with {setting} cannot be merged")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        raise UnsupportedError(f"{folder}: init_lora_weights={start!r} changed the base; save it as a plain LoRA")
    return config, tensors


def _take_factors(tensors: dict[str, Tensor], path: str) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Remove and return a module's `a`, `b` and magnitude, if it has both factors."""
    if all(f"{path}.lora_{factor}.weight" in tensors for factor in "AB"):
        a, b = (tensors.pop(f"{path}.lora_{factor}.weight") for factor in "AB")
        return a, b, tensors.pop(f"{path}.lora_magnitude_vector", None)
    if all(f"{path}.lora_embedding_{factor}" in tensors for factor in "AB"):
        return tensors.pop(f"{path}.lora_embedding_B").T, tensors.pop(f"{path}.lora_embedding_A").T, None
    return None


def _scaling(config: dict[str, Any], path: str, rank: int, is_fused: bool) -> float:
    """peft matches `alpha_pattern` against the name of what it wrapped: a module, or a parameter."""
    if is_fused:
        path = _EXPERT_PROJECTION.sub(lambda match: next(key for key in FUSED if match[1] in FUSED[key]), path)
    elif path.endswith(".mlp.gate") and config.get("target_parameters"):
        path += ".weight"
    patterns = config.get("alpha_pattern") or {}
    alpha = next((patterns[key] for key in patterns if re.match(rf"(.*\.)?({key})$", path)), config["lora_alpha"])
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)
