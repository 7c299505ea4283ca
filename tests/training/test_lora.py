"""LoRA through ordinary peft calls, against stock on dequantized weights."""

import copy
import re

import pytest
import torch
import transformers
from peft import AdaLoraConfig, IA3Config, LoraConfig, OFTConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import UnsupportedError
from modeling_deepseek_v3.layers.fusion import weight_of
from modeling_deepseek_v3.layers.linear import Linear
from tests.support import TINY, assert_close, assert_same_bits, relative_error, token_ids, write_checkpoint
from tests.training.adapting import PROJECTIONS, adapted, adapted_modules, gradients, logits, on_plain_modules

IDS = token_ids(2, 12)
EXPERTS = [f"layers.{layer}.mlp.experts.{index}" for layer in (1, 2) for index in range(8)]


def test_gradients_equal_stocks_in_every_layer(model, stock):
    """From stock's gradient G of each whole matrix, that of A is s·BᵀG and that of B is s·GAᵀ."""
    ours, oracle = adapted(model, r=4, lora_alpha=8), copy.deepcopy(stock)
    width, views = TINY["moe_intermediate_size"], {}
    for name in adapted_modules(ours):
        if match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)_proj", name):
            rows = {"gate": slice(width), "up": slice(width, None), "down": slice(None)}[match[3]]
            fused = "down_proj" if match[3] == "down" else "gate_up_proj"
            views[name] = oracle.get_parameter(f"model.{match[1]}.{fused}"), (int(match[2]), rows)
        else:
            views[name] = oracle.get_parameter(f"model.{name}.weight"), ...
        views[name][0].data[views[name][1]] += model.model.get_submodule(name).get_delta_weight("default").detach()

    losses = [one.train()(IDS, labels=IDS).loss for one in (ours, oracle)]
    assert_close(*losses, 1e-6)
    sum(losses).backward()
    assert len(views) == 3 * 5 + 3 + 2 * 3 * 9
    for name, (matrix, part) in views.items():
        layer, whole = model.model.get_submodule(name), matrix.grad[part]
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        if whole.any():
            assert_close(a.grad, 2 * b.T @ whole)
            assert_close(b.grad, 2 * whole @ a.T)
        else:
            assert not a.grad.any() and not b.grad.any()


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {r"experts\.[0-3]\.up_proj": 3}, "alpha_pattern": {"down_proj": 5}},
        {"target_modules": ["experts.1.down_proj", "experts.6.gate_proj", "kv_b_proj"]},
        {"use_dora": True},
    ],
    ids=["patterns", "few-experts", "dora"],
)
def test_gradients_equal_those_of_pefts_own_layers(model, settings):
    settings = {"target_modules": PROJECTIONS} | settings
    oracle, ours = adapted(on_plain_modules(model), **settings), adapted(model, **settings)
    actual = gradients(ours, IDS)
    for name, expected in gradients(oracle, IDS).items():
        assert_close(actual[name], expected)
    assert_close(logits(ours, IDS), logits(oracle, IDS))


@pytest.mark.parametrize("fp8", [True, False])
def test_bf16_gradients_follow_fp32s(tmp_path, fp8):
    folder = write_checkpoint(tmp_path, fp8, num_experts_per_tok=8, n_group=1, topk_group=1)  # no choice can flip
    rough, exact = (
        gradients(adapted(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), spread=0.02), IDS)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert max(relative_error(rough[name], exact[name]) for name in exact) < 0.08


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (r".*shared_experts\.up_proj", [f"layers.{layer}.mlp.shared_experts.up_proj" for layer in (1, 2)]),
        (["layers.2.mlp.experts.1.down_proj"], ["layers.2.mlp.experts.1.down_proj"]),
        (
            ["up_proj"],
            [
                f"{path}.up_proj"
                for path in (*EXPERTS, "layers.0.mlp", *(f"layers.{n}.mlp.shared_experts" for n in "12"))
            ],
        ),
        (["gate"], ["layers.1.mlp.gate", "layers.2.mlp.gate"]),
        (r".*\.2\..*\.(gate|o_proj)", ["layers.2.mlp.gate", "layers.2.self_attn.o_proj"]),
    ],
)
def test_exactly_the_named_modules_are_adapted(model, targets, expected):
    ours = adapted(model, target_modules=targets)
    assert sorted(adapted_modules(ours)) == sorted(expected)
    assert len(gradients(ours, token_ids(2, 40))) >= len(expected)


