"""A BF16 checkpoint as a GGUF file, quantized by llama.cpp's own tool as people's files are."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM

from benchmarks.shapes import CHECKPOINTS

_ROLES = ("gate", "up", "down")


def gguf_file(checkpoint: Path, type: str, tools: Path) -> Path:
    """Written on first use. `tools` is a folder with `llama-quantize`."""
    path = CHECKPOINTS / f"{checkpoint.name.removesuffix('-bf16')}-{type}.gguf"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=CHECKPOINTS) as scratch:
            plain, packed = Path(scratch, "plain.gguf"), Path(scratch, "packed.gguf")
            _write(AutoModelForCausalLM.from_pretrained(checkpoint), plain)
            subprocess.run([tools / "llama-quantize", plain, packed, type], check=True, capture_output=True)
            packed.rename(path)
    return path


@torch.no_grad()
def _write(model, path: Path) -> None:
    """With no tokenizer and no RoPE scaling, which neither speed nor quantization depends on."""
    config, writer = model.config, gguf.GGUFWriter(path, "deepseek2")
    keys = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "leading_dense_block_count": config.first_k_dense_replace,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.qk_rope_head_dim,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_count": config.n_shared_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_gating_func": 2,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_weights_scale": config.routed_scaling_factor,
    }
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(f"deepseek2.{key}", value)
        else:
            writer.add_key_value(f"deepseek2.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("no_vocab")
    for name, tensor in _tensors(model):
        if tensor.ndim == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, tensor.float().numpy())
        elif tensor.numel():  # upcycled heads have no keys but their rotary ones
            bits = tensor.bfloat16().contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model) -> Iterator[tuple[str, torch.Tensor]]:
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name.endswith("kv_b_proj.weight"):
            by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
            yield f"{block}.attn_k_b.weight", by_head[:, : config.qk_nope_head_dim].mT
            yield f"{block}.attn_v_b.weight", by_head[:, config.qk_nope_head_dim :]
        elif ".experts." not in name:
            yield names.get_name(name.replace("correction_bias", "correction.bias"), (".weight", ".bias")), tensor
    for index, layer in enumerate(model.model.layers):
        for role in _ROLES if hasattr(layer.mlp, "experts") else ():
            stack = torch.stack([getattr(expert, f"{role}_proj").weight for expert in layer.mlp.experts])
            yield f"blk.{index}.ffn_{role}_exps.weight", stack
