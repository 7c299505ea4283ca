"""Small random checkpoints in the published layout, and stock Transformers as their oracle."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.tensors import expected_tensors, layer_of
from modeling_deepseek_v3.formats import PLAIN, BlockFp8, read_scheme

# Widths are no multiples of 128, so that every FP8 matrix ends in a partial block.
TINY = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 211,
    "hidden_size": 160,
    "intermediate_size": 272,
    "moe_intermediate_size": 144,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 144,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 512,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 128,
    },
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": 1,
    "torch_dtype": "bfloat16",
}


def random_tensors(config, seed=0):
    """Activations stay near unit size, and routing spreads over the experts."""
    generator = torch.Generator().manual_seed(seed)
    format = next(iter(read_scheme(config.get("quantization_config")).formats), PLAIN)
    tensors = {}
    for spec in expected_tensors(Architecture.from_dict(config)):
        noise = torch.randn(spec.shape, generator=generator)
        if noise.ndim == 1:
            value = 0.1 * noise + ("norm" in spec.name)
        else:
            value = noise if spec.component == "embedding" else noise * spec.shape[1] ** -0.5
        if format.is_packed and spec.kind == "projection":
            tensors[spec.name], tensors[spec.name + "_scale_inv"] = format.quantize(value)
        else:
            tensors[spec.name] = value.to(getattr(torch, spec.dtype))
    return tensors


def write_checkpoint(folder, fp8=True, seed=0, edit=None, **fields):
    """Two shards, an index and a config. `edit(tensors)` may damage the tensors first."""
    config = TINY | ({"quantization_config": BlockFp8().to_entry()} if fp8 else {}) | fields
    tensors = random_tensors(config, seed)
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    names, weight_map = list(tensors), {}
    for number, part in enumerate([names[: len(names) // 2], names[len(names) // 2 :]], 1):
        shard = f"model-{number:05}-of-000002.safetensors"
        save_file({name: tensors[name] for name in part}, folder / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(part, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({name: value for name, value in config.items() if value is not ...}))
    return folder


def read_tensors(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def dequantized(tensors, block=(128, 128)):
    """FP32 tensors without scales, computed without the code under test."""
    plain = {name: tensor.float() for name, tensor in tensors.items() if not name.endswith("_scale_inv")}
    for name, weight in plain.items():
        if (scale := tensors.get(name + "_scale_inv")) is not None:
            weight *= torch.kron(scale, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    return plain


def stock_model(folder, **kwargs):
    """Stock's FP32 model on the same weights. Its own dequantizer is wrong on partial blocks."""
    fields = json.loads((folder / "config.json").read_text())
    block = fields.pop("quantization_config", {}).get("weight_block_size", (128, 128))
    config = transformers.DeepseekV3Config(**fields)
    tensors = dequantized(read_tensors(folder), block)
    trunk = {name: tensor for name, tensor in tensors.items() if (layer_of(name) or 0) < config.num_hidden_layers}
    return transformers.DeepseekV3ForCausalLM.from_pretrained(
        None, config=config, state_dict=trunk, dtype=torch.float32, **kwargs
    )


def token_ids(batch, length, seed=0):
    return torch.randint(2, TINY["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(seed))


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).abs().max() / expected.double().abs().max()).item()


def assert_close(actual, expected, tolerance=1e-4):
    """The largest error, relative to the largest expected value."""
    error = relative_error(actual, expected)
    assert error <= tolerance, f"relative error {error:.3g} exceeds {tolerance:.3g}"


def assert_same_bits(actual, expected):
    """For two dictionaries of tensors."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name
