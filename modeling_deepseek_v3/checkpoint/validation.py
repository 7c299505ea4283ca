"""Compare the tensors that a checkpoint holds with those that its config describes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeVar

from ..architecture import Architecture
from ..errors import CheckpointError, UnsupportedError
from ..formats import FLOAT_DTYPES, PLAIN, UNDECLARED, Format, Part, Scheme, is_other_linear
from .tensors import TensorSpec, dtype_of, is_projection, layer_of, owner_of

if TYPE_CHECKING:
    from torch import Tensor

_PROBLEMS_SHOWN = 3
_ABSENT = Part("", (), "")


class Described(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> object: ...


Stored = TypeVar("Stored", bound=Described)


class Problem(NamedTuple):
    kind: Literal["missing", "extra", "misshapen", "dtype", "value", "shard", "non-finite", "differs"]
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


def may_be_packed(module: str, stated: Scheme) -> bool:
    return is_projection(module) or module in stated.listed or (stated.packs_any_linear and is_other_linear(module))


def stored_format(module: str, stored: Mapping[str, Described], stated: Scheme) -> Format:
    """That of a module's matrix. The files decide, since a config may be stale; it tells only what they cannot."""
    listed = stated.listed.get(module)
    if listed and all(f"{module}.{key}" in stored for key in listed.keys) and _may_begin(listed, module, stored):
        return listed
    for claimed in (stated.format_of(module), *stated.formats, *UNDECLARED):
        if claimed.is_packed and _may_begin(claimed, module, stored):
            *fuller, barest = stated.variants(claimed)
            return next((one for one in fuller if all(f"{module}.{key}" in stored for key in one.keys)), barest)
    return PLAIN


def packed_others(modules: Iterable[str], stored: Mapping[str, Described], stated: Scheme) -> list[str]:
    """Those of the modules that are no projections, but are packed as the config's method allows."""
    others = filter(is_other_linear, modules) if stated.packs_any_linear else ()
    return [module for module in others if stored_format(module, stored, stated).is_packed]


def spare_names(expected: Iterable[TensorSpec], stored: Mapping[str, Described], stated: Scheme) -> list[str]:
    """The stored tensors that the model has no place for, but that are carried along while the method is kept."""
    found = [name for name in stored if name.endswith(stated.spare_endings)]
    needed = {spec.name for spec in expected} if found else set()
    # A scale may be named after its block, or after a projection that only other architectures have in it.
    blocks = {owner_of(owner_of(name)) for name in needed}
    found = [x for x in found if x not in needed and not blocks.isdisjoint((owner_of(x), owner_of(owner_of(x))))]
    return [x for x in found if dtype_of(stored[x]) in FLOAT_DTYPES and all(stored[x].shape)]


def find_problems(
    expected: Iterable[TensorSpec],
    stored: Mapping[str, Stored],
    stated: Scheme,
    read: Callable[[Sequence[Stored]], Iterable["Tensor"]],
) -> Iterator[Problem]:
    """`expected` lists plain tensors. Each projection among them may be stored in any format.

    Headers decide, but for indices and spare biases, whose values `read` gives.
    """
    expected, indices = list(expected), dict[str, Part]()
    spare = spare_names(expected, stored, stated)
    known, plain, absent = set(spare), set[str](), set[str]()
    for spec in expected:
        module = owner_of(spec.name)
        is_candidate = spec.kind == "projection" or (len(spec.shape) == 2 and may_be_packed(module, stated))
        format = stored_format(module, stored, stated) if is_candidate else PLAIN
        if not format.is_packed:
            parts = {spec.name: Part("", spec.shape, spec.dtype, FLOAT_DTYPES)}
            (plain if spec.name in stored else absent).add(spec.name)
        else:
            parts = {f"{module}.{part.key}": part for part in format.parts(spec.shape)}
            if not format.fits(spec.shape):
                yield Problem("misshapen", spec.name, f"has shape {list(spec.shape)}, which {format} cannot hold")
        known.update(parts)
        for name, part in parts.items():
            if problem := _part_problem(name, part, stored.get(name), format):
                yield problem
            elif part.choices:
                indices[name] = part
    for (name, part), values in zip(indices.items(), read([stored[name] for name in indices]), strict=True):
        if not part.admits(values):
            yield Problem("value", name, f"names a group that is not among its {part.choices}")
    biases = [name for name in spare if name.endswith(".bias")]
    for name, values in zip(biases, read([stored[name] for name in biases]), strict=True):
        if values.any():
            yield Problem("value", name, "is not zero, but the config describes no such bias")
    for name in stored:
        matrix = name.rpartition(".weight_")[0] + ".weight"
        if name in known or matrix in absent or is_unused(name):
            continue
        if matrix in plain:
            yield Problem("extra", name, "scales a weight that is not quantized")
        else:
            yield Problem("extra", name, "has no place in the model that the config describes")


def is_unused(name: str) -> bool:
    """Frequencies follow from the config; Kimi-K2 stores some all the same, of the wrong length."""
    return name.endswith("rotary_emb.inv_freq")


def _part_problem(name: str, part: Part, tensor: Described | None, format: Format) -> Problem | None:
    if tensor is None:
        return Problem("missing", name, "is missing")
    if dtype_of(tensor) not in (part.dtype, *part.other_dtypes):  # its shape may then count bytes
        return Problem("dtype", name, f"cannot be read as {tensor.dtype}")
    if tensor.shape != part.shape and not (part.shape == (1,) and part.is_whole and not tensor.shape):
        found, needed = (list(format.shown_shape(part.key, shape)) for shape in (tensor.shape, part.shape))
        return Problem("misshapen", name, f"has shape {found}, but the config needs {needed}")
    return None


def refuse_unfit(specs: Iterable[TensorSpec], formats: Mapping[str, Format]) -> None:
    """Before projections are converted to these formats."""
    for spec in specs:
        if spec.kind == "projection" and not (format := formats[owner_of(spec.name)]).fits(spec.shape):
            raise UnsupportedError(f"{spec.name} has shape {list(spec.shape)}, which {format} cannot hold")


def refuse(problems: Iterable[Problem], source: object) -> None:
    if found := list(problems):
        more = f"; and {len(found) - _PROBLEMS_SHOWN} more" if len(found) > _PROBLEMS_SHOWN else ""
        raise CheckpointError(f"{source}: {'; '.join(map(str, found[:_PROBLEMS_SHOWN]))}{more}")


def _may_begin(format: Format, module: str, stored: Mapping[str, Described]) -> bool:
    return dtype_of(stored.get(f"{module}.{format.keys[0]}", _ABSENT)) in _first_dtypes(format)


@cache
def _first_dtypes(format: Format) -> tuple[str, ...]:
    first = format.parts(format.tile)[0]
    return first.dtype, *first.other_dtypes
