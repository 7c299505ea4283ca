"""What MTP drafting costs on CPU: one draft-and-verify pass beside the time its bytes need, and the back-off.

The MTP layer is random, so every draft is rejected: each token takes one pass, and the back-off has its worst case.
"""

import argparse
import statistics
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks import measure, shapes
from modeling_deepseek_v3 import DeepseekV3ForCausalLM
from modeling_deepseek_v3.layers.moe import DeepseekV3MoE

PROMPT_TOKENS = 32
TIMED_TOKENS = 24


def stored_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def bytes_of_layer(layer: Any) -> int:
    """All but the routed experts and the embedding, of which a token reads only a few."""
    unread = [part for name, part in layer.named_modules() if name in ("mlp.experts", "embed_tokens")]
    return stored_bytes(layer) - sum(map(stored_bytes, unread))


def bytes_per_pass(model: Any, prompt: torch.Tensor, drafts: int) -> float:
    """The median over the passes, counting an expert once each time that any of a layer's tokens choose it."""
    *trunk, mtp = model.model.layers
    always = sum(map(bytes_of_layer, trunk)) + stored_bytes(model.lm_head) + drafts * bytes_of_layer(mtp)
    totals = [always]

    def count(expert_bytes: int, router: nn.Module, inputs: Any, routing: tuple[torch.Tensor, ...]) -> None:
        totals[-1] += len(routing[2].unique()) * expert_bytes

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_hook(lambda *_: totals.append(always)))
        for moe in (module for module in model.modules() if isinstance(module, DeepseekV3MoE)):
            hooks.enter_context(moe.gate.register_forward_hook(partial(count, stored_bytes(moe.experts[0]))))
        model.generate(prompt, max_new_tokens=TIMED_TOKENS, use_mtp=True, num_mtp_drafts=drafts)
    return statistics.median(totals[1:-1])


def pass_row(model: Any, prompt: torch.Tensor, drafts: int) -> list[str]:
    size = bytes_per_pass(model, prompt, drafts)
    drafting = {"use_mtp": True, "num_mtp_drafts": drafts}
    rounds = [
        (
            measure.read_bandwidth(),
            measure.decode_seconds(model, prompt, TIMED_TOKENS),
            measure.decode_seconds(model, prompt, TIMED_TOKENS, **drafting),
        )
        for _ in range(3)
    ]
    bandwidth, plain, drafted = map(statistics.median, zip(*rounds, strict=True))
    figures = [f"{drafted * 1e3:.1f} ms", f"{size / measure.GB:.2f} GB", f"{bandwidth / measure.GB:.0f} GB/s"]
    return [str(drafts), *figures, f"{drafted * bandwidth / size:.2f}×", f"{drafted / plain:.2f}"]


def backoff_cost(model: Any, prompt: torch.Tensor, tokens: int = 64) -> float:
    """The share of time that `use_mtp=True` adds. The two alternate, since the machine's speed drifts."""

    def seconds(**arguments: Any) -> float:
        return measure.seconds(lambda: model.generate(prompt, max_new_tokens=tokens, **arguments), 1, warmups=0)

    return statistics.median(seconds(use_mtp=True) / seconds() for _ in range(5)) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="lite", choices=shapes.SHAPES)
    model = DeepseekV3ForCausalLM.from_pretrained(
        shapes.checkpoint(parser.parse_args().shape, num_nextn_predict_layers=1)
    )
    model.load_mtp()
    prompt = measure.random_prompt(model, PROMPT_TOKENS)
    header = ["Drafts", "One pass", "Reads", "Bandwidth", "Time ÷ what the bytes need", "In plain steps"]
    measure.print_table(header, [pass_row(model, prompt, drafts) for drafts in (1, 2)])
    print(f"\nWith every draft rejected, the default takes {backoff_cost(model, prompt):+.1%} beside plain decoding.")


if __name__ == "__main__":
    main()
