"""DeepSeek-V3: latent attention in every layer; dense feed-forwards first, then mixtures of experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from . import integrations
from .configuration import DeepseekV3Config
from .generation.mixin import DeepseekV3GenerationMixin
from .layers.attention import registered_attention
from .layers.decoder import DeepseekV3DecoderLayer
from .layers.embedding import Embedding
from .layers.last_positions import final_runs
from .layers.linear import Linear
from .layers.mask import is_causal, is_continuous_batch, may_pack, positions_and_mask
from .layers.norm import DeepseekV3RMSNorm
from .layers.rollback import restores_cache_on_error
from .layers.rotary import DeepseekV3RotaryEmbedding
from .pretrained import DeepseekV3PreTrainedModel
from .training.losses import causal_lm_loss
from .training.objective import AuxiliaryLosses, logits_and_loss


@dataclass
class DeepseekV3CausalLMOutput(MoeCausalLMOutputWithPast):
    """Stock's fields, and those that a call asks for. Each term of the loss is a mean, without its weight."""

    last_hidden_state: Tensor | None = None
    lm_loss: Tensor | None = None
    balance_loss: Tensor | None = None
    mtp_loss: Tensor | None = None


class DeepseekV3Model(DeepseekV3PreTrainedModel):
    """The transformer without a head."""

    def __init__(self, config: DeepseekV3Config) -> None:
        config.check()
        super().__init__(config)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(DeepseekV3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = DeepseekV3RotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

    @restores_cache_on_error
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: Cache | None = None,
        _final_runs: Sequence[slice] = (),
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds")
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache:
            cache = DynamicCache(config=self.config)
        positions, mask = positions_and_mask(hidden, attention_mask, position_ids, cache, kwargs)
        angles = self.rotary_emb(hidden, positions)
        if registered_attention(self.config) and not is_continuous_batch(kwargs):
            mask = create_causal_mask(self.config, hidden, attention_mask, cache, positions)
            kwargs |= {"position_ids": positions, "use_cache": use_cache}

        for number, layer in enumerate(islice(self.layers, self.config.num_hidden_layers), 1):  # MTP layers may follow
            if _final_runs and number == self.config.num_hidden_layers:
                kwargs |= {"runs": _final_runs}
            hidden = layer(hidden, position_embeddings=angles, attention_mask=mask, cache=cache, **kwargs)
        return MoeModelOutputWithPast(last_hidden_state=self.norm(hidden), cache=cache)


class DeepseekV3ForCausalLM(DeepseekV3PreTrainedModel, DeepseekV3GenerationMixin):
    """The language model."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__(config)
        self.model = DeepseekV3Model(config)
        self.lm_head = Linear(config, config.hidden_size, config.vocab_size)
        self.loss_function = causal_lm_loss
        self.post_init()

    @restores_cache_on_error
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: Cache | None = None,
        output_last_hidden_state: bool = False,
        skip_logits: bool | None = None,
        balance_loss_weight: float = 0.0,
        mtp_loss_weight: float = 0.0,
        **kwargs: Any,
    ) -> DeepseekV3CausalLMOutput:
        """With `labels`, `loss` is the cross-entropy, plus the balance and MTP losses if they are given a weight.

        `skip_logits` computes the loss without ever holding all the logits. It is the default in `Trainer`'s steps.
        """
        if use_cache is None and (balance_loss_weight or mtp_loss_weight):
            use_cache = False  # this is training, and a cache would join packed sequences
        auxiliary = AuxiliaryLosses(self.model, balance_loss_weight, mtp_loss_weight)
        source, runs = input_ids if inputs_embeds is None else inputs_embeds, []
        if source is not None and source.ndim > 1 and labels is None and not balance_loss_weight:
            runs = final_runs(self.model, source.shape[1], logits_to_keep, output_last_hidden_state, kwargs)
        with auxiliary.watch():
            outputs = self.model(
                input_ids=input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                cache=past_key_values if cache is None else cache,
                inputs_embeds=inputs_embeds,
                use_cache=use_cache,
                return_dict=True,
                **{"_final_runs": runs} if runs else {},
                **kwargs,
            )
            hidden = outputs.last_hidden_state
            is_packed = may_pack(outputs.cache, is_causal(self.config, kwargs))
            auxiliary.measure(hidden, input_ids, attention_mask, position_ids, is_packed, labels, kwargs)
        logits, loss = logits_and_loss(self, slice_logits_to_keep(hidden, logits_to_keep), labels, skip_logits, kwargs)
        return DeepseekV3CausalLMOutput(
            **auxiliary.added_to(loss, labels, kwargs),
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            router_logits=outputs.router_logits,
            last_hidden_state=hidden if output_last_hidden_state else None,
        )

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("use_mtp", self.generation_config.use_mtp or getattr(generation_config, "use_mtp", None)):
            integrations.require("drafting")
        return super().generate(inputs, generation_config, *args, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        integrations.require("continuous batching")
        return super().init_continuous_batching(*args, **kwargs)


class DeepseekV3ForSequenceClassification(GenericForSequenceClassification, DeepseekV3PreTrainedModel):
    """A linear head on each sequence's last token."""

    forward = restores_cache_on_error(GenericForSequenceClassification.forward)


class DeepseekV3ForTokenClassification(GenericForTokenClassification, DeepseekV3PreTrainedModel):
    """A linear head on every token."""

    forward = restores_cache_on_error(GenericForTokenClassification.forward)
