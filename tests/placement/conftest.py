import pytest
import torch

from modeling_deepseek_v3 import ops
from tests.simulated_gpus import SimulatedGpus


@pytest.fixture
def gpus(monkeypatch):
    """Three simulated GPUs of 1 GB. Kernels read pointers, so only the reference would notice a wrong device."""
    monkeypatch.setattr(ops, "backend", lambda x: ops.reference)
    monkeypatch.setattr(ops.autograd, "backend", lambda x: ops.reference, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**9, 10**9))
    with SimulatedGpus() as simulation:
        yield simulation