@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_the_default_is_every_projection_without_router_and_head(model, targets):
    expected = [name for name, module in model.model.named_modules() if isinstance(module, Linear)]
    assert adapted_modules(adapted(model, target_modules=targets)) == expected
    assert type(model.lm_head) is Linear


@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "lora_dropout": 0.1}], ids=["lora", "dora"])
def test_no_dequantized_weight_is_kept_for_backward(model, settings):
    shapes = {module.weight.shape for module in model.model.modules() if isinstance(module, Linear)}
    ours, kept = adapted(model, **settings).train(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        ours(IDS, labels=IDS)
    assert kept and not [x.shape for x in kept if x.shape in shapes or x.shape[::-1] in shapes]
    assert {parameter.dtype for name, parameter in ours.named_parameters() if "base_layer" in name} == {
        torch.float8_e4m3fn
    }


def test_train_and_eval_agree(model):
    ours = adapted(model)
    trained = ours.train()(IDS, output_router_logits=True)
    with torch.no_grad():
        evaluated = ours.eval()(IDS, output_router_logits=True)
    assert_close(trained.logits, evaluated.logits, 1e-5)
    assert_close(torch.stack(trained.router_logits), torch.stack(evaluated.router_logits), 1e-5)


def test_cached_decoding_is_fused_and_equals_the_uncached_forward(model, monkeypatch):
    ours = adapted(model, lora_dropout=0.5).eval()
    expected = ours(IDS, use_cache=False).logits
    monkeypatch.setattr(type(model.model.layers[0].self_attn), "_expand", None)  # kv_b_proj must not be called
    with torch.no_grad():
        cache = ours(IDS[:, :9], use_cache=True).cache
        steps = [ours(IDS[:, [position]], cache=cache).logits for position in range(9, 12)]
    assert_close(torch.cat(steps, 1), expected[:, 9:])


def test_a_hook_on_an_adapter_is_honoured(model):
    ours = adapted(model, target_modules=["layers.1.self_attn.kv_b_proj"])
    layer = model.model.layers[1].self_attn.kv_b_proj
    layer.lora_B["default"].register_forward_hook(lambda module, inputs, output: 0 * output)
    assert weight_of(layer) is None
    with ours.disable_adapter():
        expected = logits(ours, IDS)
    assert_close(logits(ours, IDS), expected, 1e-5)


def test_dropout_on_experts_acts_in_training_only_and_keeps_the_mean(model):
    adapted(model, target_modules=r".*1\.mlp\.experts.*down_proj", lora_dropout=0.5, spread=0.3)
    mixture, x = model.model.layers[1].mlp, torch.randn(1, 4, TINY["hidden_size"])
    with torch.no_grad():
        expected, draws = mixture.eval()(x)[0], mixture.train()(x.expand(400, -1, -1))
    assert relative_error(draws[0], expected) > 0.2
    assert_close(draws.mean(0), expected, 0.08)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout(model, reentrant):
    ours = adapted(model, lora_dropout=0.3)
    expected = gradients(ours, IDS)
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    for name, gradient in gradients(ours, IDS).items():
        assert_close(gradient, expected[name], 1e-5)


def test_an_expert_without_tokens_gets_zero_gradients(model):
    model.model.layers[1].mlp.gate.e_score_correction_bias[3] = -100
    ours = adapted(model).train()
    ours(IDS, labels=IDS).loss.backward()
    idle = [
        parameter.grad for parameter in model.model.layers[1].mlp.experts[3].parameters() if parameter.requires_grad
    ]
    assert len(idle) == 6 and not any(gradient.any() for gradient in idle)


def test_several_adapters_switch_add_up_and_disable(model):
    base, pair = logits(model, IDS), [on_plain_modules(model), model]
    for index, one in enumerate(pair):
        pair[index] = adapted(adapted(one, target_modules=PROJECTIONS), "other", r=2, target_modules=["up_proj"])
    seen = [base]
    for active in ("default", "other", ["default", "other"]):
        for one in pair:
            one.base_model.set_adapter(active)
        expected = logits(pair[0], IDS)
        assert all(relative_error(earlier, expected) > 0.01 for earlier in seen)
        assert_close(logits(pair[1], IDS), expected)
        assert_close(pair[1](IDS).logits, expected)
        seen.append(expected)
    with pair[1].disable_adapter():
        assert torch.equal(logits(pair[1], IDS), base)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"target_modules": ["gate", "o_proj"]}], ids=str)
