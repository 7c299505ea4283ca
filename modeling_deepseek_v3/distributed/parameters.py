"""Parameters that FSDP2 does not manage: a rank's own experts, and what every rank holds whole.

Between calls they are DTensors on the mesh that FSDP2 uses, so that optimizers, gradient clipping and `Trainer` treat
all parameters alike. An expert's matrix counts as this rank's shard of the matrices that all ranks hold at that place
in their run of experts. While its module runs, a parameter is the plain local tensor that kernels need.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..ops.derivatives import refuse_second_derivatives


class Slot(NamedTuple):
    """Where a parameter lives. peft and FSDP2 replace the tensor itself."""

    module: nn.Module
    name: str

    def get(self) -> Any:
        return self.module._parameters[self.name]

    def set(self, tensor: Any) -> None:
        self.module._parameters[self.name] = tensor

    def replace_data(self, data: Tensor) -> None:
        parameter: Any = nn.Parameter(data, self.get().requires_grad)
        parameter._is_hf_initialized = True
        self.set(parameter)


def plain_slots(root: nn.Module) -> Iterator[Slot]:
    """Those under `root` whose parameter is not distributed yet."""
    for module in root.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and not isinstance(parameter, DTensor):
                yield Slot(module, name)


def hold(unit: nn.Module, slots: list[Slot], mesh: DeviceMesh, differs_by_rank: bool) -> None:
    """Make DTensors of parameters that only calls of `unit` use."""
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0) if differs_by_rank else Replicate()]
    for slot in slots:
        if not isinstance(slot.get(), DTensor):
            slot.replace_data(DTensor.from_local(slot.get().detach(), mesh, placements))
    for module in dict.fromkeys(slot.module for slot in slots):
        module.register_state_dict_post_hook(_unwrap_for_saving)
        module.register_load_state_dict_pre_hook(wrap_for_loading)
    if slots:
        swap = _Swap(slots)
        unit.register_forward_pre_hook(swap.enter)
        unit.register_forward_hook(swap.leave, always_call=True)


def local_part(whole: Tensor, like: DTensor) -> DTensor:
    """This rank's part of `whole`, laid out as `like`. Nothing else of it is read."""
    mesh, part = like.device_mesh, whole
    if whole.shape == like.shape and like.placements[-1].is_shard():
        rows = -(-len(whole) // mesh.size(mesh.ndim - 1))
        part = whole[mesh.get_local_rank(mesh.ndim - 1) * rows :][:rows]
    return DTensor.from_local(part, mesh, like.placements, shape=like.shape, stride=like.stride())


def wrap_for_loading(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take ordinary tensors."""
    for name, parameter in module._parameters.items():
        given = state.get(prefix + name)
        if given is None or isinstance(given, DTensor) or not isinstance(parameter, DTensor):
            continue
        if given.shape in (parameter.shape, parameter.to_local().shape):  # PyTorch reports any other
            state[prefix + name] = local_part(given, parameter)


def _unwrap_for_saving(module: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """The local tensor is the whole tensor of that name."""
    for name in module._parameters:
        if isinstance(tensor := state.get(prefix + name), DTensor):
            state[prefix + name] = tensor.to_local()


class _Swap:
    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.parameters: list[Any] = []

    def enter(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.parameters = [slot.get() for slot in self.slots]
        trained = []
        for slot, parameter in zip(self.slots, self.parameters, strict=True):
            if parameter.requires_grad and torch.is_grad_enabled():
                trained.append((slot, parameter))
            slot.set(parameter._local_tensor)
        if not trained:
            return args
        x, *tensors = _Local.apply(args[0], *(parameter for _, parameter in trained))
        for (slot, _parameter), tensor in zip(trained, tensors, strict=True):
            slot.set(tensor)
        return x, *args[1:]

    def leave(self, *_: Any) -> None:
        for slot, parameter in zip(self.slots, self.parameters, strict=False):
            slot.set(parameter)
        self.parameters = []


class _Local(torch.autograd.Function):
    """The local tensors, whose gradients become those of the mean of the ranks' losses, as under FSDP2.

    The unit's input passes through, so backward runs on every rank and gives zeros to experts that got no token.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: DTensor) -> tuple[Tensor, ...]:
        ctx.mesh, ctx.placements = parameters[0].device_mesh, parameters[0].placements
        return x, *(parameter._local_tensor.detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, x_gradient: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("distributed_config")
        mesh, placements = ctx.mesh, ctx.placements
        shares = [(gradient / mesh.size()).contiguous() for gradient in gradients]
        for axis, placement in enumerate(placements):
            if placement.is_replicate():  # an expert's gradient already holds the tokens of its whole group
                for work in [dist.all_reduce(share, group=mesh.get_group(axis), async_op=True) for share in shares]:
                    work.wait()
        wrapped = (DTensor.from_local(share, mesh, placements) for share in shares)
        return x_gradient if ctx.needs_input_grad[0] else None, *wrapped
