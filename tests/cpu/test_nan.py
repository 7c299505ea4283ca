"""No kernel turns NaN into a number: each gives it where the reference does."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3.ops import KeyMask, cpu, reference
from tests.cpu.test_kernels import BF16, FP16, FP32, feed_forward, weight
from tests.support import token_ids, write_checkpoint

pytestmark = pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
both_signs = pytest.mark.parametrize("code", [0x7F, 0xFF])
few_and_many = pytest.mark.parametrize("tokens", [1, 3, 20])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spoil(matrix, code, row=5, column=130):
    matrix.data.view(torch.uint8)[row, column] = code
    return matrix


def assert_same_nan(name, *arguments):
    actual, expected = (getattr(backend, name)(*arguments).isnan() for backend in (cpu, reference))
    assert expected.any()
    assert torch.equal(actual, expected)


@both_signs
@few_and_many
def test_a_nan_code_in_a_product_and_its_gradient(dtype, code, tokens):
    w, bounds = spoil(weight(40, 200), code), torch.tensor([0, tokens])
    x, gradient = torch.randn(tokens, 200).to(dtype), torch.randn(tokens, 40).to(dtype)
    assert_same_nan("linear", x, w)
    assert_same_nan("input_gradient", gradient, w)
    assert_same_nan("grouped_linear", x, {0: w}, bounds)
    assert_same_nan("grouped_linear", gradient, {0: w}, bounds, True)


@few_and_many
@pytest.mark.parametrize("projection", ["gate", "up", "down"])
def test_a_nan_code_in_an_expert(dtype, projection, tokens):
    x, weights = torch.randn(tokens, 136).to(dtype), {index: feed_forward(136, 150) for index in range(2)}
    spoil(getattr(weights[0], projection), 0x7F)
    assert_same_nan("swiglu", x, weights[0])
    assert_same_nan("experts", x, torch.arange(tokens)[:, None] % 2, torch.rand(tokens, 1), weights)


@pytest.mark.parametrize("keys", [9, 700])  # one segment, and several that are merged
@pytest.mark.parametrize("spoiled", ["query", "latents", "rope_keys", "rows for keys", "rows for values"])
def test_nan_in_absorbed_attention(dtype, spoiled, keys):
    shapes = {"query": (1, 3, 22 + 10), "latents": (keys, 150), "rope_keys": (keys, 10)}
    inputs, up = {name: torch.randn(2, *rest).to(dtype) for name, rest in shapes.items()}, weight(3 * (22 + 19), 150)
    if spoiled in inputs:
        inputs[spoiled][0].view(-1)[4] = torch.nan
    else:
        spoil(up, 0xFF, row=5 if spoiled == "rows for keys" else 25)
    assert_same_nan("absorbed_attention", *inputs.values(), up, KeyMask(torch.full((2, 1), keys)), 0.2)


@pytest.mark.parametrize(
    ("spoiled", "column"), [(0, 4), (1, 4), (1, 40), (2, 4)], ids=["query", "key", "value", "rope"]
)
def test_nan_in_expanded_attention_and_its_gradient(dtype, spoiled, column):
    inputs = [torch.randn(2, *rest).to(dtype) for rest in [(5, 3, 42), (200, 3, 59), (200, 10)]]
    inputs[spoiled][0].view(-1)[column] = torch.nan
    arguments = *(x.requires_grad_() for x in inputs), KeyMask(torch.full((2, 5), 200)), 0.3
    outputs = cpu.expanded_attention(*arguments), reference.attention_with_weights(*arguments)[0]
    results = [(output, *torch.autograd.grad(output.sum(), inputs)) for output in outputs]
    for actual, expected in zip(*results, strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())


def test_nan_in_a_norm(dtype):
    x = torch.randn(3, 50).to(dtype)
    x[1, 49] = torch.nan
    assert_same_nan("rms_norm", x, torch.ones(50, dtype=dtype), 1e-6)


@torch.no_grad()
def test_a_nan_code_in_a_checkpoint_reaches_the_logits(dtype, tmp_path):
    write_checkpoint(tmp_path, edit=lambda tensors: spoil(tensors["model.layers.0.mlp.down_proj.weight"], 0x7F))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    assert model(token_ids(1, 4)).logits.isnan().all()
