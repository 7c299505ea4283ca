"""The replayed decode step. A CPU recording stands in for a CUDA graph: it too repeats work on fixed tensors."""

import copy
import gc
import pickle
import threading
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import peft
import pytest
import torch
from torch.nn import Embedding, Parameter
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache, StaticCache

from modeling_deepseek_v3.generation import captured, graphs, watch, workspace
from modeling_deepseek_v3.ops import recording
from tests.support import assert_close, relative_error, token_ids, write_checkpoint


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Capture at once, as on a GPU, and count captures and replays."""
    counter, record = Counter(), graphs.CAPTURES["cpu"]

    def capture(step, device):
        step()  # a GPU warms up
        outputs, replay = record(step, device)
        assert replay is not None, "the step read a value on the host"
        counter["captures"] += 1
        return outputs, lambda: (counter.update(["replays"]), replay())

    monkeypatch.setitem(captured.PLAIN_STEPS, "cpu", 0)
    monkeypatch.setitem(graphs.CAPTURES, "cpu", capture)
    return counter


def generate(model, prompt, tokens=5, **options):
    torch.manual_seed(0)
    options = {"attention_mask": torch.ones_like(prompt), "output_logits": True} | options
    return model.generate(input_ids=prompt, max_new_tokens=tokens, return_dict_in_generate=True, **options)


def assert_as_uncaptured(model, prompt, tokens=5, **options):
    actual, expected = (generate(model, prompt, tokens, disable_compile=off, **options) for off in (False, True))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), 1e-5)
    return actual, expected


def left_padding(prompt):
    return (torch.arange(prompt.shape[1]) >= 2 * torch.arange(len(prompt))[:, None]).long()


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"cache_implementation": "static"}, {"prefill_chunk_size": 9}],
    ids=lambda options: next(iter(options), "greedy"),
)
@pytest.mark.parametrize("is_padded", [False, True])
def test_generate_replays_its_step(model, counts, options, is_padded):
    prompt = token_ids(3, 18)
    padding = {"attention_mask": left_padding(prompt)} if is_padded else {}
    actual, expected = assert_as_uncaptured(model, prompt, **options, **padding)
    assert counts == {"captures": 1, "replays": 3}
    assert actual.cache.get_seq_length() == 22
    assert_close(actual.cache.layers[2].keys[:, :, 4:22], expected.cache.layers[2].keys[:, :, 4:22], 1e-5)


def test_a_recording_waits_for_a_few_plain_steps(model, counts, monkeypatch):
    monkeypatch.setitem(captured.PLAIN_STEPS, "cpu", 2)
    assert_as_uncaptured(model, token_ids(1, 4), tokens=6)
    assert counts == {"captures": 1, "replays": 2}


def test_a_step_that_cannot_be_repeated_is_tried_once(model, monkeypatch):
    tries = []
    monkeypatch.setitem(graphs.CAPTURES, "cpu", lambda step, _: (step(), tries.append(1)))
    assert_as_uncaptured(model, token_ids(1, 4))
    assert tries == [1]


def test_the_context_outgrows_its_buffers(model, counts, monkeypatch):
    monkeypatch.setattr(workspace, "_LEAST_TOKENS", 0)
    monkeypatch.setattr(workspace, "capacity_for", lambda length: length + 3)
    prompt = token_ids(2, 6)
    assert_as_uncaptured(model, prompt, tokens=12, attention_mask=left_padding(prompt))
    assert counts == {"captures": 3, "replays": 8}


def test_a_later_call_reuses_the_graph_until_the_batch_changes(model, counts):
    for batch, length, captures in [(2, 30, 1), (2, 5, 1), (3, 5, 2), (3, 9, 2)]:
        prompt = token_ids(batch, length, seed=length)
        assert_as_uncaptured(model, prompt, attention_mask=left_padding(prompt))
        assert counts["captures"] == captures


def test_keys_that_a_user_still_holds_are_never_overwritten(model):
    keys = generate(model, token_ids(1, 6)).cache.layers[1].keys[0]
    before = keys.clone()
    assert_as_uncaptured(model, token_ids(1, 6, seed=1))
    assert torch.equal(keys, before)


@pytest.mark.parametrize("make", [DynamicCache, lambda config: StaticCache(config, 40)], ids=["dynamic", "static"])
def test_conversations_take_turns_with_caches_of_their_own(model, counts, make):
    def converse(**options):
        caches, texts = [make(config=model.config) for _ in range(2)], [token_ids(1, 5, seed) for seed in range(2)]
        for turn in (0, 1, 0, 1):
            prompt = torch.cat([texts[turn], token_ids(1, 3, turn)], 1)
            texts[turn] = generate(model, prompt, 4, cache=caches[turn], **options).sequences
        caches[0] = copy.deepcopy(caches[0])
        return torch.cat([*texts, generate(model, texts[0], 3, cache=caches[0], **options).sequences], 1)

    assert torch.equal(converse(), converse(disable_compile=True))
    assert counts["captures"] == 3


def test_a_full_static_cache_is_an_error(model):
    with pytest.raises((IndexError, ValueError, RuntimeError)):
        generate(model, token_ids(1, 6), cache=StaticCache(model.config, 8))


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"use_mtp": True, "num_mtp_drafts": 2}], ids=str)
def test_steps_of_several_queries_and_rejected_drafts(model, counts, options):
    prompt = token_ids(1, 60) % 4
    expected = generate(model, prompt, 12, disable_compile=True).sequences
    assert torch.equal(generate(model, prompt, 12, **options).sequences, expected)
    assert counts["replays"] > 2


def test_hidden_states_are_copies_and_their_hooks_do_not_end_capture(model, counts):
    actual, expected = assert_as_uncaptured(model, token_ids(1, 4), output_hidden_states=True)
    assert_close(*(torch.stack([step[1] for step in out.hidden_states[1:]]) for out in (actual, expected)), 1e-5)
    assert_as_uncaptured(model, token_ids(1, 4))
    assert counts["captures"] == 2


def replace_experts(model):
    for expert in model.model.layers[1].mlp.experts:
        expert.up_proj.set_weight(expert.gate_proj.operand()._replace(data=expert.gate_proj.weight.clone()))


def swap_data(model):
    model.model.norm.weight.data = torch.randn_like(model.model.norm.weight)


CHANGES = {
    "in place": (lambda model: model.lm_head.weight.data.neg_(), 1),
    "router bias": (lambda model: model.model.layers[1].mlp.gate.e_score_correction_bias.normal_(), 1),
    "new experts": (replace_experts, 2),
    "new data": (swap_data, 2),
    "a setting": (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0), 2),
    "fewer layers": (lambda model: setattr(model.config, "num_hidden_layers", 2), 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_model_shows(model, counts, name):
    change, captures = CHANGES[name]
    before = generate(model, token_ids(1, 4)).logits[-1]
    change(model)
    assert not torch.allclose(assert_as_uncaptured(model, token_ids(1, 4))[0].logits[-1], before)
    assert counts["captures"] == captures


def test_adapters_are_added_scaled_switched_and_merged(model, counts):
    def lora(rank):
        return peft.LoraConfig(
            r=rank, target_modules=["gate_proj", "up_proj", "down_proj", "kv_b_proj"], init_lora_weights=False
        )

    seen = [generate(model, token_ids(1, 4), 3).logits[-1]]

    def check(model):
        seen.append(assert_as_uncaptured(model, token_ids(1, 4), 3)[0].logits[-1])
        assert counts["captures"] == len(seen)
        return not torch.allclose(seen[-1], seen[-2], atol=1e-3)

    adapted = peft.get_peft_model(model, lora(2)).eval()
    assert check(adapted)
    with peft.helpers.rescale_adapter_scale(adapted, 0.5):
        assert check(adapted)
    with adapted.disable_adapter():
        assert check(adapted)
    adapted.add_adapter("other", lora(3))
    adapted.eval().set_adapter("other")
    assert check(adapted)
    assert not check(adapted.merge_and_unload())


def at_length(length, change):
    """A logits processor that changes the model."""

    def process(tokens, scores):
        if tokens.shape[1] == length:
            change()
        return scores

    return [process]


def adapt(model, targets):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    adapted.add_adapter("other", peft.LoraConfig(r=3, target_modules=targets, init_lora_weights=False))
    return adapted.eval()


def scale_adapters(model):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(3.0)


CHANGES_WITHIN_A_CALL = {
    "new data": swap_data,
    "a setting": CHANGES["a setting"][0],
    "new weights": lambda model: model.load_state_dict(
        {name: -x if name.endswith("scale_inv") else x for name, x in model.state_dict().items()}, assign=True
    ),
    "a hook": lambda model: model.model.layers[1].register_forward_hook(lambda _, __, output: -output),
    "another adapter": lambda model: model.peft.set_adapter("other"),
    "no adapter": lambda model: model.peft.disable_adapter_layers(),
    "scaled adapter": scale_adapters,
}


@pytest.mark.parametrize("name", CHANGES_WITHIN_A_CALL)
def test_a_change_within_a_call_shows_at_the_next_step(fp8_folder, counts, name):
    def logits(**options):
        model = AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32)
        if "adapter" in name:
            vars(model)["peft"] = adapt(model, r".*\.experts\.[2-7]\.up_proj")
        processors = at_length(6, lambda: CHANGES_WITHIN_A_CALL[name](model))
        return torch.stack(generate(model, token_ids(2, 4), 6, logits_processor=processors, **options).logits)

    assert_close(logits(), logits(disable_compile=True), 1e-5)
    assert counts["replays"]


def last_experts(model):
    """All but the first, so that some are chosen at each step and none stands for its kind."""
    return list(model.model.layers[2].mlp.experts)[1:]


def negate_data(tensor):
    tensor.data = -tensor.data


def halved(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs) / 2


def subclass_that_halves(module):
    module.__class__ = type("Halved", (type(module),), {"forward": halved(type(module).forward)})


def in_experts(change):
    return lambda model, _: [change(expert) for expert in last_experts(model)]


def in_last_layer(change):
    return lambda model, _: change(model.model.layers[2])


def uniform_attention(module, query, key, value, *_, **__):
    return value.mean(2, keepdim=True).transpose(1, 2), None


LOCAL_CHANGES = {
    "a parameter": in_last_layer(
        lambda x: setattr(x.self_attn.o_proj, "weight", Parameter(-x.self_attn.o_proj.weight))
    ),
    "data": in_last_layer(lambda x: negate_data(x.input_layernorm.weight)),
    "a buffer's data": in_last_layer(lambda x: negate_data(x.mlp.gate.e_score_correction_bias)),
    "a setting": in_last_layer(lambda x: setattr(x.self_attn, "scaling", 1.0)),
    "a module": in_last_layer(lambda x: setattr(x.mlp, "shared_experts", None)),
    "a class": in_last_layer(lambda x: subclass_that_halves(x.mlp)),
    "experts' parameters": in_experts(lambda x: setattr(x.up_proj, "weight", Parameter(-x.up_proj.weight))),
    "experts' dictionaries": in_experts(lambda x: x.up_proj._parameters.update(weight=x.gate_proj.weight)),
    "experts' data": in_experts(lambda x: negate_data(x.down_proj.weight)),
    "experts' activation": in_experts(lambda x: setattr(x, "act_fn", torch.tanh)),
    "experts' forward": in_experts(lambda x: setattr(x, "forward", halved(x.forward))),
    "experts' class": in_experts(subclass_that_halves),
    "a patched class": lambda _, patches: patches.setattr(Embedding, "forward", halved(Embedding.forward)),
    "a patched call": lambda _, patches: patches.setattr(Embedding, "__call__", halved(Embedding.__call__)),
    "an attention function": lambda _, patches: patches.setitem(
        AttentionInterface._global_mapping, "sdpa", uniform_attention
    ),
}


@pytest.mark.parametrize("name", LOCAL_CHANGES)
@pytest.mark.parametrize("experts_when_chosen", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_a_change_anywhere_shows_at_the_next_step(bf16_folder, counts, monkeypatch, name, experts_when_chosen):
    def logits(change, **options):
        model = AutoModelForCausalLM.from_pretrained(bf16_folder, dtype=torch.float32)
        with monkeypatch.context() as patches:
            processors = at_length(7, lambda: change(model, patches))
            return torch.stack(generate(model, token_ids(2, 4), 6, logits_processor=processors, **options).logits)

    monkeypatch.setattr(captured, "Watch", lambda model, **_: watch.Watch(model, experts_when_chosen))
    actual = logits(LOCAL_CHANGES[name])
    assert counts["replays"] >= 2
    assert_close(actual, logits(LOCAL_CHANGES[name], disable_compile=True), 1e-5)
    assert relative_error(actual[4], logits(lambda *_: None)[4]) > 1e-3


def test_one_adapter_is_merged_within_a_call(bf16_folder):
    def logits(**options):
        model = AutoModelForCausalLM.from_pretrained(bf16_folder, dtype=torch.float32)
        adapt(model, ["o_proj"])
        processors = at_length(7, model.model.layers[2].self_attn.o_proj.merge)  # in place, but for one list
        return torch.stack(generate(model, token_ids(2, 4), 6, logits_processor=processors, **options).logits)

    assert_close(logits(), logits(disable_compile=True), 1e-5)


def test_a_replay_checks_only_the_experts_that_it_uses(model, counts, monkeypatch):
    generate(model, token_ids(1, 4), 2)
    checks, has_changed = [], watch._State.has_changed
    monkeypatch.setattr(watch._State, "has_changed", lambda state: checks.append(1) or has_changed(state))
    generate(model, token_ids(1, 4), 3)
    # The trunk between the steps, and in each of them two experts in each of two layers.
    assert counts["replays"] == 2 and len(checks) == 1 + 2 * 2 * 2


def test_keys_kept_between_replays_outlast_a_crop(model, counts):
    first = generate(model, token_ids(1, 4), 6)
    kept = first.cache.layers[1].keys
    before = kept.clone()
    first.cache.crop(-4)
    prompt = torch.cat([first.sequences[:, :5], token_ids(1, 1, seed=3)], 1)
    layers = range(model.config.num_hidden_layers)
    with torch.no_grad():
        logits = captured.StepRunner(model)("step", model, first.cache, layers, input_ids=prompt[:, -1:]).logits
        assert_close(logits, model(prompt).logits[:, -1:], 1e-5)
    assert counts["captures"] == 2 and torch.equal(kept, before)


def test_a_cache_that_was_reset_reuses_its_graph(model, counts):
    cache = generate(model, token_ids(1, 4)).cache
    cache.reset()
    prompt = token_ids(1, 6, seed=1)
    actual, expected = generate(model, prompt, cache=cache), generate(model, prompt, disable_compile=True)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), 1e-5)
    assert counts["captures"] == 1


def negate_experts(model):
    for expert in last_experts(model):
        expert.up_proj.weight_scale_inv = -expert.up_proj.weight_scale_inv


@pytest.mark.parametrize("change", [swap_data, negate_experts])
def test_a_draft_that_an_earlier_model_checked_is_dropped(fp8_folder, change):
    def run(**options):
        model = AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32)
        noisy = {"do_sample": True, "temperature": 1e4, "top_k": 0}  # so that drafts are accepted
        processors = at_length(5, lambda: change(model))
        return generate(model, token_ids(1, 4), 6, logits_processor=processors, **noisy, **options)

    drafted = run(use_mtp=True, num_mtp_drafts=2)
    assert drafted.draft_statistics.accepted
    assert_close(torch.stack(drafted.logits[:3]), torch.stack(run(disable_compile=True).logits[:3]), 1e-5)


@pytest.mark.parametrize("options", [{}, {"guidance_scale": 2.0}, {"use_mtp": True, "num_mtp_drafts": 1}], ids=str)
def test_an_unchanged_model_is_compared_in_full_once_a_call(model, monkeypatch, options):
    generate(model, token_ids(1, 4), 8, **options)
    monkeypatch.setattr(captured, "fingerprint", spy := Mock(wraps=captured.fingerprint))
    generate(model, token_ids(1, 4), 8, **options)
    assert spy.call_count == 1


def test_a_change_that_is_undone_leaves_no_graph_behind(model):
    projections = [expert.up_proj for expert in model.model.layers[1].mlp.experts[1:]]
    scales = [projection.weight_scale_inv for projection in projections]

    def set_scales(values):
        for projection, scale in zip(projections, values, strict=True):
            projection.weight_scale_inv = scale

    generate(model, token_ids(1, 4), logits_processor=at_length(4, lambda: set_scales([-x for x in scales])))
    set_scales(scales)
    assert_as_uncaptured(model, token_ids(1, 4))


@torch.no_grad()
def test_shallow_copies_of_a_cache_grow_apart(model):
    first = generate(model, token_ids(1, 6), 3).cache
    fork, expected = copy.copy(first), copy.deepcopy(first)
    fork.layers = [copy.copy(layer) for layer in fork.layers]
    for cache, token in [(fork, 5), (expected, 5), (first, 6)]:
        model(torch.tensor([[token]]), cache=cache)
    assert torch.equal(fork.layers[0].keys, expected.layers[0].keys)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


REFUSALS = {
    "a hook": lambda model: model.model.layers[1].register_forward_hook(lambda *_: None),
    "a hook on an expert": lambda model: (
        model.model.layers[1].mlp.experts[3].up_proj.register_forward_hook(lambda *_: None)
    ),
    "a foreign module": lambda model: setattr(model.model, "norm", Doubled()),
    "an expert with a bias": lambda model: setattr(
        model.model.layers[1].mlp.experts[0], "up_proj", torch.nn.Linear(160, 144)
    ),
    "training": lambda model: model.train(),
    "a dtype without kernels": lambda model: model.double(),
    "attentions": lambda model: setattr(model.generation_config, "output_attentions", True),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_a_replay_would_skip_runs_uncaptured(model, counts, name):
    generate(model, token_ids(1, 4), 2)
    REFUSALS[name](model)
    assert_as_uncaptured(model, token_ids(1, 4), 3)
    assert counts == {"captures": 1}


def test_dynamic_rope_and_autocast_run_uncaptured(model, tmp_path, counts):
    rope = {"rope_scaling": {"type": "dynamic", "factor": 4}, "max_position_embeddings": 6}
    assert_as_uncaptured(AutoModelForCausalLM.from_pretrained(write_checkpoint(tmp_path, **rope)), token_ids(1, 4))
    with torch.autocast("cpu"):
        assert_as_uncaptured(model, token_ids(1, 4), 3)
    assert not counts


def test_inference_mode_may_come_and_go(model):
    for mode in (torch.inference_mode, nullcontext, torch.inference_mode):
        with mode():
            assert_as_uncaptured(model, token_ids(1, 4), 3)


def test_threads_generate_in_step_without_sharing_buffers(model):
    prompts, results, barrier = [token_ids(1, 6, seed) for seed in range(2)], {}, threading.Barrier(2, timeout=60)
    expected = [generate(model, prompt).sequences for prompt in prompts]

    def work(index):
        results[index] = generate(model, prompts[index], logits_processor=[lambda _, x: (barrier.wait(), x)[1]])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert all(torch.equal(results[index].sequences, expected[index]) for index in range(2))


def test_captures_keep_nothing_alive(fp8_folder, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(fp8_folder)
    generate(model, token_ids(1, 4), 3)
    assert b"Workspace" not in pickle.dumps(model)
    kept = weakref.ref(next(iter(captured._captures[model].kept.values())))

    monkeypatch.setattr(captured, "_MOST_KEPT_BYTES", 0)
    cache = generate(model, token_ids(2, 4), 3).cache
    large = weakref.ref(next(iter(captured._captures[model].in_use[cache].values())))
    del cache
    assert kept() is None and large() is None

    monkeypatch.undo()
    generate(model, token_ids(1, 4), 12)
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


class FakeCudaGraph:
    """Like the real one, it leaves its outputs unwritten until it is replayed."""

    def replay(self):
        self.recording.replay()

    @contextmanager
    def capturing(self, **_):
        self.recording = recording.Recording()
        token = recording.current.set(self.recording)
        with recording._HostReads(), recording._Operations():
            yield
        recording.current.reset(token)
        assert self.recording.is_repeatable and not gc.isenabled()
        for tensor in self.recording.kept:
            if tensor.shape[-1:] == (211,):  # the logits
                tensor.fill_(torch.nan)


def test_triton_kernels_under_the_cuda_capture(interpreter, tmp_path, monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda _: None)
    for name, fake in [
        ("device", nullcontext),
        ("stream", nullcontext),
        ("current_stream", lambda: stream),
        ("CUDAGraph", FakeCudaGraph),
        ("graph", FakeCudaGraph.capturing),
    ]:
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(graphs, "_side_stream", lambda _: stream)
    monkeypatch.setitem(graphs.CAPTURES, "cpu", graphs.capture_cuda_graph)
    small = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "kv_lora_rank": 32, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_pretrained(write_checkpoint(tmp_path, **small), dtype=torch.float16)
    prompt = token_ids(2, 4)
    actual, expected = assert_as_uncaptured(model, prompt, 3, attention_mask=left_padding(prompt))
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))
    assert gc.isenabled() and captured._captures[model].in_use[actual.cache]
