from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from modeling_deepseek_v3 import UnsupportedError
from modeling_deepseek_v3.training import losses
from tests.distributed.ranks import assert_trains_like, load, on_ranks, own_batch, whole_gradients
from tests.support import assert_close, token_ids, write_checkpoint

TARGETS = ["q_b_proj", "kv_b_proj", "gate_proj", "down_proj"]


@pytest.fixture(scope="module")
def tied_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tied"), fp8=False, tie_word_embeddings=True)


def with_lora(model, **fields):
    return get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": TARGETS, "init_lora_weights": False} | fields))


def send_all_tokens_to_the_first_two_experts(*models):
    for model in models:
        for layer in model.model.layers[1:]:
            layer.mlp.gate.e_score_correction_bias[:2] += 10


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2, 4)
def test_losses_and_gradients_equal_those_of_one_process(bf16_folder, mode):
    assert_trains_like(load(bf16_folder, mode), load(bf16_folder))


@on_ranks(2)
def test_expert_parallelism_refuses_second_derivatives(bf16_folder):
    model = load(bf16_folder, "experts")
    x = torch.randn(1, 5, model.config.hidden_size, requires_grad=True)
    output = model(inputs_embeds=x).logits.sum()
    with pytest.raises(UnsupportedError, match="second derivatives"):
        torch.autograd.grad(output, x, create_graph=True)


@on_ranks(4)
def test_two_copies_of_the_experts(bf16_folder):
    assert_trains_like(load(bf16_folder, "replicas"), load(bf16_folder))


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2)
def test_what_is_not_fp8_trains_around_fp8(fp8_folder, mode):
    assert_trains_like(load(fp8_folder, mode), load(fp8_folder))


@on_ranks(2)
def test_autocast_with_an_fp32_model(bf16_folder):
    model, whole = (load(bf16_folder, how, num_hidden_layers=2).train() for how in ("experts", None))
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (one(token_ids(2, 6), labels=token_ids(2, 6)).loss for one in (model, whole))
    (actual + expected).backward()
    assert_close(actual, expected, 1e-2)
    for name, gradient in whole_gradients(model).items():
        if whole.get_parameter(name).grad.any():
            assert_close(gradient, whole.get_parameter(name).grad, 5e-2)


@on_ranks(2)
def test_tied_embeddings(tied_folder):
    assert_trains_like(*(load(tied_folder, how) for how in ("experts", None)))


@pytest.mark.parametrize("reentrant", [None, False, True])
@on_ranks(2)
def test_a_rank_that_receives_no_token(bf16_folder, reentrant):
    model, whole = load(bf16_folder, "experts"), load(bf16_folder)
    send_all_tokens_to_the_first_two_experts(model, whole)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_like(model, whole)


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2)
def test_the_balance_and_mtp_losses_with_the_head_in_slices(bf16_folder, mode):
    model, whole = load(bf16_folder, mode), load(bf16_folder)
    model.load_mtp(), whole.load_mtp()
    with mock.patch.object(losses, "_LOGITS_AT_ONCE", 3 * 211):  # so the ranks have different numbers of slices
        assert_trains_like(model, whole, balance_loss_weight=0.1, mtp_loss_weight=0.3, skip_logits=True)


@on_ranks(2)
def test_a_new_mtp_layer_is_the_same_on_all_ranks(bf16_folder, tmp_path):
    model = load(bf16_folder, "experts")
    model.add_mtp()
    model.save_pretrained(tmp_path)
    whole = load(tmp_path)
    assert len(whole.load_mtp()) == 2
    assert_trains_like(model, whole, mtp_loss_weight=0.3)


@pytest.mark.parametrize(("mode", "fp8"), [("experts", True), ("experts", False), ("fsdp", True)])
@on_ranks(2, 4)
def test_lora_trains_saves_and_loads_as_in_one_process(fp8_folder, bf16_folder, tmp_path, mode, fp8):
    folder = fp8_folder if fp8 else bf16_folder
    model = with_lora(load(folder, mode))
    model.save_pretrained(tmp_path)
    whole = PeftModel.from_pretrained(load(folder), tmp_path, is_trainable=True)
    assert_trains_like(model, whole)

    again = PeftModel.from_pretrained(load(folder, mode), tmp_path)
    arguments = {"input_ids": own_batch(), "max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(torch.stack(one.eval().generate(**arguments).logits) for one in (again, whole)))


@on_ranks(2)
def test_lora_only_on_experts_of_which_one_rank_gets_no_token(fp8_folder, tmp_path):
    model, whole = load(fp8_folder, "experts"), load(fp8_folder)
    send_all_tokens_to_the_first_two_experts(model, whole)
    model = with_lora(model, target_modules=r".*\.experts\.\d+\.up_proj")
    model.save_pretrained(tmp_path)
    assert_trains_like(model, PeftModel.from_pretrained(whole, tmp_path, is_trainable=True))


@on_ranks(2)
def test_lora_on_the_embedding_and_modules_to_save(fp8_folder, tmp_path):
    model = with_lora(load(fp8_folder, "experts"), target_modules=["embed_tokens"], modules_to_save=["lm_head", "gate"])
    model.save_pretrained(tmp_path)
    assert_trains_like(model, PeftModel.from_pretrained(load(fp8_folder), tmp_path, is_trainable=True))


@on_ranks(2)
def test_uneven_adapters_and_merging_are_refused(fp8_folder):
    with pytest.raises(UnsupportedError, match="as many experts on every rank"):
        with_lora(load(fp8_folder, "experts"), target_modules=["o_proj", "experts.0.up_proj"])
    with pytest.raises(UnsupportedError, match="modules_to_save"):
        with_lora(load(fp8_folder, "fsdp"), modules_to_save=["lm_head"])
    with pytest.raises(UnsupportedError, match="cannot be merged"):
        with_lora(load(fp8_folder, "experts")).merge_and_unload()


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
@on_ranks(2)
def test_pytorchs_own_wrappers_with_idle_experts(bf16_folder, wrapper):
    model, whole = load(bf16_folder), load(bf16_folder)
    for expert in model.model.layers[1].mlp.experts:
        expert.register_forward_hook(lambda *_: None)  # so that no kernel stands in for it
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        for unit in (*model.model.layers, model):
            wrapped = fully_shard(unit)
    for _ in range(2):  # DDP notices a missing gradient in the next step
        model.zero_grad(), whole.zero_grad()
        assert_trains_like(model, whole, wrapped)
