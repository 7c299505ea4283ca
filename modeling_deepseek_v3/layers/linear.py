"""The projection module, whose matrix may be in any format."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import ops
from ..configuration import DeepseekV3Config
from ..errors import CheckpointError
from ..formats import PLAIN, Format
from .origin import has_original_code
from .precision import KeepsPrecision

MakeLinear = Callable[..., nn.Linear]


class Linear(KeepsPrecision, nn.Linear):
    """An `nn.Linear` on our kernels. A packed matrix is a frozen parameter and some buffers, named as in its file."""

    format: Format = PLAIN

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        nn.Module.__init__(self)  # nn.Linear would draw weights that the model then draws again
        self.in_features, self.out_features = in_features, out_features
        self.compute_dtype = torch.get_default_dtype()  # peft gives adapters this dtype, in place of the weight's
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_features)) if bias else None)
        self._parameters["weight"] = nn.Parameter(torch.empty(out_features, in_features))

    def __getattr__(self, name: str) -> Any:
        """Other libraries ask `weight` for the device, whatever the format calls it."""
        return super().__getattr__(self.format.keys[0] if name == "weight" else name)

    def allocate(self, format: Format) -> None:
        """Hold an uninitialized matrix of this format."""
        parts = format.parts((self.out_features, self.in_features), str(self.compute_dtype).removeprefix("torch."))
        self.set_weight(ops.Weight.of(format, [torch.empty(p.shape, dtype=getattr(torch, p.dtype)) for p in parts]))

    def set_weight(self, weight: ops.Weight) -> None:
        """Take a matrix without copying it."""
        for key in self.format.keys:
            self._parameters.pop(key, None)
            self._buffers.pop(key, None)
        format = vars(self)["format"] = weight.format
        self._parameters[format.keys[0]] = nn.Parameter(weight.data, requires_grad=not format.is_packed)
        self._buffers.update(zip(format.keys[1:], weight.scales, strict=True))

    def operand(self) -> ops.Weight:
        parameters, format = self._parameters, self.format  # a decode step cannot afford nn.Module.__getattr__
        data: Any = parameters[key] if (key := format.keys[0]) in parameters else self.weight
        scales: Any = tuple(map(self._buffers.__getitem__, format.keys[1:]))
        return ops.Weight(data, scales, format, parameters["bias"])

    def forward(self, input: Tensor) -> Tensor:
        if not (self.format.is_packed or has_original_code(nn.Linear)):
            return super().forward(input)
        return ops.linear(input, self.operand())

    def exact_tensors(self) -> Iterable[Tensor]:
        return self.operand().parts if self.format.is_packed else ()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.weight.device)).dtype
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Copying would cast between codes and values, with no regard to the scales."""
        first = self.format.parts((self.out_features, self.in_features))[0]
        given = state_dict.get(prefix + first.key)
        if given is not None and str(given.dtype).removeprefix("torch.") not in (first.dtype, *first.other_dtypes):
            raise CheckpointError(f"{prefix}{first.key} is {given.dtype}, but the model holds {self.weight.dtype}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", format={self.format}" if self.format.is_packed else "")


def packed_keys(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's own tensors that store a packed matrix."""
    return module.format.keys if isinstance(module, Linear) and module.format.is_packed else ()


def projection_maker(config: DeepseekV3Config) -> MakeLinear:
    """Makes the projections that a checkpoint of this config may hold quantized."""
    if config.scheme is None:  # other quantizers replace modules of exactly this class
        return lambda inputs, outputs, bias=False: nn.Linear(inputs, outputs, bias)
    return Linear
