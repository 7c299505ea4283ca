"""`generate(use_mtp=True)` gives what plain decoding gives, in fewer forward passes."""

import copy

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache, LogitsProcessor, StaticCache, StoppingCriteria

from modeling_deepseek_v3 import UnsupportedError
from modeling_deepseek_v3.generation.backoff import Backoff
from tests.support import TINY, assert_close, token_ids, write_checkpoint


def both(model, drafts=2, tokens=16, **arguments):
    """Plain and drafted outputs from one seed, whose sequences must be equal."""
    outputs = []
    for extra in [{}, {"use_mtp": True, "num_mtp_drafts": drafts}]:
        torch.manual_seed(0)
        own = copy.deepcopy(arguments) | extra
        outputs.append(model.generate(**own, max_new_tokens=tokens, return_dict_in_generate=True))
    assert torch.equal(outputs[1].sequences, outputs[0].sequences)
    return outputs


def assert_some_drafts_were_right_and_some_wrong(output):
    statistics = output.draft_statistics
    assert 0 < statistics.accepted < statistics.checked
    assert statistics.passes < statistics.steps


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("drafts", [1, 3])
def test_padded_batches_get_the_same_tokens_logits_and_cache(predictable, padded, drafts, cache):
    plain, drafted = both(predictable, drafts, **padded, cache_implementation=cache, output_logits=True)
    assert_some_drafts_were_right_and_some_wrong(drafted)
    assert_close(torch.stack(drafted.logits), torch.stack(plain.logits))
    for actual, expected in zip(drafted.cache.layers, plain.cache.layers, strict=True):
        assert actual.get_seq_length() == expected.get_seq_length()
        assert_close(actual.keys, expected.keys)


@pytest.mark.parametrize("batch", [1, 2, 4, 5])
def test_bfloat16_logits_keep_their_bits(predictable_folder, monkeypatch, batch):
    """With as many drafts as the default would ever take."""
    monkeypatch.setattr(Backoff, "choose", lambda backoff: backoff.most_drafts if backoff.plain_seconds else 0)
    model = AutoModelForCausalLM.from_pretrained(predictable_folder, dtype=torch.bfloat16)
    plain, drafted = both(model, None, input_ids=token_ids(batch, 6), output_logits=True)
    assert bool(drafted.draft_statistics.accepted) == (batch < 5)
    assert torch.equal(torch.stack(drafted.logits), torch.stack(plain.logits))


