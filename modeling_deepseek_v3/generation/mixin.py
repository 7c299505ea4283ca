"""What `generate` does differently on this model."""

from typing import Any

from torch import Tensor

from .captured import CapturedDecodeMixin


class DeepseekV3GenerationMixin(CapturedDecodeMixin):
    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
        """Keep the padding mask as it is: for a static cache, `generate` would expand it to queries × keys."""
        return attention_mask
