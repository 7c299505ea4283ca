"""Tokens a second through `generate` on full-lite, beside stock, eager and compiled."""

import shutil
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import measure
from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.formats import BlockFp8

from . import Card, Row


def check_decode(card: Card) -> Iterator[Row]:
    model = card.model("full-lite")
    shutil.rmtree(card.checkpoint("full-lite"))
    short, long = card.pick((32, 16384), (2, 3))
    ours = {length: _rate(card, model, length, 128) for length in (short, long)}
    yield Row("full-lite FP8, batch 1", f"{ours[short]:.0f} tokens/s", "", "400", ours[short] >= 400)
    yield Row(f"the same at {long:,} tokens", f"{ours[long]:.0f} tokens/s")
    yield Row("without the graph", f"{_rate(card, model, short, 16, disable_compile=True):.0f} tokens/s")

    stock = _as_stock(card, model)
    for name, options, targets in [("eager", {}, (0, 0)), ("compiled", {"cache_implementation": "static"}, (2, 5))]:
        for length, target in zip(ours, targets, strict=True):
            theirs = _rate(card, stock, length, 24, **options)
            ratio, beside = ours[length] / theirs, f"stock: {theirs:.1f} tokens/s"
            yield Row(
                f"against {name} stock, {length:,} tokens",
                f"{ratio:.1f}×",
                beside,
                f"{target}×" if target else "",
                ratio >= target,
            )


def _rate(card: Card, model: Any, length: int, tokens: int, **options: Any) -> float:
    """From the median step, which leaves out those that compile or capture."""
    return 1 / measure.decode_seconds(model, measure.random_prompt(model, length), card.pick(tokens, 2), **options)


def _as_stock(card: Card, model: Any) -> Any:
    """On the card, since the BF16 checkpoint would take 32 GB of disk."""
    fields = {name: value for name, value in model.config.to_dict().items() if name != "quantization_config"}
    with card.device:
        stock = transformers.DeepseekV3ForCausalLM._from_config(
            transformers.DeepseekV3Config(**fields), dtype=card.dtype
        )
    stock.set_experts_implementation("auto")  # its fastest for each number of tokens
    ours = model.state_dict()

    def plain(name: str) -> Tensor:
        scale = ours.get(name + "_scale_inv")
        return ours[name] if scale is None else ops.dequantize(ops.Weight(ours[name], (scale,), BlockFp8()), card.dtype)

    for name, tensor in stock.state_dict().items():
        experts, _, fused = name.rpartition(".")
        if experts.endswith(".experts"):
            parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
            for index, slot in enumerate(tensor):
                slot.copy_(torch.cat([plain(f"{experts}.{index}.{part}.weight") for part in parts]))
        else:
            tensor.copy_(plain(name))
    return stock.eval()
