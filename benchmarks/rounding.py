"""What rounding activations to int8 adds to the weights' own KL divergence, on trained Granite.

python -m benchmarks.rounding FOLDER    # which holds llama.cpp's `llama-quantize`
"""

import argparse
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gguf_files import gguf_file
from benchmarks.low_bit import GRANITE, granite
from benchmarks.measure import print_table
from benchmarks.upcycling import divergence, predict, sample_texts
from modeling_deepseek_v3.formats.gguf import gguf_format
from modeling_deepseek_v3.ops import Weight

TYPES = ("Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")


def with_matrices_of(file: Path):
    """All but the embedding, and the latent's projections, which upcycling makes up."""
    model, stored = AutoModelForCausalLM.from_pretrained(granite("bf16")), gguf.GGUFReader(file).tensors
    tensors = {tensor.name: tensor for tensor in stored}

    def replace(module: torch.nn.Module, name: str, index: object = ...) -> None:
        tensor = tensors[f"{name}.weight"]
        module.set_weight(Weight(torch.tensor(tensor.data[index]), format=gguf_format(tensor.tensor_type.name)))

    replace(model.lm_head, "output")
    for number, layer in enumerate(model.model.layers):
        replace(layer.self_attn.q_proj, f"blk.{number}.attn_q")
        replace(layer.self_attn.o_proj, f"blk.{number}.attn_output")
        for index, expert in enumerate(layer.mlp.experts):
            for role in ("gate", "up", "down"):
                replace(getattr(expert, f"{role}_proj"), f"blk.{number}.ffn_{role}_exps", index)
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    tools, texts, rows = parser.parse_args().folder, sample_texts(GRANITE), []
    reference = list(predict(granite("bf16"), "float32", texts))
    for name in ("INT4", *TYPES):
        if name == "INT4":
            model = AutoModelForCausalLM.from_pretrained(granite("int4"))
        else:
            model = with_matrices_of(gguf_file(granite("bf16"), name, tools))
        found = {}
        for model.config.exact_activations in (True, False):
            each = [divergence(model(ids[None]).logits[0], exact) for ids, exact in zip(texts, reference, strict=True)]
            found[model.config.exact_activations] = torch.cat(each).mean().item()
        added = found[False] - found[True]
        rows.append((name, f"{found[True]:.4f}", f"{found[False]:.4f}", f"{added:+.4f}, {added / found[True]:+.1%}"))
    print_table(("Weights", "KL, exact activations", "KL, rounded", "Added"), rows)


if __name__ == "__main__":
    main()
