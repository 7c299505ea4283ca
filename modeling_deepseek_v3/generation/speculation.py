"""Speculative decoding underneath Transformers' own decoding loop.

The loop asks for one position's logits at a time, and chooses each token itself. A forward pass here also takes the
drafted tokens. If the loop then chooses them, the logits that it asks for next are ready; if not, they are dropped.
So processors, stopping criteria, streamers and the random generator see exactly what they see in plain decoding.
"""

import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..errors import UnsupportedError
from ..layers.mask import is_causal
from .backoff import Backoff
from .captured import StepRunner
from .drafter import Drafter

_MOST_DRAFTS = 4
# With more tokens in a pass, the CPU kernels sum in another order, and rounding could change a token.
_MOST_CPU_TOKENS = 8


@dataclass
class DraftStatistics:
    """What drafting did in one call of `generate`."""

    checked: int = 0  # drafts compared with the model's own choice, over the unfinished rows
    accepted: int = 0
    steps: int = 0  # tokens per row, after the first
    passes: int = 0  # forward passes that those took

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.checked if self.checked else None


class _StandIn:
    """Takes the model's place as `self` in one of Transformers' loops, and so receives its forward calls."""

    def __init__(self, model: Any, drafter: Drafter) -> None:
        self.model, self.drafter = model, drafter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        return False


class _Prefill(_StandIn):
    def __call__(self, **inputs: Any) -> Any:
        outputs = self.model(**inputs, output_last_hidden_state=True)
        self.drafter.unread.append(outputs.last_hidden_state)
        return outputs


