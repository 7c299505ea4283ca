import gc

import pytest
import torch
from transformers import StaticCache

from modeling_deepseek_v3.ops.recording import on_host, record
from tests.support import token_ids


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_follows_its_inputs(mode):
    with mode():
        x, counter = torch.ones(2, 3), torch.zeros(())
        output, replay = record(lambda: (x.T.reshape(-1).double() * counter.add_(1)).sort().values[torch.arange(2)])
        x.copy_(torch.arange(6, 0, -1).view(2, 3))
        replay()
    assert output.tolist() == [2, 4]


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.item, bool, float, torch.nonzero, lambda x: x[x > 0]]
)
def test_a_step_that_reads_a_value_runs_but_has_no_replay(read):
    x = torch.ones(1)
    assert record(lambda: (read(x), 7)[1]) == (7, None)


def test_host_work_is_repeated_in_its_place():
    x, seen = torch.ones(1), []
    _, replay = record(lambda: on_host(lambda doubled: seen.append(doubled.item()), x * 2))
    x += 1
    replay()
    assert seen == [2, 4]


@torch.no_grad()
def test_a_replayed_decode_step_gives_the_same_bits(model):
    ids, (cache, plain_cache) = token_ids(2, 12), (StaticCache(model.config, 600) for _ in range(2))
    for each in (cache, plain_cache):
        model(ids[:, :4], cache=each)
    token = ids[:, 4:5].clone()
    logits, replay = record(lambda: model(token, cache=cache).logits)
    gc.collect()
    for position in range(4, 11):
        assert torch.equal(logits, model(ids[:, position, None], cache=plain_cache).logits)
        token.copy_(ids[:, position + 1, None])
        replay()
