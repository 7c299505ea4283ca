"""Runs a test on every rank of a group of real processes, over gloo on loopback. Tests share the processes."""

import atexit
import gc
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
from functools import cache, wraps
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, DistributedConfig

from tests.support import assert_close, token_ids

# Importing takes seconds, so one server does it and forks the ranks.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "modeling_deepseek_v3", "peft", "transformers.trainer"])
_PATIENCE_SECONDS = 900
_groups = {}


def join_group(rank, size, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)


def _work(rank, size, folder, connection):
    join_group(rank, size, folder)
    dist.init_device_mesh = cache(dist.init_device_mesh)  # or each load would leave a dozen more threads behind
    gc.freeze()  # Trainer collects garbage, which would visit all that was imported
    while True:
        module, name, arguments = connection.recv()
        try:
            torch.manual_seed(rank)
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank} of {size}:\n{traceback.format_exc()}")


class _Group:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = PROCESSES.Pipe()
            self.connections.append(ours)
            self.processes.append(PROCESSES.Process(target=_work, args=(rank, size, self.folder.name, theirs)))
            self.processes[-1].start()
        atexit.register(self.close)

    def run(self, *job):
        """The first failure, if there is one."""
        pending = list(self.connections)
        for connection in pending:
            connection.send(job)
        while pending:
            if not (ready := wait(pending, _PATIENCE_SECONDS)):
                return "the ranks hang"
            pending.remove(ready[0])
            try:
                if failure := ready[0].recv():
                    return failure
            except EOFError:
                return "a rank died"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
        self.folder.cleanup()


def on_ranks(*sizes):
    """The test's arguments are pickled, so its fixtures must be paths or plain values."""

    def decorate(test):
        @wraps(test)
        def run(ranks, **arguments):
            if ranks not in _groups:
                _groups[ranks] = _Group(ranks)
            if failure := _groups[ranks].run(test.__module__, test.__name__, arguments):
                _groups.pop(ranks).close()
                pytest.fail(failure, pytrace=False)

        names = ["ranks", *inspect.signature(test).parameters]
        run.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        return pytest.mark.parametrize("ranks", sizes)(run)

    return decorate


def load(folder, mode=None, auto_class=AutoModelForCausalLM, **kwargs):
    """The FP32 model in one of the distributed modes, or whole."""
    size = dist.get_world_size()
    sizes = {
        "experts": {"fsdp_size": size, "ep_size": size},
        "fsdp": {"fsdp_size": size},
        "replicas": {"fsdp_size": size // 2, "ep_size": size // 2, "dp_replicate_size": 2},
        "pipeline": {"pp_size": size},
    }
    if mode:
        kwargs["distributed_config"] = DistributedConfig(**sizes[mode])
    return auto_class.from_pretrained(folder, **{"dtype": torch.float32} | kwargs)


def batch_of(rank):
    """Each rank has another shape."""
    return token_ids(1 + rank % 2, 5 + 2 * rank, seed=rank)


def own_batch():
    return batch_of(dist.get_rank())


def whole_gradients(model):
    """The gradient of each trained parameter that this rank knows, as an ordinary tensor."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, gradient in gradients.items():
        if hasattr(gradient, "to_local"):
            gradients[name] = gradient.full_tensor() if gradient.shape == shapes[name] else gradient.to_local()
    return gradients


def assert_gradients_match(gradients, whole_model):
    assert gradients
    for name, gradient in gradients.items():
        expected = whole_model.get_parameter(name).grad
        if expected is None or not expected.any():
            assert not gradient.any(), name
        else:
            assert_close(gradient, expected)


def assert_trains_like(model, whole_model, wrapper=None, **arguments):
    """One step's losses and gradients equal those of one process that takes the mean over all ranks' batches."""
    size = dist.get_world_size()
    losses = [whole_model.train()(batch_of(rank), labels=batch_of(rank), **arguments).loss for rank in range(size)]
    (sum(losses) / size).backward()
    loss = (wrapper or model).train()(own_batch(), labels=own_batch(), **arguments).loss
    loss.backward()
    assert_close(loss, losses[dist.get_rank()])
    assert_gradients_match(whole_gradients(model), whole_model)
