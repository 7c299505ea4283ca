"""Compare the tensors that a checkpoint holds with those that its config describes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple, Protocol, TypeVar

from ..architecture import Architecture, Block, scale_shape
from ..errors import CheckpointError
from .tensors import FP8, ITEM_SIZES, SCALE_SUFFIX, TensorSpec, layer_of

_PLAIN_DTYPES = ITEM_SIZES.keys() - {FP8}
_SCALE_DTYPES = _PLAIN_DTYPES | {"float8_e8m0fnu"}
_PROBLEMS_SHOWN = 3


class Described(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...


Stored = TypeVar("Stored", bound=Described)


class Problem(NamedTuple):
    kind: Literal["missing", "extra", "misshapen", "dtype", "shard", "non-finite", "differs"]
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name} {self.detail}"


def as_published(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Undoes two habits of Transformers: no prefix without a head, and empty matrices without shared experts."""
    prefix = "model." if "embed_tokens.weight" in stored else ""
    return {prefix + name: t for name, t in stored.items() if all(t.shape) or ".shared_experts." not in name}


def with_stored_mtp(architecture: Architecture, names: Iterable[str]) -> Architecture:
    """The architecture with as many MTP layers as are really stored, whatever the config claims."""
    with_mtp_parts = {layer_of(name) for name in names if ".eh_proj." in name or ".enorm." in name}
    depth = 0
    while architecture.num_hidden_layers + depth in with_mtp_parts:
        depth += 1
    return replace(architecture, num_nextn_predict_layers=depth)


def find_problems(expected: Iterable[TensorSpec], stored: Mapping[str, Described], block: Block) -> Iterator[Problem]:
    """`expected` lists no scales: each projection may be stored as FP8 with its scale, or plainly without."""
    known = set()
    for spec in expected:
        known.add(spec.name)
        tensor = stored.get(spec.name)
        if tensor is None:
            known.add(spec.name + SCALE_SUFFIX)
            yield Problem("missing", spec.name, "is missing")
            continue
        if tensor.shape != spec.shape:
            yield _misshapen(spec.name, tensor, spec.shape, "the config")
        if tensor.dtype == FP8 and spec.kind == "projection":
            known.add(spec.name + SCALE_SUFFIX)
            yield from _scale_problems(spec, stored, block)
        elif tensor.dtype not in _PLAIN_DTYPES:
            yield Problem("dtype", spec.name, f"cannot be read as {tensor.dtype}")
    for name in stored:
        # Frequencies follow from the config. Kimi-K2 stores some all the same, of the wrong length.
        if name in known or name.endswith("rotary_emb.inv_freq"):
            continue
        if name.removesuffix(SCALE_SUFFIX) in known:
            yield Problem("extra", name, "scales a weight that is not FP8")
        else:
            yield Problem("extra", name, "has no place in the model that the config describes")


def refuse(problems: Iterable[Problem], source: object) -> None:
    if found := list(problems):
        more = f"; and {len(found) - _PROBLEMS_SHOWN} more" if len(found) > _PROBLEMS_SHOWN else ""
        raise CheckpointError(f"{source}: {'; '.join(map(str, found[:_PROBLEMS_SHOWN]))}{more}")


def _scale_problems(spec: TensorSpec, stored: Mapping[str, Described], block: Block) -> Iterator[Problem]:
    name, shape = spec.name + SCALE_SUFFIX, scale_shape(spec.shape, block)
    scale = stored.get(name)
    if scale is None:
        yield Problem("missing", name, "is missing, and its FP8 weight means nothing without it")
    elif scale.shape != shape:
        yield _misshapen(name, scale, shape, f"weight_block_size {list(block)}")
    elif scale.dtype not in _SCALE_DTYPES:
        yield Problem("dtype", name, f"cannot be read as {scale.dtype}")


def _misshapen(name: str, tensor: Described, shape: tuple[int, ...], reason: str) -> Problem:
    return Problem("misshapen", name, f"has shape {list(tensor.shape)}, but {reason} needs {list(shape)}")
