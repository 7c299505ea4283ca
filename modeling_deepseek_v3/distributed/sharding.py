"""Which rank holds what, under FSDP2 and expert parallelism."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from transformers import DistributedConfig
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

from ..checkpoint.tensors import MTP_TABLES
from ..errors import UnsupportedError
from ..formats import Format
from ..layers.linear import packed_keys
from ..layers.matrix import format_of
from ..layers.moe import DeepseekV3MoE
from ..layers.mtp import SharedHead
from .exchange import Exchange, ParallelMixture
from .parameters import Slot, hold, local_part, plain_slots, wrap_for_loading


class Sharding:
    """Spreads one model over the ranks of a data-parallel mesh."""

    def __init__(self, model: Any, config: DistributedConfig, meshes: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self.mesh = meshes.get_mesh(("dp_replicate", "fsdp") if config.dp_replicate_size > 1 else "fsdp")
        self.exchange = None
        if config.ep_size > 1:
            if (experts := model.config.n_routed_experts) % config.ep_size:
                raise UnsupportedError(f"ep_size is {config.ep_size}, but must divide the {experts} routed experts")
            self.exchange = Exchange(self.mesh.get_group("fsdp"), device, experts)
        self.needs_lockstep = config.fsdp_size > 1 and self.exchange is None
        self.shards_weights = config.fsdp_size > 1
        self.is_independent = False
        for layer in model.base_model.layers:
            self.drop_foreign_experts(layer)

    def drop_foreign_experts(self, layer: Any) -> None:
        if self.exchange and isinstance(layer.mlp, DeepseekV3MoE):
            self.exchange.take_over(layer.mlp)

    def distribute_layer(self, layer: Any) -> None:
        """Keep this rank's part of a loaded layer, on its device."""
        if self.exchange and any(map(packed_keys, layer.modules())):
            # Packed weights have no gradients or optimizer state to share out. Kept whole, they need no gather.
            self.shards_weights = False
        if isinstance(layer.mlp, ParallelMixture):
            self._hold(layer.mlp.experts, differs_by_rank=True)
        if isinstance(layer.mlp, DeepseekV3MoE):
            self._hold(layer.mlp.gate)  # it may be FP32 in a BF16 model, and FSDP2 wants one dtype in a unit
        self._shard(layer)
        for part in _parts(layer):
            self._hold(part)

    def distribute_mtp(self, layer: Any, is_new: bool) -> None:
        tables = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        for name, table in zip(MTP_TABLES, tables, strict=True):
            if table is not None and layer.get_submodule(name).weight is table.weight:
                layer.set_submodule(name, Borrowed(table))
        if is_new:
            self.synchronize(layer)
        self.drop_foreign_experts(layer)
        self._shard(layer.shared_head.head)  # which is called outside the layer
        self.distribute_layer(layer)

    def finish(self) -> None:
        """Distribute what lies around the layers."""
        model, base = self.model, self.model.base_model
        if score := getattr(model, "score", None):
            self.synchronize(score)  # it may be new, and drawn on each rank
            self._hold(score)
        if (head := model.get_output_embeddings()) and head.weight is base.embed_tokens.weight:
            self._hold(base.embed_tokens)  # two FSDP2 units cannot share a parameter
            if not packed_keys(head):
                head.weight = base.embed_tokens.weight
                hold(head, [Slot(head, "weight")], self.mesh, differs_by_rank=False)
        for unit in self._outer_units():
            if _held_slots(unit):
                self._shard(unit)
            self._hold(unit)
        self._hold(base.rotary_emb)
        # The root is the base model, since peft calls the outer model's `forward` without running its hooks.
        self._shard(base, _held_slots(base))  # a packed embedding stays whole, for the head and MTP to use
        _CAN_RECORD_REGISTRY[base] = base._can_record_outputs  # it goes by class, which FSDP2 has changed

    def hold_new_parameters(self) -> None:
        """Take in what was added to the loaded model, such as adapters. Rank 0's values win."""
        layers = self.model.base_model.layers
        experts: list[nn.Module] = [layer.mlp.experts for layer in layers if isinstance(layer.mlp, ParallelMixture)]
        shapes = [[tuple(slot.get().shape) for slot in _held_slots(unit)] for unit in experts]
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, shapes)
        if any(theirs != shapes for theirs in everyones):
            raise UnsupportedError("Under expert parallelism an adapter must cover as many experts on every rank")
        for unit in experts:
            self._hold(unit, differs_by_rank=True)
        for unit in [part for layer in layers for part in _parts(layer)] + self._outer_units():
            self.synchronize(unit)
            self._hold(unit)

    def synchronize(self, module: nn.Module) -> None:
        """Give every rank the values that rank 0 drew."""
        for slot in _held_slots(module):
            if not slot.get().is_meta:
                data = slot.get().detach().to(self.device)
                dist.broadcast(data, 0)
                slot.replace_data(data)

    def any_rank(self, condition: bool) -> bool:
        votes = torch.tensor(int(condition), device=self.device)
        dist.all_reduce(votes)
        return bool(votes)

    @contextmanager
    def independent_ranks(self) -> Iterator[None]:
        if self.exchange is None or self.is_independent:
            yield
            return
        units = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        self.is_independent = True
        try:
            for unit in units:
                unit.set_reshard_after_forward(False, recurse=False)
                unit.unshard()
            yield
            self.exchange.serve_until_all_finish()
        finally:
            self.is_independent = False
            for unit in units:
                unit.set_reshard_after_forward(True, recurse=False)
                unit.reshard()

    def _outer_units(self) -> list[nn.Module]:
        base = self.model.base_model
        heads = [] if base is self.model else [child for child in self.model.children() if child is not base]
        return [base.embed_tokens, base.norm, *heads]

    def _shard(self, unit: nn.Module, slots: list[Slot] | None = None) -> None:
        """Hand a unit to FSDP2 on the meta device, because `fully_shard` would read every tensor whole."""
        if not self.shards_weights or isinstance(unit, Borrowed):
            return
        slots = list(plain_slots(unit)) if slots is None else slots
        wholes = [slot.get().detach() for slot in slots]
        for slot, whole in zip(slots, wholes, strict=True):
            slot.replace_data(whole.to("meta"))
        others = {parameter for parameter in unit.parameters() if not parameter.is_meta}
        fully_shard(unit, mesh=self.mesh, reshard_after_forward=True, ignored_params=others)
        for slot, whole in zip(slots, wholes, strict=True):
            slot.replace_data(local_part(whole, slot.get()).clone())  # a view would keep all of `whole` alive
        for module in {slot.module for slot in slots}:
            module.register_load_state_dict_pre_hook(wrap_for_loading)

    def _hold(self, unit: nn.Module, differs_by_rank: bool = False) -> None:
        hold(unit, _held_slots(unit), self.mesh, differs_by_rank)
        for module in unit.modules():
            for tensors in (module._parameters, module._buffers):
                for tensor in tensors.values():
                    if tensor is not None and not isinstance(tensor, DTensor):
                        tensor.data = tensor.to(self.device)


class Borrowed(nn.Module):
    """Calls a module that lives elsewhere in the model, so that it is sharded only once."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self)["module"] = module

    @property
    def format(self) -> Format:
        return format_of(vars(self)["module"])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A checkpoint holds a copy."""
        destination[f"{prefix}weight"] = vars(self)["module"].weight.detach()

    def _load_from_state_dict(self, *_: Any) -> None:
        """The module is loaded where it lives."""

    def forward(self, x: Tensor) -> Tensor:
        return vars(self)["module"](x)


def _parts(layer: nn.Module) -> list[nn.Module]:
    """The modules that a layer calls. Checkpointing runs their hooks again, but not the layer's own."""
    return [part for child in layer.children() for part in (child.children() if type(child) is SharedHead else [child])]


def _held_slots(unit: nn.Module) -> list[Slot]:
    """Packed weights never take a gradient, so they stay plain tensors."""
    return [slot for slot in plain_slots(unit) if slot.name not in packed_keys(slot.module)]
