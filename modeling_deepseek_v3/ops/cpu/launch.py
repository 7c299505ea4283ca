"""Compile a kernel once for each set of constants, and run its tasks on PyTorch's threads."""

import ctypes
import inspect
import struct
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from .. import recording
from .disk_cache import compile_cached, unique_name
from .language import (
    F32,
    I32,
    I64,
    Real,
    Value,
    align_stack,
    builder,
    invoke,
    item,
    local,
    loop,
    pointer,
    read,
    when,
    write,
)
from .target import CACHE_LINE

_loaded: list[object] = []  # the code behind each function pointer
_emitters: dict[str, Callable[[Value], None]] = {}

# The block of 8-byte words that a launch hands to its threads; the kernel's own arguments follow.
_NEXT_TASK, _NEXT_WORKER, _TASKS, _SCRATCH, _SCRATCH_BYTES, _ARGUMENTS = range(6)


class Kernel:
    """Decorates `emit(task, scratch, *arguments, **constants)`. `scratch` is memory of the running thread's own."""

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        parameters = list(inspect.signature(emit).parameters.values())[2:]
        self._is_real = [p.annotation is Real for p in parameters if p.kind is not p.KEYWORD_ONLY]
        layout = struct.Struct("q" * _ARGUMENTS + "".join("d" if real else "q" for real in self._is_real))
        self._pack, self._block_type = layout.pack, ctypes.c_char * layout.size
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, tasks: int, scratch_bytes: int, *arguments: Any, **constants: Any) -> None:
        """Threads take tasks in order until none is left."""
        key = tuple(constants.values())
        if (entry := self._compiled.get(key)) is None:
            entry = self._compiled[key] = _compile(self._emit.__name__, constants, self._emit_worker)
        threads = torch.get_num_threads() if tasks > 1 else 1
        scratch = reserve("scratch", threads * scratch_bytes) if scratch_bytes else 0
        block = self._block_type.from_buffer_copy(self._pack(0, 0, tasks, scratch, scratch_bytes, *arguments))
        _start(entry, block, threads)
        if (recorded := recording.current.get()) is not None:
            if not (recorded.steps and isinstance(recorded.steps[-1], _Launches)):
                recorded.steps.append(_Launches())
            recorded.steps[-1].add(entry, block, threads)  # type: ignore[attr-defined]

    def _emit_worker(self, constants: dict[str, Any], block: Value) -> None:
        code = builder.get()

        def take(counter: int) -> Value:
            return Value(code.atomic_rmw("add", pointer(block + counter * 8, I64).llvm, I64(1), "monotonic"))

        arguments = [
            read(block + index * 8, ir.DoubleType()).cast("fptrunc", F32) if is_real else item(block, index)
            for index, is_real in enumerate(self._is_real, _ARGUMENTS)
        ]
        scratch, tasks = item(block, _SCRATCH) + take(_NEXT_WORKER) * item(block, _SCRATCH_BYTES), item(block, _TASKS)
        next_task, work, done = (code.append_basic_block(label) for label in ("next_task", "work", "done"))
        code.branch(next_task)
        code.position_at_end(next_task)
        task = take(_NEXT_TASK)
        code.cbranch((task < tasks).llvm, work, done)
        code.position_at_end(work)
        self._emit(task, scratch, *arguments, **constants)
        code.branch(next_task)
        code.position_at_end(done)


class Routine:
    """Decorates `emit(*arguments, **constants)`: code that kernels call by its address, and that is compiled apart."""

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self._count = sum(p.kind is not p.KEYWORD_ONLY for p in inspect.signature(emit).parameters.values())
        self._addresses: dict[tuple[Any, ...], int] = {}

    def address(self, **constants: Any) -> int:
        if (key := tuple(constants.values())) not in self._addresses:
            self._addresses[key] = _pointer_to(_compile(self._emit.__name__, constants, self._emit_body))
        return self._addresses[key]

    def call(self, address: Value, *arguments: Value) -> None:
        """From within a kernel."""
        block = local(8 * self._count)
        for index, argument in zip(range(self._count), arguments, strict=True):
            write(block + index * 8, argument)
        invoke(address, block)

    def _emit_body(self, constants: dict[str, Any], block: Value) -> None:
        self._emit(*(item(block, index) for index in range(self._count)), **constants)


