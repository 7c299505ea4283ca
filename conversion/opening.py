"""A checkpoint in any layout, seen under the published names and read a band of rows at a time."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.folder import matching
from modeling_deepseek_v3.checkpoint.gguf import GgufModel
from modeling_deepseek_v3.checkpoint.reading import read_sound_shards
from modeling_deepseek_v3.checkpoint.tensors import (
    HEADS,
    LM_HEAD,
    TensorSpec,
    expected_tensors,
    layer_of,
    owner_of,
)
from modeling_deepseek_v3.checkpoint.validation import (
    Problem,
    find_problems,
    may_be_packed,
    stored_format,
    with_stored_mtp,
)
from modeling_deepseek_v3.errors import CheckpointError, UnsupportedError
from modeling_deepseek_v3.formats import PLAIN, Format, Scheme

from .configs import Config, architecture_of, read_config, scheme_of
from .gguf_files import open_gguf, refuse_gguf_folder
from .layouts import Pieces, from_inference, from_transformers, rank_paths
from .source import (
    CONFIG,
    CONFIG_FILES,
    INDEX,
    KEPT_MTP,
    RANK_FILES,
    SIDE_FILES,
    WEIGHT_FILES,
    locate,
    shard_paths,
)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # or a GGUF file, which has no files beside it that belong to it
    config: Config
    tensors: dict[str, Pieces]
    broken: list[Problem]
    left_out: range  # layers
    gguf: GgufModel | None = None

    @cached_property
    def architecture(self) -> Architecture:
        return with_stored_mtp(architecture_of(self.config), self.tensors)

    @cached_property
    def scheme(self) -> Scheme:
        return self.gguf.scheme if self.gguf else scheme_of(self.config)

    @cached_property
    def specs(self) -> list[TensorSpec]:
        """The tensors that it should hold, without scales, for the head that its config names."""
        is_headless = "".join(map(str, self.config.get("architectures") or ())).endswith(("Model", "Classification"))
        lacks_head = LM_HEAD not in self.tensors and (is_headless or self.architecture.tie_word_embeddings)
        expected = expected_tensors(replace(self.architecture, tie_word_embeddings=lacks_head))
        specs = [spec for spec in expected if (layer_of(spec.name) or 0) not in self.left_out]
        for name in filter(self.tensors.get, HEADS[1:]):  # of a classifier, with any number of labels
            labels, width = self.tensors[name].shape[:1], (self.architecture.hidden_size,)
            specs.append(TensorSpec(name, labels + width * name.endswith("weight"), "bfloat16", "head"))
        return specs

    def format_of(self, name: str) -> Format:
        is_matrix = name.endswith(".weight") and may_be_packed(owner_of(name), self.scheme)
        return stored_format(owner_of(name), self.tensors, self.scheme) if is_matrix else PLAIN

    def problems(self) -> list[Problem]:
        """All that loading would refuse."""
        return [*self.broken, *find_problems(self.specs, self.tensors, self.scheme, partial(map, Pieces.whole))]

    def read(self, spec: TensorSpec, rows: range) -> ops.Weight:
        """Some rows as they are stored; or as FP32, if they begin or end inside a tile."""
        format, module = self.format_of(spec.name), owner_of(spec.name)
        if not format.is_packed:
            return ops.Weight(self.tensors[spec.name].read(rows.start, rows.stop))
        above, below = rows.start % format.tile[0], min(-rows.stop % format.tile[0], spec.shape[0] - rows.stop)
        windows = format.windows(range(rows.start - above, rows.stop + below), range(spec.shape[1]))
        parts = [self.tensors[f"{module}.{key}"].window(at) for key, at in zip(format.keys, windows, strict=True)]
        weight = ops.Weight.read(format, parts)
        return ops.Weight(ops.dequantize(weight, torch.float32)[above:][: len(rows)]) if above or below else weight


def open_checkpoint(
    source: str | Path, config: str | Path | None = None, layers: int | None = None, drop_mtp: bool = False
) -> Checkpoint:
    """Reads headers only. A shard that holds nothing but left-out layers is neither downloaded nor opened."""
    if gguf := open_gguf(source):
        if config:
            raise UnsupportedError(f"--config is for a checkpoint that has none, but {source} holds its own")
        left_out = _left_out(gguf.config, layers, drop_mtp)
        kept = {name: Pieces((x,)) for name, x in gguf.tensors.items() if (layer_of(name) or 0) not in left_out}
        return Checkpoint(gguf.paths[0], gguf.config, kept, [], left_out, gguf)
    folder = locate(source, (*CONFIG_FILES, INDEX))
    if not folder.is_dir():
        raise CheckpointError(f"{source} is a file; name the checkpoint's folder")
    refuse_gguf_folder(Path(source).expanduser())
    config_path = Path(config).expanduser() if config else folder / CONFIG
    if not config and not config_path.exists():
        raise CheckpointError(f"{source} has no {CONFIG}; if it is a checkpoint, name its config with --config")
    fields = read_config(config_path)  # refuses another model before its weights are downloaded
    left_out, stated = _left_out(fields, layers, drop_mtp), scheme_of(fields)

    def wanted(name: str) -> bool:
        return (layer_of(name) or 0) not in left_out

    shards = shard_paths(folder, wanted)
    names = [shard.relative_to(folder).as_posix() for shard in shards]
    locate(source, (*names, RANK_FILES, KEPT_MTP, *SIDE_FILES, "*.py"))  # the code is copied, never run
    if not matching(folder, WEIGHT_FILES):
        raise CheckpointError(f"{source} holds no safetensors weights, and pickled ones are never read")
    broken: list[Problem] = []
    if not (folder / INDEX).exists() and (ranks := rank_paths(folder)):
        tensors = from_inference([read_sound_shards([rank], broken) for rank in ranks], stated)
        tensors |= from_transformers(read_sound_shards(matching(folder, [KEPT_MTP]), broken), stated)
        fields = read_config(config_path, any(name.endswith("e_score_correction_bias") for name in tensors))
    else:
        tensors = from_transformers(read_sound_shards(shards, broken), stated)
    return Checkpoint(folder, fields, {name: tensors[name] for name in filter(wanted, tensors)}, broken, left_out)


def _left_out(config: Config, layers: int | None, drop_mtp: bool) -> range:
    depth = architecture_of(config).num_hidden_layers
    if layers is not None and not 0 < layers <= depth:
        raise UnsupportedError(f"--layers is {layers}, but must be from 1 to {depth}")
    return range(layers or depth, sys.maxsize if drop_mtp else depth)
