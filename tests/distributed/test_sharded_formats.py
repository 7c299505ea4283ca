"""Low-bit formats on several ranks."""

import pytest
import torch

from tests.distributed.ranks import load, on_ranks, own_batch
from tests.formats.checkpoints import ENTRIES, write_pair
from tests.support import assert_close, assert_same_bits, read_tensors


@pytest.fixture(scope="module", params=["kimi", "int4-reordered", "modelopt", "gptq"])
def pair(request, tmp_path_factory):
    folder, entry = tmp_path_factory.mktemp(request.param), ENTRIES[request.param]
    if request.param != "modelopt":
        return write_pair(folder, entry)
    scale = {"model.layers.1.self_attn.k_proj.k_scale": torch.tensor(0.5)}
    return write_pair(folder, entry | {"ignore": entry["ignore"][1:]}, lambda x: x.update(scale), also=["lm_head"])


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2)
@torch.no_grad()
def test_logits_are_those_of_one_process_and_saving_loses_no_bit(pair, tmp_path, mode):
    assert_close(load(pair[0], mode)(own_batch()).logits, load(pair[1])(own_batch()).logits)
    load(pair[0], mode, dtype=torch.bfloat16).save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(pair[0]))
