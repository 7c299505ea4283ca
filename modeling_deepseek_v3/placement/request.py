"""`device_map` and `max_memory`, as `from_pretrained` receives them, turned into a plan for this machine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch
from torch import Tensor
from transformers.integrations.accelerate import check_and_set_device_map

from ..checkpoint.tensors import LM_HEAD, layer_of, owner_of
from ..errors import PlacementError
from .plan import Device, Placement, as_device, label, lineage
from .planner import Reserve, follow, module_sizes, plan, read_limits

_USABLE_RAM = 0.9  # of what is available


@dataclass(frozen=True)
class Request:
    device_map: str | dict[str, Device]
    limits: dict[Device, int]
    context: int | None

    @classmethod
    def take(cls, arguments: dict[str, Any]) -> Self | None:
        """Out of the arguments of `from_pretrained`. None if they name no device."""
        device_map, max_memory = _normalized(arguments.pop("device_map", None)), arguments.pop("max_memory", None)
        if device_map is None and not max_memory:
            return None
        device_map, context = "auto" if device_map is None else device_map, arguments.pop("context", None)
        given = read_limits(max_memory or {})
        if isinstance(device_map, str):
            _require_present(given)
            ram = int(psutil.virtual_memory().available * _USABLE_RAM)
            return cls(device_map, given or _free_memory(range(torch.cuda.device_count())) | {"cpu": ram}, context)
        # Only the GPUs that the map names are asked: asking one takes some of its memory.
        entries = {name: _device(device) for name, device in device_map.items()}
        _require_present(devices := set(entries.values()))
        return cls(entries, _free_memory(devices - given.keys()) | {"cpu": psutil.virtual_memory().total} | given, None)

    def plan(self, model: Any, held: Mapping[str, int], head: Mapping[str, Tensor]) -> Placement:
        """For a model that has no weights yet. `held` has the bytes of a causal language model's tensors."""
        prefix, layers = "model." if model.base_model is model else "", model.config.num_hidden_layers
        lm_head = {name: size for name, size in held.items() if owner_of(name) == owner_of(LM_HEAD)}  # in any format
        trunk = {name: size for name, size in held.items() if name not in lm_head and (layer_of(name) or 0) < layers}
        own = {name: x.nbytes for name, x in head.items() if name not in model.all_tied_weights_keys}
        if lm_head and LM_HEAD in own:
            del own[LM_HEAD]
            own |= lm_head
        sizes = module_sizes((name.removeprefix(prefix), size) for name, size in (trunk | own).items())
        if isinstance(self.device_map, str):
            reserve = Reserve.of(vars(model.config), model.dtype.itemsize, self.context)
            return plan(sizes, self.limits, reserve, self.device_map)
        names = {name.removeprefix(prefix) for name in (*trunk, *head, *model.dormant_mtp)}
        modules = {module for name in names for module in lineage(owner_of(name))}
        modules.update(name for name, _ in model.named_modules())
        return follow(self.device_map, sizes, self.limits, modules, names)


def _normalized(device_map: Any) -> str | Mapping[str, Any] | None:
    """A strategy's name or a map, by Transformers' rules: under `torch.device(...)`, None means that device."""
    try:
        checked = {"": "disk"} if device_map == "disk" else check_and_set_device_map(device_map)
    except ValueError as error:
        raise PlacementError(str(error)) from error
    if not isinstance(checked, str | Mapping | None):
        raise PlacementError(f"device_map is {device_map!r}, but must be a device, a strategy or a dictionary")
    return checked


def torch_device(device: Device) -> torch.device:
    """Where a module on `device` computes."""
    if isinstance(device, int):
        return torch.device("cuda", device)
    return torch.device("cpu" if device == "disk" else device)


def _device(device: Any) -> Device:
    return torch.cuda.current_device() if str(device) == "cuda" and torch.cuda.is_available() else as_device(device)


def _require_present(devices: Iterable[Device]) -> None:
    for device in devices:
        if isinstance(device, int) and device >= (count := torch.cuda.device_count()):
            raise PlacementError(f"{label(device)} was asked for, but PyTorch sees {count} GPUs")
        try:
            torch_device(device)
        except RuntimeError as error:
            raise PlacementError(f"{device!r} is no device: {error}") from error


def _free_memory(devices: Iterable[Device]) -> dict[Device, int]:
    """Of the GPUs among them, with what PyTorch holds there but does not use."""
    return {
        gpu: torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        for gpu in devices
        if isinstance(gpu, int)
    }
