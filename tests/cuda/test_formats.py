"""Every low-bit format through every loop, in the interpreter against the reference."""

import random

import pytest
import torch

from modeling_deepseek_v3.formats import PLAIN, PackedIntegers
from modeling_deepseek_v3.formats.gguf import SplitUpProjection, gguf_format
from modeling_deepseek_v3.formats.transposed import Awq, Gptq
from modeling_deepseek_v3.ops import KeyMask, SwiGLU, Weight, reference
from tests.cuda.operands import BF16, FP16, FP32, TOLERANCE, weight
from tests.formats.samples import FORMATS, random_weight
from tests.support import assert_close

cuda = pytest.importorskip("modeling_deepseek_v3.ops.cuda")

pytestmark = pytest.mark.usefixtures("interpreter")
# Groups that are no power of two, or a whole row, and a group index together with zeros.
ALL = FORMATS | {
    "int4-24-zeros-reordered": PackedIntegers(4, 24, has_zeros=True, is_reordered=True),
    "int8-40-zeros": PackedIntegers(8, 40, has_zeros=True),
    "awq-rows": Awq(0),
    "gptq-24-in-order": Gptq(24, has_groups=False),
}
every_format = pytest.mark.parametrize("name", ALL)


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    """A kernel that handed its work to the reference would agree with it."""

    class WithoutReference:
        def __getattr__(self, name):
            pytest.fail(f"reference.{name} ran in the place of a kernel")

    for module in (cuda.attention, cuda.dequantization, cuda.gradients, cuda.projections, cuda.routed):
        monkeypatch.setattr(module, "reference", WithoutReference())


