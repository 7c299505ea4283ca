"""Rewrite a checkpoint in another precision or layout, a band of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.checkpoint.folder import ADAPTER_CONFIG, Output
from modeling_deepseek_v3.checkpoint.shards import Entry
from modeling_deepseek_v3.checkpoint.tensors import EMBEDDING, LM_HEAD, TensorSpec, bands, layer_of, owner_of
from modeling_deepseek_v3.checkpoint.validation import packed_others, refuse, spare_names
from modeling_deepseek_v3.errors import UnsupportedError
from modeling_deepseek_v3.formats import PLAIN, Format, Scheme, true_entry
from modeling_deepseek_v3.training.adapters import Adapter, read_adapter
from modeling_deepseek_v3.units import parse_bytes

from .configs import Config, architecture_of, scheme_of, to_inference
from .encoding import TARGETS, Target, encode
from .gguf_files import side_files
from .layouts import expert_of, inference_name, rank_file, split_axis
from .opening import Checkpoint, open_checkpoint
from .output import REPLACED, check_output, published, write_folder
from .source import CONFIG, KEPT_CONFIG, KEPT_MTP, TOKENIZER_FILES, fingerprint, locate


def convert(
    source: str | Path,
    out: str | Path,
    *,
    to: str | None = None,
    ue8m0: bool = False,
    model_parallel: int | None = None,
    shard_size: int | str | None = None,
    layers: int | None = None,
    drop_mtp: bool = False,
    adapter: str | Path | None = None,
    config: str | Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Write `source`, a folder, a hub id or a GGUF file, to the folder `out`. An interrupted call is continued.

    Args:
        to: "fp8", "int4", "bf16" or "fp16". By default each tensor keeps its precision, but packed weights with an
            `adapter` become BF16.
        ue8m0: With `to="fp8"`, make the scales powers of two.
        model_parallel: Write the layout of DeepSeek's inference code for this many ranks, not the published one.
        shard_size: The largest shard of the published layout; 5GB by default.
        layers: Keep only this many layers, from the first.
        drop_mtp: Leave out the multi-token prediction layers.
        adapter: The folder or hub id of a LoRA adapter to merge.
        config: A config file, for a source that has none.
        overwrite: Replace the checkpoint in `out`, once the new one is complete.
    """
    if to not in (None, *TARGETS):
        raise UnsupportedError(f"the precision is {to!r}, but must be one of {', '.join(TARGETS)}")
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
        if to is None and any(checkpoint.format_of(spec.name).is_packed for spec in checkpoint.specs):
            to = "bf16"  # rounding again can erase a fine-tune
    target = _target(to, ue8m0, checkpoint.scheme) if to else None
    if not (target or checkpoint.scheme.is_savable):
        target = Target(None, checkpoint.config["torch_dtype"])
    conversion = _Conversion(checkpoint, changes, target)
    configs = {CONFIG: conversion.config}
    if model_parallel:
        output = conversion.for_inference(model_parallel)
        configs = {CONFIG: to_inference(conversion.config), KEPT_CONFIG: conversion.config}
    else:
        output = conversion.for_hub(shard_size)
    inputs = checkpoint.gguf.paths if checkpoint.gguf else [checkpoint.folder]
    job = repr((to, model_parallel, shard_size, conversion.config, fingerprint(*inputs, *adapters)))
    # A fine-tune may have brought its own special tokens and chat template.
    tokenizer = next((folder for folder in adapters if (folder / "tokenizer_config.json").exists()), None)
    texts = side_files(checkpoint.gguf, with_tokenizer=tokenizer is None) if checkpoint.gguf else {}
    return write_folder(out, output, configs, checkpoint.folder, overwrite, job, tokenizer, texts)


def _target(to: str, ue8m0: bool, stated: Scheme) -> Target:
    """A source that is of the kind asked for keeps its settings, such as its block size."""
    entry, dtype = TARGETS[to]
    if entry and stated.entry and entry["quant_method"] == stated.entry["quant_method"] and stated.converts == "plain":
        entry = stated.formats[0].to_entry()
    return Target(entry | {"scale_fmt": "ue8m0"} if entry and ue8m0 else entry, dtype)


