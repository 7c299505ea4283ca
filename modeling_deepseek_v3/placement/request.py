"""`device_map` and `max_memory`, as `from_pretrained` receives them, turned into a plan for this machine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch
from torch import Tensor
from transformers.integrations.accelerate import check_and_set_device_map

from ..checkpoint.loading import Precision, is_quantizable
from ..checkpoint.tensors import SCALE_SUFFIX, is_projection
from ..errors import PlacementError
from .plan import Device, Placement, as_device, label, lineage, owner_of
from .planner import Reserve, follow, module_sizes, plan, read_limits

_USABLE_RAM = 0.9  # of what is available


@dataclass(frozen=True)
class Request:
    device_map: str | dict[str, Device]
    limits: dict[Device, int]
    context: int | None

    @classmethod
    def read(cls, device_map: Any, max_memory: Mapping[Any, int | str] | None, context: int | None) -> Self:
        """`device_map` is what `normalized` gave."""
        given = read_limits(max_memory or {})
        if isinstance(device_map, str):
            _require_present(given)
            ram = int(psutil.virtual_memory().available * _USABLE_RAM)
            return cls(device_map, given or _free_memory(range(torch.cuda.device_count())) | {"cpu": ram}, context)
        # Only the GPUs that the map names are asked: asking one takes some of its memory.
        entries = {name: _device(device) for name, device in device_map.items()}
        _require_present(devices := set(entries.values()))
        return cls(entries, _free_memory(devices - given.keys()) | {"cpu": psutil.virtual_memory().total} | given, None)

    def plan(self, model: Any, tensors: Mapping[str, Tensor]) -> Placement:
        """For a model that has no weights yet, and its stored tensors under the model's own names. Reads none."""
        precision, item_size = model.precision, model.dtype.itemsize
        sizes = module_sizes(
            (name, _held_bytes(name, tensor, precision, item_size)) for name, tensor in tensors.items()
        )
        if hasattr(model, "score"):  # which may be new
            sizes["score"] = model.score.weight.nbytes
        if isinstance(self.device_map, str):
            placement = plan(
                sizes, self.limits, Reserve.of(vars(model.config), item_size, self.context), self.device_map
            )
        else:
            prefix = "model." if model.base_model is model else ""
            names = {*tensors, *(name.removeprefix(prefix) for name in model.dormant_mtp)}
            modules = {module for name in names for module in lineage(owner_of(name))}
            modules.update(name for name, _ in model.named_modules())
            names.update(f"{head}.weight" for head in modules & {"lm_head", "score"})  # a tied or new one is not stored
            placement = follow(self.device_map, sizes, self.limits, modules, names)
        if (precision.quantize or precision.dequantize) and "disk" in placement.usage:
            raise PlacementError(
                'Weights on "disk" are used as they are stored, but quantization_config asks to convert them. '
                f"Run `deepseek-v3 convert` first.\n{placement}"
            )
        return placement


def normalized(device_map: Any) -> str | Mapping[str, Any] | None:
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


def _held_bytes(name: str, stored: Tensor, precision: Precision, item_size: int) -> int:
    """What a stored tensor takes once it is loaded."""
    if name.endswith(SCALE_SUFFIX):
        return 0 if precision.dequantize else stored.numel() * 4
    if name.endswith("e_score_correction_bias"):
        return stored.numel() * 4
    is_fp8 = stored.dtype == torch.float8_e4m3fn and not precision.dequantize
    becomes_fp8 = precision.quantize and is_projection(name) and is_quantizable(name, precision.keep_plain)
    return stored.numel() * (1 if is_fp8 or becomes_fp8 else item_size)
