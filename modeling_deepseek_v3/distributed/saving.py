"""Bring the tensors of a model that is spread over ranks to rank 0, which saves them one at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..errors import CheckpointError

T = TypeVar("T")


class Collector:
    """Brings tensors to rank 0 by name. Each is a DTensor on all ranks, or lies whole on at least one."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.tensors, self.device = tensors, device
        listings: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(listings, {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        self.holders: dict[str, int] = {}
        self.placeholders: dict[str, Tensor] = {}
        for rank, listing in enumerate(listings):
            for name, (shape, dtype) in listing.items():
                if self.holders.setdefault(name, rank) == rank:
                    self.placeholders[name] = torch.empty(shape, dtype=dtype, device="meta")

    def collect(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Every rank must ask for the same names. Only rank 0 gets the tensors, on its CPU."""
        rank, collected = dist.get_rank(), {}
        for name in names:
            tensor, holder = self.tensors.get(name), self.holders[name]
            if isinstance(tensor, DTensor):
                tensor = _whole(tensor)
            elif holder and rank == holder:
                dist.send(_bytes(self.tensors[name].to(self.device)), 0)
            elif holder and rank == 0:
                tensor = torch.empty_like(self.placeholders[name], device=self.device)
                dist.recv(_bytes(tensor), holder)
            if rank == 0 and tensor is not None:
                collected[name] = tensor.detach().to("cpu", copy=True)  # safetensors refuses shared memory
        return collected

    def serve_rank_0(self, work: Callable[[Mapping[str, Tensor], Callable[[str], Tensor]], T]) -> T | None:
        """Rank 0 runs `work(placeholders, fetch)`. The others send what it fetches, and end or fail when it does."""
        if dist.get_rank():
            while isinstance(message := self._hear_rank_0(), str):
                self.collect([message])
            if message:
                raise message
            return None
        failure = None
        try:
            return work(self.placeholders, lambda name: self.collect([self._hear_rank_0(name)])[name])
        except BaseException as error:
            failure = CheckpointError(f"Rank 0 could not save: {error!r}")
            raise
        finally:
            self._hear_rank_0(failure)

    def _hear_rank_0(self, message: Any = None) -> Any:
        messages = [message]
        dist.broadcast_object_list(messages, 0, device=self.device)
        return messages[0]


def _bytes(tensor: Tensor) -> Tensor:
    """gloo does not know FP8."""
    return torch.atleast_1d(tensor.detach().contiguous()).view(torch.uint8)


def _whole(tensor: DTensor) -> Tensor:
    if tensor.itemsize > 1:
        return tensor.full_tensor()
    layout = tensor.device_mesh, tensor.placements
    codes = DTensor.from_local(_bytes(tensor.to_local()), *layout, shape=tensor.shape, stride=tensor.stride())
    return codes.full_tensor().view(tensor.dtype)
