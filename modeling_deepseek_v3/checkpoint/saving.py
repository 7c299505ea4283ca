"""`save_pretrained` in the published layout."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME

from ..configuration import DeepseekV3Config
from ..errors import CheckpointError
from .loading import is_quantizable
from .mtp import TABLES, MtpMixin
from .tensors import EMBEDDING, SCALE_SUFFIX, is_projection, layer_of

_TABLE_WEIGHTS = tuple(f".{name}.weight" for name in TABLES)
_HELD_AS_FP32 = (SCALE_SUFFIX, "e_score_correction_bias")


class SavingMixin(MtpMixin):
    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__(config)
        self._unusually_stored: dict[str, Tensor] = {}

    def save_pretrained(
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "5GB",
        variant: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Write the published layout, MTP included. Saving over the folder that the model came from is safe."""
        folder = Path(save_directory)
        if not getattr(self, "_hf_peft_config_loaded", False):
            state_dict = self._published_tensors(self.state_dict() if state_dict is None else state_dict)
            self._describe_fp8(state_dict)
        if push_to_hub:
            kwargs.setdefault("repo_id", folder.resolve().name)
        kwargs["save_original_format"] = False  # ours already are the original names
        # Under a quantizer, Transformers ignores `state_dict` and asks the model for it again.
        hook = self.register_state_dict_post_hook(lambda _, own, *__: own.update(state_dict or {}))
        with hook, staged(folder, variant) as scratch:
            super().save_pretrained(
                scratch, is_main_process, state_dict, push_to_hub, max_shard_size, variant=variant, **kwargs
            )

    def _published_tensors(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        prefix = "model." if self.base_model is self else ""
        tensors = {prefix + name: tensor for name, tensor in state_dict.items()}
        for name, tensor in tensors.items():
            if name.endswith(_TABLE_WEIGHTS) and layer_of(name) is not None:
                tensors[name] = tensor.clone()  # MTP stores its own copies of the tables that it shares
        for name in self._unusually_stored.keys() & tensors.keys():
            if _is_cast_of(tensors[name], self._unusually_stored[name]):
                tensors[name] = self._unusually_stored[name]
        return {name.removeprefix(prefix): tensor for name, tensor in (tensors | self._dormant_as_held()).items()}

    def _remember_unusual_dtypes(self, tensors: Mapping[str, Tensor]) -> None:
        """Loading casts such a tensor, like Moonlight's BF16 router bias. If it does not change, saving undoes that."""
        usual = (tensors[EMBEDDING].dtype, torch.float8_e4m3fn)
        self._unusually_stored = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.dtype not in ((torch.float32,) if name.endswith(_HELD_AS_FP32) else usual)
        }

    def _describe_fp8(self, saved: Mapping[str, Tensor]) -> None:
        """Make an FP8 `quantization_config` true of the weights. Other readers trust it, and not the files."""
        if self.config.quantization and not self.config.fp8:
            return
        weights = chain(self.named_parameters(), saved.items())
        is_fp8 = {
            name.removesuffix(".weight"): weight.dtype == torch.float8_e4m3fn
            for name, weight in weights
            if is_projection(name)
        }
        if not any(is_fp8.values()):
            self.config.__dict__.pop("quantization_config", None)
            return
        config = dict(self.config.quantization or self.precision.config)
        listed = config.get("modules_to_not_convert") or config.get("ignored_layers") or ["lm_head"]
        # Whole names are looked up: trying thousands as patterns, each on every projection, would take hours.
        names, patterns = set(listed), [entry for entry in listed if entry not in is_fp8]
        plain = (name for name, fp8 in is_fp8.items() if not fp8)
        if unlisted := [name for name in plain if name not in names and is_quantizable(name, patterns)]:
            config["modules_to_not_convert"] = [*listed, *unlisted]
        self.config.quantization_config = config


def _is_cast_of(held: Tensor, stored: Tensor) -> bool:
    is_readable = type(held) is Tensor and not held.is_meta
    return is_readable and held.dtype != stored.dtype and torch.equal(held, stored.to(held))


@contextmanager
def staged(folder: Path, variant: str | None) -> Iterator[Path]:
    """A scratch folder whose files replace those in `folder` once all are written.

    No file that a model is mapped from is ever written into, and a failure leaves `folder` as it was.
    """
    folder.mkdir(parents=True, exist_ok=True)
    tag = re.escape(f".{variant}") if variant else ""
    is_weights = re.compile(rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json").fullmatch
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        yield Path(scratch)
        written = sorted(Path(scratch).iterdir(), key=lambda path: path.suffix == ".json")  # shards before the index
        names = {path.name for path in written}
        for path in written:
            path.replace(folder / path.name)
        if any(map(is_weights, names)):
            for stale in [path for path in folder.iterdir() if is_weights(path.name) and path.name not in names]:
                stale.unlink()
            if (folder / ADAPTER_CONFIG_NAME).exists():  # raised only now, so that no training is lost
                raise CheckpointError(
                    f"The weights are saved, but {folder} also holds an adapter, which Transformers would add to them "
                    f"when loading: move {ADAPTER_CONFIG_NAME} and its weights elsewhere"
                )