def _compile(stem: str, constants: dict[str, Any], emit: Callable[[dict[str, Any], Value], None]) -> Any:
    """A C function of the address of a block of words."""
    name = unique_name(stem, constants)
    _emitters[name] = partial(emit, constants)

    def entry(block: int) -> None:
        _emit_named(name, block)

    entry.__qualname__ = name
    compiled = compile_cached(entry, numba.void(numba.types.voidptr))
    _loaded.append(compiled)
    return compiled.ctypes


def _start(entry: Any, block: Any, threads: int) -> None:
    if threads == 1:
        entry(block)
    else:
        _run_on_threads(entry, block, threads, 0)


class _Launches:
    """Recorded launches that follow one another. A replay starts them all without coming back to Python."""

    def __init__(self) -> None:
        self._blocks: list[Any] = []
        self._table = array("q")

    def add(self, entry: Any, block: Any, threads: int) -> None:
        self._blocks.append(block)
        self._table.extend((_pointer_to(entry), ctypes.addressof(block), threads))

    def __call__(self) -> None:
        _relaunch(1, 0, *self._table.buffer_info(), _RUN_ON_THREADS)


@Kernel
def _relaunch(_: Value, __: Value, table: Value, words: Value, run_on_threads: Value) -> None:
    for first in loop(0, words, 3):
        entry, block, threads = (item(table, first + field) for field in range(3))
        for counter in (_NEXT_TASK, _NEXT_WORKER):
            write(block + counter * 8, Value(I64(0)))
        with when(threads.equals(1)):
            invoke(entry, block)
        with when(threads > 1):
            invoke(run_on_threads, entry, block, threads.cast("trunc", I32), Value(I32(0)))


@intrinsic(prefer_literal=True)
def _emit_named(_: Any, name: Any, block: Any) -> Any:
    def generate(context: Any, code: ir.IRBuilder, _: Any, arguments: Any) -> Any:
        token = builder.set(code)
        align_stack()
        _emitters[name.literal_value](Value(code.ptrtoint(arguments[1], I64)))
        builder.reset(token)
        return context.get_dummy_value()

    return numba.void(name, block), generate


class _Workspace(threading.local):
    """Memory that each Python thread keeps between calls: faulting in fresh pages costs as much as using them."""

    def __init__(self) -> None:
        self.buffers: dict[str, tuple[int, int, np.ndarray]] = {}


_workspace = _Workspace()


def reserve(purpose: str, size: int) -> int:
    """The address of `size` bytes, valid until the next call for the same purpose."""
    recorded = recording.current.get()
    buffers = _workspace.buffers if recorded is None else recorded.workspace
    held = buffers.get(purpose)
    if held is None or held[0] < size:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        held = buffers[purpose] = size, memory.ctypes.data + -memory.ctypes.data % CACHE_LINE, memory
        if recorded is not None:
            recorded.kept.append(memory)
    return held[1]


def address_of(data: bytes) -> int:
    """Valid while the caller holds `data`."""
    if (recorded := recording.current.get()) is not None:
        recorded.kept.append(data)
    return _contents(data)


_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyBytes_AsString", ctypes.pythonapi))
_pool = ThreadPoolExecutor()


def _pointer_to(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@ctypes.CFUNCTYPE(None, _Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
def _run_on_pool(entry: Any, block: int, threads: int, _flags: int) -> None:
    """For a build of PyTorch whose OpenMP runtime lacks GNU's interface."""
    list(_pool.map(entry, [block] * threads))


# PyTorch's OpenMP threads spin between its operations, so a second pool would fight them for the cores.
_run_on_threads = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", _run_on_pool)
_RUN_ON_THREADS = _pointer_to(_run_on_threads)
