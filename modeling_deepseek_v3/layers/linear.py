"""The projection module, whose matrix may be in any format."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .. import ops
from ..configuration import DeepseekV3Config
from ..formats import Format
from .matrix import HoldsMatrix
from .origin import has_original_code

MakeLinear = Callable[..., nn.Linear]


class Linear(HoldsMatrix, nn.Linear):
    """An `nn.Linear` on our kernels."""

    def __init__(self, config: DeepseekV3Config, in_features: int, out_features: int, bias: bool = False) -> None:
        nn.Module.__init__(self)  # nn.Linear would draw weights that the model then draws again
        self._config, self.in_features, self.out_features = config, in_features, out_features
        self.compute_dtype = torch.get_default_dtype()
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_features)) if bias else None)
        self._parameters["weight"] = nn.Parameter(torch.empty(out_features, in_features))

    def allocate(self, format: Format) -> None:
        """Hold an uninitialized matrix of this format. Only its indices are set, since kernels read by them."""
        parts = format.parts((self.out_features, self.in_features), str(self.compute_dtype).removeprefix("torch."))
        tensors = [(torch.zeros if p.choices else torch.empty)(p.shape, dtype=getattr(torch, p.dtype)) for p in parts]
        self.set_weight(ops.Weight.of(format, tensors))

    def _may_round_input(self) -> bool:
        return self.format.is_packed and not vars(self._config)["exact_activations"]  # its own look-up is slow

    def forward(self, input: Tensor) -> Tensor:
        if not (self.format.is_packed or has_original_code(nn.Linear)):
            return super().forward(input)
        return ops.linear(input, self.operand())


def packed_keys(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's own tensors that store a packed matrix."""
    return module.format.keys if isinstance(module, HoldsMatrix) and module.format.is_packed else ()


def projection_maker(config: DeepseekV3Config) -> MakeLinear:
    """Makes the projections that a checkpoint of this config may hold quantized."""
    if config.scheme is None:  # other quantizers replace modules of exactly this class
        return lambda inputs, outputs, bias=False: nn.Linear(inputs, outputs, bias)
    return partial(Linear, config)
