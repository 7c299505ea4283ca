"""The kernels of each device."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from . import reference


@cache
def for_device(device: torch.device) -> ModuleType:
    """Imported on first use: Numba and Triton are slow to import, and a machine needs only one."""
    if device.type == "cpu":
        cpu = import_module(".cpu", __package__)
        return cpu if cpu.IS_SUPPORTED else reference
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    if is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton"):
        return import_module(".cuda", __package__)
    return reference
