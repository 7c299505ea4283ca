"""The projection module, plain or block FP8."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from .. import ops
from ..architecture import Fp8Format, scale_shape
from ..errors import CheckpointError
from .precision import KeepsPrecision

if TYPE_CHECKING:
    from ..configuration import DeepseekV3Config

MakeLinear = Callable[..., nn.Linear]


class Linear(KeepsPrecision, nn.Linear):
    """An `nn.Linear` on our kernels. With `weight_scale_inv`, `weight` holds frozen e4m3 codes."""

    weight_scale_inv: Tensor | None
    fp8 = Fp8Format()

    def __init__(self, in_features: int, out_features: int, bias: bool = False, fp8: Fp8Format | None = None) -> None:
        nn.Module.__init__(self)  # nn.Linear would draw weights that the model then draws again
        self.in_features, self.out_features = in_features, out_features
        self.compute_dtype = torch.get_default_dtype()  # peft gives adapters this dtype, in place of the weight's
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_features)) if bias else None)
        shape = (out_features, in_features)
        if fp8:
            scale = torch.empty(scale_shape(shape, fp8.block), dtype=torch.float32)
            self.set_weight(torch.empty(shape, dtype=torch.float8_e4m3fn), scale, fp8)
        else:
            self.set_weight(torch.empty(shape))

    def set_weight(self, data: Tensor, scale: Tensor | None = None, fp8: Fp8Format = fp8) -> None:
        """Take a plain matrix, or codes and their scales, without copying."""
        self._parameters["weight"] = nn.Parameter(data, requires_grad=scale is None)
        self._buffers["weight_scale_inv"] = scale
        vars(self)["fp8"] = fp8

    def operand(self) -> ops.Weight:
        parameters, fp8 = self._parameters, self.fp8  # a decode step cannot afford nn.Module.__getattr__
        data: Any = parameters["weight"] if "weight" in parameters else self.weight
        return ops.Weight(data, self._buffers["weight_scale_inv"], fp8.block, fp8.ue8m0, parameters["bias"])

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.operand())

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.weight.device)).dtype
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Copying would cast between codes and values, with no regard to the scales."""
        if (weight := state_dict.get(f"{prefix}weight")) is not None:
            is_fp8 = self.weight_scale_inv is not None
            if (weight.dtype == torch.float8_e4m3fn) != is_fp8:
                raise CheckpointError(f"{prefix}weight is {weight.dtype}, but the model holds {self.weight.dtype}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.weight_scale_inv is None else f", fp8_block={self.fp8.block}")


def projection_maker(config: "DeepseekV3Config") -> MakeLinear:
    """Makes the projections that a checkpoint of this config may hold quantized."""
    fp8 = config.fp8
    if config.quantization and not fp8:  # other quantizers replace modules of exactly this class
        return lambda inputs, outputs, bias=False: nn.Linear(inputs, outputs, bias)
    return lambda inputs, outputs, bias=False: Linear(inputs, outputs, bias, fp8)
