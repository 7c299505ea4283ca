"""Integer products equal the exact product of activations that were rounded to int8 in blocks of 32."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given

from modeling_deepseek_v3.ops import SwiGLU, cpu, reference
from tests.cpu.test_formats import DECODED, MANY, a_few_examples, any_weight, kernels_only, weight  # noqa: F401
from tests.cpu.test_kernels import BF16, FP16, FP32, TOLERANCE, seeds
from tests.support import assert_close

pytestmark = pytest.mark.skipif(not cpu.target.HAS_BYTE_DOTS, reason="this processor keeps exact activations")

EXACT = [name for name in DECODED if name.startswith(("fp8", "awq", "gptq"))]


def rounded(x):
    blocks = F.pad(x.float(), (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    codes = (blocks * (torch.tensor(127.0) / largest)).round()
    return (codes.double() * largest / 127).flatten(-2)[..., : x.shape[-1]]


def rounding(*arguments, **options):
    return weight(*arguments, **options)._replace(may_round_input=True)


# FP16's tolerance is a fifth of what rounding changes, so an exact product would fail.
@pytest.mark.parametrize("name", [name for name in DECODED if name not in EXACT])
@pytest.mark.parametrize("tokens", [2, MANY])
@a_few_examples
@given(seeds)
def test_rounded_product(name, tokens, seed):
    w = any_weight(name, seed)._replace(may_round_input=True)
    x = torch.randn(tokens + seed % 3 * (tokens == MANY), w.shape[1]).to(FP16)
    assert_close(cpu.linear(x, w), reference.linear(rounded(x), w), TOLERANCE[FP16])


@pytest.mark.parametrize("tokens", [2, 200])
def test_long_rows_many_outputs_and_an_adapter_on_exact_activations(tokens):
    torch.manual_seed(0)
    x, w = torch.randn(tokens, 2304).to(FP16), rounding("Q4_K", 2100, 2304, rank=3)
    base = reference.linear(rounded(x), w._replace(adapters=()))
    assert_close(cpu.linear(x, w), reference.add_adapters(base, x.double(), w), TOLERANCE[FP16])


@pytest.mark.parametrize(("name", "dtype"), [("Q4_K", FP32), ("fp8-rows", BF16), ("awq", BF16), ("plain", BF16)])
def test_fp32_activations_and_other_weights_stay_exact(name, dtype):
    torch.manual_seed(0)
    x, w = torch.randn(2, 256).to(dtype), weight(name, 16, 256)
    assert torch.equal(cpu.linear(x, w._replace(may_round_input=True)), cpu.linear(x, w))


def test_gradients_stay_exact():
    torch.manual_seed(0)
    gradient, w = torch.randn(MANY, 256).to(BF16), weight("Q4_K", 256, 256)
    assert torch.equal(cpu.input_gradient(gradient, w._replace(may_round_input=True)), cpu.input_gradient(gradient, w))


def test_a_token_gets_the_same_bits_alone_and_among_a_few():
    torch.manual_seed(0)
    x, w = torch.randn(8, 6144).to(FP16), rounding("Q4_K", 72, 6144)  # such long rows go in passes
    alone = torch.cat([cpu.linear(row, w) for row in x.split(1)])
    assert all(torch.equal(cpu.linear(x[:count], w), alone[:count]) for count in (2, 8))


@pytest.mark.parametrize("tokens", [2, MANY])
@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_its_own_token_alone(tokens, odd):
    torch.manual_seed(0)
    x, w = torch.randn(tokens, 256).to(FP16), rounding("Q4_K", 20, 256)
    x[0, 77], x[1] = odd, 0
    output = cpu.linear(x, w)
    assert not output[0].isfinite().any()
    assert output[1:].isfinite().all()
    assert not output[1].any()


@pytest.mark.parametrize("tokens", [12, 40], ids=["one busy expert among idle ones", "one idle among busy ones"])
def test_experts_with_uneven_loads(tokens):
    torch.manual_seed(0)
    weights = {
        index: SwiGLU(rounding("Q4_K", 160, 256), rounding("Q6_K", 160, 256), rounding("Q4_0", 256, 160))
        for index in range(4)
    }
    x, gates = torch.randn(tokens, 256).to(FP16), torch.rand(tokens, 2)
    indices = torch.stack([torch.zeros(tokens).long(), 1 + torch.arange(tokens) % 2], 1)
    indices[0, 1] = 3

    def expert(index, rows):
        gate, up, down = weights[index]
        hidden = F.silu(reference.linear(rounded(rows), gate)) * reference.linear(rounded(rows), up)
        return reference.linear(rounded(hidden.to(FP16)), down)

    expected = reference.mix(x.double(), indices, gates, weights, expert)
    assert_close(cpu.experts(x, indices, gates, weights), expected, 2 * TOLERANCE[FP16])
