"""`save_pretrained`: a model's tensors and configs in the published layout."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitOperationAdd, HfApi
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.utils import logging
from transformers.utils.hub import create_and_tag_model_card

from ..checkpoint.folder import Output, published, read_json, write
from ..checkpoint.tensors import DTYPES, LM_HEAD, dtype_of, expected_tensors, is_projection, owner_of
from ..checkpoint.validation import packed_others, spare_names, stored_format
from ..errors import DeepseekV3Error, UnsupportedError
from ..formats import QUANTIZATION_FILES, modelopt, true_entry
from ..layers.linear import packed_keys
from ..units import parse_bytes
from .entries import entries_of
from .mtp import dormant_as_held


def save_weights(
    model: Any, folder: Path, state_dict: Any, shard_size: int | str, variant: str | None, is_main_process: bool
) -> list[str]:
    """Returns the names of the files, in the process that wrote them."""
    is_distributed, limit, metadata = model.is_distributed_loading_by_transformers, parse_bytes(shard_size), {}
    if not (is_distributed or model.should_save_on_this_rank(is_main_process)):
        return []
    if quantizer := getattr(model, "hf_quantizer", None):
        if not quantizer.is_serializable():
            raise UnsupportedError(
                f"Weights quantized with {quantizer.quantization_config.quant_method} cannot be saved"
            )
        own, metadata = quantizer.get_state_dict_and_metadata(model)
        state_dict = state_dict if own is None else own
    tensors = _published_tensors(model, model.state_dict() if state_dict is None else state_dict)

    def write_all(described: Mapping[str, Tensor], fetch: Callable[[str], Tensor]) -> list[str]:
        _describe(model, described)
        entries = list(entries_of(model, described, fetch))
        entries += entries_of(model, spare := _spare_tensors(model), spare.__getitem__)
        output = published(entries, limit, variant=variant, metadata=metadata)
        if _stated_in(folder) != model.config.quantization:
            output = output._replace(replaces=(*output.replaces, *QUANTIZATION_FILES))
        for index in () if is_distributed else output.documents.values():
            index["metadata"]["total_parameters"] = model.num_parameters()  # which the hub shows
        return write(folder, output, partial(_save_configs, model), tqdm=logging.tqdm)

    if is_distributed:
        from ..distributed.saving import Collector

        return Collector(tensors, model.device).serve_rank_0(write_all) or []
    for name, tensor in tensors.items():
        is_offloaded = tensor.is_meta and any(hasattr(module, "_hf_hook") for module in model.modules())
        if hasattr(tensor, "__tensor_flatten__") or dtype_of(tensor) not in DTYPES or tensor.is_meta != is_offloaded:
            raise UnsupportedError(f"{name} cannot be saved: it is a {type(tensor).__name__} on {tensor.device}")
    return write_all(
        tensors, lambda name: load_offloaded_parameter(model, name) if tensors[name].is_meta else tensors[name]
    )


def save_adapter(model: Any, folder: Path, is_main_process: bool, **options: Any) -> list[str]:
    """Transformers writes the files of an adapter that it added itself. We put them in place."""
    if not model.should_save_on_this_rank(is_main_process):
        return []
    return write(
        folder, Output({}, ("adapter_model.safetensors",)), partial(PreTrainedModel.save_pretrained, model, **options)
    )


def upload(
    model: Any,
    folder: Path,
    files: list[str],
    token: str | bool | None,
    repo_id: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
    **options: Any,
) -> None:
    """Only once the save is complete, so that a failure loses nothing and leaves no other rank waiting."""
    api = HfApi(token=token)
    repository = api.create_repo(repo_id or folder.resolve().name, exist_ok=True, **options).repo_id
    create_and_tag_model_card(repository, model.model_tags, token=token).save(folder / "README.md")
    additions = [CommitOperationAdd(file, folder / file) for file in (*files, "README.md")]
    api.create_commit(repository, additions, commit_message=commit_message or "Upload model", create_pr=create_pr)


def _published_tensors(model: Any, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    left_out = set(model._keys_to_ignore_on_save or ())
    for copy, original in model.all_tied_weights_keys.items():
        if copy == LM_HEAD and not model.config.tie_word_embeddings:  # peft unties it when it merges into a table
            continue
        if {copy, original} <= state_dict.keys() and _are_one(state_dict[copy], state_dict[original]):
            left_out.add(copy)
    prefix = "model." if model.base_model is model else ""
    tensors = {prefix + name: tensor for name, tensor in state_dict.items() if name not in left_out}
    for name in model._unusually_stored.keys() & tensors.keys():
        if _is_cast_of(tensors[name], model._unusually_stored[name]):
            tensors[name] = model._unusually_stored[name]
    return {name.removeprefix(prefix): tensor for name, tensor in (tensors | dormant_as_held(model)).items()}


def _spare_tensors(model: Any) -> dict[str, Tensor]:
    """Those that the method and the shape in the config, as it is now, have a use for."""
    prefix = "model." if model.base_model is model else ""
    specs, scheme = expected_tensors(model.config.architecture), model.config.scheme
    kept = spare_names(specs, model._spare, scheme) if scheme else []
    return {name.removeprefix(prefix): model._spare[name] for name in kept}


def _stated_in(folder: Path) -> Any:
    """The quantization of the checkpoint that a save would replace."""
    with suppress(DeepseekV3Error):
        stated = read_json(folder / "config.json").get("quantization_config")
        return stated or modelopt.entry_from_side_file(read_json(folder / modelopt.SIDE_FILE))
    return None


def _are_one(first: Tensor, second: Tensor) -> bool:
    """A user may have given a tied head values of its own, in the model or in the `state_dict` to save."""
    if first.is_meta or second.is_meta:
        return first.is_meta == second.is_meta
    return first.dtype == second.dtype and (first.is_set_to(second) or torch.equal(first, second.to(first.device)))


def _is_cast_of(held: Tensor, stored: Tensor) -> bool:
    is_readable = type(held) is Tensor and not held.is_meta
    return is_readable and held.dtype != stored.dtype and torch.equal(held, stored.to(held))


def _describe(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Make the config true of these tensors."""
    config = model.config
    config.dtype, config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
    if (stated := config.scheme) is None:
        return
    own = {path: module.format for path, module in model.named_modules() if packed_keys(module)}
    prefix = "model." if model.base_model is model else ""
    formats = {prefix + module: format for module, format in own.items()}
    modules = dict.fromkeys(map(owner_of, tensors))
    head = modules.keys() & {owner_of(LM_HEAD)} if stated.packs_any_linear else ()  # it may have become plain
    for module in (*filter(is_projection, modules), *packed_others(modules, tensors, stated), *head):
        stored = stored_format(module, tensors, stated)
        formats[prefix + module] = own.get(module, stored) if stored.is_packed else stored
    vars(config).pop("quantization_config", None)
    if entry := true_entry(formats, stated):
        config.quantization_config = entry


def _save_configs(model: Any, folder: Path) -> None:
    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
