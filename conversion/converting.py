"""Rewrite a checkpoint in another precision or layout, a band of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import torch

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.architecture import Fp8Format
from modeling_deepseek_v3.checkpoint.tensors import EMBEDDING, FP8, LM_HEAD, TensorSpec, layer_of
from modeling_deepseek_v3.checkpoint.validation import refuse
from modeling_deepseek_v3.errors import UnsupportedError
from modeling_deepseek_v3.training.adapters import Adapter, read_adapter
from modeling_deepseek_v3.units import parse_bytes

from .configs import Config, architecture_of, to_inference
from .encoding import encode
from .layouts import expert_of, inference_name, rank_file, split_axis
from .opening import Checkpoint, bands, open_checkpoint
from .output import Contents, check_output, published, write_folder
from .shards import Entry
from .source import ADAPTER_CONFIG, CONFIG, KEPT_CONFIG, KEPT_MTP, TOKENIZER_FILES, fingerprint, locate

Precision = Literal["fp8", "bf16", "fp16"]
_PLAIN_DTYPES = {"fp8": "bfloat16", "bf16": "bfloat16", "fp16": "float16"}


def convert(
    source: str | Path,
    out: str | Path,
    *,
    to: Precision | None = None,
    ue8m0: bool = False,
    model_parallel: int | None = None,
    shard_size: int | str | None = None,
    layers: int | None = None,
    drop_mtp: bool = False,
    adapter: str | Path | None = None,
    config: str | Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the checkpoint in the folder or hub id `source` to the folder `out`. An interrupted call is continued.

    Args:
        to: The precision. By default each tensor keeps its own, but FP8 with an `adapter` becomes BF16.
        ue8m0: With `to="fp8"`, make the scales powers of two.
        model_parallel: Write the layout of DeepSeek's inference code for this many ranks, not the published one.
        shard_size: The largest shard of the published layout; 5GB by default.
        layers: Keep only this many layers, from the first.
        drop_mtp: Leave out the multi-token prediction layers.
        adapter: The folder or hub id of a LoRA adapter to merge.
        config: A config file, for a source that has none.
        overwrite: Replace the checkpoint in `out`, once the new one is complete.
    """
    if to not in (None, *_PLAIN_DTYPES):
        raise UnsupportedError(f"the precision is {to!r}, but must be one of {', '.join(_PLAIN_DTYPES)}")
    if ue8m0 and to != "fp8":
        raise UnsupportedError("--ue8m0 is a format of FP8 scales, and needs --to fp8")
    if model_parallel is not None and model_parallel < 1:
        raise UnsupportedError(f"--model-parallel is {model_parallel}, but must be at least 1")
    if model_parallel and shard_size:
        raise UnsupportedError("--shard-size is for the published layout; --model-parallel writes one file a rank")
    out, shard_size = Path(out).expanduser(), parse_bytes(shard_size) if shard_size else None
    adapters = [locate(adapter, [ADAPTER_CONFIG, "adapter_model.safetensors", *TOKENIZER_FILES])] if adapter else []
    check_output(out, overwrite, [Path(source).expanduser(), *adapters])  # before a long download

    checkpoint = open_checkpoint(source, config, layers, drop_mtp)
    refuse(checkpoint.broken or checkpoint.problems(), source)
    changes = Adapter({}, {})
    if adapters:
        changes = read_adapter(adapters[0], architecture_of(checkpoint.config) if drop_mtp else checkpoint.architecture)
        if checkpoint.architecture.tie_word_embeddings and EMBEDDING in changes.updates | changes.replacements:
            raise UnsupportedError(f"{adapter} changes the embedding, and merging it would change the tied head too")
        if to is None and any(tensor.dtype == FP8 for tensor in checkpoint.tensors.values()):
            to = "bf16"  # rounding to FP8 again can erase a fine-tune
    conversion = _Conversion(checkpoint, changes, to, replace(checkpoint.fp8, ue8m0=ue8m0 or checkpoint.fp8.ue8m0))
    contents = conversion.for_inference(model_parallel) if model_parallel else conversion.for_hub(shard_size)
    job = repr((to, model_parallel, shard_size, conversion.config, fingerprint(checkpoint.folder, *adapters)))
    # A fine-tune may have brought its own special tokens and chat template.
    tokenizer = next((folder for folder in adapters if (folder / "tokenizer_config.json").exists()), None)
    return write_folder(out, contents, checkpoint.folder, overwrite, job, tokenizer)