def test_merging_keeps_the_function_and_unmerging_restores_the_codes(model, settings):
    ours = adapted(model, **settings)
    expected, codes = logits(ours, IDS), {name: x.clone() for name, x in ours.state_dict().items() if "_proj" in name}
    ours.merge_adapter()
    assert_close(logits(ours, IDS), expected)
    ours.unmerge_adapter()
    assert_same_bits({name: x for name, x in ours.state_dict().items() if "_proj" in name}, codes)
    assert_close(logits(ours.merge_and_unload(safe_merge=True), IDS), expected)


@pytest.mark.parametrize("targets", [None, ["up_proj", "o_proj"]])
def test_a_merged_model_saves_and_loads(model, tmp_path, targets):
    ours = adapted(model, target_modules=targets)
    expected = logits(ours, IDS)
    ours.merge_and_unload().save_pretrained(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), IDS), expected)


def test_an_update_far_below_the_step_between_codes_survives_merging(fp8_folder):
    model = AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.bfloat16)
    before = on_plain_modules(model).model.layers[0].mlp.up_proj.weight
    ours = adapted(model, target_modules=["0.mlp.up_proj"], spread=5e-4)
    update = model.model.layers[0].mlp.up_proj.get_delta_weight("default").detach()
    after = ours.merge_and_unload().model.layers[0].mlp.up_proj.weight
    assert update.norm() < 2e-3 * before.norm() and after.dtype == torch.bfloat16
    assert abs(((after - before) * update).sum() / update.square().sum() - 1) < 0.15  # even BF16 is coarser than it


@pytest.mark.parametrize("config", [LoraConfig(init_lora_weights="pissa"), OFTConfig(target_modules=["o_proj"])])
def test_methods_that_would_read_codes_as_values_are_refused(model, config):
    with pytest.raises(UnsupportedError, match="not quantized"):
        get_peft_model(model, config)


def test_a_pattern_for_the_shared_experts_is_not_taken_for_stocks_fused_ones(model):
    pattern = {"shared_experts.down_proj": 16}
    mixture = adapted(model, rank_pattern=pattern, alpha_pattern=dict(pattern)).model.model.layers[1].mlp
    assert mixture.shared_experts.down_proj.r == mixture.shared_experts.down_proj.lora_alpha == {"default": 16}
    assert mixture.experts[0].down_proj.r == {"default": 4}


def test_stocks_pattern_for_the_experts_down_projection_reaches_each(model):
    mixture = adapted(model, rank_pattern={"experts.down_proj": 16}).model.model.layers[1].mlp
    assert [one.down_proj.r["default"] for one in (*mixture.experts, mixture.shared_experts)] == [16] * 8 + [4]


def test_adalora_saves_and_loads_on_experts(bf16_folder, tmp_path):
    bases = [AutoModelForCausalLM.from_pretrained(bf16_folder) for _ in range(2)]
    ours = get_peft_model(bases[0], AdaLoraConfig(total_step=10, target_modules=["down_proj"]))
    ours.model.model.layers[1].mlp.experts[0].down_proj.lora_E["default"].data.fill_(100)
    ours.save_pretrained(tmp_path)
    assert torch.equal(logits(PeftModel.from_pretrained(bases[1], tmp_path), IDS), logits(ours, IDS))


def test_ia3_trains_on_fp8(model):
    config = IA3Config(target_modules=["kv_b_proj", "down_proj"], feedforward_modules=["down_proj"])
    expected = gradients(get_peft_model(on_plain_modules(model), config), IDS)
    for name, gradient in gradients(get_peft_model(model, config), IDS).items():
        assert_close(gradient, expected[name])


def test_bitsandbytes_projections_run_and_train(bf16_folder):
    functional = pytest.importorskip("bitsandbytes").functional
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    load = {"dtype": torch.float32, "device_map": "cpu"}
    quantized = AutoModelForCausalLM.from_pretrained(bf16_folder, quantization_config=quantization, **load)
    oracle, count = AutoModelForCausalLM.from_pretrained(bf16_folder, **load), 0
    for name, weight in quantized.named_parameters():
        if hasattr(weight, "quant_state"):
            oracle.get_parameter(name).data, count = functional.dequantize_4bit(weight, weight.quant_state), count + 1
    assert count == 3 * 5 + 3 + 2 * 3 * 9
    expected = gradients(adapted(oracle), IDS)
    for name, gradient in gradients(adapted(quantized), IDS).items():
        assert_close(gradient, expected[name], 1e-3)
