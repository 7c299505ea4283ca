"""The routed experts of one layer, each run on the device that holds it."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.recording import is_recording, on_host
from .feed_forward import swiglu_of
from .read_ahead import read_ahead

Fused = dict[int, ops.SwiGLU]

# Called within a replayed step on a CPU, with a layer's experts and the router's choice, before any of them is read.
before_replayed_experts: ContextVar[Callable[["Experts", Tensor], None]] = ContextVar("before_replayed_experts")

_CPU = torch.device("cpu")
# Round figures that decide when copying an expert to a GPU beats running it on the CPU.
_FLOPS_PER_THREAD = 100e9
_COPIED_BYTES_PER_SECOND = 10e9


class Experts(nn.ModuleList):
    """Each expert is a module of its own, so that device maps, adapters and hooks can name it.

    An entry is None where another process holds the expert; it adds nothing here.
    """

    is_split = False  # a device map has spread the model over several devices, or left some of it on disk

    def __setattr__(self, name: str, value: Any) -> None:
        """Stock has one `act_fn` for all the experts of a layer."""
        if name != "act_fn":
            return super().__setattr__(name, value)
        for expert in filter(None, self):
            expert.act_fn = value
        return None

    def forward(self, x: Tensor, indices: Tensor, gates: Tensor) -> Tensor:
        """One fused call on each device for the experts that a kernel can stand in for, and a call of each other."""
        modules: dict[str, Any] = self._modules
        fused: dict[torch.device, Fused] = {}
        called: dict[int, Callable[[Tensor], Tensor]] = {}
        # In training an expert without tokens takes part too, so that its gradient is zeros and not None.
        trains = torch.is_grad_enabled() and (self.training or x.requires_grad)
        for index in range(len(self)) if trains else self._candidates(indices):
            if (expert := modules[str(index)]) is None:
                continue
            if (weights := swiglu_of(expert)) is None:
                called[index] = partial(_call_in_place, expert)
            elif (device := weights.gate.data.device) == weights.up.data.device == weights.down.data.device:
                fused.setdefault(device, {})[index] = weights
            else:
                called[index] = partial(ops.reference.swiglu, weights=weights, linear=_project_in_place)
        if is_recording():
            on_host(self._announce, indices)
        if self.is_split and not torch.compiler.is_compiling():
            on_host(self._read_chosen, indices, fused.get(_CPU, {}), called)

        if len(fused) == 1 and x.device in fused:
            output = ops.experts(x, indices, gates, fused[x.device])
        else:
            output = _run_together(x, indices, gates, fused)
        if called:
            rest = ops.reference.mix(x, indices, gates, called, lambda index, rows: called[index](rows))
            for idle in sorted(called.keys() - _chosen(indices)) if trains and self.training else ():
                rest = rest + called[idle](x[:0]).sum().to(rest)
            output = (output + rest).to(x.dtype)
        return output

    def _candidates(self, indices: Tensor) -> Iterable[int]:
        """The chosen experts, or all where the host must not wait for the router: on a single GPU, and in a graph."""
        may_look = (indices.is_cpu or self.is_split) and not (torch.compiler.is_compiling() or is_recording())
        return _chosen(indices) if may_look else range(len(self))

    def _announce(self, indices: Tensor) -> None:
        if listener := before_replayed_experts.get(None):
            listener(self, indices)

    def _read_chosen(self, indices: Tensor, on_cpu: Fused, called: Container[int]) -> None:
        chosen = _chosen(indices)
        read_ahead(weight.data for index in chosen for weight in on_cpu.get(index, ()))
        read_ahead(tensor for index in chosen if index in called for tensor in self[index].parameters())


def _chosen(indices: Tensor) -> list[int]:
    return sorted(set(indices.flatten().tolist()))


def _run_together(x: Tensor, indices: Tensor, gates: Tensor, fused: dict[torch.device, Fused]) -> Tensor:
    """Send the tokens to all devices, start all, and only then collect.

    A copy waits for the work queued on either of its ends, and the CPU's share blocks the thread that launches the
    others'. Any other order would have the devices take turns.
    """
    on_cpu = fused.pop(_CPU, {})
    streamed = [(index, on_cpu.pop(index)) for index in _worth_streaming(x, indices, on_cpu)]
    if on_cpu:
        fused[_CPU] = on_cpu
    inputs = {device: (x.to(device), indices.to(device), gates.to(device)) for device in fused}
    parts = [ops.experts(*inputs[device], weights) for device, weights in fused.items() if device != _CPU]

    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    at_once = indices.shape[1]  # plans leave room for this many
    for first in range(0, len(streamed), at_once):
        total += ops.experts(x, indices, gates, dict(_copies(streamed[first : first + at_once], x.device)))
    if on_cpu:
        parts.append(ops.experts(*inputs[_CPU], on_cpu))
    for part in parts:
        total = total + part.to(x.device)
    return total.to(x.dtype)


def _worth_streaming(x: Tensor, indices: Tensor, on_cpu: Fused) -> list[int]:
    """The experts with so many tokens that the CPU would take longer than a copy to the tokens' GPU.

    None while gradients are recorded: backward would keep every copy alive.
    """
    if x.is_cpu or not on_cpu or (torch.is_grad_enabled() and x.requires_grad):
        return []
    rows_per_byte = _FLOPS_PER_THREAD * torch.get_num_threads() / (2 * _COPIED_BYTES_PER_SECOND)
    if len(x) < rows_per_byte:
        return []
    rows = indices.flatten().bincount(minlength=max(on_cpu) + 1).tolist()
    return [index for index, weights in on_cpu.items() if rows[index] >= rows_per_byte * weights.gate.data.itemsize]


def _copies(experts: Iterable[tuple[int, ops.SwiGLU]], device: torch.device) -> Iterator[tuple[int, ops.SwiGLU]]:
    return ((index, ops.SwiGLU(*(weight.to(device) for weight in weights))) for index, weights in experts)


def _call_in_place(expert: nn.Module, rows: Tensor) -> Tensor:
    weight = next(expert.parameters(), rows)
    return expert(rows if weight.is_meta else rows.to(weight.device))  # meta: an offloading hook brings the weights


def _project_in_place(x: Tensor, weight: ops.Weight) -> Tensor:
    return ops.linear(x.to(weight.data.device), weight).to(x.device)