@dataclass(frozen=True)
class _Conversion:
    checkpoint: Checkpoint
    adapter: Adapter
    target: Target | None  # None to keep each tensor as it is

    def for_hub(self, shard_size: int | None) -> Output:
        source = self.checkpoint
        entries = [self._entry(spec, self._renumbered(spec.name)) for spec in source.specs]
        endings = scheme_of(self.config).spare_endings
        for name in spare_names(source.specs, source.tensors, source.scheme):
            if name.endswith(endings):
                entries.append(self._copy([name.rpartition(".")[2]], owner_of(name), owner_of(self._renumbered(name))))
        return published(entries, shard_size)

    def for_inference(self, ranks: int) -> Output:
        architecture, specs = self.checkpoint.architecture, self.checkpoint.specs
        for field in ("n_routed_experts", "num_attention_heads"):
            if (count := getattr(architecture, field)) % ranks:
                raise UnsupportedError(f"--model-parallel {ranks} does not divide {field} ({count})")
        if len({self._format(spec) for spec in specs if spec.kind == "projection"}) > 1:
            raise UnsupportedError("the inference layout cannot mix packed and plain projections: choose one with --to")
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
        return Output(shards, REPLACED)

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
        if self.target:
            config["torch_dtype"] = self.target.dtype
        others = packed_others((owner_of(spec.name) for spec in source.specs), source.tensors, source.scheme)
        matrices = (spec for spec in source.specs if spec.kind == "projection" or owner_of(spec.name) in others)
        formats = {owner_of(self._renumbered(spec.name)): self._format(spec) for spec in matrices}
        config["quantization_config"] = true_entry(formats, source.scheme)
        if not config["quantization_config"]:
            del config["quantization_config"]
        return config

    def _renumbered(self, name: str) -> str:
        """MTP follows the last layer that is kept."""
        layer, mtp_layers = layer_of(name), self.checkpoint.architecture.mtp_layers
        if layer is None or layer not in mtp_layers:
            return name
        return name.replace(f".{layer}.", f".{self.checkpoint.left_out.start + mtp_layers.index(layer)}.", 1)

    def _format(self, spec: TensorSpec) -> Format:
        if not self._wanted:
            return self.checkpoint.format_of(spec.name)
        return self._wanted.format_of(owner_of(spec.name)) if spec.kind == "projection" else PLAIN

    @cached_property
    def _wanted(self) -> Scheme | None:
        return self.target and self.target.scheme

    def _plain_dtype(self, spec: TensorSpec) -> str:
        if spec.kind == "router_bias" and (self.target or spec.name in self.adapter.replacements):
            return "float32"
        stored = (
            spec.dtype if self.checkpoint.format_of(spec.name).is_packed else self.checkpoint.tensors[spec.name].dtype
        )
        # Routing is decided in FP32, so a router that was stored so is not rounded.
        return self.target.dtype if self.target and (spec.component, stored) != ("router", "float32") else stored

    def _share(self, spec: TensorSpec, rank: int, ranks: int) -> list[range]:
        """The part of a tensor that a rank holds."""
        window = [range(length) for length in spec.shape]
        if (axis := split_axis(spec.name)) is not None and ranks > 1:
            length, unit = spec.shape[axis], self._format(spec).tile[axis]
            if length % (ranks * unit):
                parts = f"runs of whole {unit}-wide blocks" if unit > 1 else "parts"
                raise UnsupportedError(f"{spec.name}, of shape {list(spec.shape)}, has no {ranks} equal {parts}")
            window[axis] = range(rank * length // ranks, (rank + 1) * length // ranks)
        return window

    def _entry(self, spec: TensorSpec, name: str, window: list[range] | None = None) -> Entry:
        window = window or [range(length) for length in spec.shape]
        format, is_changed = self._format(spec), any(spec.name in changes for changes in self.adapter)
        if (
            format.is_packed
            and format == self.checkpoint.format_of(spec.name)
            and not (format.widens_scales or is_changed)
        ):
            return self._copy(format.keys, owner_of(spec.name), owner_of(name))
        written = spec._replace(name=name, shape=tuple(map(len, window)), dtype=self._plain_dtype(spec))
        return encode(written, format, partial(self._bands, spec, *window))

    def _copy(self, keys: Sequence[str], source: str, target: str) -> Entry:
        """Each part in the dtype and shape that it has."""
        parts = {f"{target}.{key}": self.checkpoint.tensors[f"{source}.{key}"] for key in keys}
        specs = tuple(TensorSpec(name, part.shape, part.dtype) for name, part in parts.items())
        return Entry(specs, lambda: (part.whole() for part in parts.values()))

    def _bands(self, spec: TensorSpec, rows: range, columns: range | None = None) -> Iterator[ops.Weight]:
        replacement, update = self.adapter.replacements.get(spec.name), self.adapter.updates.get(spec.name)
        format = self._format(spec)
        height = math.lcm(format.tile[0], self.checkpoint.format_of(spec.name).tile[0])
        if any(part.is_whole for part in format.parts(spec.shape)):
            height = len(rows)
        for band in bands(rows, spec.shape, height):
            some = slice(band.start, band.stop)
            weight = self.checkpoint.read(spec, band) if replacement is None else ops.Weight(replacement[some])
            if update:
                magnitude = None if update.magnitude is None else update.magnitude[some]
                own = update._replace(b=update.b[some], magnitude=magnitude)
                weight = ops.Weight(own.merged(ops.dequantize(weight, torch.float32)))
            yield weight if columns is None or len(columns) == spec.shape[1] else _columns(weight, columns, format)


def _columns(weight: ops.Weight, columns: range, wanted: Format) -> ops.Weight:
    if weight.format.is_packed and (weight.format != wanted or columns.start % weight.format.tile[1]):
        weight = ops.Weight(ops.dequantize(weight, torch.float32))
    window = weight.window(range(weight.shape[0]), columns)
    return ops.Weight.of(window.format, [part.contiguous() for part in window.parts])
