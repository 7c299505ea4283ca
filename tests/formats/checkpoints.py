"""Small checkpoints in each safetensors format, each beside a plain one with the same values."""

import json

import torch

from modeling_deepseek_v3.checkpoint.tensors import is_projection
from modeling_deepseek_v3.formats import read_scheme
from tests.formats.samples import random_weight
from tests.support import edit_config, write_checkpoint

# Every group size divides every width.
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "q_lora_rank": 128}
SHAPE |= {"kv_lora_rank": 128, "v_head_dim": 32, "num_hidden_layers": 2, "vocab_size": 212}
KIMI_IGNORES = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]

INTEGERS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
BYTES = {"num_bits": 8, "type": "float", "strategy": "channel"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}


def compressed(layout, weights, ignore=("lm_head",), **group):
    groups = {"all": {"targets": ["Linear"], "weights": weights, **group}}
    entry = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": layout}
    return entry | {"config_groups": groups, "ignore": list(ignore)}


TWO_GROUPS = {
    "rest": {"targets": ["Linear"], "weights": BYTES, "format": "float-quantized"},
    "experts": {"targets": [r"re:.*\.experts\."], "weights": INTEGERS, "format": "pack-quantized"},
}
ENTRIES = {
    "kimi": compressed("pack-quantized", INTEGERS, KIMI_IGNORES),
    "int4-zeros": compressed("pack-quantized", INTEGERS | {"group_size": 128, "symmetric": False}),
    "int4-reordered": compressed("pack-quantized", INTEGERS | {"group_size": 64, "actorder": "group"}),
    "fp8-static": compressed("float-quantized", BYTES, input_activations=BYTES | {"strategy": "tensor"}),
    "int8": compressed("int-quantized", BYTES | {"type": "int"}),
    "nvfp4": compressed("nvfp4-pack-quantized", NVFP4, input_activations=NVFP4 | {"dynamic": "local"}),
    "mxfp4": compressed("mxfp4-pack-quantized", MXFP4),
    "two-groups": compressed("mixed-precision", None) | {"config_groups": TWO_GROUPS},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn.kv_*"]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": ["kv_a_proj_with_mqa"]},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
}


def write_pair(folder, entry, edit=None, also=(), **fields):
    """The packed checkpoint and its FP32 twin. `also` names modules to pack that are no projections."""
    scheme, weights = read_scheme(json.loads(json.dumps(entry))), {}

    def pack(tensors):
        torch.manual_seed(0)
        for module in (*filter(is_projection, [name.removesuffix(".weight") for name in tensors]), *also):
            if (format := scheme.format_of(module)).is_packed:
                weights[module] = weight = random_weight(format, *tensors.pop(f"{module}.weight").shape)
                for key, part in zip(format.keys, weight.parts, strict=True):
                    is_scalar = entry["quant_method"] == "modelopt" and part.numel() == 1
                    tensors[f"{module}.{key}"] = part.reshape(()) if is_scalar else part
        if edit:
            edit(tensors)

    def unpack(tensors):
        tensors.update({f"{module}.weight": one.format.values(one.parts) for module, one in weights.items()})

    packed = write_checkpoint(folder / "packed", False, edit=pack, **SHAPE, **fields)
    plain = write_checkpoint(folder / "plain", False, edit=unpack, **SHAPE, **fields)
    return edit_config(packed, quantization_config=entry), plain
