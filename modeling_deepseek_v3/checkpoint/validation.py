"""Compare the tensors that a checkpoint holds with those that its config describes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple, Protocol, TypeVar

from ..architecture import Architecture
from ..errors import CheckpointError
from ..formats import FLOAT_DTYPES, METHODS, PLAIN, Format
from .tensors import TensorSpec, dtype_of, layer_of, owner_of

_PROBLEMS_SHOWN = 3


class Described(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> object: ...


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


def stored_format(module: str, stored: Mapping[str, Described], stated: Format) -> Format:
    """That of a projection. The files decide, since a config may be stale; it tells only what they cannot."""
    for format in (stated, *METHODS.values()):
        first = stored.get(f"{module}.{format.keys[0]}")
        if format.is_packed and first is not None and dtype_of(first) == _first_dtype(format):
            return format
    return PLAIN


def find_problems(expected: Iterable[TensorSpec], stored: Mapping[str, Described], stated: Format) -> Iterator[Problem]:
    """`expected` lists plain tensors. Each projection among them may be stored in any format."""
    known, plain, absent = set[str](), set[str](), set[str]()
    for spec in expected:
        module = owner_of(spec.name)
        format = stored_format(module, stored, stated) if spec.kind == "projection" else PLAIN
        if format.is_packed:
            parts = [
                (f"{module}.{key}", shape, (dtype, *others)) for key, shape, dtype, others in format.parts(spec.shape)
            ]
        else:
            parts = [(spec.name, spec.shape, (spec.dtype, *FLOAT_DTYPES))]
            (plain if spec.name in stored else absent).add(spec.name)
        for name, shape, dtypes in parts:
            known.add(name)
            if (tensor := stored.get(name)) is None:
                yield Problem("missing", name, "is missing")
                continue
            if tensor.shape != shape:
                yield Problem("misshapen", name, f"has shape {list(tensor.shape)}, but the config needs {list(shape)}")
            if dtype_of(tensor) not in dtypes:
                yield Problem("dtype", name, f"cannot be read as {tensor.dtype}")
    for name in stored:
        matrix = name.rpartition(".weight_")[0] + ".weight"
        # Frequencies follow from the config. Kimi-K2 stores some all the same, of the wrong length.
        if name in known or matrix in absent or name.endswith("rotary_emb.inv_freq"):
            continue
        if matrix in plain:
            yield Problem("extra", name, "scales a weight that is not quantized")
        else:
            yield Problem("extra", name, "has no place in the model that the config describes")


def refuse(problems: Iterable[Problem], source: object) -> None:
    if found := list(problems):
        more = f"; and {len(found) - _PROBLEMS_SHOWN} more" if len(found) > _PROBLEMS_SHOWN else ""
        raise CheckpointError(f"{source}: {'; '.join(map(str, found[:_PROBLEMS_SHOWN]))}{more}")


@cache
def _first_dtype(format: Format) -> str:
    return format.parts(format.tile)[0].dtype
