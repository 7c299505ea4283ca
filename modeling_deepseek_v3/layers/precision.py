"""Tensors that move with their module but keep their dtype."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


class KeepsPrecision(nn.Module):
    """`to(dtype)`, `half()` and the like leave FP8 codes and the module's own buffers as they are."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        exact = {id(buffer) for buffer in self._buffers.values()}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact and tensor.dtype != torch.float8_e4m3fn:
                return fn(tensor)
            target = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if target.dtype == tensor.dtype else tensor.to(target.device)

        return super()._apply(convert, *args, **kwargs)
