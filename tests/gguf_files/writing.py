"""Small GGUF files, written with the `gguf` package, and the published tensors that each stands for."""

import copy
import itertools
import json
from functools import cache

import gguf
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from modeling_deepseek_v3.formats.gguf import CODINGS, gguf_format
from tests.formats.samples import random_weight

Type = gguf.GGMLQuantizationType
VOCABULARY, WIDTH, HEADS, EXPERTS, RANK, NOPE, ROPE, VALUE, INNER = 320, 256, 2, 4, 64, 32, 16, 64, 32
# What the keys below stand for, stated without the code under test.
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "moe_intermediate_size": INNER,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": 32,
    "kv_lora_rank": RANK,
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": VALUE,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 512,
    "rope_theta": 500.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
}
KEYS = {
    "context_length": 512,
    "embedding_length": WIDTH,
    "feed_forward_length": 256,
    "leading_dense_block_count": 1,
    "attention.head_count": HEADS,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": RANK,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "expert_count": EXPERTS,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": INNER,
    "expert_group_count": 2,
    "expert_group_used_count": 1,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
    "rope.dimension_count": ROPE,
    "rope.freq_base": 500.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 128,
    "rope.scaling.yarn_log_multiplier": 0.0707,
}
TEXT = "It's 12345 o'clock in HelloWorld:\n\n  the cats sat on the mats, 你好世界 and then the others ran!  " * 3
TEMPLATE = "{{ bos_token }}{% for m in messages %}<user>{{ m.content }}<|im_end|>{% endfor %}"
BOS, EOS, END_OF_TURN = 0, 1, 2


