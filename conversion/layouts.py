"""How the other two layouts name and cut the tensors of the published one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling_deepseek_v3.checkpoint.reading import Shard, StoredTensor
from modeling_deepseek_v3.checkpoint.validation import as_published, stored_format
from modeling_deepseek_v3.errors import CheckpointError
from modeling_deepseek_v3.formats import Scheme

_RANK_FILE = re.compile(r"model\d+-mp([1-9]\d{0,3})\.safetensors")
_FUSED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_\w+)?")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")

_INFERENCE_WORDS = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attn",
    "q_proj": "wq",
    "q_a_proj": "wq_a",
    "q_a_layernorm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "wkv_b",
    "o_proj": "wo",
    "mlp": "ffn",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "weight_scale_inv": "scale",
    "e_score_correction_bias": "bias",
}
_PUBLISHED_WORDS = {inference: published for published, inference in _INFERENCE_WORDS.items()}
_SPLIT_AXES = {"o_proj": 1, "down_proj": 1} | dict.fromkeys(
    ("embed_tokens", "lm_head", "q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj"), 0
)


class Pieces(NamedTuple):
    """A tensor on disk: equal parts to be joined along `axis`, or with no axis, one or more copies of the whole."""

    parts: tuple[StoredTensor, ...]
    axis: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(n * len(self.parts) if axis == self.axis else n for axis, n in enumerate(self.parts[0].shape))

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def whole(self) -> Tensor:
        return self.read(0, self.shape[0]) if self.shape else self.parts[0].map()

    def window(self, at: tuple[Any, ...]) -> Tensor:
        """As a format's `windows` name it."""
        return self.whole() if at == (...,) else self.read(at[0].start, at[0].stop)[:, *at[1:]]

    def read(self, start: int, stop: int) -> Tensor:
        """Some rows."""
        if self.axis is None:
            return _read(self.parts[0], start, stop)
        if self.axis == 1:
            return torch.cat([_read(part, start, stop) for part in self.parts], 1)
        height = self.parts[0].shape[0]
        parts = {top: self.parts[top // height] for top in range(start - start % height, stop, height)}
        return torch.cat([_read(part, max(start - top, 0), min(stop - top, height)) for top, part in parts.items()])


def _read(tensor: StoredTensor, start: int, stop: int) -> Tensor:
    # A map of its own ends with the tensor. Kept ones would gather 2 GB of page tables for each terabyte read.
    return tensor.rows(start, stop)._replace(shard=Shard(tensor.shard.path)).map()


def from_transformers(stored: Mapping[str, StoredTensor], stated: Scheme) -> dict[str, Pieces]:
    """The published layout as it is, and that of Transformers 5 with its experts told apart."""
    return {name: Pieces((part,)) for item in as_published(stored).items() for name, part in _unfused(*item, stated)}


def _unfused(name: str, tensor: StoredTensor, stated: Scheme) -> Iterator[tuple[str, StoredTensor]]:
    """A fused tensor is (experts, rows, columns); in `gate_up_proj` each expert's gate lies above its up."""
    match = _FUSED.fullmatch(name)
    if not match or len(tensor.shape) != 3 or not tensor.nbytes:
        yield name, tensor
        return
    projections, (experts, rows, columns) = match[2].split("_"), tensor.shape
    height, rest = divmod(rows, len(projections))
    if rest or (len(projections) > 1 and height % _tile(tensor, stated)[0]):
        raise CheckpointError(f"{name} cannot be split: its gate does not end on the edge of a row or a block")
    flat = tensor._replace(shape=(experts * rows, columns))
    for expert in range(experts):
        for position, projection in enumerate(projections):
            top = expert * rows + position * height
            yield f"{match[1]}.{expert}.{projection}_proj.weight{match[3] or ''}", flat.rows(top, top + height)


def from_inference(ranks: Iterable[Mapping[str, StoredTensor]], stated: Scheme) -> dict[str, Pieces]:
    found = defaultdict(list)
    for stored in ranks:
        for name, tensor in stored.items():
            words = ".".join(_PUBLISHED_WORDS.get(word, word) for word in name.split("."))
            found[words if name.startswith("head.") else f"model.{words}"].append(tensor)
    tensors = {}
    for name, parts in found.items():
        if len({(part.shape, part.dtype) for part in parts}) > 1:
            raise CheckpointError(f"the ranks disagree on the shape or dtype of {inference_name(name)}")
        axis = split_axis(name) if len(parts) > 1 and len(parts[0].shape) == 2 else None
        if axis is not None and parts[0].shape[axis] % _tile(parts[0], stated)[axis]:
            raise CheckpointError(f"{inference_name(name)} is split between ranks in the middle of a block")
        tensors[name] = Pieces(tuple(parts), axis)
    return tensors


def _tile(tensor: StoredTensor, stated: Scheme) -> tuple[int, int]:
    """That of the format of which this is the `weight`, if any."""
    return stored_format("", {".weight": tensor}, stated).tile


def rank_file(rank: int, ranks: int) -> str:
    return f"model{rank}-mp{ranks}.safetensors"


def rank_paths(folder: Path) -> list[Path]:
    """Every file of the inference layout that the folder should hold; none for another layout."""
    sizes = sorted({int(match[1]) for path in folder.iterdir() if (match := _RANK_FILE.fullmatch(path.name))})
    if len(sizes) > 1:
        raise CheckpointError(f"{folder} holds files for the model-parallel sizes {sizes}: keep only one set there")
    return [folder / rank_file(rank, size) for size in sizes for rank in range(size)]


def inference_name(name: str) -> str:
    return ".".join(_INFERENCE_WORDS.get(word, word) for word in name.removeprefix("model.").split("."))


def expert_of(name: str) -> int | None:
    match = _EXPERT.search(name)
    return int(match[1]) if match else None


def split_axis(name: str) -> int | None:
    """The axis along which ranks share a tensor. A routed expert goes whole to one rank, and the rest to all."""
    return None if expert_of(name) is not None else _SPLIT_AXES.get(name.split(".")[-2])
