"""Device maps for the model classes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..architecture import Fp8Format
from ..checkpoint.loading import assign
from ..checkpoint.mixin import CheckpointMixin
from ..configuration import as_dict
from ..integrations.accelerate import connect, disconnect
from ..layers.experts import Experts
from ..layers.mtp import MtpLayer
from .plan import Placement, as_device, owner_of
from .planner import extend, module_sizes
from .request import Request, normalized, torch_device

# Transformers has no argument that reaches from `from_pretrained` to the loader.
_request: ContextVar[Request | None] = ContextVar("request", default=None)


class PlacementMixin(CheckpointMixin):
    """Transformers never sees the map. It would keep each layer whole, and copy weights to the tokens."""

    _split: Placement | None = None  # the plan, while the model lies on several devices or on disk

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        source, context = pretrained_model_name_or_path, kwargs.pop("context", None)
        device_map = normalized(kwargs.get("device_map"))
        if device_map is None and kwargs.get("max_memory"):
            device_map = "auto"
        if device_map is None or cls._is_placed_by_transformers(source, kwargs):
            return super().from_pretrained(source, *args, **kwargs)

        kwargs.pop("device_map", None)
        request = Request.read(device_map, kwargs.pop("max_memory", None), context)
        token = _request.set(request)
        try:
            with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
                loaded = super().from_pretrained(source, *args, **kwargs)
        finally:
            _request.reset(token)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model._settle(model.__dict__.pop("_planned"))
        return loaded

    @classmethod
    def _is_placed_by_transformers(cls, source: Any, kwargs: dict[str, Any]) -> bool:
        """Other quantizers convert and place weights in one step, and a distributed model has a device per process."""
        kwargs["config"] = config = cls._own_config(source, kwargs)
        methods = (config.quantization, as_dict(kwargs.get("quantization_config")))
        is_foreign = any(method and not Fp8Format.from_dict(method) for method in methods)
        return is_foreign or kwargs.get("distributed_config") is not None

    def _assign(self, root: nn.Module, prefix: str, tensors: dict[str, Tensor]) -> Iterable[str]:
        if (request := _request.get()) is None:
            return super()._assign(root, prefix, tensors)

        def own(name: str) -> str:
            return name.removeprefix(f"{prefix}.")

        def device_of(path: str) -> torch.device | str:
            device = plan.device_of(own(path))
            return "disk" if device == "disk" else torch_device(device)

        self._planned = plan = request.plan(self, {own(name): tensor for name, tensor in tensors.items()})
        return assign(root, prefix, tensors, self.precision, device_of)

    def _settle(self, plan: Placement) -> None:
        """Move what is not yet where the plan has it, and let the tokens follow."""
        devices = list(plan.usage)
        if len(devices) == 1 and devices != ["disk"]:
            if devices != ["cpu"]:
                self.to(torch_device(devices[0]))
            return
        for name, tensor in _named_tensors(self):
            if (device := plan.get(name)) is not None and tensor.device != torch_device(device):
                self.get_submodule(owner_of(name)).to(torch_device(device))
        connect(self)
        self._mark_split(plan)

    def _mark_split(self, plan: Placement | None) -> None:
        self._split = plan
        for layer in self.base_model.layers:
            if isinstance(experts := getattr(layer.mlp, "experts", None), Experts):
                experts.is_split = plan is not None

    def placement(self) -> Placement:
        """Where the model's weights are at this moment."""
        plan = self._split or Placement({}, {})
        tensors = dict(_named_tensors(self))
        device_map = {
            owner_of(name): "disk" if tensor.is_cpu and plan.get(name) == "disk" else as_device(tensor.device)
            for name, tensor in tensors.items()
        }
        sizes = module_sizes((name, tensor.nbytes) for name, tensor in tensors.items())
        return replace(plan, device_map=device_map, sizes=sizes)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """Transformers puts an adapter's tensors where `hf_device_map` says, and that does not list each expert."""
        loaded = super().load_adapter(*args, **kwargs)
        if self._split:
            self._settle(self._split)
        return loaded

    def _place_mtp(self, layer: MtpLayer, index: int) -> None:
        if not self._split:
            return super()._place_mtp(layer, index)
        prefix = "" if self.base_model is self else "model."
        path = f"{prefix}layers.{index}."  # a table that the layer shares is listed under the trunk's name only
        sizes = module_sizes((name, tensor.nbytes) for name, tensor in _named_tensors(self) if name.startswith(path))
        return self._settle(extend(self._split, sizes, beside=self._split.device_of(f"{prefix}norm")))

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Moving a split model to one device makes it an ordinary one."""
        devices = map(torch_device, self._split.usage if self._split else ())
        moves = any(fn(torch.empty(0, device=device)).device != device for device in devices)
        super()._apply(fn, *args, **kwargs)
        if moves:
            disconnect(self)
            self._mark_split(None)
        return self


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The weights. A shared one comes once, under the trunk's name, though an MTP layer precedes `lm_head`."""
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers())
    seen = set()
    for name, tensor in sorted(named, key=lambda item: ".shared_head." in item[0]):
        if id(tensor) not in seen and "rotary_emb." not in name:
            seen.add(id(tensor))
            yield name, tensor
