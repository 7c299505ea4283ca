"""Every packed format through every loop, against the reference in FP64. Each new loop costs a compilation."""

import ctypes
import mmap

import pytest
import torch
from hypothesis import given, settings

from modeling_deepseek_v3.formats import PLAIN, BlockFp8, PackedIntegers
from modeling_deepseek_v3.formats.gguf import SplitUpProjection
from modeling_deepseek_v3.ops import LowRank, SwiGLU, Weight, cpu, reference
from modeling_deepseek_v3.ops.recording import record
from tests.cpu.test_kernels import BF16, FP32, TOLERANCE, key_mask, seeds
from tests.formats.samples import FORMATS, random_weight
from tests.support import assert_close, assert_same_bits

DECODED = {name: format for name, format in FORMATS.items() if "reordered" not in name} | {
    "int4-256": PackedIntegers(4, 256),  # a group is longer than a span
    "int4-rows-zeros": PackedIntegers(4, 0, has_zeros=True),
    "int8-32-zeros": PackedIntegers(8, 32, has_zeros=True),
    "fp8-blocks-of-32": BlockFp8((8, 32)),
}
every_format = pytest.mark.parametrize("name", DECODED)
a_few_examples = settings(max_examples=6)
MANY = 11


@pytest.fixture(autouse=True)
def kernels_only(monkeypatch, request):
    if "falls_back" not in request.node.name:
        for module in (cpu.attention, cpu.gradients, cpu.projections, cpu.values):
            monkeypatch.setattr(module, "reference", None)
        monkeypatch.setattr(cpu.projections, "_linear_by_pytorch", None)
        monkeypatch.setattr(cpu.target, "HAS_MATRIX_UNIT", False)


