"""Threads and other instruction sets."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from modeling_deepseek_v3.formats import BlockFp8
from modeling_deepseek_v3.ops import Weight, cpu, reference
from modeling_deepseek_v3.ops.cpu import launch
from modeling_deepseek_v3.ops.recording import record
from tests.support import assert_close, token_ids


@pytest.fixture
def operands():
    torch.manual_seed(0)
    return torch.randn(40, 512), reference.quantize(torch.randn(700, 512), BlockFp8())


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [2, 5])
def test_kernels_follow_the_thread_count_and_keep_their_bits(operands, threads, set_threads, monkeypatch):
    asked, run = [], launch._run_on_threads
    monkeypatch.setattr(launch, "_run_on_threads", lambda *arguments: (asked.append(arguments[2]), run(*arguments)))
    set_threads(1)
    alone = cpu.linear(*operands)
    assert not asked
    set_threads(threads)
    assert torch.equal(cpu.linear(*operands), alone)
    assert set(asked) == {threads}


@pytest.mark.parametrize("rows", [576, 800, 1536, 7168])
def test_a_wide_projection_splits_evenly_over_64_threads(rows, set_threads, monkeypatch):
    tasks, multiply = [], cpu.product._multiply
    monkeypatch.setattr(cpu.product, "_multiply", lambda *a, **k: (tasks.append(a[0]), multiply(*a, **k)))
    x, weight = torch.randn(1, 7168), Weight(torch.randn(rows, 7168))
    set_threads(64)
    assert_close(cpu.linear(x, weight), x @ weight.data.T, 5e-6)
    assert -tasks[0] % 64 <= 1  # threads that idle in the last round


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of PyTorch may have another OpenMP runtime")
def test_kernels_run_on_the_threads_of_pytorch():
    assert launch._run_on_threads is not launch._run_on_pool


def test_kernels_run_without_openmp(operands, set_threads, monkeypatch):
    monkeypatch.setattr(launch, "_run_on_threads", launch._run_on_pool)
    monkeypatch.setattr(launch, "_RUN_ON_THREADS", launch._pointer_to(launch._run_on_pool))
    set_threads(3)
    output, replay = record(lambda: cpu.linear(*operands))
    operands[0].normal_()
    replay()
    assert_close(output, reference.linear(*operands), 5e-6)


def test_a_matrix_unit_gets_large_products(operands, monkeypatch):
    x, weight = operands[0].repeat(2, 1).bfloat16(), operands[1]
    monkeypatch.setattr(cpu.target, "HAS_MATRIX_UNIT", True)
    monkeypatch.setattr(cpu.projections, "multiply", None)
    assert torch.equal(cpu.linear(x, weight), reference.linear(x, weight))


def test_two_python_threads_share_a_model(model):
    def generate(seed):
        return model.generate(token_ids(1 + seed % 2, 5 + 9 * seed, seed), max_new_tokens=20)

    expected = [generate(seed) for seed in range(6)]
    with ThreadPoolExecutor(2) as pool:
        for actual, alone in zip(pool.map(generate, range(6)), expected, strict=True):
            assert torch.equal(actual, alone)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are subsets of a modern x86")
@pytest.mark.parametrize("features", ["+avx2,+fma,+f16c", "+avx,+fma,+f16c"], ids=["8 lanes", "4 lanes, as NEON"])
def test_narrower_vectors(features):
    chosen = "(bfloat16-float8 and not bits) or (expanded_attention and 32) or test_route or (bit_exact and bfloat16)"
    chosen += " or ((every_code or nan_code_in_a_product) and bfloat16)"
    chosen += " or (test_formats and (Q4_K or nvfp4-modelopt) and (dequantize or (test_linear and bfloat16-2)))"
    chosen += " or (absorbed_attention and float32 and not 6) or (rounded_product and (Q8_0 or Q6_K or IQ4_NL))"
    files = ("test_kernels.py", "test_nan.py", "test_formats.py", "test_rounding.py")
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-x",
            *(os.path.join(os.path.dirname(__file__), name) for name in files),
            "-k",
            chosen,
        ],
        env=os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:]
