"""Every patch of another library, and every private name of one that our code overrides, calls or reads."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from . import ours

TESTED = {"accelerate": "1.16.0", "peft": "0.22.0", "transformers": "5.27.1", "trl": "1.21.0"}


@dataclass(frozen=True)
class Use:
    """A name that we rely on. Without an optional one, only speed or convenience is lost, and never a result."""

    path: str
    _: KW_ONLY
    optional: bool = False

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]


@dataclass(frozen=True)
class Patch(Use):
    """A function that we replace in the calls that `only_for` accepts."""

    replacement: str  # "file.function" in this folder, which takes the original before the call's arguments
    only_for: Callable[..., bool] = ours.model
    needs: tuple[str, ...] = ()  # further paths, without which an optional patch stands aside


_MODEL = "transformers:PreTrainedModel"
_GENERATION = "transformers:GenerationMixin"
_TUNERS = "peft.tuners.tuners_utils"
_CONVERSION = "peft.utils.transformers_weight_conversion"
_FILES = "peft.utils.save_and_load"
_TRL_TRAINERS = ("SFT", "DPO", "GRPO", "RLOO", "KTO", "Reward", "Distillation")

TABLE: dict[str, list[Use]] = {
    "nesting": [
        Patch("transformers:CONFIG_MAPPING.__class__.__getitem__", "transformers.config_class", ours.auto_entry),
        Patch("transformers:MODEL_MAPPING.__class__.__getitem__", "transformers.model_class", ours.auto_entry),
    ],
    "modeling": [
        Use(f"{_MODEL}._init_weights"),
        Use(f"{_MODEL}._initialize_weights"),
        Use(f"{_MODEL}._tied_weights_keys"),
        Use(f"{_MODEL}._can_record_outputs"),
        Use(f"{_MODEL}._keys_to_ignore_on_save"),
        Use(f"{_MODEL}._supports_sdpa"),
        Use(f"{_MODEL}._can_compile_fullgraph", optional=True),
        Use("transformers:PreTrainedConfig._attn_implementation"),
        Use("transformers:PreTrainedConfig.__post_init__._post_init_done"),
    ],
    "loading": [
        Use(f"{_MODEL}._load_pretrained_model"),
        Use(f"{_MODEL}._initialize_weights._is_hf_initialized"),
        Patch("transformers:PreTrainedConfig._dict_from_json_file", "transformers.read", ours.file, optional=True),
        Patch("transformers:GenerationConfig._dict_from_json_file", "transformers.read", ours.file, optional=True),
    ],
    "GGUF": [
        Patch("transformers:PreTrainedConfig.get_config_dict", "gguf.config_fields", ours.gguf_file),
        Patch("transformers:AutoTokenizer.from_pretrained", "gguf.tokenizer", ours.gguf_file),
        Patch("transformers:PreTrainedTokenizerBase.from_pretrained", "gguf.tokenizer", ours.gguf_file),
    ],
    "placement": [
        Use("accelerate.hooks:add_hook_to_module._hf_hook"),
        Use(f"{_MODEL}._no_split_modules"),
        Use(f"{_MODEL}._skip_keys_device_placement"),
    ],
    "generation": [
        Use(f"{_GENERATION}._valid_auto_compile_criteria", optional=True),
    ],
    "drafting": [
        Use(f"{_GENERATION}._extract_generation_mode_kwargs"),
        Use(f"{_GENERATION}._validate_generation_mode"),
        Use(f"{_GENERATION}._valid_auto_compile_criteria"),
        Use(f"{_GENERATION}._assisted_decoding"),
        Use(f"{_GENERATION}._sample"),
        Use(f"{_GENERATION}._prefill"),
        Use(f"{_GENERATION}._prepare_special_tokens._pad_token_tensor"),
        Use(f"{_GENERATION}._prepare_special_tokens._eos_token_tensor"),
    ],
    "continuous batching": [
        Use("transformers.generation.continuous_batching:ContinuousBatchingManager._build_cache_and_batch_processor"),
    ],
    "distributed": [
        Use(f"{_MODEL}._is_distributed_loading_by_transformers"),
        Use(f"{_MODEL}._fsdp_size"),
        Use(f"{_MODEL}._load_and_finalize_distributed_pretrained_model"),
        Use("transformers.utils.output_capturing:_CAN_RECORD_REGISTRY"),
    ],
    "adapters": [
        Patch(f"{_TUNERS}:BaseTuner.inject_adapter", "peft.inject"),
        Patch(f"{_CONVERSION}:convert_peft_config_for_transformers", "peft.keep_targets"),
        Patch("peft.utils.other:ModulesToSaveWrapper.update", "peft.expand_copies", ours.packed_weight),
        Patch("peft.tuners.ln_tuning.layer:LNTuningLayer.update_layer", "peft.expand_copies", ours.packed_weight),
        Patch(f"{_TUNERS}:BaseTuner.set_adapter", "peft_biases.switch"),
        Patch(f"{_TUNERS}:BaseTuner.enable_adapter_layers", "peft_biases.switch"),
        Patch(f"{_TUNERS}:BaseTuner.disable_adapter_layers", "peft_biases.switch"),
        Patch(f"{_TUNERS}:BaseTuner.delete_adapter", "peft_biases.switch"),
        Patch(f"{_TUNERS}:BaseTuner._unload_and_optionally_merge", "peft_biases.unload"),
        Patch(f"{_TUNERS}:BaseTuner._check_merge_allowed", "peft.refuse_to_merge", ours.sharded_model),
        Patch(f"{_CONVERSION}:convert_peft_adapter_state_dict_for_transformers", "peft.split_experts"),
        Patch(f"{_TUNERS}:BaseTuner._remap_adapter_state_dict_for_load", "peft.tensors_to_load"),
        Patch(f"{_FILES}:has_valid_embedding_base_layer", "peft_packed.leave_table_out", ours.packed_weight),
        Patch("peft.utils.hotswap:hotswap_adapter_from_state_dict", "peft.hotswap"),
        Patch(f"{_TUNERS}:BaseTuner._get_adapter_state_dict", "peft.tensors_to_save"),
        Patch(f"{_FILES}:get_peft_model_state_dict", "peft.with_tables", ours.resized_gguf_model),
        Patch("peft.peft_model:get_peft_model_state_dict", "peft.tensors_of_all_ranks", ours.distributed_model),
        Patch("peft.peft_model:PeftModel.save_pretrained", "peft.save_from_rank_0", ours.distributed_model),
        Patch(
            f"{_FILES}:_filter_state_dict_for_adapter_name",
            "peft.without_other_adapters",
            needs=(f"{_TUNERS}:_get_tuner_state_dict_key_prefixes", f"{_TUNERS}:_is_key_under_prefixes"),
            optional=True,
        ),
        Use("peft:LoraConfig._register_custom_module"),
        Use("peft:LoraConfig._register_custom_module._custom_modules"),
        Use("peft.tuners.lora:Linear._unmerged_base_weight"),
        Use("peft.tuners.lora:Linear._disable_adapters"),
        Use("peft.tuners.lora:Linear.lora_variants"),
        Use(f"{_MODEL}._load_pretrained_model"),
        Use(f"{_MODEL}._hf_peft_config_loaded"),
    ],
    "Trainer": [
        Patch("transformers.trainer:Trainer.train", "transformers.train", ours.trainer),
        Patch("transformers:PreTrainedConfig.from_json_file", "transformers.config_as_ours", ours.file, optional=True),
    ],
    "TRL": [
        Patch("trl.trainer.utils:create_model_from_path", "trl.load", ours.checkpoint),
        Patch("trl.trainer.utils:add_fused_lm_head", "trl.expand_head", ours.packed_weight),
        *(
            Patch(f"trl.trainer.{kind.lower()}_trainer:{kind}Trainer.__init__", "trl.start", ours.job, optional=True)
            for kind in _TRL_TRAINERS
        ),
    ],
}
