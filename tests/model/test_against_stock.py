"""FP32 results against stock Transformers on the same dequantized weights."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache, StaticCache

from tests.support import assert_close, stock_model, token_ids, write_checkpoint

IDS = token_ids(2, 12)
SHORT = {"original_max_position_embeddings": 8}
LONG_FACTORS = {"short_factor": [1.0 + n / 8 for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}
VARIANTS = {
    "published": {},
    "bf16": {"fp8": False},
    "no query compression": {"q_lora_rank": None},
    "two shared experts": {"n_shared_experts": 2},
    "no dense layer": {"first_k_dense_replace": 0},
    "only dense layers": {"first_k_dense_replace": 3},
    "one group": {"n_group": 1, "topk_group": 1},
    "gates as they are": {"norm_topk_prob": False},
    "attention bias": {"attention_bias": True},
    "halves rotate": {"rope_interleave": False},
    "gelu": {"hidden_act": "gelu"},
    "large epsilon": {"rms_norm_eps": 0.1},
    "only rotary keys": {"qk_nope_head_dim": 0},
    "rope default": {"rope_scaling": None},
    "rope linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "rope dynamic": {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 8},
    "rope yarn": {"rope_scaling": {"type": "yarn", "factor": 64.0, "mscale": 0.7, "mscale_all_dim": 1.3} | SHORT},
    "rope yarn, no mscale": {"rope_scaling": {"type": "yarn", "factor": 64.0, "beta_fast": 1.0} | SHORT},
    "rope longrope": {"rope_scaling": {"type": "longrope", "factor": 64.0} | LONG_FACTORS | SHORT},
    "rope llama3": {
        "rope_scaling": {"type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
    },
    "rope proportional": {"rope_scaling": {"type": "proportional", "partial_rotary_factor": 0.5}},
}


def load(folder, **kwargs):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **kwargs)


def step_by_step(model, cache):
    return torch.cat([model(ids, cache=cache).logits for ids in IDS.split([6, 1, 1, 3, 1], 1)], 1)


@pytest.mark.parametrize("fields", VARIANTS.values(), ids=VARIANTS)
@torch.no_grad()
def test_logits_whole_and_step_by_step(tmp_path, fields):
    write_checkpoint(tmp_path, num_nextn_predict_layers=0, **fields)
    ours, stock = load(tmp_path), stock_model(tmp_path)
    assert_close(ours(IDS).logits, stock(IDS).logits)
    assert_close(step_by_step(ours, DynamicCache()), step_by_step(stock, DynamicCache()))


def test_every_rope_type_is_among_the_variants():
    tested = {(fields.get("rope_scaling") or {}).get("type") for fields in VARIANTS.values()}
    assert tested >= transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS.keys()


@pytest.mark.parametrize(
    ("ours", "stocks"),
    [
        ({"q_lora_rank": 0}, {"q_lora_rank": None}),
        ({"n_group": None, "topk_group": None}, {"n_group": 1, "topk_group": 1}),
        ({"n_shared_experts": None}, {"n_shared_experts": 0}),
        ({"n_shared_experts": 0}, {"n_shared_experts": 0}),
        ({"moe_layer_freq": 2}, {"first_k_dense_replace": 2}),  # of three layers, only the last is then MoE
        ({"num_key_value_heads": 2}, {}),
        ({"head_dim": 48}, {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_values_that_stock_cannot_take(tmp_path, ours, stocks):
    model = load(write_checkpoint(tmp_path / "ours", **ours))
    expected = stock_model(write_checkpoint(tmp_path / "stock", **stocks))(IDS).logits
    with torch.no_grad():
        assert_close(model(IDS).logits, expected)
        assert_close(step_by_step(model, StaticCache(model.config, 16)), expected)


@pytest.mark.parametrize("gradients", [True, False])
def test_hidden_states_attentions_router_logits_and_loss(fp8_folder, model, gradients):
    labels = IDS.masked_fill(IDS % 3 == 0, -100)
    wanted = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": True}
    with torch.set_grad_enabled(gradients):
        ours = model(IDS, labels=labels, **wanted)
    stock = stock_model(fp8_folder, attn_implementation="eager")(IDS, labels=labels, **wanted)
    assert_close(ours.loss, stock.loss)
    for name, count in {"hidden_states": 4, "attentions": 3, "router_logits": 2}.items():
        assert len(ours[name]) == count
        assert_close(torch.stack(ours[name]), torch.stack(stock[name]))


@pytest.mark.parametrize("keep", [0, 1, 5, torch.tensor([0, 7])], ids=str)
def test_inputs_embeds_and_logits_to_keep(model, stock, keep):
    embeds = stock.get_input_embeddings()(IDS)
    logits, _ = model(inputs_embeds=embeds, logits_to_keep=keep, return_dict=False)
    assert_close(logits, stock(IDS, logits_to_keep=keep).logits)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_of_every_parameter(bf16_folder, checkpointing):
    ours, stock = load(bf16_folder).train(), stock_model(bf16_folder)
    if checkpointing:
        ours.activation_checkpointing_enable()
    for model in (ours, stock):
        logits = model(IDS, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]).backward()

    def gradient(module):
        return torch.zeros_like(module.weight) if module.weight.grad is None else module.weight.grad

    for name, parameter in stock.named_parameters():
        if name.endswith("experts.down_proj"):
            found = torch.stack([gradient(e.down_proj) for e in ours.get_submodule(name.rpartition(".")[0])])
        elif name.endswith("experts.gate_up_proj"):
            experts = ours.get_submodule(name.rpartition(".")[0])
            found = torch.stack([torch.cat([gradient(e.gate_proj), gradient(e.up_proj)]) for e in experts])
        else:
            found = ours.get_parameter(name).grad
        assert_close(found, parameter.grad)


def test_gradients_pass_through_fp8_weights(model, stock):
    ours, stocks = (torch.autograd.grad(m(IDS, labels=IDS).loss, m.model.embed_tokens.weight) for m in (model, stock))
    assert_close(ours[0], stocks[0])


def test_the_classifier_reads_each_sequences_last_token(bf16_folder):
    ours = AutoModelForSequenceClassification.from_pretrained(bf16_folder, dtype=torch.float32, num_labels=3)
    stock = transformers.DeepseekV3ForSequenceClassification.from_pretrained(
        bf16_folder, dtype=torch.float32, num_labels=3
    )
    stock.score.weight = ours.score.weight
    ids = IDS.clone()
    ids[0, 7:] = ours.config.pad_token_id
    found, expected = (m(ids, attention_mask=ids > 1, labels=torch.tensor([2, 0])) for m in (ours, stock))
    assert_close(found.logits, expected.logits)
    assert_close(found.loss, expected.loss)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 20}], ids=str)
def test_generate_on_a_left_padded_batch(model, stock, cache, options):
    mask = torch.arange(12) >= torch.tensor([[5], [0]])
    results = []
    for one, cache_implementation in ((model, cache), (stock, "dynamic")):
        torch.manual_seed(0)
        arguments = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True} | options
        results.append(
            one.generate(IDS, attention_mask=mask.long(), cache_implementation=cache_implementation, **arguments)
        )
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert_close(torch.stack(results[0].logits), torch.stack(results[1].logits))


@pytest.mark.parametrize("gradients", [True, False])
def test_padded_and_packed_sequences_get_the_logits_that_they_have_alone(model, stock, gradients):
    first, second = stock(IDS[:1, :5]).logits[0], stock(IDS[:1, 5:]).logits[0]
    with torch.set_grad_enabled(gradients):
        positions = torch.cat([torch.arange(5), torch.arange(7)])[None]
        packed = model(IDS[:1], position_ids=positions, use_cache=False).logits
        mask = torch.stack([torch.arange(12) < 5, torch.arange(12) >= 5])
        padded = model(IDS[[0, 0]], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    assert_close(packed[0], torch.cat([first, second]))
    assert_close(padded[mask], torch.cat([first, second]))
