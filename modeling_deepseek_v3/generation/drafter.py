"""Guessing the next tokens with the MTP layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..errors import UnsupportedError
from ..layers.fusion import project
from ..layers.mask import positions_and_mask

# Any other processor may keep state, which a guess would disturb.
_STATELESS_PROCESSORS = (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


class Drafter:
    """Guesses what `generate` will choose. A wrong guess costs time, and changes nothing else."""

    def __init__(
        self, model: Any, config: GenerationConfig, processors: LogitsProcessorList, model_kwargs: dict[str, Any]
    ) -> None:
        if not (layers := model.load_mtp()):
            raise UnsupportedError("use_mtp needs an MTP layer, and this checkpoint holds none")
        self.layer = layers[0]
        self.run = model.step_runner(model_kwargs, config)
        self.layer_idx = model.config.num_hidden_layers
        self.rotary = model.base_model.rotary_emb
        self.cache = DynamicCache()
        self.unread: list[Tensor] = []  # the trunk's hidden states since the last draft
        self.samples = config.do_sample
        self.processors = LogitsProcessorList(each for each in processors if type(each) in _STATELESS_PROCESSORS)
        self.pad, ends = config._pad_token_tensor, config._eos_token_tensor
        self.ends = None if ends is None else torch.cat([ends, self.pad[None]])

    def draft(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, count: int) -> Tensor:
        """(B, count): guesses at what follows `tokens`, of which the trunk has seen all but the last."""
        hidden = torch.cat(self.unread, 1)[:, -tokens.shape[1] :]  # a prompt of embeddings has no tokens
        self.unread = []
        new = hidden.shape[1]
        next_ids, positions = tokens[:, -new:], positions[:, -new:]
        if mask is not None:  # an entry joins one position's hidden state with the next one's token
            entries = self.cache.get_seq_length(self.layer_idx) + new
            pairs = mask[:, :-1] * mask[:, 1:]
            mask = F.pad(pairs, (entries - pairs.shape[1], count), value=1)  # cut or filled to the layer's own entries
        noise = _copy_of_generator(tokens.device) if self.samples else None
        own_layer = range(self.layer_idx, self.layer_idx + 1)
        for _ in range(count):
            inputs = {"hidden": hidden, "next_ids": next_ids, "positions": positions, "attention_mask": mask}
            hidden, logits = self.run("mtp", self._predict, self.cache, own_layer, **inputs)
            next_ids, positions = self._guess(tokens, logits, noise), positions[:, -1:] + 1
            tokens = torch.cat([tokens, next_ids], 1)
        self.cache.crop(1 - count)  # those entries came from the layer's own hidden states
        return tokens[:, -count:]

    def _predict(
        self, hidden: Tensor, next_ids: Tensor, positions: Tensor, attention_mask: Tensor | None, cache: DynamicCache
    ) -> tuple[Tensor, Tensor]:
        _, mask = positions_and_mask(hidden, attention_mask, None, cache, {}, self.layer_idx)
        arguments = {"position_embeddings": self.rotary(hidden, positions), "attention_mask": mask, "cache": cache}
        hidden = self.layer(hidden, next_ids.to(hidden.device), last_only=True, **arguments)
        return hidden, project(self.layer.shared_head.head, hidden)

    def _guess(self, tokens: Tensor, logits: Tensor, noise: torch.Generator | None) -> Tensor:
        scores = self.processors(tokens, logits[:, -1].to(tokens.device, torch.float32))
        if noise is None:
            guess = scores.argmax(-1, keepdim=True)
        else:
            guess = torch.multinomial(scores.softmax(-1), 1, generator=noise)
        if self.ends is None or len(tokens) == 1:
            return guess
        return torch.where(torch.isin(tokens[:, -1:], self.ends), self.pad, guess)  # a finished row is padded


def _copy_of_generator(device: torch.device) -> torch.Generator:
    """Draws the noise that `generate` is about to draw, so that close distributions give the same token."""
    state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return torch.Generator(device).set_state(state)
