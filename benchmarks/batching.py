"""`generate_batch` on requests of mixed lengths, beside one padded call of `generate`."""

import argparse

from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from benchmarks import measure, shapes
from modeling_deepseek_v3 import DeepseekV3ForCausalLM

PROMPT_LENGTHS = range(8, 136, 8)
NEW_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="lite", choices=shapes.SHAPES)
    model = DeepseekV3ForCausalLM.from_pretrained(shapes.checkpoint(parser.parse_args().shape))
    prompts = [measure.random_prompt(model, length, seed=length)[0] for length in PROMPT_LENGTHS]
    padded = pad_sequence(prompts, batch_first=True, padding_side="left")
    config = GenerationConfig(max_new_tokens=NEW_TOKENS, pad_token_id=0)
    model.generate(padded[-1:], max_new_tokens=2)  # pages the weights in
    ways = {
        "generate": lambda: model.generate(padded, config, attention_mask=(padded != 0).long()),
        "generate_batch": lambda: model.generate_batch([prompt.tolist() for prompt in prompts], config),
    }
    speeds = [f"{len(prompts) * NEW_TOKENS / measure.seconds(way, 1, warmups=0):.1f}" for way in ways.values()]
    measure.print_table(["Prefill included", *ways], [["New tokens a second", *speeds]])


if __name__ == "__main__":
    main()
