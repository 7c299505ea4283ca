"""Read every byte of a checkpoint, and say what is wrong with it and how far it is from another."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.checkpoint.tensors import DTYPES, TensorSpec, bands, is_projection, owner_of
from modeling_deepseek_v3.checkpoint.validation import Problem
from modeling_deepseek_v3.errors import UnsupportedError
from modeling_deepseek_v3.formats import is_other_linear

from .display import format_table, one_line, progress_bar
from .encoding import is_finite
from .layouts import Pieces
from .opening import Checkpoint, open_checkpoint

_LINES_SHOWN = 10


class Difference(NamedTuple):
    """Of one tensor from the other checkpoint's, both in FP32."""

    name: str
    largest: float
    relative: float  # `largest`, over the other tensor's largest magnitude
    relative_rms: float


@dataclass(frozen=True)
class Verification:
    """It prints as a report."""

    tensors: int
    problems: list[Problem]
    compared: int | None  # None without another checkpoint
    differences: list[Difference]  # of the tensors that differ, the largest relative one first

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        rows = {name: [row._asdict() for row in getattr(self, name)] for name in ("problems", "differences")}
        return {"ok": self.ok} | vars(self) | rows

    def __str__(self) -> str:
        lines = [f"{self.tensors:,} tensors; problems: {len(self.problems) or 'none'}"]
        by_kind = defaultdict(list)
        for problem in self.problems:
            by_kind[problem.kind].append(problem)
        for kind, problems in by_kind.items():
            lines += [f"  {kind}: {one_line(problem)}" for problem in problems[:_LINES_SHOWN]]
            if len(problems) > _LINES_SHOWN:
                lines.append(f"  {kind}: and {len(problems) - _LINES_SHOWN:,} more, which --json lists")
        if self.compared is not None:
            lines.append(f"{self.compared:,} compared; differing: {len(self.differences) or 'none'}")
        if self.differences:
            rows = [(name, *(f"{error:.2e}" for error in errors)) for name, *errors in self.differences[:_LINES_SHOWN]]
            lines.append(format_table([("tensor", "largest error", "relative", "relative RMS"), *rows]))
        return "\n".join(lines)


def verify(
    checkpoint: str | Path,
    against: str | Path | None = None,
    *,
    tolerance: float = math.inf,
    config: str | Path | None = None,
) -> Verification:
    """Check a folder, hub id or GGUF file for broken shards and missing, extra, misshapen and non-finite tensors.

    `against` is another checkpoint, in any layout and precision. A tensor that only one of the two holds is a problem,
    and so is a relative error above `tolerance`. `config` is a config file for `checkpoint`, if it has none.
    """
    if against is None and tolerance != math.inf:
        raise UnsupportedError("--tolerance limits the error against another checkpoint, and needs --against")
    ours = open_checkpoint(checkpoint, config)
    theirs = None if against is None else open_checkpoint(against)
    problems = ours.problems()
    # GGUF's scales lie among its codes, and show only in the values.
    faulty = {owner_of(problem.name) for problem in problems}
    listed = ours.scheme.listed.keys() - faulty
    in_blocks = {spec.name: spec for spec in ours.specs if owner_of(spec.name) in listed}
    with progress_bar("Checking", sum(tensor.nbytes for tensor in ours.tensors.values())) as bar:
        for name, tensor in ours.tensors.items():
            problems += _value_problems(name, tensor)
            if name in in_blocks and not _has_finite_values(ours, in_blocks[name]):
                problems.append(Problem("non-finite", name, "holds NaN or infinity"))
            bar.update(tensor.nbytes)
    if theirs is None:
        return Verification(len(ours.tensors), problems, None, [])

    shared, differences = _comparable(ours, theirs, problems), []
    with progress_bar("Comparing", sum(spec.nbytes for spec in shared)) as bar:
        for spec in shared:
            difference = _compare(spec, ours, theirs)
            bar.update(spec.nbytes)
            if not math.isfinite(difference.largest):
                problems.append(Problem("non-finite", spec.name, "holds NaN or infinity (in the other checkpoint)"))
            elif difference.largest:
                differences.append(difference)
    differences.sort(key=lambda difference: -difference.relative)
    for name, _, relative, _ in differences:
        if relative > tolerance:
            problems.append(Problem("differs", name, f"is off by {relative:.2e}, above the tolerance of {tolerance:g}"))
    return Verification(len(ours.tensors), problems, len(shared), differences)