def length(name, least, axis=1):
    """Drawn for each format: about `least`, and an odd number of its units, so that the last tile is partial."""
    unit = ALL[name].tile[axis]
    return unit * (random.Random(f"{name}{least}").randint(least, least * 5 // 4) // unit | 1)


def sample(name, rows, columns, dtype="bfloat16"):
    return random_weight(ALL[name], length(name, rows, 0), length(name, columns), dtype)


def same_bits(actual, expected):
    return actual.dtype == expected.dtype and torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


def assert_product(actual, x, w):
    """Tiles round the weights to the dtype of x, as the reference does. One row does not."""
    matrix = reference.dequantize(w, FP32 if len(x) == 1 else x.dtype)
    assert_close(actual, x.double() @ matrix.double().T, TOLERANCE[x.dtype])


@every_format
def test_dequantize_is_bit_exact(name):
    w = sample(name, 18, 520, "float32")
    assert same_bits(cuda.dequantize(w, FP32), reference.dequantize(w, FP32))
    few = sample(name, 1, 20).rows(0, ALL[name].tile[0])
    assert same_bits(cuda.dequantize(few, BF16), reference.dequantize(few, BF16))


@pytest.mark.parametrize("interpreter", ["A100"], indirect=True)
@pytest.mark.parametrize("name", ["fp8-rows", "nvfp4"])
def test_e4m3_is_decoded_without_fp8_units(interpreter, name):
    w = sample(name, 9, 70)
    assert same_bits(cuda.dequantize(w, FP32), reference.dequantize(w, FP32))


@pytest.mark.parametrize("name", ["MXFP4", "mxfp4"])
def test_every_exponent_is_exact(name):
    w = random_weight(ALL[name], 255, 32)
    w.parts[-1][:, 0] = torch.arange(255)
    assert same_bits(cuda.dequantize(w, FP32), reference.dequantize(w, FP32))


@every_format
@pytest.mark.parametrize(("tokens", "dtype", "columns"), [(1, FP32, 1100), (3, BF16, 300), (3, FP32, 70)])
def test_linear(name, tokens, dtype, columns):
    """Each takes several steps. Those of FP32 tiles are narrower than a run of a K type's bytes."""
    w = sample(name, 9, columns)
    x = torch.randn(tokens, w.shape[1]).to(dtype)
    assert_product(cuda.linear(x, w), x, w)


@pytest.mark.parametrize("name", ["int4-128-zeros", "Q4_K", "Q6_K", "awq", "gptq"])
def test_many_rows_keep_their_precision(name):
    w = sample(name, 136, 140)
    x = torch.randn(70, w.shape[1]).to(FP16)
    assert_product(cuda.linear(x, w), x, w)


@every_format
def test_grouped_gradients(name):
    weights = {group: sample(name, 70, 70) for group in (0, 2)}
    x, bounds = torch.randn(9, weights[0].shape[0]).to(FP16), torch.tensor([1, 4, 6, 9])
    expected = reference.grouped_linear(x.double(), weights, bounds, transposed=True)
    assert_close(cuda.grouped_linear(x, weights, bounds, transposed=True), expected, 2 * TOLERANCE[FP16])


def expert(gate, up, down, hidden=256, width=32):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return SwiGLU(*map(matrix_in, (gate, up, down), shapes))


def matrix_in(name, shape):
    return (
        random_weight(ALL[name], *shape)
        if name in ALL
        else weight(*shape, **{"fp8": {}, "plain": {"stored": FP32}}[name])
    )


def assert_experts(tokens, weights, dtype=FP32):
    x = torch.randn(tokens, weights[0].gate.shape[1]).to(dtype)
    gates, indices = torch.rand(tokens, len(weights) + 1).topk(len(weights) + 1)  # one is absent
    expected = reference.experts(x.double(), indices, gates, weights)
    assert_close(cuda.experts(x, indices, gates, weights), expected, 2 * TOLERANCE[dtype])


@every_format
@pytest.mark.parametrize(("tokens", "dtype"), [(1, FP32), (2, FP16)])
def test_experts(name, tokens, dtype):
    hidden = length(name, 20)
    gates = [random_weight(ALL[name], 8, hidden) for _ in range(3)]
    down = weight(hidden, 8, FP32)
    assert_experts(tokens, {0: SwiGLU(*gates[:2], down), 1: SwiGLU(*gates[1:], down)}, dtype)


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize(
    "names",
    [
        [("Q4_K", "Q5_K", "Q5_0")],  # gate and up share a launch
        [("awq", "fp8", "int4")],  # their tiles differ
        [("Q4_K", "plain", "nvfp4"), ("int4", "Q6_K", "gptq")],
    ],
)
def test_projections_and_experts_may_differ_in_format(tokens, names):
    assert_experts(tokens, {index: expert(*three) for index, three in enumerate(names)}, FP16)


def test_experts_may_differ_in_the_dtype_of_their_scales():
    shapes = (32, 64), (32, 64), (64, 32)
    experts = [SwiGLU(*(random_weight(ALL["int4"], *s, dtype) for s in shapes)) for dtype in ("bfloat16", "float16")]
    assert_experts(1, dict(enumerate(experts)))


def assert_attention(up, heads, plain):
    rank = up.shape[1]
    tensors = [torch.randn(shape).to(FP16) for shape in [(1, 1, heads, plain + 8), (1, 5, rank), (1, 5, 8)]]
    mask = KeyMask(torch.tensor([[5]]))
    expected = reference.absorbed_attention(*(x.double() for x in tensors), up, mask, 0.2)
    assert_close(cuda.absorbed_attention(*tensors, up, mask, 0.2), expected, 3 * TOLERANCE[FP16])


@pytest.fixture
def one_split(monkeypatch):
    """The keys need no sharing out here, and each program costs the interpreter time."""
    monkeypatch.setattr(cuda.attention, "_MOST_SPLITS", 1)


@every_format
def test_absorbed_attention(name, one_split, monkeypatch):
    monkeypatch.delattr(cuda.attention, "as_plain")
    assert_attention(random_weight(ALL[name], 2 * 40, length(name, 40)), 2, 24)


def test_heads_that_begin_within_a_word_of_awq(one_split):
    assert_attention(random_weight(ALL["awq"], 2 * 12, 64), 2, 5)


@pytest.mark.parametrize("names", [("Q5_0", "Q4_K"), ("plain", "Q8_0")])
def test_a_split_up_projection_stays_packed(names, one_split, monkeypatch):
    keys, values = matrix_in(names[0], (2 * 256, 32)), matrix_in(names[1], (2 * 20, 256))
    up = Weight(keys.data, (values.data,), SplitUpProjection(keys.format, values.format, 32, 20, 256))
    assert cuda.can_capture(up)
    monkeypatch.delattr(cuda.attention, "as_plain")
    assert_attention(up._replace(adapters=weight(*up.shape, ranks=(2,)).adapters), 2, 32)
    if keys.format != PLAIN:
        assert same_bits(cuda.dequantize(up, BF16), reference.dequantize(up, BF16))


@pytest.mark.parametrize("name", ["Q4_0", "MXFP4", "int4-128-zeros", "awq", "gptq"])
def test_a_view_of_some_rows(name):
    w, start = sample(name, 30, 100), ALL[name].tile[0]
    view = w.rows(start, 3 * start)
    assert same_bits(cuda.dequantize(view, FP32), reference.dequantize(w, FP32)[start : 3 * start])


def test_a_wrong_group_index_reads_inside_the_scales():
    w = sample("gptq", 8, 64)
    wrong = w._replace(scales=(*w.scales[:2], torch.full_like(w.scales[2], 10**6)))
    w.scales[2].fill_(len(w.scales[0]) - 1)
    assert same_bits(cuda.dequantize(wrong, FP32), reference.dequantize(w, FP32))


def test_halves_at_odd_addresses_are_refused():
    w = random_weight(ALL["Q4_0"], 2, 32)
    shifted = torch.zeros(w.data.numel() + 1, dtype=torch.uint8)[1:].view_as(w.data)
    with pytest.raises(ValueError, match="even addresses"):
        cuda.dequantize(w._replace(data=shifted), FP32)


def test_what_no_decoder_reads_is_dequantized_by_the_reference(monkeypatch):
    monkeypatch.undo()
    strided = random_weight(ALL["int4"], 8, 64)
    strided = strided._replace(scales=(strided.scales[0].T.contiguous().T, *strided.scales[1:]))
    ternary = Weight(torch.randint(60, (8, 66), dtype=torch.uint8), (), gguf_format("TQ2_0"))
    for w in (strided, ternary):
        x = torch.randn(2, w.shape[1])
        assert_product(cuda.linear(x, w), x, w)
        assert not cuda.can_capture(w)
    split = SplitUpProjection(PLAIN, ternary.format, 4, 8, 256)
    assert not cuda.can_capture(Weight(torch.zeros(256, 4), (ternary.data,), split))
