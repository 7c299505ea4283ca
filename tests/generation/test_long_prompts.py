"""Memory is linear in the length: no score matrix, no full mask, and no copy of the cache to append to it."""

import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, DynamicCache

from tests.support import token_ids, write_checkpoint

LENGTH = 4096
# So narrow that a byte for each query and key would outweigh all the rest. The second layer has experts.
NARROW = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2}
NARROW |= {"num_attention_heads": 1, "q_lora_rank": 16, "kv_lora_rank": 64, "qk_nope_head_dim": 16, "v_head_dim": 32}


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by new tensors, and by NumPy, which gives the CPU kernels their scratch memory."""

    def __init__(self):
        super().__init__()
        self.peak, self.live = 0, weakref.WeakSet()

    def __enter__(self):
        tracemalloc.start()
        return super().__enter__()

    def __exit__(self, *exception):
        self.peak += tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        old, new = (
            {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}
            for tree in ((args, kwargs), result)
        )
        self.live |= new - old
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("narrow"), **NARROW)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def cached(model, tokens):
    return model(tokens, cache=DynamicCache(), logits_to_keep=1).cache


def peak_in_generate(model, length, case):
    tokens = token_ids(1, length)
    make_arguments = {
        "plain": dict,
        "padded": lambda: {"attention_mask": (torch.arange(length)[None] >= 5).long()},
        "after a cached prompt": lambda: {"cache": cached(model, tokens[:, : length // 2])},
        "static": lambda: {"cache_implementation": "static", "attention_mask": (tokens != tokens[0, 0]).long()},
        "drafted": lambda: {"use_mtp": True, "num_mtp_drafts": 1},
    }[case]
    model.generate(tokens, max_new_tokens=3, **make_arguments())  # or compiling the kernels would count
    arguments = make_arguments()

    def measure():
        with PeakMemory() as memory:
            model.generate(tokens, max_new_tokens=3, **arguments)
        return memory.peak

    with ThreadPoolExecutor(1) as new_thread:  # which has kept no scratch memory from earlier calls
        return new_thread.submit(measure).result()


@pytest.mark.parametrize("case", ["plain", "padded", "after a cached prompt", "static", "drafted"])
def test_prefill_memory_is_linear(narrow, case):
    half, whole = (peak_in_generate(narrow, length, case) for length in (LENGTH // 2, LENGTH))
    assert whole < 2.1 * half


def test_appending_does_not_copy_the_cache(narrow):
    tokens = token_ids(1, 301)
    cache = cached(narrow, tokens[:, :-1])
    layer = cache.layers[0]
    addresses = layer.keys.data_ptr(), layer.values.data_ptr()
    narrow.generate(tokens, cache=cache, max_new_tokens=10, use_mtp=True, num_mtp_drafts=2)
    assert cache.get_seq_length() == 310
    assert (layer.keys.data_ptr(), layer.values.data_ptr()) == addresses
