"""Plans stay within their limits, and a bad map is refused before any weight is read."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, FineGrainedFP8Config

from benchmarks.placement import KIMI_K2, MACHINES, V3
from modeling_deepseek_v3.errors import DeepseekV3Error, PlacementError
from modeling_deepseek_v3.loading import loader
from modeling_deepseek_v3.placement.plan import HOST, block_of
from modeling_deepseek_v3.placement.planner import STRATEGIES, plan_placement
from tests.placement.splits import EXPERTS, load
from tests.support import TINY


def assert_within_limits(plan):
    assert sum(use.weights for use in plan.usage.values()) == sum(plan.sizes.values())
    for device, use in plan.usage.items():
        assert device == "disk" or use.weights + use.reserved <= use.limit


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("config", "experts"), [(V3, 58 * 256), (KIMI_K2, 60 * 384)], ids=["V3", "Kimi-K2"])
def test_published_models_on_real_machines(config, experts, machine):
    plan = plan_placement(config, MACHINES[machine])
    assert_within_limits(plan)
    assert sum(use.experts for use in plan.usage.values()) == experts
    *faster, slowest = plan.usage
    trunk_devices = {device for device, use in plan.usage.items() if use.trunk_bytes}
    assert trunk_devices == (set(MACHINES[machine]) - set(HOST) or {"cpu"})
    if slowest in HOST:  # nothing spills while a faster device has room for one more expert of 44 MB
        assert all(use.limit - use.weights - use.reserved < 45e6 for use in map(plan.usage.get, faster))


def test_every_gpu_has_a_part_of_every_group_of_experts():
    experts = plan_placement(V3, MACHINES["8 × 141 GB"]).experts(30)
    assert list(experts) == list(range(8))
    for held in experts.values():
        per_group = Counter(expert // 32 for expert in held)
        assert len(per_group) == 8
        assert set(per_group.values()) <= {3, 4, 5}


def test_room_for_the_cache_grows_with_the_context():
    short, long = (plan_placement(V3, {0: "80GB"}, context=context).usage[0] for context in (8192, 108192))
    assert long.reserved - short.reserved == 100_000 * 61 * (512 + 64) * 2
    assert long.experts < short.experts


def test_the_embedding_is_the_first_to_leave_a_small_gpu():
    plan = plan_placement(V3, {0: "22GB", "cpu": "1TB"})
    trunk = [name for name in plan.sizes if block_of(name).expert is None]
    assert [name for name in trunk if plan.device_of(name) != 0] == ["model.embed_tokens"]


def test_strategies():
    def devices(strategy):
        return list(plan_placement(TINY, dict.fromkeys(range(3), "1GB"), strategy).usage)

    assert devices("auto") == devices("balanced") == [0, 1, 2]
    assert devices("balanced_low_0") == [1, 2]
    assert devices("sequential") == [0]


@given(
    limits=st.dictionaries(st.sampled_from([0, 1, 2, "cpu"]), st.integers(0, 6_000_000)),
    strategy=st.sampled_from(STRATEGIES),
    context=st.integers(0, 200),
    tied=st.booleans(),
)
def test_any_limits_are_kept(limits, strategy, context, tied):
    plan = plan_placement(TINY | {"tie_word_embeddings": tied}, limits, strategy, context)
    assert_within_limits(plan)
    first, second = plan.experts(1), plan.experts(2)
    assert all(abs(len(first.get(device, ())) - len(second.get(device, ()))) <= 2 for device in plan.usage)


@pytest.mark.parametrize("folder", ["fp8_folder", "bf16_folder"])
def test_a_loaded_model_lies_as_planned(request, gpus, folder):
    folder, limits = request.getfixturevalue(folder), {0: "2MB", "cuda:1": "2MB", "cpu": "0.7MB"}
    plan = plan_placement(AutoConfig.from_pretrained(folder), limits, context=32)
    placement = load(folder, dtype="auto", device_map="auto", max_memory=limits, context=32).placement()
    assert len(plan.usage) > 1
    assert placement.usage == plan.usage
    assert load(folder, device_map=plan.device_map).placement().device_map == placement.device_map


def test_the_table():
    assert str(plan_placement(V3, MACHINES["24 GB + 1 TB RAM"])).splitlines() == [
        "device   trunk  experts  expert bytes  reserved   limit",
        " GPU 0  19.1GB       18         793MB    4.11GB  24.0GB",
        "   cpu       -   14,830         653GB     973MB  1.00TB",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_map": {"model": "cpu"}}, "leaves out 'lm_head': 135kB"),
        ({"device_map": {"lm_head": "cpu", "model.layers": "cpu"}}, "leaves out 'model.embed_tokens', 'model.norm'"),
        ({"device_map": {}}, "leaves out 'model', 'lm_head'"),
        ({"device_map": {"": "cpu", f"{EXPERTS}.8": "disk"}}, f"names '{EXPERTS}.8'"),
        ({"device_map": {"": "cpu", 3: "disk"}}, "names 3"),
        ({"device_map": {"": "cpu"}, "max_memory": {"cpu": "1MB"}}, r"puts 2\.\d+MB on cpu, which has 1.00MB"),
        ({"device_map": {"": "cpu", "lm_head": 0}, "max_memory": {0: 1000}}, "puts 135kB on GPU 0, which has 1.00kB"),
        ({"device_map": {"": "cpu", "lm_head": 3}}, "GPU 3 was asked for, but PyTorch sees 3"),
        ({"device_map": "auto", "max_memory": {5: "1GB"}}, "GPU 5 was asked for"),
        ({"device_map": "auto", "max_memory": {"cpu": 0, "disk": "1MB"}}, "no room for at least"),
        ({"device_map": "auto", "max_memory": {"cpu": "plenty"}}, "'plenty' is no size"),
        ({"device_map": "auto", "context": -1}, "context is -1"),
        ({"device_map": {"": "ssd"}}, "'ssd' is no device"),
        ({"device_map": {"": None}}, "None is no device"),
        ({"device_map": ["cpu"]}, "must be a device, a strategy or a dictionary"),
        ({"device_map": {"": "cpu", "lm_head": 0, "lm_head.weight": 1}}, "tensors of lm_head on different devices"),
        ({"device_map": "disk", "quantization_config": FineGrainedFP8Config(dequantize=True)}, "as they are stored"),
    ],
)
def test_refusals_come_before_any_weight_is_read(fp8_folder, gpus, monkeypatch, arguments, message):
    monkeypatch.setattr(loader, "assign", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(DeepseekV3Error, match=message):
        load(fp8_folder, **arguments)


def test_sizes_are_those_after_conversion(bf16_folder):
    arguments = {"dtype": torch.bfloat16, "device_map": "cpu", "max_memory": {"cpu": "3MB"}}
    with pytest.raises(PlacementError, match="on cpu"):
        load(bf16_folder, **arguments)
    assert (
        load(bf16_folder, **arguments, quantization_config=FineGrainedFP8Config()).placement().usage["cpu"].weights
        < 3e6
    )
