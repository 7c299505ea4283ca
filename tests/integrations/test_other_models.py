"""Models that nest or resemble ours behave as they do without the import."""

import copy
import json
from contextlib import contextmanager

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GenericForQuestionAnswering
from transformers.models.auto import modeling_auto

from modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3ForSequenceClassification, DeepseekV3Model
from modeling_deepseek_v3.pretrained import DeepseekV3PreTrainedModel
from tests.support import TINY, token_ids
from tests.training.adapting import logits

IDS = token_ids(2, 8)
TEXT = {name: value for name, value in TINY.items() if name not in ("architectures", "torch_dtype")}
MAPPINGS = {name: one for name, one in vars(modeling_auto).items() if type(one) is type(transformers.MODEL_MAPPING)}
KIMI_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
COMPOSITES = {
    "kimi_k25": lambda text: transformers.Kimi_K25ForConditionalGeneration(
        transformers.Kimi_K25Config(text_config=text, vision_config=KIMI_VISION, projection_hidden_size=16)
    ),
    "llava": lambda text: transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(text_config=text, vision_config=dict(KIMI_VISION))
    ),
}


@contextmanager
def without_us():
    """The Auto classes as they were before the import. With no entry of ours, a patch has nothing to choose."""
    with pytest.MonkeyPatch.context() as patch:
        for mapping in (transformers.CONFIG_MAPPING, *MAPPINGS.values()):
            patch.setattr(mapping, "_extra_content", {})
        for kind in (type(transformers.CONFIG_MAPPING), type(transformers.MODEL_MAPPING)):
            patch.setattr(kind, "__getitem__", getattr(kind.__getitem__, "__wrapped__", kind.__getitem__))
        yield


def is_ours(value):
    return type(value).__module__.startswith("modeling_deepseek_v3")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("build", COMPOSITES.values(), ids=COMPOSITES)
def test_a_composite_loads_and_saves_as_without_the_import(build, tmp_path):
    with without_us():
        cls = type(built := build(copy.deepcopy(TEXT)))
        built.save_pretrained(tmp_path / "source")
        before = cls.from_pretrained(tmp_path / "source")
        before.save_pretrained(tmp_path / "before")
    after = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "source")
    after.save_pretrained(tmp_path / "after")
    assert torch.equal(logits(after, IDS), logits(before, IDS))
    assert type(after.config.text_config) is transformers.DeepseekV3Config
    assert files_in(tmp_path / "after") == files_in(tmp_path / "before")


@pytest.mark.parametrize("build", COMPOSITES.values(), ids=COMPOSITES)
def test_a_composite_that_is_given_our_config_builds_stocks_model(build, tmp_path):
    built = build(DeepseekV3Config(**TEXT))
    assert not any(map(is_ours, built.modules()))
    assert built.model.language_model.config is built.config.text_config
    built.save_pretrained(tmp_path)
    assert torch.equal(logits(type(built).from_pretrained(tmp_path), IDS), logits(built, IDS))


def test_every_composite_that_can_nest_this_model_builds_stocks():
    """Each is stopped at the nested model, so none is built whole."""

    class Reached(BaseException):
        pass

    def stop(model, *args, **kwargs):
        raise Reached(type(model))

    slots = [
        (config, key)
        for config in transformers.CONFIG_MAPPING.values()
        for key, kind in config.sub_configs.items()
        if kind is AutoConfig and any(word in key for word in ("text", "decoder", "language", "llm"))
    ]
    nested, built = {}, {}
    with pytest.MonkeyPatch.context() as patch, torch.device("meta"):
        for cls in (DeepseekV3Model, transformers.DeepseekV3Model):
            patch.setattr(cls, "__init__", stop)
        for config, key in slots:
            try:
                outer = config(**{key: copy.deepcopy(TEXT)})
                nested[config] = type(getattr(outer, key))
                setattr(outer, key, DeepseekV3Config(**TEXT))  # the harder case
                next(mapping[config] for mapping in MAPPINGS.values() if config in mapping)(outer)
            except Reached as reached:
                built[config] = reached.args[0]
            except Exception:  # it cannot nest this model, or needs a library that is not installed
                continue
    assert len(built) >= 30 and transformers.Kimi_K25Config in built
    assert set(built.values()) == {transformers.DeepseekV3Model}
    assert DeepseekV3Config not in nested.values()


