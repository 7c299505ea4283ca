"""A step captured once and then replayed: a CUDA graph on a GPU, and a recording on a CPU."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.cache_utils import Cache

from ..ops.recording import record


class Graph:
    """`step(**inputs)` for inputs of one form. Running a step twice must do no more than running it once."""

    def __init__(self, step: Callable[..., Any], inputs: dict[str, Any], device: torch.device) -> None:
        self.inputs = {name: value.clone() for name, value in inputs.items() if isinstance(value, Tensor)}
        arguments = inputs | self.inputs
        outputs, self.replay = CAPTURES[device.type](lambda: step(**arguments), device)
        self.leaves, self.structure = tree_flatten(outputs)

    def run(self, inputs: dict[str, Any]) -> None:
        assert self.replay is not None
        for name, fixed in self.inputs.items():
            fixed.copy_(inputs[name])
        self.replay()

    def outputs(self, cache: Cache) -> Any:
        """Copies, which the next replay leaves alone, and the caller's cache in place of the step's."""
        copies = [x.clone() if isinstance(x, Tensor) else cache if isinstance(x, Cache) else x for x in self.leaves]
        return tree_unflatten(copies, self.structure)


def capture_cuda_graph(step: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None]]:
    with torch.cuda.device(device):
        stream, graph = _side_stream(device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # does what a capture forbids: compiles kernels, uploads tables, gives cuBLAS its workspace
        torch.cuda.current_stream().wait_stream(stream)
        was_collecting = gc.isenabled()
        gc.disable()  # destroying an older graph would spoil the capture
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = step()
        finally:
            if was_collecting:
                gc.enable()
    graph.replay()  # a capture computes nothing
    return outputs, graph.replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


# Each runs the step, and gives its outputs and its replay, or None for a step that cannot be replayed.
CAPTURES: dict[str, Callable[[Callable[[], Any], torch.device], tuple[Any, Callable[[], None] | None]]] = {
    "cuda": capture_cuda_graph,
    "cpu": lambda step, _: record(step),
}
