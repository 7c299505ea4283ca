from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModel, AutoModelForSequenceClassification, FineGrainedFP8Config, pipeline

from modeling_deepseek_v3 import UnsupportedError
from modeling_deepseek_v3.loading.precision import Precision
from tests.distributed.ranks import PROCESSES, join_group, load, on_ranks, own_batch
from tests.support import TINY, assert_close, token_ids, write_checkpoint


def expert_bytes(model):
    tensors = model.state_dict().items()
    return sum(tensor.nbytes for name, tensor in tensors if ".experts." in name)


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2, 4)
@torch.no_grad()
def test_logits_equal_those_of_one_process(fp8_folder, bf16_folder, mode):
    for folder in (fp8_folder, bf16_folder):
        actual, expected = (load(folder, how)(own_batch(), output_hidden_states=True) for how in (mode, None))
        assert_close(actual.logits, expected.logits)
        assert_close(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states))


@on_ranks(2)
@torch.no_grad()
def test_bf16_logits_differ_only_by_rounding(fp8_folder):
    # With one mixture, rounding cannot change a later choice of experts.
    models = (load(fp8_folder, how, dtype=torch.bfloat16, num_hidden_layers=2) for how in ("experts", None))
    actual, expected = (model(own_batch()).logits for model in models)
    assert actual.dtype == torch.bfloat16
    assert_close(actual, expected, 2e-2)


@on_ranks(2)
@torch.no_grad()
def test_the_other_model_classes(bf16_folder):
    actual, expected = (load(bf16_folder, how, AutoModel)(own_batch()).last_hidden_state for how in ("experts", None))
    assert_close(actual, expected)
    scores = load(bf16_folder, "experts", AutoModelForSequenceClassification)(token_ids(2, 5)).logits
    first_ranks = scores.clone()
    dist.broadcast(first_ranks, 0)
    assert_close(scores, first_ranks)  # although each rank has another seed to draw the new head with


@on_ranks(2, 4)
def test_a_rank_holds_one_run_of_the_experts_as_fp8(fp8_folder):
    model, size = load(fp8_folder, "experts"), dist.get_world_size()
    assert expert_bytes(model) * size == expert_bytes(load(fp8_folder))
    held = dict(model.model.layers[1].mlp.experts.named_children())
    assert list(map(int, held)) == torch.arange(8).chunk(size)[dist.get_rank()].tolist()
    assert {expert.up_proj.weight.dtype for expert in held.values()} == {torch.float8_e4m3fn}


