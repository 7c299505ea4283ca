"""The CPU's counterpart of a CUDA graph: run a step once, then repeat its work without its Python.

A replay reads and writes the very tensors that the recorded step did, so new inputs are copied into the old ones.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_HOST_READS = {
    Tensor.tolist,
    Tensor.numpy,
    Tensor.item,
    Tensor.__array__,
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__index__,
}


class Recording:
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.kept: list[object] = []  # kernels hold addresses, not references
        self.workspace: dict[str, Any] = {}
        self.is_repeatable = True

    def replay(self) -> None:
        with torch.inference_mode():  # the one mode that may write to tensors made in any
            for step in self.steps:
                step()


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and current.get() is not None


def record(step: Callable[[], T]) -> tuple[T, Callable[[], None] | None]:
    """Run `step`. Returns its result and its replay, or no replay if Python looked at a value and may have branched."""
    recording = Recording()
    token = current.set(recording)
    try:
        with _HostReads(), _Operations():
            result = step()
    finally:
        current.reset(token)
    return result, recording.replay if recording.is_repeatable else None


def on_host(function: Callable[..., object], *arguments: Any) -> None:
    """Call `function` now, and at this point of every replay. It may read tensors."""
    recording = current.get()
    token = current.set(None)
    try:
        function(*arguments)
    finally:
        current.reset(token)
    if recording is not None:
        recording.steps.append(partial(function, *arguments))


class _HostReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (recording := current.get()) is not None:
            if function in _HOST_READS:
                recording.is_repeatable = False
            elif function is Tensor.data_ptr:
                recording.kept.append(args[0].detach())  # the memory, even if `data` is then replaced
        return function(*args, **kwargs or {})


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, recording = partial(operation, *args, **kwargs or {}), current.get()
        result = call()
        if recording is None or operation.overloadpacket.__name__ in _ALLOCATIONS:
            return result
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if _UNREPEATABLE.intersection(operation.tags) and not _is_plain_indexing(operation, inputs):
            recording.is_repeatable = False
        elif operation._schema.is_mutable:
            recording.steps.append(call)
        elif {_memory(output) for output in outputs} - {_memory(tensor) for tensor in inputs}:  # else only views
            recording.steps.append(partial(_recompute, call, outputs))
        return result


def _recompute(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    result = call()
    for output, fresh in zip(outputs, (result,) if isinstance(result, Tensor) else _tensors(result), strict=True):
        output.copy_(fresh)


def _is_plain_indexing(operation: Any, inputs: list[Tensor]) -> bool:
    """Indexing has a shape that depends on values only when the index is a mask."""
    return operation is torch.ops.aten.index.Tensor and all(index.dtype != torch.bool for index in inputs[1:])


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
