"""What a projection and an embedding share: a matrix that may be in any format."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import CheckpointError
from ..formats import PLAIN, Format
from .precision import KeepsPrecision


def format_of(module: Any) -> Format:
    """That of a module's `weight`, also through peft's layers."""
    return getattr(_base_of(module), "format", PLAIN)


def _base_of(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


class HoldsMatrix(KeepsPrecision):
    """A packed matrix is a frozen parameter and some buffers, named as in its file."""

    format: Format = PLAIN
    compute_dtype: torch.dtype  # peft gives adapters this dtype, in place of the weight's

    def __getattr__(self, name: str) -> Any:
        """Other libraries ask `weight` for the device, whatever the format calls it."""
        return super().__getattr__(self.format.keys[0] if name == "weight" else name)

    def set_weight(self, weight: ops.Weight) -> None:
        """Take a matrix without copying it."""
        self._hold(weight, nn.Parameter(weight.data, requires_grad=not weight.format.is_packed))

    def share(self, other: Any) -> None:
        """Tie the matrix to another module's."""
        format, base = format_of(other), _base_of(other)
        self._hold(ops.Weight(other.weight, tuple(getattr(base, key) for key in format.keys[1:]), format), other.weight)

    def expand(self, dtype: torch.dtype) -> None:
        """Replace the packed matrix by its values."""
        trains = self.weight.requires_grad
        with torch.no_grad():
            self.set_weight(ops.Weight(ops.dequantize(self.operand(), dtype)))
        self.weight.requires_grad_(trains)

    def operand(self) -> ops.Weight:
        parameters, format = self._parameters, self.format  # a decode step cannot afford nn.Module.__getattr__
        data: Any = parameters[key] if (key := format.keys[0]) in parameters else self.weight
        scales: Any = tuple(map(self._buffers.__getitem__, format.keys[1:]))
        return ops.Weight(data, scales, format, parameters.get("bias"), (), self._may_round_input())

    def _may_round_input(self) -> bool:
        return False

    def exact_tensors(self) -> Iterable[Tensor]:
        return self.operand().parts if self.format.is_packed else ()

    def _hold(self, weight: ops.Weight, parameter: nn.Parameter) -> None:
        for key in self.format.keys:
            self._parameters.pop(key, None)
            self._buffers.pop(key, None)
        format = vars(self)["format"] = weight.format
        self._parameters[format.keys[0]] = parameter
        self._buffers.update(zip(format.keys[1:], weight.scales, strict=True))

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.weight.device)).dtype
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Copying would cast between codes and values, with no regard to the scales."""
        first, *others = self.format.parts(self.format.shape_of(self.weight.shape))
        for part in others:
            if prefix + part.key in state_dict and not part.admits(state_dict[prefix + part.key]):
                raise CheckpointError(f"{prefix}{part.key} names a group that is not among its {part.choices}")
        given = state_dict.get(prefix + first.key)
        if given is not None and str(given.dtype).removeprefix("torch.") not in (first.dtype, *first.other_dtypes):
            raise CheckpointError(f"{prefix}{first.key} is {given.dtype}, but the model holds {self.weight.dtype}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", format={self.format}" if self.format.is_packed else "")
