"""Stand-ins for a card: Triton's interpreter runs the kernels, and its compiler builds them for a named card."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter
from triton.runtime.jit import JITFunction

from modeling_deepseek_v3.ops import cuda, kernels, recording
from modeling_deepseek_v3.ops.cuda.device import Gpu

CARDS = {
    "A100": Gpu(80, 108, 163 * 1024),
    "L40S": Gpu(89, 142, 99 * 1024),
    "H100": Gpu(90, 132, 227 * 1024),
    "B200": Gpu(100, 148, 227 * 1024),
}

_FLOATS = {
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float16: (torch.float16, torch.uint16),
    tl.float32: (torch.float32, torch.uint32),
}


@contextmanager
def _pretend(gpu: Gpu) -> Iterator[ExitStack]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(cuda.device, "describe", lambda _: gpu))
        stack.enter_context(patch.object(kernels, "for_device", lambda _: cuda))
        yield stack


@contextmanager
def interpreted(card: str = "H100") -> Iterator[None]:
    """CPU tensors run the Triton kernels, with the tiles of a card of two processors.

    TRITON_INTERPRET would have to be set before Triton's import, and would hold for the whole process.
    """
    with _pretend(CARDS[card]._replace(processors=2)) as stack:
        for owner, name, replacement in [
            (JITFunction, "run", _interpret),
            (JITFunction, "__call__", lambda self, *args, **kwargs: _as_python(self.fn)(*args, **kwargs)),
            (interpreter, "_convert_float", _convert_float),
            (interpreter.InterpreterBuilder, "create_dot", _dot),
            (interpreter, "_patch_lang", lambda _: SimpleNamespace(restore=lambda: None)),
            (interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(debug=True)),  # assertions
        ]:
            stack.enter_context(patch.object(owner, name, replacement))
        stack.callback(_patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        # Triton 3.6 takes int() of an array of one element, which NumPy 2.4 refuses.
        stack.enter_context(patch.object(tl.tensor, "__index__", lambda self: int(self.handle.data.item())))
        stack.enter_context(np.errstate(all="ignore"))
        yield


_patch_language = interpreter._patch_lang  # slow, so it is done once rather than at every call


@cache
def _as_python(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _interpret(kernel: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **constants: Any) -> None:
    """As a CUDA graph does, a recording repeats the launch with the same tensors and numbers."""
    launch = interpreter.GridExecutor(_as_python(kernel.fn), kernel.arg_names, grid)
    recording.on_host(partial(launch, *arguments, **constants))


def _convert_float(data: np.ndarray, source: Any, target: Any, _: object = None) -> np.ndarray:
    """To nearest even, as a card does. The interpreter's own conversion truncates BF16 and misrounds FP8."""
    values = torch.from_numpy(np.array(data).reshape(-1)).view(_FLOATS[source][0]).float()
    most = 448 if target == tl.float8e4nv else math.inf
    return values.clamp(-most, most).to(_FLOATS[target][0]).view(_FLOATS[target][1]).numpy().reshape(data.shape)


def _dot(_: object, left: Any, right: Any, total: Any, *options: object) -> Any:
    """The interpreter's own multiplies the bits of BF16 as integers."""
    a, b = (
        torch.from_numpy(_convert_float(x.data, x.dtype.scalar, tl.float32).view(np.float32)) for x in (left, right)
    )
    return interpreter.TensorHandle((a @ b).numpy() + total.data, total.dtype.scalar)


@contextmanager
def compiled_for(card: str) -> Iterator[list[Any]]:
    """Each launch compiles its kernel, specialized as Triton would on the card, and adds it to the list."""
    gpu, built, run = CARDS[card], [], JITFunction.run
    stand_in = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
    )

    def compile_only(self: Any, *arguments: Any, warmup: bool, **constants: Any) -> None:
        built.append(run(self, *arguments, warmup=True, **constants))

    with _pretend(gpu), patch.object(driver, "_active", stand_in), patch.object(JITFunction, "run", compile_only):
        yield built
