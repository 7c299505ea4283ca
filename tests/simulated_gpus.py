"""GPUs for a machine that has none. Unlike PyTorch's fake tensors they hold values, which routing needs."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_PROPERTIES = {
    Tensor.device: lambda device: device,
    Tensor.is_cpu: lambda device: device == CPU,
    Tensor.is_cuda: lambda device: device != CPU,
}
_MAY_MIX = (Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type)


class SimulatedGpus(TorchFunctionMode):
    """Every tensor is really on the CPU, and its storage carries a label. An operation on two labels raises.

    `log` lists the copies between devices as (source, target, bytes).
    """

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if getattr(function, "__name__", "") == "__get__" and function.__self__ in _PROPERTIES:
            return _PROPERTIES[function.__self__](_device(args[0]))
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        if function is Tensor.cpu:
            return self._move(args[0], CPU, None)
        if function is Tensor.to:
            kwargs.pop("non_blocking", None)
            copy = kwargs.pop("copy", False)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if len(args) > 1 and isinstance(args[1], Tensor):
                device = _device(args[1])
            return self._move(args[0].clone() if copy else args[0], device, dtype)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        devices = {_device(tensor) for tensor in tensors if tensor.ndim or _device(tensor) != CPU}
        if len(devices) > 1 and function not in _MAY_MIX:
            raise RuntimeError(f"{function} got tensors on {sorted(map(str, devices))}")
        target = torch.device(kwargs["device"]) if kwargs.get("device") is not None else next(iter(devices), CPU)
        if target.type != "cuda":
            return function(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = CPU
        result = function(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and not any(leaf is tensor for tensor in tensors):
                leaf.untyped_storage().simulated_device = target
        return result

    def _move(self, tensor, device, dtype):
        source = _device(tensor)
        target = source if device is None else device
        if "meta" in (source.type, target.type):
            return tensor.to(target, dtype)
        if target != source:
            self.log.append((source, target, tensor.nbytes))
        moved = tensor.to(CPU, dtype, copy=target != source)
        moved.untyped_storage().simulated_device = target
        return moved


def _device(tensor):
    return getattr(tensor.untyped_storage(), "simulated_device", tensor.device)
