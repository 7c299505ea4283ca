"""The arguments of `from_pretrained`, the heads, and the guard around our loader."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from modeling_deepseek_v3.conversion import convert, verify
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BitsAndBytesConfig,
    PreTrainedModel,
)

from modeling_deepseek_v3 import (
    CheckpointError,
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    DeepseekV3ForTokenClassification,
    DeepseekV3Model,
    UnsupportedError,
)
from modeling_deepseek_v3.checkpoint.tensors import is_projection
from modeling_deepseek_v3.formats import METHODS, BlockFp8
from modeling_deepseek_v3.loading.plan import LoadPlan
from modeling_deepseek_v3.pretrained import DeepseekV3PreTrainedModel
from tests.support import assert_close, assert_same_bits, edit_config, read_tensors, token_ids, write_checkpoint

load = AutoModelForCausalLM.from_pretrained
IDS = token_ids(2, 7)
SWAP = {
    r"layers\.0\.input_layernorm": "spare",
    r"layers\.1\.input_layernorm": "layers.0.input_layernorm",
    "spare": "layers.1.input_layernorm",
}


def test_a_plan_is_a_value_that_takes_what_is_ours_and_leaves_the_callers_arguments(fp8_folder):
    given = {"device_map": "auto", "max_memory": {"cpu": "1GB"}, "context": 9, "n_group": 2, "dtype": torch.float16}
    before = copy.deepcopy(given)
    plan = LoadPlan.read(DeepseekV3Config, fp8_folder, given)
    assert (plan.placement.limits, plan.placement.context, plan.ranks) == ({"cpu": 10**9}, 9, None)
    assert (plan.config.n_group, plan.precision.stated.formats) == (2, (BlockFp8(),))
    assert given.keys() & plan.arguments.keys() == {"dtype"}
    assert given == before


@pytest.mark.parametrize("argument", [{"context": 9}, {"variant": "fp16", "gguf_file": "model.gguf"}, {"tp_size": 2}])
def test_an_argument_that_would_have_no_effect_is_refused(fp8_folder, argument):
    with pytest.raises(UnsupportedError, match=next(iter(argument))):
        DeepseekV3ForCausalLM.from_pretrained(fp8_folder, **argument)


def test_a_config_cannot_name_a_pickle_as_its_weights(tmp_path):
    edit_config(write_checkpoint(tmp_path), transformers_weights="adapter_model.bin", torch_dtype=...)
    torch.save({}, tmp_path / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="a pickle"):
        load(tmp_path)


def test_a_load_that_goes_around_our_loader_is_an_error(fp8_folder, monkeypatch):
    monkeypatch.delattr(DeepseekV3PreTrainedModel, "_load_pretrained_model")
    with pytest.raises(UnsupportedError, match=transformers.__version__):
        load(fp8_folder)


def test_key_mapping_renames_as_in_stock(bf16_folder):
    ours, stock = (
        loader.from_pretrained(bf16_folder, key_mapping=SWAP, dtype=torch.float32)(IDS).logits
        for loader in (AutoModelForCausalLM, transformers.DeepseekV3ForCausalLM)
    )
    assert_close(ours, stock)
    assert not torch.allclose(ours, load(bf16_folder, dtype=torch.float32)(IDS).logits, atol=1e-2)


@pytest.mark.parametrize("fp8", [True, False])
def test_a_checkpoint_that_needs_a_key_mapping_loads(tmp_path, fp8):
    def prefix(tensors):
        tensors.update({f"language_model.{name}": tensors.pop(name) for name in list(tensors)})

    options = {} if fp8 else {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    mapped = load(write_checkpoint(tmp_path, fp8, edit=prefix), key_mapping={r"^language_model\.": ""}, **options)
    expected = load(write_checkpoint(tmp_path / "plain", fp8), **options)
    assert_same_bits(mapped.state_dict() | mapped.dormant_mtp, expected.state_dict() | expected.dormant_mtp)


def test_a_key_mapping_that_loses_a_tensor_is_refused(fp8_folder):
    with pytest.raises(CheckpointError, match="key_mapping"):
        load(fp8_folder, key_mapping={"enorm": "hnorm"})


@pytest.mark.parametrize("device_map", [None, "auto", "disk"])
def test_the_token_classifier_runs_on_fp8_and_saves_its_head(fp8_folder, stock, tmp_path, device_map):
    model, info = AutoModelForTokenClassification.from_pretrained(
        fp8_folder, num_labels=3, dtype=torch.float32, device_map=device_map, output_loading_info=True
    )
    assert type(model) is DeepseekV3ForTokenClassification
    assert info["missing_keys"] == {"score.weight", "score.bias"}
    model.score.bias.data.normal_()
    assert_close(model(IDS).logits, model.score(stock.model(IDS).last_hidden_state))
    model.save_pretrained(tmp_path / "saved")
    assert verify(tmp_path / "saved").ok
    again = AutoModelForTokenClassification.from_pretrained(convert(tmp_path / "saved", tmp_path / "converted"))
    assert torch.equal(again(IDS).logits, model(IDS).logits)


def test_a_head_that_is_partly_stored_keeps_that_part_and_starts_the_rest(fp8_folder, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(fp8_folder).save_pretrained(tmp_path)
    model = AutoModelForTokenClassification.from_pretrained(tmp_path)
    assert torch.equal(model.score.weight, read_tensors(tmp_path)["score.weight"])
    assert not model.score.bias.any()


class WithValueHead(DeepseekV3ForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value_head = torch.nn.Linear(config.hidden_size, 1)
        self.register_buffer("mean", torch.zeros(()))


def test_a_subclass_saves_and_loads_a_head_of_its_own(fp8_folder, tmp_path):
    model = WithValueHead.from_pretrained(fp8_folder)
    model.mean.fill_(3)
    model.save_pretrained(tmp_path)
    assert_same_bits(WithValueHead.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("device_map", [None, "disk"])
def test_threads_make_the_first_drafting_call_together(fp8_folder, model, tmp_path, device_map):
    expected = model.generate(IDS[:1], max_new_tokens=12)
    fresh, barrier = load(fp8_folder, dtype=torch.float32, device_map=device_map), threading.Barrier(4, timeout=60)

    def generate(thread):
        barrier.wait()
        return fresh.generate(IDS[:1], max_new_tokens=12, use_mtp=thread > 0)

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(tokens, expected) for tokens in pool.map(generate, range(4)))
    assert len(fresh.model.layers) == 4
    fresh.save_pretrained(tmp_path)
    assert read_tensors(tmp_path).keys() == read_tensors(fp8_folder).keys()


@pytest.mark.parametrize(
    ("preset", "dtype", "largest"), [("FP8_DYNAMIC", torch.float8_e4m3fn, 448), ("W8A8", torch.int8, 127)]
)
@pytest.mark.parametrize("is_ours", [True, False])
def test_lora_gradients_pass_through_compressed_tensors_that_round_activations(
    tmp_path, monkeypatch, preset, dtype, largest, is_ours
):
    if not is_ours:  # as for a variant that only its own library reads
        monkeypatch.delitem(METHODS, "compressed-tensors")

    def quantize(tensors, keeps_codes):
        for name in [name for name in tensors if is_projection(name.removesuffix(".weight"))]:
            scale = tensors[name].float().abs().amax(1, keepdim=True) / largest
            scaled = tensors[name].float() / scale
            codes = (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
            tensors.update({name: codes, f"{name}_scale": scale} if keeps_codes else {name: codes.float() * scale})

    def gradients(folder):
        model = load(folder, dtype=torch.float32)
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(target_modules=["q_b_proj"], init_lora_weights=False))
        model(IDS, labels=IDS).loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])

    entry = QuantizationConfig(
        config_groups={"all": preset_name_to_scheme(preset, ["Linear"])},
        format="float-quantized" if dtype.is_floating_point else "int-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    ).model_dump(mode="json")
    for name, keeps_codes in ("packed", True), ("plain", False):
        write_checkpoint(
            tmp_path / name, False, edit=lambda t, k=keeps_codes: quantize(t, k), num_nextn_predict_layers=0
        )
    assert_close(gradients(edit_config(tmp_path / "packed", quantization_config=entry)), gradients(tmp_path / "plain"))


class Wrapper(PreTrainedModel):
    config_class, base_model_prefix = DeepseekV3Config, "model"

    def __init__(self, config):
        super().__init__(config)
        self.model = DeepseekV3Model(config)
        self.post_init()


def test_another_models_loader_never_fills_our_packed_weights(fp8_folder, bf16_folder):
    with pytest.raises(UnsupportedError, match="subclass DeepseekV3PreTrainedModel"):
        Wrapper.from_pretrained(fp8_folder)
    assert_same_bits(Wrapper.from_pretrained(bf16_folder).model.state_dict(), load(bf16_folder).model.state_dict())


def test_a_token_id_among_the_arguments_reaches_generation(fp8_folder, tmp_path):
    load(fp8_folder).save_pretrained(tmp_path)
    model = DeepseekV3ForCausalLM.from_pretrained(tmp_path, eos_token_id=7)
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 7