@dataclass(frozen=True)
class _Conversion:
    checkpoint: Checkpoint
    adapter: Adapter
    to: Precision | None
    fp8: Fp8Format

    def for_hub(self, shard_size: int | None) -> Contents:
        entries = [self._entry(spec, self._renumbered(spec.name)) for spec in self.checkpoint.specs]
        return published(self.config, entries, shard_size)

    def for_inference(self, ranks: int) -> Contents:
        architecture, specs = self.checkpoint.architecture, self.checkpoint.specs
        for field in ("n_routed_experts", "num_attention_heads"):
            if (count := getattr(architecture, field)) % ranks:
                raise UnsupportedError(f"--model-parallel {ranks} does not divide {field} ({count})")
        if len({self._is_fp8(spec) for spec in specs if spec.kind == "projection"}) > 1:
            raise UnsupportedError("the inference layout cannot mix FP8 and plain projections: choose one with --to")
        if not any(spec.name == LM_HEAD for spec in specs):
            raise UnsupportedError("the inference layout needs an lm_head.weight, which this checkpoint does not store")
        shards: dict[str, list[Entry]] = {rank_file(rank, ranks): [] for rank in range(ranks)}
        for spec in specs:
            if layer_of(spec.name) in architecture.mtp_layers:
                shards.setdefault(KEPT_MTP, []).append(self._entry(spec, self._renumbered(spec.name)))
                continue
            expert = expert_of(spec.name)
            for rank in range(ranks) if expert is None else [expert * ranks // architecture.n_routed_experts]:
                entry = self._entry(spec, spec.name, self._share(spec, rank, ranks))
                renamed = tuple(part._replace(name=inference_name(part.name)) for part in entry.specs)
                shards[rank_file(rank, ranks)].append(entry._replace(specs=renamed))
        return Contents(shards, {CONFIG: to_inference(self.config), KEPT_CONFIG: self.config})

    @cached_property
    def config(self) -> Config:
        """The source's, changed only where it would no longer be true."""
        source, architecture = self.checkpoint, self.checkpoint.architecture
        config = dict(source.config)
        config["num_hidden_layers"] = layers = source.left_out.start
        config["num_nextn_predict_layers"] = architecture.num_nextn_predict_layers
        if architecture.mtp_layers and layers < architecture.num_hidden_layers:
            config["first_k_dense_replace"] = min(architecture.first_k_dense_replace, layers)
            moved = architecture_of(config)
            if list(map(moved.is_moe, moved.mtp_layers)) != list(map(architecture.is_moe, architecture.mtp_layers)):
                raise UnsupportedError(f"moe_layer_freq has no place for MTP after {layers} layers: add --drop-mtp")
        if self.to:
            config["torch_dtype"] = _PLAIN_DTYPES[self.to]
        if not any(map(self._is_fp8, source.specs)):
            config.pop("quantization_config", None)
        elif self.to or not config.get("quantization_config") or layers < architecture.num_hidden_layers:
            config["quantization_config"] = self.fp8.to_dict()
            if plain := [spec.name for spec in source.specs if spec.kind == "projection" and not self._is_fp8(spec)]:
                modules = [self._renumbered(name).removesuffix(".weight") for name in plain]
                config["quantization_config"]["modules_to_not_convert"] = ["lm_head", *modules]
        return config

    def _renumbered(self, name: str) -> str:
        """MTP follows the last layer that is kept."""
        layer, mtp_layers = layer_of(name), self.checkpoint.architecture.mtp_layers
        if layer is None or layer not in mtp_layers:
            return name
        return name.replace(f".{layer}.", f".{self.checkpoint.left_out.start + mtp_layers.index(layer)}.", 1)

    def _is_fp8(self, spec: TensorSpec) -> bool:
        is_asked = self.to == "fp8" if self.to else self.checkpoint.tensors[spec.name].dtype == FP8
        return is_asked and spec.kind == "projection"

    def _plain_dtype(self, spec: TensorSpec) -> str:
        stored = self.checkpoint.tensors[spec.name].dtype
        if spec.kind == "router_bias" and (self.to or spec.name in self.adapter.replacements):
            return "float32"
        # Routing is decided in FP32, so a router that was stored so is not rounded.
        return _PLAIN_DTYPES[self.to] if self.to and (spec.component, stored) != ("router", "float32") else stored

    def _share(self, spec: TensorSpec, rank: int, ranks: int) -> list[range]:
        """The part of a tensor that a rank holds."""
        window = [range(length) for length in spec.shape]
        if (axis := split_axis(spec.name)) is not None and ranks > 1:
            length, unit = spec.shape[axis], self.fp8.block[axis] if self._is_fp8(spec) else 1
            if length % (ranks * unit):
                parts = f"runs of whole {unit}-wide FP8 blocks" if unit > 1 else "parts"
                raise UnsupportedError(f"{spec.name}, of shape {list(spec.shape)}, has no {ranks} equal {parts}")
            window[axis] = range(rank * length // ranks, (rank + 1) * length // ranks)
        return window

    def _entry(self, spec: TensorSpec, name: str, window: list[range] | None = None) -> Entry:
        window = window or [range(length) for length in spec.shape]
        written = spec._replace(name=name, shape=tuple(map(len, window)), dtype=self._plain_dtype(spec))
        return encode(written, self.fp8 if self._is_fp8(spec) else None, partial(self._bands, spec, *window))

    def _bands(self, spec: TensorSpec, rows: range, columns: range | None = None) -> Iterator[ops.Weight]:
        replacement, update = self.adapter.replacements.get(spec.name), self.adapter.updates.get(spec.name)
        for band in bands(rows, spec.shape, self.fp8.block[0]):
            some = slice(band.start, band.stop)
            weight = self.checkpoint.read(spec.name, band) if replacement is None else ops.Weight(replacement[some])
            if update:
                magnitude = None if update.magnitude is None else update.magnitude[some]
                own = update._replace(b=update.b[some], magnitude=magnitude)
                weight = ops.Weight(own.merged(ops.dequantize(weight, torch.float32)))
            yield weight if columns is None or len(columns) == spec.shape[1] else _columns(weight, columns)


def _columns(weight: ops.Weight, columns: range) -> ops.Weight:
    start, stop, width = columns.start, columns.stop, weight.block[1]
    if weight.scale is None:
        return ops.Weight(weight.data[:, start:stop].contiguous())
    if start % width:
        return _columns(ops.Weight(ops.dequantize(weight, torch.float32)), columns)
    scale = weight.scale[:, start // width : -(-stop // width)]
    return weight._replace(data=weight.data[:, start:stop].contiguous(), scale=scale.contiguous())
