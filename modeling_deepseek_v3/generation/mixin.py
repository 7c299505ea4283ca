"""What `generate` does differently on this model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from ..errors import UnsupportedError
from .batching import ContinuousBatchingMixin
from .captured import CapturedDecodeMixin
from .drafter import Drafter
from .speculation import DraftStatistics, Speculation


@dataclass
class DraftedOutput(GenerateDecoderOnlyOutput):
    draft_statistics: DraftStatistics | None = None


class DeepseekV3GenerationMixin(CapturedDecodeMixin, ContinuousBatchingMixin):
    draft_statistics: DraftStatistics | None = None  # of the latest call with use_mtp

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
        """Keep the padding mask as it is: for a static cache, `generate` would expand it to queries × keys."""
        return attention_mask

    def _extract_generation_mode_kwargs(self, custom_generate: Any, kwargs: dict[str, Any], *args: Any) -> Any:
        drafts = kwargs.pop("num_mtp_drafts", None)
        extracted = super()._extract_generation_mode_kwargs(custom_generate, kwargs, *args)
        return extracted if drafts is None else extracted | {"num_mtp_drafts": drafts}

    def _validate_generation_mode(self, mode: GenerationMode, config: GenerationConfig, kwargs: dict[str, Any]) -> None:
        drafts = kwargs.get("num_mtp_drafts")
        if drafts is not None and not (config.use_mtp and isinstance(drafts, int) and drafts >= 0):
            raise ValueError(f"num_mtp_drafts is {drafts!r}, but must be a count, and come with use_mtp=True")
        if config.use_mtp:
            for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"):
                if kwargs.get(name, getattr(config, name, None)) is not None:
                    raise UnsupportedError(f"use_mtp and {name} are two sources of drafts: choose one")
            if mode != GenerationMode.ASSISTED_GENERATION:
                raise UnsupportedError(f"use_mtp works with greedy search and sampling, not with {mode.value}")
            mode = GenerationMode.SAMPLE  # which, unlike assisted generation, can return several sequences
        super()._validate_generation_mode(mode, config, kwargs)

    def _assisted_decoding(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        generation_config: GenerationConfig,
        inputs_tensor: Tensor | None = None,
        num_mtp_drafts: int | None = None,
        **kwargs: Any,
    ) -> Any:
        kwargs |= {"logits_processor": logits_processor, "generation_config": generation_config}
        if not generation_config.use_mtp:
            return super()._assisted_decoding(input_ids, inputs_tensor=inputs_tensor, **kwargs)
        self.draft_statistics = statistics = DraftStatistics()  # first, or the step runner would see a changed model
        drafter = Drafter(self, generation_config, logits_processor, kwargs)
        speculation = Speculation(self, drafter, statistics, num_mtp_drafts, kwargs.get("synced_gpus", False))
        kwargs.pop("tokenizer", None)  # only the stopping criteria needed it
        try:
            output = GenerationMixin._sample(speculation, input_ids, **kwargs)
        finally:
            speculation.close_pass()
        return output if isinstance(output, Tensor) else DraftedOutput(**output, draft_statistics=statistics)
