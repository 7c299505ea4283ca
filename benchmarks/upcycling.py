"""How closely an upcycled model follows its source, on the prose of Python's language reference."""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_deepseek_v3.conversion.upcycling import upcycle

from .measure import GB, print_table

TOPICS = ("execmodel", "objects", "customization", "attribute-access", "comparisons", "import", "debugger", "types")
TOKENS_PER_TOPIC = 512


@torch.no_grad()
def logits_of(checkpoint: str | Path, dtype: torch.dtype, texts: list[torch.Tensor]) -> list[torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    return [model(ids[None]).logits[0] for ids in texts]


def perplexity(logits: list[torch.Tensor], texts: list[torch.Tensor]) -> float:
    losses = [F.cross_entropy(own[:-1].float(), ids[1:]) for own, ids in zip(logits, texts, strict=True)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().source
    tokenizer = AutoTokenizer.from_pretrained(source)
    prose = (" ".join(topics[topic].split()) for topic in TOPICS)
    texts = [torch.tensor(tokenizer.encode(text, truncation=True, max_length=TOKENS_PER_TOPIC)) for text in prose]
    exact = logits_of(source, torch.float32, texts)
    baseline = perplexity(exact, texts)

    rows = [("source", "float32", "", "", f"{baseline:.3f}", "")]
    with tempfile.TemporaryDirectory() as scratch:
        for to, dtypes in {"bf16": [torch.float32], "fp8": [torch.float32, torch.bfloat16]}.items():
            folder = upcycle(source, Path(scratch, to), to=to)
            size = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / GB
            for dtype in dtypes:
                logits = logits_of(folder, dtype, texts)
                error = max(
                    (own - true).abs().max() / true.abs().max() for own, true in zip(logits, exact, strict=True)
                )
                found = perplexity(logits, texts)
                figures = f"{size:.2f}", f"{error:.1e}", f"{found:.3f}", f"{found / baseline - 1:+.2%}"
                rows.append((f"upcycled, {to}", str(dtype).removeprefix("torch."), *figures))
                del logits
    print(f"{sum(map(len, texts))} tokens")
    print_table(("Weights", "Activations", "GB", "Largest logit error", "Perplexity", "Change"), rows)


if __name__ == "__main__":
    main()