def _value_problems(name: str, tensor: Pieces) -> Iterator[Problem]:
    finite = agree = True
    is_readable = tensor.dtype in DTYPES and tensor.nbytes  # else reported from its header
    if is_readable and not tensor.shape:
        finite = is_finite(tensor.whole())
    elif is_readable:
        for rows in bands(range(tensor.parts[0].shape[0]), tensor.shape, 1):
            parts = [Pieces((part,)).read(rows.start, rows.stop) for part in tensor.parts]
            finite = finite and all(map(is_finite, parts))
            agree = agree and (tensor.axis is not None or all(_same_bits(parts[0], copy) for copy in parts[1:]))
    if not finite:
        yield Problem("non-finite", name, "holds NaN or infinity")
    if not agree:
        yield Problem("differs", name, "is not the same on all ranks")


def _has_finite_values(checkpoint: Checkpoint, spec: TensorSpec) -> bool:
    all_bands = bands(range(spec.shape[0]), spec.shape, checkpoint.format_of(spec.name).tile[0])
    return all(is_finite(ops.dequantize(checkpoint.read(spec, rows), torch.float32)) for rows in all_bands)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def _comparable(ours: Checkpoint, theirs: Checkpoint, problems: list[Problem]) -> list[TensorSpec]:
    """The tensors that both hold in a sound state. Adds to `problems` why any other is left out."""
    faults = theirs.problems()
    names = {problem.name for problem in (*problems, *faults)}
    linears = [module for module in map(owner_of, names) if is_projection(module) or is_other_linear(module)]
    unsound = names | {f"{module}.weight" for module in linears}  # by any part
    problems += [fault._replace(detail=f"{fault.detail} (in the other checkpoint)") for fault in faults]
    own, other = ({spec.name: spec.shape for spec in side.specs if spec.name not in unsound} for side in (ours, theirs))
    problems += [Problem("missing", name, "is only in the other checkpoint") for name in other if name not in own]
    problems += [Problem("extra", name, "is not in the other checkpoint") for name in own if name not in other]
    for name, shape in own.items():
        if other.get(name, shape) != shape:
            problems.append(Problem("misshapen", name, f"has shape {list(shape)}, the other's {list(other[name])}"))
    return [spec for spec in ours.specs if spec.name in own and other.get(spec.name) == spec.shape]


def _compare(spec: TensorSpec, ours: Checkpoint, theirs: Checkpoint) -> Difference:
    name, shape, measures = spec.name, spec.shape, []
    for rows in bands(
        range(shape[0]), shape, ours.format_of(name).tile[0], shrink=4
    ):  # FP32 is read several times over
        actual, expected = (ops.dequantize(side.read(spec, rows), torch.float32) for side in (ours, theirs))
        error = actual.sub_(expected)
        measures.append(torch.stack([_largest(error), _largest(expected), error.norm(), expected.norm()]))
    by_band = torch.stack(measures).double()
    largest, peak = by_band[:, :2].amax(0).tolist()
    error_norm, norm = by_band[:, 2:].norm(dim=0).tolist()
    # Beside a tensor of zeros, any error is the whole value.
    return Difference(name, largest, largest / (peak or largest or 1), error_norm / (norm or error_norm or 1))


def _largest(values: Tensor) -> Tensor:
    return torch.stack(values.aminmax()).abs().max()
