"""The checks of `make gpu-check`: every function `check_*(card)` in a module of this package.

A check yields rows of the table and raises if a result is wrong. It runs on a GPU at full size, and in CI as a
rehearsal: on CPU at toy size, with the Triton kernels in the interpreter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor

from benchmarks import measure, shapes
from modeling_deepseek_v3 import DeepseekV3ForCausalLM

T = TypeVar("T")

TOY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}


class Row(NamedTuple):
    """A line of the table."""

    name: str
    measured: str
    beside: str = ""  # stock's figure, or the card's limit, from the same run
    target: str = ""
    met: bool = True  # a missed target is reported, but only a wrong result fails the command


@dataclass(frozen=True)
class Card:
    """The device under test."""

    device: torch.device
    folder: Path  # deleted when the command ends
    dtype: torch.dtype = torch.bfloat16

    @property
    def is_rehearsal(self) -> bool:
        return self.device.type == "cpu"

    def pick(self, real: T, toy: T) -> T:
        return toy if self.is_rehearsal else real

    def seconds(self, work: Callable[[], object], repeats: int = 5) -> float:
        """The median time of a call, until the device has finished it."""

        def finished() -> None:
            work()
            torch.get_device_module(self.device).synchronize()

        return measure.seconds(finished, self.pick(repeats, 1), warmups=self.pick(2, 0))

    def checkpoint(self, shape: str = "lite", fp8: bool = True, **changes: Any) -> Path:
        """A shape of `benchmarks.shapes` on disk, written once in a run. Its FP8 and BF16 forms hold equal weights."""
        config = self.pick(shapes.SHAPES[shape], shapes.MOONLIGHT | TOY) | changes
        folder = self.folder / "-".join(map(str, [shape, fp8, *changes.items()]))
        if not (folder / "config.json").exists():
            shapes.write(folder, config, fp8)
        return folder

    def model(self, shape: str = "lite", fp8: bool = True, **changes: Any) -> Any:
        folder = self.checkpoint(shape, fp8, **changes)
        return DeepseekV3ForCausalLM.from_pretrained(folder, dtype=self.dtype, device_map=str(self.device))

    def stock(self, shape: str = "lite", **changes: Any) -> Any:
        """Transformers' own model, on the same weights as BF16."""
        folder = self.checkpoint(shape, False, **changes)
        return transformers.DeepseekV3ForCausalLM.from_pretrained(folder, dtype=self.dtype, device_map=str(self.device))


def agreement(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> Row:
    """Raises unless the norm of the error, relative to that of `expected`, is within the tolerance."""
    assert actual.shape == expected.shape, f"{name}: shape {list(actual.shape)}, not {list(expected.shape)}"
    error = ((actual.to(expected.device).float() - expected.float()).norm() / expected.float().norm()).item()
    assert error <= tolerance, f"{name}: relative error {error:.2g} exceeds {tolerance:.2g}"
    return Row(name, f"error {error:.1e}", target=f"{tolerance:.0e}")
