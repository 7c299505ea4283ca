"""`make gpu-check`, rehearsed on CPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
from benchmarks import gpu_check
from benchmarks.gpu_checks import Card, Row, agreement


def test_the_rehearsal_passes_in_every_area():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--seconds", "3000"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split("|") for line in done.stdout.splitlines() if line.startswith("|")][2:]
    assert {row[1].strip() for row in rows} == set(gpu_check.areas())


def test_it_needs_nothing_that_a_bare_checkout_lacks():
    """Only installing puts the conversion commands into the package."""
    sources = [
        *Path(gpu_check.__file__).parent.glob("gpu_checks/*.py"),
        *Path(gpu_check.__file__).parent.glob("[ms]*.py"),
    ]
    assert sources and not any("modeling_deepseek_v3.conversion" in path.read_text() for path in sources)


def misses_then_is_wrong(card):
    yield Row("slow", "1", met=False)
    yield agreement("wrong", torch.tensor([1.0]), torch.tensor([2.0]), 0.1)


def dies(card):
    os._exit(1)


def hangs(card):
    time.sleep(600)


def passes(card):
    yield Row("fine", "1")


def test_it_carries_on_past_a_wrong_result_a_crash_and_a_hang(tmp_path, monkeypatch):
    fork, receive, calls = gpu_check.multiprocessing.get_context("fork"), gpu_check._receive, iter(range(99))
    monkeypatch.setattr(gpu_check.multiprocessing, "get_context", lambda _: fork)  # spares four imports of PyTorch
    monkeypatch.setattr(gpu_check, "_receive", lambda pipe, limit: receive(pipe, 0 if next(calls) == 3 else limit))
    results = gpu_check.run([misses_then_is_wrong, dies, hangs, passes], Card(torch.device("cpu"), tmp_path), 600)
    assert [(row.name, row.measured, verdict) for _, row, verdict in results] == [
        ("slow", "1", "missed"),
        ("misses_then_is_wrong", "AssertionError('wrong: relative error 0.5 exceeds 0.1')", "FAILED"),
        ("dies", "the process died", "FAILED"),
        ("hangs", "out of time", "FAILED"),
        ("fine", "1", "ok"),
    ]
