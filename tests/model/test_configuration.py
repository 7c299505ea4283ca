"""Every config field is honoured or refused by name."""

import json
import logging
import pickle

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from modeling_deepseek_v3 import ConfigError, DeepseekV3Config, DeepseekV3ForCausalLM
from tests.support import TINY, assert_close, token_ids, write_checkpoint

YARN = {"factor": 32, "beta_fast": 1, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
YARN |= {"original_max_position_embeddings": 16}
PLAIN = {name: value for name, value in TINY.items() if not name.startswith("rope_")}


@pytest.fixture
def no_warnings(recwarn, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    yield
    assert not [*recwarn, *caplog.get_records("call")]


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
@pytest.mark.parametrize("loader", [AutoModelForCausalLM, DeepseekV3ForCausalLM])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 50000, "rope_scaling": YARN | {"type": "yarn"}},
        {"rope_theta": 50000, "rope_scaling": YARN | {"rope_type": "yarn"}},
        {"rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 50000}},
    ],
)
def test_published_spellings_load_with_no_warning(tmp_path, no_warnings, rope, loader, model_type):
    fields = PLAIN | rope | {"model_type": model_type, "routed_scaling_factor": 2, "attention_dropout": 0}
    (write_checkpoint(tmp_path) / "config.json").write_text(json.dumps(fields))
    config = loader.from_pretrained(tmp_path).config
    assert config.rope_parameters.items() >= (YARN | {"rope_type": "yarn", "rope_theta": 50000}).items()
    assert (config.model_type, config.routed_scaling_factor) == (model_type, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scoring_func", "tanh"),
        ("topk_method", "sinkhorn"),
        ("hidden_act", "nothing"),
        ("hidden_size", "160"),
        ("hidden_size", 0),
        ("v_head_dim", None),
        ("moe_layer_freq", [0, 1, 1]),
        ("moe_layer_freq", 0),
        ("n_group", 3),
        ("n_group", 8),
        ("topk_group", 5),
        ("num_experts_per_tok", 5),
        ("qk_rope_head_dim", 15),
        ("routed_scaling_factor", float("nan")),
        ("routed_scaling_factor", float("inf")),
        ("rms_norm_eps", -1e-6),
        ("rope_theta", 0),
        ("rope_theta", "10000"),
        ("partial_rotary_factor", 0.5),
        ("index_topk", 2048),
        ("sliding_window", 128),
        ("mlp_bias", True),
        ("per_layer_config", {0: {"intermediate_size": 16}}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=f"^{name} "):
        DeepseekV3Config(**PLAIN | {name: value})


@pytest.mark.parametrize(
    ("rope", "named"),
    [
        ({"type": "mrope"}, "mrope"),
        ({"type": "yarn"}, "factor"),
        ({"type": "yarn", "factor": "40"}, "factor"),
        ({"factor": 4.0}, "rope_type"),
    ],
)
def test_incomplete_rope_scaling_is_refused_by_name(rope, named):
    with pytest.raises(ConfigError, match=named):
        DeepseekV3Config(**PLAIN, rope_scaling=rope)


def test_a_field_given_as_an_argument_is_checked_too(fp8_folder):
    with pytest.raises(ConfigError, match="topk_method"):
        AutoModelForCausalLM.from_pretrained(fp8_folder, topk_method="sinkhorn")


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, DeepseekV3ForCausalLM])
@pytest.mark.parametrize("argument", ["rope_scaling", "rope_parameters"])
@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
def test_new_rope_scaling_keeps_the_checkpoints_base(tmp_path, loader, argument):
    scaling, ids = YARN | {"type": "yarn"}, token_ids(1, 9)
    stated = write_checkpoint(tmp_path / "stated", rope_theta=50, rope_scaling=scaling)
    unscaled = write_checkpoint(tmp_path / "unscaled", rope_theta=50, rope_scaling=None)
    overridden = loader.from_pretrained(unscaled, dtype=torch.float32, **{argument: scaling})
    assert_close(overridden(ids).logits, loader.from_pretrained(stated, dtype=torch.float32)(ids).logits, 1e-6)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_a_config_survives_pickling_and_saving(tmp_path, model_type):
    config = AutoConfig.for_model(**TINY | {"model_type": model_type, "scoring_func": "softmax"})
    config.save_pretrained(tmp_path)
    for twin in (pickle.loads(pickle.dumps(config)), AutoConfig.from_pretrained(tmp_path)):
        assert type(twin) is type(config)
        assert twin.to_diff_dict() == config.to_diff_dict()
        assert (twin.model_type, twin.scoring_func) == (model_type, "softmax")


def test_stock_classes_and_other_models_stay_as_they_were(bf16_folder):
    stock = transformers.DeepseekV3ForCausalLM.from_pretrained(bf16_folder)
    assert type(stock).__module__.startswith("transformers.")
    assert type(stock.config) is transformers.DeepseekV3Config is not DeepseekV3Config
    assert stock.model.layers[1].mlp.experts.gate_up_proj.shape == (8, 288, 160)
    assert "rope_parameters" in stock.config.to_diff_dict()
    for model_type in ("deepseek_v2", "deepseek_v32", "llama"):
        assert AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(model_type))].__module__.startswith(
            "transformers."
        )


def test_stock_classes_take_our_config(bf16_folder):
    classifier = transformers.AutoModelForTokenClassification.from_pretrained(bf16_folder, num_labels=3)
    assert isinstance(classifier.config, DeepseekV3Config)
    assert classifier(token_ids(1, 4)).logits.shape == (1, 4, 3)


def test_our_model_takes_stocks_config(fp8_folder, model):
    config, ids = transformers.DeepseekV3Config.from_pretrained(fp8_folder), token_ids(1, 4)
    ours = DeepseekV3ForCausalLM.from_pretrained(fp8_folder, config=config, dtype=torch.float32)
    assert_close(ours(ids).logits, model(ids).logits, 1e-6)
