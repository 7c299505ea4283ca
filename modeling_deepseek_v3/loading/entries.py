"""What a save writes for each tensor: the tensor itself, or its values if no reader of safetensors would know it."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..checkpoint.shards import Entry
from ..checkpoint.tensors import TensorSpec, bands, dtype_of, owner_of
from ..formats import FLOAT_DTYPES, PLAIN, Format

Fetch = Callable[[str], Tensor]


def entries_of(model: Any, tensors: Mapping[str, Tensor], fetch: Fetch) -> Iterator[Entry]:
    """`tensors` need only describe what `fetch` gives."""
    prefix, dtype = "model." if model.base_model is model else "", model.dtype
    formats = _formats_to_expand(model, {prefix + name: tensor for name, tensor in tensors.items()}, prefix)
    for name, tensor in tensors.items():
        module, _, key = name.rpartition(".")
        format = formats.get(prefix + module)
        if format is None or key not in format.keys:
            yield Entry((TensorSpec(name, tuple(tensor.shape), dtype_of(tensor)),), partial(_as_it_is, name, fetch))
        elif key == format.keys[0]:
            spec = TensorSpec(f"{module}.weight", format.shape_of(tensor.shape), str(dtype).removeprefix("torch."))
            yield Entry((spec,), partial(_values, module, format, dtype, fetch))


def _formats_to_expand(model: Any, tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Format]:
    """By module, those of the weights that are written as floats of the model's dtype."""
    precision = model._precision
    if precision.stated.is_savable:
        return {}
    # A module knows its format. The tensors of one that is dormant, or on another rank, must tell.
    formats = {module: precision.stored_format(module, tensors) for module in precision.stated.listed}
    formats |= {prefix + path: module.format for path, module in model.named_modules() if hasattr(module, "format")}
    # Dormant floats were never cast. A router's are not cast when it wakes, either.
    dormant = [module for module in map(owner_of, model.dormant_mtp) if not module.endswith(".mlp.gate")]
    plain = {module: PLAIN for module in dormant if _is_float(tensors, f"{module}.weight")}
    return plain | {module: format for module, format in formats.items() if not format.is_savable}


def _is_float(tensors: Mapping[str, Tensor], name: str) -> bool:
    return name in tensors and dtype_of(tensors[name]) in FLOAT_DTYPES


def _as_it_is(name: str, fetch: Fetch) -> Iterator[Tensor]:
    yield fetch(name)


def _values(module: str, format: Format, dtype: torch.dtype, fetch: Fetch) -> Iterator[Tensor]:
    weight = ops.Weight.of(format, [fetch(f"{module}.{key}") for key in format.keys])
    if not format.is_packed:
        yield weight.data.to(dtype)
        return
    for band in bands(range(weight.shape[0]), weight.shape, format.tile[0]):
        yield ops.dequantize(weight.rows(band.start, band.stop), dtype)
