"""How closely an upcycled model follows its source in FP32, on the prose of Python's language reference."""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from modeling_deepseek_v3.conversion import upcycle
from modeling_deepseek_v3.conversion.encoding import TARGETS
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from .measure import GB, print_table

TOPICS = ("execmodel", "objects", "customization", "attribute-access", "comparisons", "import", "debugger", "types")
TOKENS_PER_TOPIC = 512


def sample_texts(source: str | Path) -> list[Tensor]:
    tokenizer, prose = AutoTokenizer.from_pretrained(source), (" ".join(topics[topic].split()) for topic in TOPICS)
    return [torch.tensor(tokenizer.encode(text, truncation=True, max_length=TOKENS_PER_TOPIC)) for text in prose]


@torch.no_grad()
def predict(checkpoint: str | Path, dtype: str, texts: list[Tensor]) -> Iterator[Tensor]:
    """Each text's logits. The model is freed after the last, so that memory holds one at a time."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    for ids in texts:
        yield model(ids[None]).logits[0].float()


def divergence(own: Tensor, exact: Tensor) -> Tensor:
    """For each token."""
    own, exact = (logits.double().log_softmax(-1) for logits in (own, exact))  # FP32 would drown a tiny divergence
    return F.kl_div(own, exact, log_target=True, reduction="none").sum(-1)


def compare(predicted: Iterable[Tensor], reference: list[Tensor], texts: list[Tensor]) -> tuple[str, str, str]:
    """The largest relative difference of logits, the perplexity, and the KL divergence in nats a token."""
    errors, losses, divergences = [], [], []
    for own, exact, ids in zip(predicted, reference, texts, strict=True):
        errors.append((own - exact).abs().max() / exact.abs().max())
        losses.append(F.cross_entropy(own[:-1], ids[1:], reduction="none"))
        divergences.append(divergence(own, exact))
    return f"{max(errors):.1e}", f"{torch.cat(losses).mean().exp():.3f}", f"{torch.cat(divergences).mean():.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Llama or Granite")
    parser.add_argument("--to", nargs="+", choices=TARGETS, default=TARGETS, help="default: all")
    options = parser.parse_args()
    texts = sample_texts(options.source)
    reference = list(predict(options.source, "float32", texts))

    rows = [
        ("source", "float32", "", *compare(reference, reference, texts)),
        ("source", "bfloat16", "", *compare(predict(options.source, "bfloat16", texts), reference, texts)),
    ]
    for to in options.to:
        with tempfile.TemporaryDirectory() as scratch:
            folder = upcycle(options.source, scratch, to=to)
            size = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / GB
            for dtype in ("float32", TARGETS[to].dtype):
                rows.append((to, dtype, f"{size:.2f}", *compare(predict(folder, dtype, texts), reference, texts)))
    print(f"{sum(map(len, texts))} tokens")
    print_table(("Weights", "Activations", "GB", "Logit error", "Perplexity", "KL"), rows)


if __name__ == "__main__":
    main()
