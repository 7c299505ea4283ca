"""Random checkpoints at published widths, in the published layout. Speed does not depend on what weights learned."""

import json
import os
import random
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.tensors import TensorSpec, expected_tensors, owner_of
from modeling_deepseek_v3.formats import BlockFp8, Format, Int4Config, Scheme, require_scheme

CHECKPOINTS = Path(os.environ.get("BENCHMARK_CHECKPOINTS", Path(__file__).parent.parent / "checkpoints"))

_COMMON = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "torch_dtype": "bfloat16"}
_YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
V3 = _COMMON | vars(Architecture()) | {"max_position_embeddings": 163840, "rope_scaling": _YARN}
MOONLIGHT = V3 | {
    "vocab_size": 163840,
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "rope_scaling": None,
}
_WIDE = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32, "num_nextn_predict_layers": 0}
_ODD = MOONLIGHT | {
    "vocab_size": 20011,
    "hidden_size": 1216,
    "intermediate_size": 3000,
    "moe_intermediate_size": 456,
    "num_hidden_layers": 4,
    "num_attention_heads": 10,
    "num_key_value_heads": 10,
    "q_lora_rank": 392,
    "kv_lora_rank": 320,
    "qk_nope_head_dim": 80,
    "qk_rope_head_dim": 48,
    "v_head_dim": 96,
    "n_routed_experts": 20,
    "num_experts_per_tok": 3,
}
_GLM_FLASH = MOONLIGHT | {
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
SHAPES = {
    "flash": _GLM_FLASH | {"num_hidden_layers": 6, "vocab_size": 20480},
    "lite": MOONLIGHT | {"num_hidden_layers": 6, "vocab_size": 32768},
    "wide": V3 | _WIDE | {"vocab_size": 4096},
    "full-lite": MOONLIGHT,
    "odd": _ODD,
    "fine-grained": _ODD | {"moe_intermediate_size": 96, "n_routed_experts": 200, "num_experts_per_tok": 10},
}

_SHARD_BYTES = 2**31
_VARIANTS = 16


def checkpoint(shape: str, fp8: bool = True, **changes: object) -> Path:
    """The folder of a shape, written on first use. Its FP8 and BF16 forms hold the same weights."""
    name = "-".join([shape, "fp8" if fp8 else "bf16", *(f"{key}={value}" for key, value in changes.items())])
    folder = CHECKPOINTS / name
    if not (folder / "config.json").exists():
        write(folder, SHAPES[shape] | changes, fp8)
    return folder


def int4_checkpoint(shape: str) -> Path:
    """The same weights again, with the routed experts as INT4 and the rest as BF16."""
    folder = CHECKPOINTS / f"{shape}-int4"
    if not (folder / "config.json").exists():
        write(folder, SHAPES[shape] | {"quantization_config": Int4Config().to_dict()}, fp8=False)
    return folder


def write(folder: Path, config: dict, fp8: bool) -> None:
    config = config | ({"quantization_config": BlockFp8().to_entry()} if fp8 else {})
    scheme = require_scheme(config.get("quantization_config"))
    folder.mkdir(parents=True, exist_ok=True)
    shards: list[list[TensorSpec]] = [[]]
    size = 0
    for spec in expected_tensors(Architecture.from_dict(config)):
        if size > _SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(spec)
        size += spec.nbytes
    weight_map = {}
    for number, specs in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):06}.safetensors"
        tensors = {name: tensor for spec in specs for name, tensor in _draw(spec, scheme).items()}
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    _tall_matrix.cache_clear()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))


def _draw(spec: TensorSpec, scheme: Scheme) -> dict[str, torch.Tensor]:
    chooser = random.Random(spec.name)
    if len(spec.shape) == 1:
        return {spec.name: torch.full(spec.shape, float("norm" in spec.name), dtype=getattr(torch, spec.dtype))}
    if spec.kind != "projection":
        drawn = torch.randn(spec.shape, generator=torch.Generator().manual_seed(chooser.getrandbits(32)))
        return {spec.name: drawn.mul_(1 if spec.component == "embedding" else spec.shape[1] ** -0.5).bfloat16()}
    first = chooser.randrange(_VARIANTS) * BlockFp8().tile[0]
    format = scheme.format_of(module := owner_of(spec.name))
    weight = _tall_matrix(*spec.shape, format).rows(first, first + spec.shape[0])
    parts = {f"{module}.{key}": part.clone() for key, part in zip(format.keys, weight.parts, strict=True)}
    return {name: torch.tensor(spec.shape) if name.endswith("_shape") else part for name, part in parts.items()}


@cache
def _tall_matrix(rows: int, columns: int, format: Format) -> ops.Weight:
    """Projections of one shape are windows on this, since drawing 16 billion numbers takes minutes.

    Half the variance-keeping size lets each token's own embedding lead, which spreads routing over the experts.
    """
    generator = torch.Generator().manual_seed(rows * columns)
    drawn = torch.randn(rows + _VARIANTS * BlockFp8().tile[0], columns, generator=generator).mul_(0.5 * columns**-0.5)
    return ops.repack(ops.quantize(drawn, BlockFp8()), format, torch.bfloat16)