def test_only_our_model_types_have_new_entries():
    ours = {transformers.CONFIG_MAPPING[name] for name in ("deepseek_v3", "kimi_k2")}
    assert transformers.CONFIG_MAPPING._extra_content.keys() == {"deepseek_v3", "kimi_k2"}
    others = [transformers.CONFIG_MAPPING[name] for name in transformers.CONFIG_MAPPING._mapping]
    assert {config for config in others if not config.__module__.startswith("transformers.")} == {DeepseekV3Config}
    heads = {name for name, mapping in MAPPINGS.items() if transformers.DeepseekV3Config in mapping}
    assert len(heads) >= 4
    for name, mapping in MAPPINGS.items():
        assert mapping._extra_content.keys() == (ours if name in heads else set())
    for mapping in map(MAPPINGS.get, heads):
        stock = mapping[transformers.DeepseekV3Config]
        assert stock.__module__.startswith("transformers.")
        for config in ours:
            assert issubclass(mapping[config], DeepseekV3PreTrainedModel) and mapping[config].__name__ == stock.__name__


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v32", "sarvam_mla", "glm4_moe_lite", "youtu", "mistral4"])
def test_a_lookalike_is_built_as_without_the_import(name):
    def build():
        config = AutoConfig.for_model(name)
        config.num_hidden_layers = 1
        with torch.device("meta"):
            return config.to_dict(), [type(module) for module in AutoModel.from_config(config).modules()]

    with without_us():
        expected = build()
    assert build() == expected


@pytest.mark.parametrize("head", ["Sequence", "Token"])
def test_stocks_head_keeps_stocks_trunk_with_our_config(bf16_folder, head):
    cls = getattr(transformers, f"DeepseekV3For{head}Classification")
    given = cls.from_pretrained(bf16_folder, config=AutoConfig.from_pretrained(bf16_folder))
    assert torch.equal(given.model(IDS)[0], cls.from_pretrained(bf16_folder).model(IDS)[0])


class Wrapper(PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, config, make=lambda: AutoModelForCausalLM.from_config(AutoConfig.for_model(**TEXT))):
        super().__init__(config)
        self.inner = make()
        self.post_init()


def test_a_users_wrapper_saves_and_loads(tmp_path):
    (built := Wrapper(PreTrainedConfig())).save_pretrained(tmp_path)
    assert type(built.inner) is transformers.DeepseekV3ForCausalLM
    assert torch.equal(logits(Wrapper.from_pretrained(tmp_path).inner, IDS), logits(built.inner, IDS))


def test_whatever_stocks_loader_will_not_fill_is_ours(fp8_folder):
    class Subclass(DeepseekV3ForSequenceClassification):
        def __init__(self, config):
            super().__init__(config)
            self.second = AutoModel.from_config(config)

    class NewHead(GenericForQuestionAnswering, DeepseekV3PreTrainedModel):
        pass

    class Plain(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.model = AutoModel.from_config(config)

    config = DeepseekV3Config(**TEXT)
    trunks = [
        AutoModel.from_config(config),
        Subclass(config).second,
        *(cls(config).model for cls in (DeepseekV3ForSequenceClassification, Subclass, NewHead, Plain)),
        Wrapper(PreTrainedConfig(), lambda: DeepseekV3ForSequenceClassification(config)).inner.model,
        Wrapper(PreTrainedConfig(), lambda: AutoModel.from_pretrained(fp8_folder)).inner,
    ]
    assert {type(trunk) for trunk in trunks} == {DeepseekV3Model}


@pytest.mark.parametrize("reader", [AutoConfig, transformers.GenerationConfig])
def test_another_models_file_with_a_byte_order_mark_is_still_refused(tmp_path, reader):
    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).write_text(json.dumps({"model_type": "llama"}), "utf-8-sig")
    with pytest.raises(OSError, match="not a valid JSON"):
        reader.from_pretrained(tmp_path)