@pytest.mark.parametrize(
    "arguments",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"guidance_scale": 1.2},  # its processor keeps a cache of its own
        {"prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_options_give_the_same_tokens(predictable, arguments):
    _, drafted = both(predictable, tokens=24, input_ids=token_ids(1, 6), **arguments)
    assert_some_drafts_were_right_and_some_wrong(drafted)


def test_replayed_steps_draft_the_same_tokens(predictable, padded):
    called, replayed = (both(predictable, tokens=40, **padded, disable_compile=off)[1] for off in (True, False))
    assert replayed.draft_statistics == called.draft_statistics


def test_the_default_chooses_its_own_number_of_drafts(predictable):
    _, drafted = both(predictable, None, tokens=40, input_ids=token_ids(1, 6))
    assert drafted.draft_statistics.checked > 0


def test_sampling_keeps_the_distribution(predictable):
    """The third token is the first that can come from a drafted position. Its exact law is a sum over 3 × 3 paths."""
    prompt, samples = token_ids(1, 3), 150
    with torch.no_grad():
        paths, chances = prompt, torch.ones(1)
        for _ in range(3):
            logits, tokens = predictable(paths).logits[:, -1].topk(3)
            chances = (chances[:, None] * logits.softmax(-1)).flatten()
            paths = torch.cat([paths.repeat_interleave(3, 0), tokens.view(-1, 1)], 1)
    torch.manual_seed(0)
    counts, accepted = torch.zeros(len(paths)), 0
    for _ in range(samples):
        pair = predictable.generate(
            prompt, max_new_tokens=3, do_sample=True, top_k=3, num_return_sequences=2, use_mtp=True, num_mtp_drafts=1
        )
        counts += (pair[:, None] == paths).all(-1).sum(0)
        accepted += predictable.draft_statistics.steps - predictable.draft_statistics.passes
    assert counts.sum() == 2 * samples
    assert 0.1 * samples < accepted < 0.95 * samples
    expected = chances * 2 * samples
    assert ((counts - expected) ** 2 / expected).sum() < 54.05  # chi-square, 26 degrees of freedom, p = 0.001


def test_sampled_drafts_share_the_loops_noise(predictable):
    """Almost uniform distributions: independent draws would agree once in 211 times."""
    _, drafted = both(predictable, 2, input_ids=token_ids(1, 4), do_sample=True, temperature=100.0, top_k=0)
    assert drafted.draft_statistics.acceptance_rate > 0.9


class Recorder(LogitsProcessor, StoppingCriteria):
    """A processor, a stopping criterion and a streamer that notes all that it is shown."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        return torch.tensor([input_ids.shape[1] == 17]) if scores is None else scores

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def test_processors_criteria_and_streamers_never_see_a_draft(predictable):
    plain, drafted = Recorder(), Recorder()
    for recorder, extra in [(plain, {}), (drafted, {"use_mtp": True, "num_mtp_drafts": 3})]:
        hooks = {"logits_processor": [recorder], "stopping_criteria": [recorder], "streamer": recorder}
        assert predictable.generate(token_ids(1, 6), max_new_tokens=30, **hooks, **extra).shape == (1, 17)
    assert drafted.seen == plain.seen
    assert predictable.draft_statistics.accepted


def test_stopping_among_the_drafts_leaves_none_in_the_cache(predictable):
    prompt = token_ids(1, 6)
    for end in predictable.generate(prompt, max_new_tokens=6)[0, -4:].tolist():
        _, drafted = both(predictable, 4, input_ids=prompt, eos_token_id=end)
        assert drafted.cache.get_seq_length() == drafted.sequences.shape[1] - 1


def test_a_finished_row_does_not_hold_the_others_back(predictable):
    prompts = token_ids(2, 6)
    end = predictable.generate(prompts, max_new_tokens=1)[1, -1].item()
    _, alone = both(predictable, input_ids=prompts[:1], eos_token_id=end)
    _, together = both(predictable, input_ids=prompts, eos_token_id=end)
    assert alone.draft_statistics.accepted
    assert together.draft_statistics == alone.draft_statistics


def test_hidden_states_and_attentions_come_one_position_at_a_time(predictable):
    plain, drafted = both(predictable, input_ids=token_ids(1, 6), output_hidden_states=True, output_attentions=True)
    assert drafted.draft_statistics.accepted
    for name in ("hidden_states", "attentions"):
        for actual, expected in zip(sum(drafted[name], ()), sum(plain[name], ()), strict=True):
            assert_close(actual, expected)


def test_a_prompt_may_be_embeddings_or_partly_cached(predictable, padded):
    ids, mask = padded.values()
    with torch.no_grad():
        embeddings = predictable.get_input_embeddings()(ids)
        cache, positions = DynamicCache(), (mask.cumsum(1) - 1).clamp_min(0)
        predictable(ids[:, :6], mask[:, :6], positions[:, :6], cache=cache)
    assert both(predictable, inputs_embeds=embeddings, attention_mask=mask)[1].draft_statistics.accepted
    assert both(predictable, **padded, cache=cache)[1].draft_statistics.accepted


def test_drafts_stay_inside_a_static_cache_that_the_answer_just_fills(predictable):
    prompt = token_ids(1, 6)
    end = predictable.generate(prompt, max_new_tokens=5)[0, -1].item()
    both(predictable, 4, input_ids=prompt, eos_token_id=end, cache=StaticCache(predictable.config, 10))


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_scaling": {"type": "dynamic", "factor": 4}, "max_position_embeddings": 10},
        {
            "rope_scaling": {
                "type": "longrope",
                "factor": 4,
                "short_factor": [1.0] * 8,
                "long_factor": [4.0] * 8,
                "original_max_position_embeddings": 10,
            }
        },
    ],
    ids=["dynamic", "longrope"],
)
def test_drafts_do_not_change_the_rotary_frequencies_early(tmp_path, fields):
    model = AutoModelForCausalLM.from_pretrained(write_checkpoint(tmp_path, **fields), dtype=torch.float32)
    plain, drafted = both(model, 3, tokens=10, input_ids=token_ids(1, 5), output_logits=True)
    assert_close(torch.stack(drafted.logits), torch.stack(plain.logits))


def test_pipeline_drafts_and_stops_at_strings(predictable_folder, tokenizer):
    pipe = transformers.pipeline("text-generation", str(predictable_folder), tokenizer=tokenizer, dtype="float32")
    prompts, arguments = ["w5 w6 w7 w8", "w9"], {"max_new_tokens": 12, "do_sample": False, "batch_size": 2}
    plain = pipe(prompts, **arguments)
    assert pipe(prompts, **arguments, use_mtp=True, num_mtp_drafts=2) == plain
    assert pipe.model.draft_statistics.acceptance_rate > 0
    stop = {"stop_strings": plain[1][0]["generated_text"].split()[5], "tokenizer": tokenizer}
    assert both(pipe.model, input_ids=torch.tensor([[9]]), **stop)[1].sequences.shape[1] < 10


def test_adapters_are_honoured(predictable):
    prompt = token_ids(1, 6)
    base = predictable.generate(prompt, max_new_tokens=16)
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["kv_b_proj", "o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    _, drafted = both(peft.get_peft_model(predictable, lora), input_ids=prompt)
    assert not torch.equal(drafted.sequences, base)
    assert_some_drafts_were_right_and_some_wrong(drafted)


def test_a_tuned_prompt_is_honoured(predictable, padded):
    tuned = peft.get_peft_model(predictable, peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))
    assert_some_drafts_were_right_and_some_wrong(both(tuned, **padded)[1])


def test_a_model_split_between_memory_and_disk_drafts(predictable_folder, tmp_path):
    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys(names, "cpu") | {"model.layers.2": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        predictable_folder, dtype=torch.float32, device_map=device_map, offload_folder=tmp_path
    )
    assert_some_drafts_were_right_and_some_wrong(both(model, tokens=24, input_ids=token_ids(1, 6))[1])


def test_the_layer_joins_the_model_on_first_use_and_only_once(predictable):
    layers, prompt = predictable.model.layers, token_ids(1, 3)
    predictable.generate(prompt, max_new_tokens=2)
    assert len(layers) == TINY["num_hidden_layers"]
    for _ in range(2):
        predictable.generate(prompt, max_new_tokens=2, use_mtp=True)
        assert len(layers) == TINY["num_hidden_layers"] + 1


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"use_cache": False}, UnsupportedError, "cache"),
        ({"cache_implementation": "quantized", "cache_config": {"backend": "fp8"}}, UnsupportedError, "cache"),
        ({"num_beams": 2}, UnsupportedError, "beam_search"),
        ({"prompt_lookup_num_tokens": 2}, UnsupportedError, "prompt_lookup_num_tokens"),
        ({"num_mtp_drafts": -1}, ValueError, "num_mtp_drafts"),
        ({"num_mtp_drafts": 1, "use_mtp": False}, ValueError, "use_mtp"),
    ],
)
def test_refusals_name_their_cause(model, arguments, error, cause):
    with pytest.raises(error, match=cause):
        model.generate(token_ids(1, 3), max_new_tokens=2, **{"use_mtp": True} | arguments)


def test_a_checkpoint_without_the_layer_refuses_only_drafting(tmp_path):
    folder = write_checkpoint(tmp_path, num_nextn_predict_layers=0)
    model = AutoModelForCausalLM.from_pretrained(folder, num_nextn_predict_layers=1)
    model.generate(token_ids(1, 3), max_new_tokens=2)
    with pytest.raises(UnsupportedError, match="MTP layer"):
        model.generate(token_ids(1, 3), max_new_tokens=2, use_mtp=True)
