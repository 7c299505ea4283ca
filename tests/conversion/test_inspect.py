import json

import pytest
from modeling_deepseek_v3.conversion import convert, inspect

from modeling_deepseek_v3 import ConfigError, PlacementError
from modeling_deepseek_v3.placement.planner import plan_placement
from tests.support import TINY, read_tensors

V3 = {"model_type": "deepseek_v3", "num_nextn_predict_layers": 1}  # the defaults are its shape
K2 = {"model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64, "n_routed_experts": 384}
K2 |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
MOONLIGHT = K2 | {"hidden_size": 2048, "intermediate_size": 11264, "moe_intermediate_size": 1408, "q_lora_rank": None}
MOONLIGHT |= {"num_hidden_layers": 27, "num_attention_heads": 16, "n_routed_experts": 64, "n_shared_experts": 2}
MOONLIGHT |= {"model_type": "deepseek_v3", "num_experts_per_tok": 6}
V2_LITE = MOONLIGHT | {"model_type": "deepseek_v2", "vocab_size": 102400, "intermediate_size": 10944}
V2 = V2_LITE | {"hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536, "q_lora_rank": 1536}
V2 |= {"num_hidden_layers": 60, "num_attention_heads": 128, "n_routed_experts": 160}


@pytest.fixture
def described(tmp_path):
    def describe(config, **options):
        (tmp_path / "any name.json").write_text(json.dumps(config))
        return inspect(tmp_path / "any name.json", **options)

    return describe


@pytest.mark.parametrize(
    ("config", "total", "active"),
    [
        (V3, 671_026_404_352, 37_552_282_624),
        (K2, 1_026_408_209_408, 32_861_477_888),
        ({"model_type": "kimi_k25", "text_config": K2}, 1_026_408_209_408, 32_861_477_888),
        (MOONLIGHT, 15_960_108_544, 2_914_774_528),
        (V2, 235_741_434_880, 21_375_800_320),
        (V2_LITE, 15_706_484_224, 2_661_150_208),
        ({"dim": 2048, "n_dense_layers": 1}, 15_706_484_224, 2_661_150_208),  # the inference code's defaults
    ],
)
def test_published_models_are_counted_exactly(described, config, total, active):
    report = described(config).to_dict()
    assert (report["total_parameters"], report["active_parameters"]) == (total, active)
    assert sum(size["total_parameters"] for size in report["components"].values()) == total
    assert bool(report["mtp"]["layers"]) == (config is V3)


def test_counts_and_bytes_are_those_of_the_files_and_the_model(fp8_folder, bf16_folder, model):
    report = inspect(fp8_folder)
    fp8, bf16 = (read_tensors(folder) for folder in (fp8_folder, bf16_folder))
    assert report.model.fp8_bytes + report.mtp.fp8_bytes == sum(tensor.nbytes for tensor in fp8.values())
    assert report.model.bf16_bytes + report.mtp.bf16_bytes == sum(tensor.nbytes for tensor in bf16.values())
    assert report.total_parameters == sum(p.numel() for name, p in model.named_parameters() if "scale" not in name)
    mtp = [
        name for name in bf16 if ".layers.3." in name and not name.endswith(("bias", "tokens.weight", "head.weight"))
    ]
    assert report.mtp.total_parameters == sum(bf16[name].numel() for name in mtp)


def test_no_weights_are_read_and_the_index_says_whether_there_is_mtp(fp8_folder, tmp_path):
    for shard in convert(fp8_folder, tmp_path, drop_mtp=True).glob("*.safetensors"):
        shard.unlink()
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    assert inspect(tmp_path).to_dict()["mtp"]["layers"] == []


def test_the_cache_is_set_beside_those_of_other_attention(described):
    report = described(V3, context=1000).to_dict()
    per_token = {"latent": 61 * 576 * 2, "grouped_query": 61 * 8 * 320 * 2, "full": 61 * 128 * 320 * 2}
    assert report["cache_bytes_per_token"] == per_token
    assert report["cache_bytes"]["latent"] == 70_272_000


def test_fields_can_be_overridden(described):
    before, after = described(V3), described(V3, overrides={"n_routed_experts": 512})
    assert after.total_parameters - before.total_parameters == 58 * 256 * (3 * 2048 + 1) * 7168
    assert after.active_parameters - before.active_parameters == 58 * 256 * 7168
    text = str(described(V3, overrides={"num_hidden_layers": 8, "moe_layer_freq": 2}))
    assert "dense layers  0-3, 5, 7\nMoE layers    4, 6\nMTP layers    8\n" in text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_experts": 512}, "try .*n_routed_experts"),
        ({"n_routed_experts": "many"}, "must be an integer"),
        ({"num_hidden_layers": 10**12}, "limit of 10,000"),
    ],
)
def test_bad_overrides_are_refused(described, overrides, message):
    with pytest.raises(ConfigError, match=message):
        described(V3, overrides=overrides)


def test_memory_sizes_give_the_plan_of_the_overridden_model(described):
    memory = {0: "4MB", "cpu": "3MB"}
    report = described(TINY, overrides={"n_routed_experts": 32}, context=16, max_memory=memory)
    assert report.placement == plan_placement(TINY | {"n_routed_experts": 32}, memory, context=16)
    assert sum(use["experts"] for use in report.to_dict()["placement"].values()) == 2 * 32
    assert str(report.placement) in str(report)


def test_a_plan_for_countless_experts_is_refused_before_they_are_listed(fp8_folder):
    with pytest.raises(PlacementError, match="limit of 250,000"):
        inspect(fp8_folder, overrides={"n_routed_experts": 10**9}, max_memory={"cpu": "1TB"})