def fenced(tensor):
    """A copy that ends where readable memory does, as the last tensor of a mapped file may."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def weight(name, rows, columns, rank=0, scales="bfloat16"):
    if name == "plain":
        return Weight(torch.randn(rows, columns).to(BF16) * columns**-0.5)
    w = random_weight(DECODED[name], rows, columns, scales)
    return Weight.of(w.format, [fenced(part) for part in w.parts])._replace(adapters=adapters(rows, columns, rank))


def adapters(rows, columns, rank):
    return (LowRank(torch.randn(rank, columns) * columns**-0.5, torch.randn(rows, rank), 0.3),) if rank else ()


def any_weight(name, seed):
    """An odd number of tiles each way, so that rows end within a span if the format lets them."""
    torch.manual_seed(seed)
    height, width = DECODED[name].tile
    rows, columns = (2 * int(torch.randint(most, ())) + 1 for most in (150 // height, 800 // width))
    return weight(name, max(rows, 9) * height, (1 if seed % 4 == 0 else columns) * width)


@every_format
@a_few_examples
@given(seeds)
def test_dequantize_has_the_bits_of_the_reference(name, seed):
    w = any_weight(name, seed)
    assert_same_bits({0: cpu.dequantize(w, FP32)}, {0: reference.dequantize(w, FP32)})


@pytest.mark.parametrize("name", ["MXFP4", "mxfp4", "nvfp4"])
def test_every_byte_is_a_scale(name):
    torch.manual_seed(0)
    w = weight(name, 256, 32)
    w.parts[name != "MXFP4"].view(torch.uint8)[:, 0] = torch.arange(256)
    actual, expected = (backend.dequantize(w, FP32) for backend in (cpu, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scales", ["float16", "float32"])
def test_scales_keep_their_dtype(scales):
    torch.manual_seed(0)
    w, x = weight("int4", 20, 96, scales=scales), torch.randn(1, 96)
    assert_same_bits({0: cpu.dequantize(w, BF16)}, {0: reference.dequantize(w, BF16)})
    assert_close(cpu.linear(x, w), reference.linear(x.double(), w), TOLERANCE[FP32])


@every_format
@pytest.mark.parametrize(("dtype", "tokens"), [(BF16, 2), (BF16, MANY), (FP32, 2)])
@a_few_examples
@given(seeds)
def test_linear(name, dtype, tokens, seed):
    w = any_weight(name, seed)
    x = torch.randn(tokens, w.shape[1]).to(dtype)
    assert_close(cpu.linear(x, w), reference.linear(x.double(), w), TOLERANCE[dtype])


@every_format
@pytest.mark.parametrize(("dtype", "tokens"), [(FP32, 1), (BF16, MANY)])
@a_few_examples
@given(seeds)
def test_input_gradient(name, dtype, tokens, seed):
    w = any_weight(name, seed)
    gradient = torch.randn(tokens, w.shape[0]).to(dtype)
    assert_close(cpu.input_gradient(gradient, w), reference.input_gradient(gradient.double(), w), TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["Q4_K", "awq"])
def test_a_token_gets_the_same_bits_alone_and_among_a_few(name):
    torch.manual_seed(0)
    x, w = torch.randn(8, 6144).to(BF16), weight(name, 72, 6144)  # such long rows go in passes
    alone = torch.cat([cpu.linear(row, w) for row in x.split(1)])
    assert_close(alone, reference.linear(x.double(), w), TOLERANCE[BF16])
    for count in (2, 8):
        assert torch.equal(cpu.linear(x[:count], w), alone[:count])


def mixed_experts(rank=0):
    """Gate and up want other orders of their input, or sums of it, or sum across their rows."""
    names = [("Q4_K", "Q6_K", "Q4_0"), ("awq", "Q4_K", "Q5_1")]
    return {
        index: SwiGLU(weight(gate, 160, 256, rank), weight(up, 160, 256), weight(down, 256, 160, rank))
        for index, (gate, up, down) in enumerate(names)
    }


@pytest.mark.parametrize(("tokens", "rank"), [(2, 0), (2, 3), (MANY, 0)])
def test_a_feed_forward_in_several_formats(tokens, rank):
    torch.manual_seed(0)
    x = torch.randn(tokens, 256).to(BF16)
    for weights in mixed_experts(rank).values():
        assert_close(cpu.swiglu(x, weights), reference.swiglu(x.double(), weights), 2 * TOLERANCE[BF16])


@pytest.mark.parametrize("indices", [[[0, 1], [1, 5]], [[0, 0], [0, 1]]], ids=["distinct", "one expert twice"])
def test_experts_in_several_formats(indices):
    torch.manual_seed(0)
    x, arguments = torch.randn(2, 256).to(BF16), (torch.tensor(indices), torch.rand(2, 2), mixed_experts())
    assert_close(cpu.experts(x, *arguments), reference.experts(x.double(), *arguments), 2 * TOLERANCE[BF16])


@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_linear_in_several_formats(transposed):
    torch.manual_seed(0)
    weights = {group: weight(name, 648, 768) for group, name in enumerate(["Q4_K", "gptq", "Q6_K"])}
    x, bounds = torch.randn(240, 648 if transposed else 768).to(BF16), torch.tensor([0, 20, 40, 240])
    expected = reference.grouped_linear(x.double(), weights, bounds, transposed)
    assert_close(cpu.grouped_linear(x, weights, bounds, transposed), expected, TOLERANCE[BF16])


def check_absorbed_attention(up, plain):
    inputs = [torch.randn(2, *rest).to(BF16) for rest in [(1, 3, plain + 10), (40, 256), (40, 10)]]
    arguments = up, key_mask("causal", 1, 40), 0.2
    expected = reference.absorbed_attention(*(x.double() for x in inputs), *arguments)
    assert_close(cpu.absorbed_attention(*inputs, *arguments), expected, 2 * TOLERANCE[BF16])


@pytest.mark.parametrize(("name", "plain"), [("Q4_K", 22), ("int4-128-zeros", 22), ("awq", 128), ("gptq", 128)])
def test_absorbed_attention(name, plain):
    torch.manual_seed(0)
    check_absorbed_attention(weight(name, 3 * (plain + 128), 256), plain)


@pytest.mark.parametrize(("keys", "values", "rank"), [("Q5_0", "Q4_K", 0), ("Q5_0", "Q4_K", 3), ("plain", "Q6_K", 0)])
def test_absorbed_attention_with_a_split_projection(keys, values, rank):
    torch.manual_seed(0)
    format = SplitUpProjection(DECODED.get(keys, PLAIN), DECODED[values], 32, 20, 256)
    up = Weight.of(format, [weight(keys, 3 * 256, 32).data, weight(values, 3 * 20, 256).data])
    check_absorbed_attention(up._replace(adapters=adapters(3 * 52, 256, rank)), 32)


@pytest.mark.parametrize("tokens", [2, MANY])
def test_a_split_projection_expands_latents_while_packed(tokens):
    torch.manual_seed(0)
    format, x = SplitUpProjection(DECODED["Q5_0"], DECODED["Q4_K"], 32, 20, 256), torch.randn(1, tokens, 256).to(BF16)
    up = Weight.of(format, [weight("Q5_0", 3 * 256, 32).data, weight("Q4_K", 3 * 20, 256).data])
    assert_close(cpu.linear(x, up), reference.linear(x.double(), up), TOLERANCE[BF16])


def test_a_split_projection_is_dequantized_by_halves():
    torch.manual_seed(0)
    format = SplitUpProjection(DECODED["Q5_0"], DECODED["Q4_K"], 32, 20, 256)
    up = Weight.of(format, [weight("Q5_0", 3 * 256, 32).data, weight("Q4_K", 3 * 20, 256).data])
    assert_same_bits({0: cpu.dequantize(up, FP32)}, {0: reference.dequantize(up, FP32)})


def test_selected_rows_are_dequantized_again_in_a_replay():
    torch.manual_seed(0)
    w, ids = weight("Q6_K", 50, 256), torch.tensor([3, 4])
    rows, replay = record(lambda: cpu.dequantize(w._replace(data=w.data[ids]), FP32))
    ids.copy_(torch.tensor([49, 0]))
    replay()
    assert torch.equal(rows, reference.dequantize(w, FP32)[ids])


def test_a_group_that_the_file_lacks_is_not_read():
    torch.manual_seed(0)
    w = weight("gptq", 8, 64)
    w.parts[3][:2] = 1
    expected = reference.dequantize(w, FP32)
    w.parts[3][:2] = torch.tensor([2, -1])
    assert torch.equal(cpu.dequantize(w, FP32), expected)


@pytest.mark.parametrize("format", [FORMATS["int4-64-reordered"], PackedIntegers(4, 96)], ids=["reordered", "96"])
def test_linear_falls_back_on_other_groups(format):
    torch.manual_seed(0)
    x, w = torch.randn(2, 192), random_weight(format, 20, 192)
    assert_close(cpu.linear(x, w), reference.linear(x.double(), w), TOLERANCE[FP32])


def test_a_short_part_falls_back_to_an_error():
    w = weight("int4", 20, 96)
    with pytest.raises(RuntimeError, match="size"):
        cpu.linear(torch.randn(1, 96), w._replace(scales=(w.scales[0][:10], *w.scales[1:])))