@on_ranks(2)
def test_a_dequantizing_load_reads_only_the_ranks_own_experts(fp8_folder):
    with mock.patch.object(Precision, "read", autospec=True, side_effect=Precision.read) as read:
        load(fp8_folder, "experts", quantization_config=FineGrainedFP8Config(dequantize=True))
    paths = [call.args[1].split(".") for call in read.call_args_list]
    assert {int(path[5]) // 4 for path in paths if "experts" in path} == {dist.get_rank()}


@on_ranks(2, 4)
@torch.no_grad()
def test_bytes_sent_follow_the_documented_formula(fp8_folder):
    model = load(fp8_folder, "experts", dtype=torch.bfloat16, num_experts_per_tok=4, num_hidden_layers=2)
    rank, size, chosen = dist.get_rank(), dist.get_world_size(), []
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
        model(token_ids(1, 50, seed=rank))

    destinations = [{expert * size // 8 for expert in token} for token in chosen[0].tolist()]
    assert max(map(len, destinations)) == TINY["topk_group"]
    trips = sum(len(ranks - {rank}) for ranks in destinations)
    header, out, back = (call.args for call in all_to_all.call_args_list)
    assert header[1].nbytes == 24 * size
    assert out[1].nbytes - out[3][rank] * out[1].shape[1] == trips * (2 * 160 + 8 * 4)
    assert back[0].nbytes - back[2][rank] * back[0].shape[1] == trips * 2 * 160


@on_ranks(2)
@torch.no_grad()
def test_the_shared_expert_runs_while_tokens_travel(fp8_folder):
    model, events = load(fp8_folder, "experts", num_hidden_layers=2), []
    all_to_all = dist.all_to_all_single

    def start(*args, async_op=False, **kwargs):
        work = all_to_all(*args, async_op=async_op, **kwargs)
        events.extend(["start"] * async_op)
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    model.model.layers[1].mlp.shared_experts.register_forward_hook(lambda *_: events.append("shared"))
    with mock.patch.object(dist, "all_to_all_single", start):
        model(own_batch())
    assert events == ["start", "shared", "wait", "start", "wait"]


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2, 4)
def test_generate_when_ranks_finish_at_different_times(fp8_folder, bf16_folder, mode):
    for folder in (fp8_folder, bf16_folder):
        actual, expected = (
            load(folder, how).generate(own_batch(), max_new_tokens=5 - dist.get_rank()) for how in (mode, None)
        )
        assert torch.equal(actual, expected)


@on_ranks(4)
def test_each_rank_decodes_in_its_own_way(bf16_folder):
    ways = [
        {"num_beams": 2},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 2},
        {"use_mtp": True},
    ]
    prompt, way = own_batch()[:1], ways[dist.get_rank()]
    actual, expected = (load(bf16_folder, how).generate(prompt, max_new_tokens=6, **way) for how in ("experts", None))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("mode", ["experts", "fsdp"])
@on_ranks(2)
def test_drafting_with_mtp(bf16_folder, mode):
    prompt, length = own_batch()[:1], 7 - 3 * dist.get_rank()
    model, expected = load(bf16_folder, mode), load(bf16_folder).generate(prompt, max_new_tokens=length)
    for drafts in ({}, {"num_mtp_drafts": 2}):
        assert torch.equal(model.generate(prompt, max_new_tokens=length, use_mtp=True, **drafts), expected)


@on_ranks(2)
def test_a_rank_with_no_input_serves_the_others(bf16_folder):
    model = load(bf16_folder, "experts")
    with model.independent_ranks():
        outputs = [model(own_batch()).logits for _ in range(2 * dist.get_rank())]
    for logits in outputs:
        assert_close(logits, load(bf16_folder)(own_batch()).logits)
    assert all(hasattr(parameter, "placements") for parameter in model.parameters())  # sharded again


@on_ranks(2)
def test_ranks_out_of_step_are_refused_when_gradients_are_on(fp8_folder):
    trunk = load(fp8_folder, "experts").model
    del trunk.layers[1 + dist.get_rank()]
    with pytest.raises(UnsupportedError, match="same forward passes"):
        trunk(own_batch())


@pytest.fixture(scope="module")
def six_experts(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("six"), n_routed_experts=6, n_group=2)


@on_ranks(4)
def test_modes_that_depend_on_the_model_are_refused(fp8_folder, six_experts):
    with pytest.raises(UnsupportedError, match="must divide the 6 routed experts"):
        load(six_experts, "experts")
    with pytest.raises(UnsupportedError, match="needs 8 layers"):
        load(fp8_folder, "pipeline")
    with pytest.raises(UnsupportedError, match="needs expert parallelism"):
        load(fp8_folder, "fsdp").independent_ranks().__enter__()
    model = load(fp8_folder, "experts")
    for name, call in {
        "assistant_model": lambda: model.generate(own_batch(), assistant_model=model),
        "load_adapter": lambda: model.load_adapter(fp8_folder),
        "resize_token_embeddings": lambda: model.resize_token_embeddings(300),
        "distributed_checkpoint": lambda: model.save_pretrained(fp8_folder, distributed_checkpoint=True),
        "pipeline_stages": lambda: model.pipeline_stages(1, 4),
    }.items():
        with pytest.raises(UnsupportedError, match=name):
            call()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("tp_size", {"distributed_config": {"tp_size": 2}}),
        ("tp_size", {"tp_size": 2}),
        ("ep_size must equal", {"distributed_config": {"fsdp_size": 4, "ep_size": 2}}),
        ("ep_implementation", {"distributed_config": {"fsdp_size": 2, "ep_implementation": "all_reduce"}}),
        ("fsdp_cpu_offload", {"distributed_config": {"fsdp_size": 2, "fsdp_cpu_offload": True}}),
        ("device_map", {"distributed_config": {"fsdp_size": 2}, "device_map": "auto"}),
    ],
)
def test_unsupported_modes_are_refused_by_name(fp8_folder, name, arguments):
    with pytest.raises(UnsupportedError, match=name):
        pipeline("text-generation", fp8_folder, model_kwargs=arguments)


def generate_unless_rank_1(rank, folder, checkpoint, connection):
    join_group(rank, 2, folder)
    model = load(checkpoint, "experts")

    def fail_at_the_third_token(ids, scores):
        if rank == 1 and ids.shape[1] == 7:
            raise ZeroDivisionError
        return scores

    try:
        model.generate(token_ids(1, 5), max_new_tokens=9, logits_processor=[fail_at_the_third_token])
    except Exception as error:
        connection.send(type(error).__name__)


def test_a_failing_rank_ends_the_others_with_an_error(fp8_folder, tmp_path):
    pipes = [PROCESSES.Pipe() for _ in range(2)]
    for rank, (_, theirs) in enumerate(pipes):
        PROCESSES.Process(target=generate_unless_rank_1, args=(rank, tmp_path, fp8_folder, theirs), daemon=True).start()
    # Well within gloo's own timeout of 30 minutes.
    assert [ours.poll(600) and ours.recv() for ours, _ in pipes] == ["RuntimeError", "ZeroDivisionError"]
