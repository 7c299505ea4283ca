"""`generate_batch` on requests of mixed lengths, beside one padded call of `generate`, and beside stock."""

import argparse
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks import measure, shapes
from modeling_deepseek_v3 import DeepseekV3ForCausalLM

PROMPT_LENGTHS = range(8, 136, 8)
NEW_TOKENS = 32


def new_tokens_a_second(model: Any) -> list[str]:
    """Prefill included."""
    prompts = [measure.random_prompt(model, length, seed=length)[0] for length in PROMPT_LENGTHS]
    padded = pad_sequence(prompts, batch_first=True, padding_side="left")
    config = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, pad_token_id=0)
    settings = transformers.ContinuousBatchingConfig(num_blocks=2 * len(prompts))  # else stock takes most memory
    model.generate(padded[-1:], max_new_tokens=2)  # pages the weights in
    ways = [
        lambda: model.generate(padded, config, attention_mask=(padded != 0).long()),
        lambda: model.generate_batch([prompt.tolist() for prompt in prompts], config, settings),
    ]
    return [f"{len(prompts) * NEW_TOKENS / measure.seconds(way, 1, warmups=0):.1f}" for way in ways]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="lite", choices=shapes.SHAPES)
    shape = parser.parse_args().shape
    classes = [("ours", DeepseekV3ForCausalLM, True), ("stock", transformers.DeepseekV3ForCausalLM, False)]
    rows = [
        [name, *new_tokens_a_second(model_class.from_pretrained(shapes.checkpoint(shape, fp8), dtype=torch.bfloat16))]
        for name, model_class, fp8 in classes
    ]
    measure.print_table(["New tokens a second", "generate", "generate_batch"], rows)


if __name__ == "__main__":
    main()
