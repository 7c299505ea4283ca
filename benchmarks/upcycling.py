"""How closely an upcycled model follows its source, on the prose of Python's language reference."""

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from modeling_deepseek_v3.conversion import upcycle
from transformers import AutoModelForCausalLM, AutoTokenizer

from .measure import GB, print_table

TOPICS = ("execmodel", "objects", "customization", "attribute-access", "comparisons", "import", "debugger", "types")
TOKENS_PER_TOPIC = 512


@torch.no_grad()
def compare(model: Any, source: Any, texts: list[torch.Tensor]) -> tuple[float, float, float]:
    """The largest relative difference of logits, the model's perplexity, and the source's."""
    errors, losses = [], []
    for ids in texts:
        own, exact = (one(ids[None]).logits[0].float() for one in (model, source))
        errors.append(((own - exact).abs().max() / exact.abs().max()).item())
        losses.append([F.cross_entropy(logits[:-1], ids[1:]).item() for logits in (own, exact)])
    return max(errors), *torch.tensor(losses).mean(0).exp().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().source
    tokenizer = AutoTokenizer.from_pretrained(source)
    prose = (" ".join(topics[topic].split()) for topic in TOPICS)
    texts = [torch.tensor(tokenizer.encode(text, truncation=True, max_length=TOKENS_PER_TOPIC)) for text in prose]
    llama = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    rows = []
    for to, dtype in [("bf16", "float32"), ("fp8", "float32"), ("fp8", "bfloat16")]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = upcycle(source, scratch, to=to)
            size = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / GB
            error, own, exact = compare(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), llama, texts)
        rows.append((to, dtype, f"{size:.2f}", f"{error:.1e}", f"{own:.3f}", f"{exact:.3f}", f"{own / exact - 1:+.2%}"))
    print(f"{sum(map(len, texts))} tokens")
    print_table(("Weights", "Activations", "GB", "Logit error", "Perplexity", "Source's", "Change"), rows)


if __name__ == "__main__":
    main()
