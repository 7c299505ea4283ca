"""GGUF files on several ranks."""

import pytest
import torch

from tests.distributed.ranks import load, on_ranks, own_batch
from tests.gguf_files.writing import write_gguf
from tests.support import assert_close, assert_same_bits, read_tensors


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    name, published = write_gguf(folder, tied=request.param)
    return folder, name, {name: tensor.numpy() for name, tensor in published.items()}


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2)
@torch.no_grad()
def test_results_are_those_of_one_process_and_saving_dequantizes(written, tmp_path, mode):
    folder, name, published = written
    model, whole = (load(folder, how, gguf_file=name) for how in (mode, None))
    for one in (model, whole):
        one.load_mtp()
    actual, expected = (one(own_batch(), labels=own_batch(), mtp_loss_weight=1.0) for one in (model, whole))
    assert_close(actual.logits, expected.logits)
    assert_close(actual.mtp_loss, expected.mtp_loss)
    model.save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), {name: torch.tensor(x).contiguous() for name, x in published.items()})
