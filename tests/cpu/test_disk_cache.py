"""Whatever state the disk cache is in, a kernel runs and is right."""

import errno
import os
import subprocess
import sys

import numba
import pytest
import torch

from modeling_deepseek_v3.ops import cpu, reference
from modeling_deepseek_v3.ops.cpu import launch
from tests.support import assert_close


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def came_from_disk():
    """Run a kernel as a new process would."""
    cpu.norm._normalize._compiled.clear()
    arguments = torch.linspace(-1, 2, 120).view(3, 40), torch.linspace(1, 2, 40), 1e-6
    assert_close(cpu.rms_norm(*arguments), reference.rms_norm(*arguments), 1e-6)
    return launch._loaded[-1].cache_hits == 1


def test_a_kernel_is_compiled_once():
    assert [came_from_disk() for _ in range(3)] == [False, True, True]


def test_no_folder_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", f"{os.devnull}/cache")  # not even by root
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    assert [came_from_disk() for _ in range(2)] == [False, False]


def with_other_constant(data):
    """Still a valid pickle of valid machine code: only the 1 of 1 / √x has become a 4."""
    one, four = (torch.tensor(value).numpy().tobytes() for value in (1.0, 4.0))
    assert one in data
    return data.replace(one, four)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.nbi", lambda data: data[: len(data) // 2]),
        ("*.nbc", lambda data: data[: len(data) // 2]),
        ("*.nb?", lambda data: bytes(len(data))),
        ("*.*", lambda data: b""),
        ("*.nbc", with_other_constant),
    ],
    ids=["short index", "short code", "zeros", "all empty", "changed code"],
)
def test_damaged_files_are_replaced(folder, pattern, damage):
    came_from_disk()
    for path in folder.glob(f"*/{pattern}"):
        path.write_bytes(damage(path.read_bytes()))
    assert [came_from_disk() for _ in range(2)] == [False, True]


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_the_disk_fills_up(monkeypatch, suffix):
    def replace(source, target, replace=os.replace):
        if target.endswith(suffix):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with monkeypatch.context() as full:
        full.setattr(os, "replace", replace)
        assert not came_from_disk()
    assert [came_from_disk() for _ in range(2)] == [False, True]


def test_processes_fill_one_folder_together(folder):
    program = """
import torch
from modeling_deepseek_v3.ops import cpu
for _ in range(20):
    cpu.norm._normalize._compiled.clear()
    assert cpu.rms_norm(torch.full((3, 40), 2.0), torch.ones(40), 0.0).eq(1).all()
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder)}
    processes = [subprocess.Popen([sys.executable, "-c", program], env=environment) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    came_from_disk()
    assert came_from_disk()
