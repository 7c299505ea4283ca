import os

# Test workers share the cores, and a thread that spins while it waits would starve the other worker.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["HF_HUB_OFFLINE"] = "1"  # importing peft makes bitsandbytes look for kernels on the hub

import pytest
import torch
from hypothesis import settings
from transformers import AutoModelForCausalLM

from tests.support import stock_model, write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.") if isinstance(val, torch.dtype) else None


@pytest.fixture(scope="session")
def fp8_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("fp8"))


@pytest.fixture(scope="session")
def bf16_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("bf16"), fp8=False)


@pytest.fixture
def model(fp8_folder):
    """FP8 weights, FP32 activations."""
    return AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32)


@pytest.fixture(scope="session")
def stock(fp8_folder):
    return stock_model(fp8_folder)
