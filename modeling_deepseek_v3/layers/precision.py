"""Tensors that move with their module but keep their dtype."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn


class KeepsPrecision(nn.Module):
    """`to(dtype)`, `half()` and the like leave the module's `exact_tensors` as they are."""

    def exact_tensors(self) -> Iterable[Tensor | None]:
        return self._buffers.values()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        exact = set(map(id, self.exact_tensors()))

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact:
                return fn(tensor)
            target = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if target.dtype == tensor.dtype else tensor.to(target.device)

        return super()._apply(convert, *args, **kwargs)