class Speculation(_StandIn):
    """One call of `generate(use_mtp=True)`. All rows move together: a draft counts if every row accepts its own."""

    def __init__(
        self, model: Any, drafter: Drafter, statistics: DraftStatistics, drafts: int | None, synced: bool
    ) -> None:
        super().__init__(model, drafter)
        self.statistics, self.fixed_drafts, self.synced = statistics, drafts, synced
        self.ends = set() if self.drafter.ends is None else set(self.drafter.ends.tolist())
        # The latest pass: its outputs, the tokens it took by position, and how many of those the loop has chosen.
        self.outputs: Any = None
        self.fed: list[list[int]] = []
        self.used = 0
        self.seconds = 0.0

    def _prefill(self, input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:
        if not (config.use_cache and model_kwargs["cache"].is_croppable):
            raise UnsupportedError("use_mtp needs a cache that can drop rejected drafts: a dynamic or a static one")
        if not is_causal(self.config, model_kwargs):
            raise UnsupportedError("use_mtp needs causal attention: with is_causal=False, tokens would see the drafts")
        prefill = _Prefill(self.model, self.drafter)
        outputs = GenerationMixin._prefill(prefill, input_ids, config, model_kwargs, **kwargs)
        self.cache = outputs.cache
        is_compiled = self.model._valid_auto_compile_criteria(model_kwargs, config)
        self.verify = self.model.get_compiled_call(config.compile_config) if is_compiled else self.model
        self.last_step = self._draftable_steps(config.max_length - input_ids.shape[1] - 1, model_kwargs["position_ids"])
        most = _MOST_CPU_TOKENS // len(input_ids) - 1 if self.device.type == "cpu" else _MOST_DRAFTS
        self.backoff = Backoff(min(most, config.num_assistant_tokens, _MOST_DRAFTS), self.last_step)
        return outputs

    def _draftable_steps(self, steps: int, positions: Tensor) -> int:
        if (capacity := self.cache.get_max_length()) > 0:
            steps = min(steps, capacity - int(self.cache.get_seq_length()))
        if self.drafter.rotary.depends_on_length:  # a draft past the length where frequencies change would do so early
            rope, length = self.config.rope_parameters, int(positions.max()) + 1
            if rope["rope_type"] == "dynamic":
                steps = min(steps, self.config.max_position_embeddings - length)
            elif length < rope["original_max_position_embeddings"]:
                steps = min(steps, rope["original_max_position_embeddings"] - length)
        return steps

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """Put off until a pass is needed, since the drafter reads the whole history."""
        return {"input_ids": input_ids, **kwargs}

    def __call__(self, input_ids: Tensor, **kwargs: Any) -> CausalLMOutputWithPast:
        if self.used == len(self.fed) or not self._accepts(input_ids):
            self.close_pass()
            self._draft_and_verify(input_ids, **kwargs)
        self.statistics.steps += 1
        self.used += 1
        return self._outputs_at(self.used - 1)

    def _accepts(self, input_ids: Tensor) -> bool:
        """Whether the loop has chosen the next draft of every row, and the model is still the one that checked it."""
        rows = list(zip(input_ids[:, -2:].tolist(), self.fed[self.used], strict=True))
        verdicts = [chosen == draft for (previous, chosen), draft in rows if previous not in self.ends]
        self.statistics.checked += len(verdicts)
        self.statistics.accepted += sum(verdicts)
        holds = all(chosen == draft for (_, chosen), draft in rows)
        if holds and isinstance(self.drafter.run, StepRunner):
            holds = not self.drafter.run.is_stale()
        return bool(self._least_of_ranks(holds))

    def close_pass(self) -> None:
        """Drop the drafts that the loop has not chosen."""
        if not self.fed:
            return
        if self.used < len(self.fed):
            self.cache.crop(self.used - len(self.fed))
        self.drafter.unread.append(self.outputs.last_hidden_state[:, : self.used].clone())  # torch.compile reuses it
        if self.fixed_drafts is None:
            self.backoff.record(len(self.fed) - 1, self.used - 1, self.seconds)
        self.fed, self.used = [], 0

    def _draft_and_verify(self, input_ids: Tensor, **kwargs: Any) -> None:
        start = time.perf_counter()
        wanted = self.backoff.choose() if self.fixed_drafts is None else self.fixed_drafts
        count = self._least_of_ranks(max(0, min(wanted, self.last_step - self.statistics.steps - 1)))
        inputs = self.model.prepare_inputs_for_generation(input_ids, **kwargs)  # first: peft's keeps only one token
        if count:
            drafts = self.drafter.draft(input_ids, kwargs["position_ids"], kwargs.get("attention_mask"), count)
            _append(inputs, drafts)
        self.outputs = self.verify(**inputs | {"logits_to_keep": count + 1}, output_last_hidden_state=True)
        self.fed = inputs["input_ids"].T.tolist()  # this also waits for the device
        self.seconds = time.perf_counter() - start
        self.statistics.passes += 1

    def _outputs_at(self, index: int) -> Any:
        """What a pass over that one position would have returned."""
        outputs, here = self.outputs, slice(index, index + 1)
        if len(self.fed) == 1:
            return outputs
        keys = None if self.cache.is_compileable else (index + 1 - len(self.fed) or None)
        states, attentions = outputs.hidden_states, outputs.attentions
        return CausalLMOutputWithPast(
            logits=outputs.logits[:, here],
            hidden_states=states and tuple(None if state is None else state[:, here] for state in states),
            attentions=attentions and tuple(weights[:, :, here, :keys] for weights in attentions),
        )

    def _least_of_ranks(self, value: int) -> int:
        """Ranks that share their forward passes must make the same ones."""
        if not self.synced:
            return value
        least = torch.tensor(int(value), device=self.device)
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
        return int(least)


def _append(inputs: dict[str, Any], drafts: Tensor) -> None:
    count = drafts.shape[1]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], drafts.to(inputs["input_ids"].device)], 1)
    if (position := inputs.get("position_ids")) is not None:
        inputs["position_ids"] = position + torch.arange(count + 1, device=position.device)
    if (mask := inputs.get("attention_mask")) is not None:
        inputs["attention_mask"] = F.pad(mask, (0, count), value=1)
