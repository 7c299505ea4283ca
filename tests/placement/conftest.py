from contextlib import nullcontext

import pytest
import torch

from modeling_deepseek_v3 import ops
from tests.simulated_gpus import SimulatedGpus


@pytest.fixture
def gpus(monkeypatch):
    """Three simulated GPUs of 10 GB. Kernels read pointers, so only the reference would notice a wrong device."""
    monkeypatch.setattr(ops, "backend", lambda x, dtype=None: ops.reference)
    monkeypatch.setattr(ops.autograd, "backend", lambda x, dtype=None: ops.reference, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**10, 10**10))
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the simulation holds for this thread only
    with SimulatedGpus() as simulation:
        yield simulation
