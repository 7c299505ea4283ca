"""The router as a module that users hook, retune and cut, against stock's."""

import copy

import pytest
import torch

from modeling_deepseek_v3.errors import ConfigError
from tests.support import TINY, assert_close, token_ids

IDS = token_ids(2, 9)
SETTINGS = ["top_k", "num_experts", "hidden_dim", "num_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"]


@pytest.fixture(autouse=True, params=[False, True], ids=["kernels", "gradients"])
def gradients(request):
    with torch.set_grad_enabled(request.param):
        yield


@pytest.fixture
def both(model, stock):
    return model, copy.deepcopy(stock)


def router(model):
    return model.model.layers[1].mlp.gate


def keep_rows(gate, rows, of_bias=None):
    rows = torch.arange(rows) % len(gate.weight)
    gate.weight = torch.nn.Parameter(gate.weight[rows])
    gate.e_score_correction_bias = gate.e_score_correction_bias[rows if of_bias is None else slice(of_bias)]


def assert_same_routing(actual, expected):
    """Stock's experts come in no particular order."""
    assert_close(actual[0], expected[0], 1e-5)
    (indices, order), (wanted, wanted_order) = actual[2].sort(), expected[2].sort()
    assert torch.equal(indices, wanted)
    assert_close(actual[1].gather(1, order), expected[1].gather(1, wanted_order), 1e-5)


def test_it_has_the_settings_of_stock(both):
    ours, theirs = ({name: vars(router(each))[name] for name in SETTINGS} for each in both)
    assert ours == theirs


def test_a_hook_gets_the_input_and_outputs_of_stock(both):
    seen = []
    for each in both:
        router(each).register_forward_hook(lambda _, inputs, outputs: seen.append((*inputs, outputs)))
        each(IDS)
    assert_close(seen[0][0], seen[1][0], 1e-5)
    assert_same_routing(seen[0][1], seen[1][1])


@pytest.mark.parametrize("leading", [(), (3,), (2, 5), (2, 1, 3)])
def test_it_takes_any_leading_shape(both, leading):
    x = torch.randn(*leading, TINY["hidden_size"], generator=torch.Generator().manual_seed(0))
    assert_same_routing(*(router(each)(x) for each in both))


@pytest.mark.parametrize(
    "change",
    [
        {"top_k": 3},
        {"num_group": 2, "topk_group": 1},
        {"topk_group": 1},
        {"topk_group": 4, "top_k": 8},
        {"norm_topk_prob": False},
        {"routed_scaling_factor": 1},
    ],
    ids=str,
)
def test_a_changed_setting_holds_from_the_next_call(both, change):
    both[0](IDS)
    for each in both:
        vars(router(each)).update(change)
    assert_close(*(each(IDS).logits for each in both), 1e-5)


def test_a_compiled_router_follows_its_settings(both):
    ours, theirs = map(router, both)
    x = torch.randn(2, 3, TINY["hidden_size"], generator=torch.Generator().manual_seed(0))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for ours.top_k in (2, 3):
        theirs.top_k = ours.top_k
        assert_same_routing(compiled(x), theirs(x))


def test_a_router_cut_to_fit_its_settings_gives_the_logits_of_stock(both):
    for gate in map(router, both):
        keep_rows(gate, 6)
        gate.num_experts, gate.num_group = 6, 3
    assert_close(*(each(IDS).logits for each in both), 1e-5)


@pytest.mark.parametrize(
    ("rows", "of_bias", "change", "named"),
    [
        (4, 4, {}, "num_group=4"),  # a group is ranked by its best two
        (7, 7, {"num_group": 3}, "num_group=3"),
        (8, 8, {"num_group": 0}, "num_group=0"),
        (8, 8, {"topk_group": 0}, "topk_group=0"),
        (8, 8, {"top_k": 5}, "top_k=5"),  # the two chosen groups hold four
        (8, 8, {"top_k": 0}, "top_k=0"),
        (2, 2, {"top_k": 3, "num_group": 1, "topk_group": 1}, "top_k=3"),
        (8, 4, {}, "e_score_correction_bias"),
        (8, 8, {"num_experts": 4}, "num_experts"),
        (12, None, {"num_experts": 12}, "holds 8"),
    ],
)
def test_settings_that_do_not_fit_the_weights_are_refused(model, rows, of_bias, change, named):
    keep_rows(router(model), rows, of_bias)
    vars(router(model)).update(change)
    with pytest.raises(ConfigError, match=named):
        model(IDS)


@pytest.mark.parametrize("expert", [0, 7])
def test_nan_in_the_weight_reaches_the_logits(both, expert):
    for each in both:
        router(each).weight.data[expert, 3] = torch.nan
        assert each(IDS).logits.isnan().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bias_that_is_not_finite_moves_only_the_choice(both, value):
    for each in both:
        router(each).e_score_correction_bias[5] = value
    assert_close(*(each(IDS).logits for each in both), 1e-5)


def test_nan_in_a_token_reaches_its_gates_alone(both):
    x = torch.randn(3, TINY["hidden_size"], generator=torch.Generator().manual_seed(0))
    x[1, 7] = torch.nan
    for each in both:
        _, gates, indices = router(each)(x)
        assert gates.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]
        assert (indices[:, 0] != indices[:, 1]).all()