@cache
def original_tokenizer():
    """One that splits as SmolLM's does."""
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    special, alphabet = ["<begin: of text>", "<end>", "<|im_end|>", "<user>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def tokenizer_keys():
    model = json.loads(original_tokenizer().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    padding = [f"[PAD{index}]" for index in range(len(tokens), VOCABULARY)]
    own = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens + padding,
        "token_type": [3, 3, 3, 4] + [1] * (len(tokens) - 4) + [5] * len(padding),
        "merges": list(map(" ".join, model["merges"])),
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "add_bos_token": True,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": TEMPLATE}


class _Tensors:
    """`stored` has each array with its type, and `published` the values that the `gguf` package gives them."""

    def __init__(self, types):
        self.stored, self.published, self.types = {}, {}, itertools.cycle(types)

    def vector(self, name, published, length, mean=1.0):
        self.published[published] = mean + 0.1 * torch.randn(length)
        self.stored[name] = self.published[published].numpy(), Type.F32

    def draw(self, name, *shape, type=None):
        """In the next type whose blocks fit."""
        fitting = (Type[one] for one in self.types if shape[-1] % gguf.GGML_QUANT_SIZES[Type[one]][0] == 0)
        type, rows = next(fitting) if type is None else type, torch.Size(shape[:-1]).numel()
        if type.name in CODINGS:
            data = random_weight(gguf_format(type.name), rows, shape[-1]).data.view(*shape[:-1], -1).numpy()
        else:
            data = gguf.quantize((torch.randn(shape) * shape[-1] ** -0.5).numpy(), type)
        self.stored[f"{name}.weight"] = data, type
        return torch.from_numpy(gguf.dequantize(data, type))

    def matrix(self, name, published, *shape, type=None):
        self.published[f"{published}.weight"] = self.draw(name, *shape, type=type)

    def layer(self, index, layout, fused):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        for own, published, length in [
            ("attn_norm", "input_layernorm", WIDTH),
            ("ffn_norm", "post_attention_layernorm", WIDTH),
            ("attn_q_a_norm", "self_attn.q_a_layernorm", 32),
            ("attn_kv_a_norm", "self_attn.kv_a_layernorm", RANK),
        ]:
            self.vector(f"{block}.{own}.weight", f"{layer}.{published}.weight", length)
        self.matrix(f"{block}.attn_q_a", f"{layer}.self_attn.q_a_proj", 32, WIDTH)
        self.matrix(f"{block}.attn_q_b", f"{layer}.self_attn.q_b_proj", HEADS * (NOPE + ROPE), 32)
        self.matrix(f"{block}.attn_kv_a_mqa", f"{layer}.self_attn.kv_a_proj_with_mqa", RANK + ROPE, WIDTH)
        self.matrix(f"{block}.attn_output", f"{layer}.self_attn.o_proj", WIDTH, HEADS * VALUE)
        if layout == "new":
            keys = self.draw(f"{block}.attn_k_b", HEADS, RANK, NOPE)
            values = self.draw(f"{block}.attn_v_b", HEADS, VALUE, RANK)
            self.published[f"{layer}.self_attn.kv_b_proj.weight"] = torch.cat([keys.mT, values], 1).flatten(0, 1)
        else:
            self.matrix(f"{block}.attn_kv_b", f"{layer}.self_attn.kv_b_proj", HEADS * (NOPE + VALUE), RANK)
        if layout == "ik":
            self.draw(f"{block}.attn_k_b", HEADS * RANK, NOPE)
            self.draw(f"{block}.attn_v_b", HEADS * VALUE, RANK)

        suffix, module, inner = ("_shexp", "mlp.shared_experts", INNER) if index else ("", "mlp", 256)
        shapes = {"gate": (inner, WIDTH), "up": (inner, WIDTH), "down": (WIDTH, inner)}
        for role, shape in shapes.items():
            self.matrix(f"{block}.ffn_{role}{suffix}", f"{layer}.{module}.{role}_proj", *shape)
        if not index:
            return
        self.matrix(f"{block}.ffn_gate_inp", f"{layer}.mlp.gate", EXPERTS, WIDTH, type=Type.F32)
        self.vector(f"{block}.exp_probs_b.bias", f"{layer}.mlp.gate.e_score_correction_bias", EXPERTS, 0.0)
        roles = ["down"] if fused else shapes
        stacks = {role: self.draw(f"{block}.ffn_{role}_exps", EXPERTS, *shapes[role]) for role in roles}
        if fused:
            stacks["gate"], stacks["up"] = self.draw(f"{block}.ffn_gate_up_exps", EXPERTS, 2 * INNER, WIDTH).chunk(2, 1)
        for (role, stack), expert in itertools.product(stacks.items(), range(EXPERTS)):
            self.published[f"{layer}.mlp.experts.{expert}.{role}_proj.weight"] = stack[expert]

    def mtp(self, index):
        """With a head of its own, but the model's embedding."""
        block, layer = f"blk.{index}.nextn", f"model.layers.{index}"
        for own, published in {"enorm": "enorm", "hnorm": "hnorm", "shared_head_norm": "shared_head.norm"}.items():
            self.vector(f"{block}.{own}.weight", f"{layer}.{published}.weight", WIDTH)
        self.matrix(f"{block}.eh_proj", f"{layer}.eh_proj", WIDTH, 2 * WIDTH)
        self.matrix(f"{block}.shared_head_head", f"{layer}.shared_head.head", VOCABULARY, WIDTH)
        self.published[f"{layer}.embed_tokens.weight"] = self.published["model.embed_tokens.weight"]


def write_gguf(
    folder, types=("Q4_K", *CODINGS), layout="new", fused=False, tied=False, mtp=True, parts=1, keys=None, edit=None
):
    """Returns the name of the first part, and the published tensors in FP32. A key that is None is left out."""
    tensors = _Tensors(types)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tensors.matrix("token_embd", "model.embed_tokens", VOCABULARY, WIDTH)
        tensors.vector("output_norm.weight", "model.norm.weight", WIDTH)
        for index in range(2 + mtp):
            tensors.layer(index, layout, fused)
        if mtp:
            tensors.mtp(2)
        if not tied:
            tensors.matrix("output", "lm_head", VOCABULARY, WIDTH)
    if edit:
        edit(tensors.stored)

    own = KEYS | {"block_count": 2 + mtp, "nextn_predict_layers": 1 if mtp else None}
    lengths = {"key_length": NOPE + ROPE, "value_length": VALUE}
    if layout == "new":
        lengths = {f"{key}_mla": n for key, n in lengths.items()} | {"key_length": RANK + ROPE, "value_length": RANK}
    own |= {f"attention.{key}": length for key, length in lengths.items()}
    stated = {f"deepseek2.{key}": value for key, value in own.items()} | tokenizer_keys() | (keys or {})

    folder.mkdir(parents=True, exist_ok=True)
    most = -(-len(tensors.stored) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(folder / "m.gguf", stated.pop("general.architecture", "deepseek2"), split_max_tensors=most)
    for key, value in stated.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, type) in tensors.stored.items():
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("m*.gguf")).name, tensors.published


def stock_on(published):
    config = transformers.DeepseekV3Config(
        **copy.deepcopy(CONFIG), tie_word_embeddings="lm_head.weight" not in published
    )
    trunk = {name: tensor.clone() for name, tensor in published.items() if not name.startswith("model.layers.2.")}
    return transformers.DeepseekV3ForCausalLM.from_pretrained(
        None, config=config, state_dict=trunk, dtype=torch.float32
    )
