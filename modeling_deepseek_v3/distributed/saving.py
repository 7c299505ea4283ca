"""Save a model that is spread over ranks. Rank 0 writes, and holds one file's tensors at a time."""

import json
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..checkpoint.saving import staged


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


def save_model(
    model: Any, tensors: Mapping[str, Tensor], folder: Path, max_shard_size: int | str, variant: str | None
) -> None:
    collector, tag = Collector(tensors, model.device), f".{variant}" if variant else ""
    split = split_torch_state_dict_into_shards(
        collector.placeholders, filename_pattern=f"model{tag}{{suffix}}.safetensors", max_shard_size=max_shard_size
    )
    with staged(folder, variant) if dist.get_rank() == 0 else nullcontext() as scratch:
        for file, names in split.filename_to_tensors.items():
            shard = collector.collect(names)
            if scratch:
                save_file(shard, scratch / file, {"format": "pt"})
            del shard
        if scratch:
            if split.is_sharded:
                index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
                (scratch / f"model.safetensors.index{tag}.json").write_text(json.dumps(index, indent=2, sort_keys=True))
            model._describe_fp8(collector.placeholders)
            _save_configs(model, scratch)
    dist.barrier()


def _save_configs(model: Any, folder: Path) -> None:
    model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _bytes(tensor: Tensor) -> Tensor:
    """gloo does not know FP8."""
    return tensor.detach().contiguous().view(torch.uint8)


def _whole(tensor: DTensor) -> Tensor:
    if tensor.dtype != torch.float8_e4m3fn:
        return tensor.full_tensor()
    layout = tensor.device_mesh, tensor.placements
    codes = DTensor.from_local(_bytes(tensor.to_local()), *layout, shape=tensor.shape, stride=tensor.stride())
    return codes.full_tensor().view(tensor.dtype)
