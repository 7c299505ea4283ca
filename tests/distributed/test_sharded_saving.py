import json
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import HfApi

from modeling_deepseek_v3 import CheckpointError
from modeling_deepseek_v3.distributed import saving
from tests.distributed.ranks import load, on_ranks, own_batch
from tests.support import assert_close, assert_same_bits, read_tensors, write_checkpoint


@pytest.fixture(scope="module")
def deep_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.mark.parametrize("mode", ["experts", "fsdp", "pipeline"])
@on_ranks(2)
def test_saving_gives_the_published_tensors_one_at_a_time(deep_folder, tmp_path, mode):
    model, held = load(deep_folder, mode, dtype=torch.bfloat16), []
    collect = saving.Collector.collect

    def watch(collector, names):
        tensors = collect(collector, names)
        held.append(sum(tensor.nbytes for tensor in tensors.values()))
        return tensors

    with mock.patch.object(saving.Collector, "collect", watch):
        model.save_pretrained(tmp_path, max_shard_size=500_000)
    largest = max(tensor.nbytes for tensor in read_tensors(deep_folder).values())
    assert max(held) == (0 if dist.get_rank() else largest)
    assert_same_bits(read_tensors(tmp_path), read_tensors(deep_folder))

    if dist.get_rank() == 0:
        load(deep_folder, dtype=torch.bfloat16).save_pretrained(tmp_path / "alone")
        for name in ("config.json", "generation_config.json"):
            assert json.loads((tmp_path / name).read_text()) == json.loads((tmp_path / "alone" / name).read_text())


@on_ranks(4)
def test_saving_over_the_source_with_mtp_in_use(fp8_folder, tmp_path):
    if dist.get_rank() == 0:
        shutil.copytree(fp8_folder, tmp_path, dirs_exist_ok=True)
    dist.barrier()
    model = load(tmp_path, "replicas", dtype=torch.bfloat16)
    model.load_mtp()
    model.save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(fp8_folder))


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2)
@torch.no_grad()
def test_load_state_dict_takes_ordinary_tensors(bf16_folder, mode):
    model, whole = load(bf16_folder, mode), load(bf16_folder)
    for parameter in whole.parameters():
        parameter.copy_(parameter.flip(0))
    assert not model.load_state_dict(whole.state_dict(), strict=False).missing_keys
    assert_close(model(own_batch()).logits, whole(own_batch()).logits)


@pytest.fixture(scope="module")
def tied_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2)
def test_a_tied_head_is_not_saved(tied_folder, tmp_path, mode):
    load(tied_folder, mode, dtype=torch.bfloat16).save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(tied_folder))


@on_ranks(2)
def test_a_refusal_on_rank_0_is_raised_on_every_rank_and_a_retry_works(fp8_folder, tmp_path):
    model = load(fp8_folder, "experts", dtype=torch.bfloat16)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="holds an adapter"):
        model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "elsewhere")
    assert_same_bits(read_tensors(tmp_path / "elsewhere"), read_tensors(fp8_folder))


@on_ranks(2)
def test_only_rank_0_uploads_and_its_failure_leaves_no_rank_waiting(fp8_folder, tmp_path):
    model, is_first = load(fp8_folder, "experts", dtype=torch.bfloat16), dist.get_rank() == 0
    with mock.patch.object(HfApi, "create_repo", side_effect=ConnectionError) as create:
        with pytest.raises(ConnectionError) if is_first else nullcontext():
            model.save_pretrained(tmp_path, push_to_hub=True)
        assert create.call_count == is_first
    assert_same_bits(read_tensors(tmp_path), read_tensors(fp8_folder))
