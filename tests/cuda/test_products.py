"""Projections, experts and the grouped products of training, in the interpreter against the reference."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modeling_deepseek_v3.formats import BlockFp8
from modeling_deepseek_v3.ops import SwiGLU, Weight, reference
from tests.cuda.operands import BF16, FP8, FP16, FP32, TOLERANCE, feed_forward, few_examples, quantized_linear, weight
from tests.support import assert_close

cuda = pytest.importorskip("modeling_deepseek_v3.ops.cuda")
from modeling_deepseek_v3.ops.cuda import activations, matrices, products  # noqa: E402
from modeling_deepseek_v3.ops.cuda import projections as dense  # noqa: E402

pytestmark = pytest.mark.usefixtures("interpreter")
both_cards = pytest.mark.parametrize("interpreter", ["A100", "H100"], indirect=True)
seeds = st.integers(0, 2**31)
# Tiles lie inside the first two; the others need a scale for each element.
blocks = st.sampled_from([(128, 128), (256, 128), (1, 128), (24, 40)])


def choices(tokens, experts, top_k):
    gates, indices = torch.rand(tokens, experts).topk(top_k)
    return indices, gates


@both_cards
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("tokens", [1, 5, 40])  # one row at a time; tiles of 16 rows; two tiles of 32
@few_examples
@given(seeds, st.integers(30, 200), st.integers(1, 300), blocks)
def test_linear(interpreter, dtype, tokens, seed, rows, columns, block):
    torch.manual_seed(seed)
    x = torch.randn(1, tokens, columns + 3).to(dtype)[..., 3:]
    w = weight(rows, columns, block=block)._replace(bias=torch.randn(rows).to(dtype) if seed % 2 else None)
    assert_close(cuda.linear(x, w), reference.linear(x.double(), w), TOLERANCE[dtype])


def test_a_long_row_takes_several_passes():
    x, w = torch.randn(1, 4500), weight(9, 4500)
    assert_close(cuda.linear(x, w), reference.linear(x.double(), w), TOLERANCE[FP32])


@both_cards
def test_every_code_is_decoded_exactly(interpreter):
    codes = torch.arange(256, dtype=torch.uint8)
    w = Weight(codes.masked_fill(codes & 0x7F == 0x7F, 0).view(FP8)[:, None], (torch.ones(2, 1),), BlockFp8())
    for tokens in (1, 2):
        assert torch.equal(cuda.linear(torch.ones(tokens, 1, dtype=BF16), w)[0], w.data.to(BF16)[:, 0])


@both_cards
@pytest.mark.parametrize("dtype", [BF16, FP32])
@few_examples
@given(seeds, st.integers(1, 150), st.integers(1, 300), blocks)
def test_dequantize_is_bit_exact(interpreter, dtype, seed, rows, columns, block):
    torch.manual_seed(seed)
    w = weight(rows, columns, block=block)
    assert torch.equal(cuda.dequantize(w, dtype), reference.dequantize(w, dtype))


@pytest.mark.parametrize("ue8m0", [False, True])
@few_examples
@given(seeds, st.integers(3, 40), st.integers(1, 300))
def test_activations_are_quantized_bit_for_bit(ue8m0, seed, rows, columns):
    torch.manual_seed(seed)
    x = (torch.randn(rows, columns) * 2.0 ** torch.randint(-20, 8, (rows, 1))).to(BF16)
    x[0], x[1] = 0, 448  # no NaN from a zero tile; a scale that is a power of two stays
    actual, (codes, scales) = activations.quantize_rows(x, ue8m0), BlockFp8((1, 128), ue8m0).quantize(x)
    assert torch.equal(actual.scales, scales)
    assert torch.equal(actual.values.view(torch.uint8), codes.view(torch.uint8))


@pytest.mark.parametrize(("dtype", "ue8m0", "ranks"), [(BF16, False, ()), (FP16, True, ()), (FP16, False, (5,))])
def test_many_rows_multiply_in_fp8(dtype, ue8m0, ranks):
    x, w = torch.randn(600, 200).to(dtype), weight(192, 200, ranks=ranks, ue8m0=ue8m0)  # more than eight tiles high
    assert_close(cuda.linear(x, w), quantized_linear(x, w), TOLERANCE[dtype])


@pytest.mark.parametrize("tokens", [3, 70])
def test_whole_blocks_are_read_without_masks(tokens):
    x, w = torch.randn(tokens, 256).to(FP16), weight(256, 256)
    expected = quantized_linear(x, w) if tokens > dense.FEW_ROWS else reference.linear(x.double(), w)
    assert_close(cuda.linear(x, w), expected, TOLERANCE[FP16])


@pytest.mark.parametrize(("interpreter", "dtype"), [("A100", FP16), ("H100", FP32)], indirect=["interpreter"])
def test_many_rows_keep_their_precision_without_fp8_units_or_in_fp32(interpreter, dtype):
    x, w = torch.randn(150, 200).to(dtype), weight(136, 200)
    assert_close(cuda.linear(x, w), reference.linear(x.double(), w), TOLERANCE[dtype])


@both_cards
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("tokens", [1, 5])
def test_every_code_is_decoded_exactly_and_nan_stays_nan(interpreter, dtype, tokens):
    w = weight(256, 16)
    w.data.view(torch.uint8).zero_()[:, 3] = torch.arange(256)
    x = torch.ones(tokens, 16, dtype=dtype)
    expected = reference.dequantize(w, FP32)[:, 3].to(dtype).expand(tokens, -1)
    torch.testing.assert_close(cuda.linear(x, w), expected, rtol=0, atol=0, equal_nan=True)


def test_cublas_gets_operands_that_pytorch_accepts(monkeypatch):
    """PyTorch's meta kernel checks the shapes and strides that its CUDA kernel needs."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    rows, matrix = (
        activations.quantize_rows(torch.randn(68, 1024).to(BF16), False),
        matrices.matrix_of(weight(384, 1024)),
    )
    assert dense.suits_cublas(rows, matrix)
    on_meta = activations.Rows(*(x.to("meta") for x in rows))
    product = dense.scaled_mm(
        on_meta, matrix._replace(data=matrix.data.to("meta"), scale=matrix.scale.to("meta")), BF16
    )
    assert (product.shape, product.dtype) == ((68, 384), BF16)
    assert not dense.suits_cublas(rows, matrices.matrix_of(weight(576, 1024)))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert not dense.suits_cublas(rows, matrix)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize(("stored", "ranks"), [(FP8, ()), (FP8, (3, 20)), (FP32, ())])
def test_swiglu(tokens, stored, ranks):
    x, weights = torch.randn(1, tokens, 136), feed_forward(136, 150, stored, ranks)
    assert_close(cuda.swiglu(x, weights), reference.swiglu(x.double(), weights), TOLERANCE[FP32])


@both_cards
@pytest.mark.parametrize(("dtype", "stored"), [(FP16, FP8), (BF16, BF16)])
@pytest.mark.parametrize("tokens", [1, 3, 25])  # unsorted; sorted, with idle experts; more than a tile for one expert
def test_experts(interpreter, dtype, stored, tokens):
    x, (indices, gates) = torch.randn(tokens, 136).to(dtype), choices(tokens, 6, 3)
    weights = {index: feed_forward(136, 40, stored) for index in range(6)}
    assert_close(
        cuda.experts(x, indices, gates, weights),
        reference.experts(x.double(), indices, gates, weights),
        2 * TOLERANCE[dtype],
    )


@few_examples
@given(seeds, st.sampled_from([1, 2, 9]), st.sets(st.integers(0, 4), min_size=1))
def test_experts_may_be_absent_or_differ_in_format_and_adapters(seed, tokens, present):
    torch.manual_seed(seed)
    x, (indices, gates) = torch.randn(tokens, 40), choices(tokens, 6, 5)
    indices[0, 0] = -1
    weights = {index: feed_forward(40, 24, (FP8, FP32)[index % 2], (2, 5)[: index % 3]) for index in present}
    expected = reference.experts(x.double(), indices, gates, weights)
    assert_close(cuda.experts(x, indices, gates, weights) + x, expected + x, TOLERANCE[FP32])


def test_experts_may_differ_in_width():
    x, (indices, gates) = torch.randn(4, 40), choices(4, 3, 2)
    weights = {index: feed_forward(40, width) for index, width in enumerate([16, 24, 16])}
    assert_close(cuda.experts(x, indices, gates, weights), reference.experts(x, indices, gates, weights), 5e-6)


@pytest.mark.parametrize("ranks", [(), (4,)])
def test_busy_experts_multiply_in_fp8(ranks):
    x, (indices, gates) = torch.randn(110, 136).to(FP16), choices(110, 3, 2)
    weights = {index: feed_forward(136, 150, ranks=ranks) for index in range(3)}
    expected = reference.experts(x, indices, gates, weights, lambda rows, w: quantized_linear(rows.float(), w))
    # A hidden value that FP16 moves across a rounding boundary of FP8 moves by a whole step, so compare norms.
    error = (cuda.experts(x, indices, gates, weights) - expected).float().norm() / expected.float().norm()
    unquantized = (reference.experts(x.float(), indices, gates, weights) - expected).norm() / expected.float().norm()
    assert error < 0.25 * unquantized


def test_sorting_is_stable_over_several_passes():
    indices = torch.randint(-1, 4, (1100, 2))
    groups = cuda.routed._sort(indices, 3)
    chosen, order = indices.flatten().sort(stable=True)
    assert torch.equal(groups.bounds, torch.searchsorted(chosen, torch.arange(4)))
    kept = slice(*groups.bounds[[0, -1]].tolist())
    assert torch.equal(groups.order[kept].long(), order[kept])


def test_the_table_of_addresses_is_reused_never_stale_and_keeps_no_weight():
    x, (indices, gates) = torch.randn(1, 32), choices(1, 2, 2)
    weights = {index: feed_forward(32, 16) for index in range(2)}
    cuda.experts(x, indices, gates, weights)
    uploads = matrices._upload.cache_info().misses
    cuda.experts(x, indices, gates, dict(weights))
    assert matrices._upload.cache_info().misses == uploads

    weights[1].up.data.data = weight(16, 32).data  # the same tensor object, at a new address
    assert_close(cuda.experts(x, indices, gates, weights), reference.experts(x, indices, gates, weights), 5e-6)
    codes = weakref.ref(weights[0].gate.data)
    del weights
    gc.collect()
    assert codes() is None


def test_a_bank_promises_only_the_alignment_that_it_has():
    aligned, shifted = Weight(torch.zeros(4, 16)), Weight(torch.zeros(65)[1:].view(4, 16))
    assert matrices.banks_of([(0, aligned)], 2)[0].alignment == 16
    assert matrices.banks_of([(0, aligned), (1, shifted)], 2)[0].alignment == 4


def test_offsets_past_two_to_the_31(tmp_path):
    """A sparse file gives strides of gigabytes for a few pages of memory."""

    def spread(tensor, name):
        stride = 2**31 // (len(tensor) - 2) // 16 * 16 + 16
        storage = torch.from_file(str(tmp_path / name), True, stride * len(tensor), dtype=tensor.dtype)
        return storage.as_strided(tensor.shape, (stride, 1)).copy_(tensor)

    x, w = torch.randn(70, 32).to(FP16), weight(20, 32)
    far_x, far_w = spread(x, "x"), w._replace(data=spread(w.data, "w"))
    for rows in (slice(1), slice(None, None, 2), slice(None)):
        assert torch.equal(cuda.linear(far_x[rows], far_w), cuda.linear(x[rows], w))
    assert torch.equal(cuda.dequantize(far_w, FP32), cuda.dequantize(w, FP32))
    assert torch.equal(cuda.rms_norm(far_x, x[0], 1e-6), cuda.rms_norm(x, x[0], 1e-6))
    indices, gates = choices(70, 2, 1)
    near, far = (SwiGLU(up, up, down) for down in [weight(32, 20)] for up in (w, far_w))
    assert torch.equal(cuda.experts(far_x, indices, gates, {1: far}), cuda.experts(x, indices, gates, {1: near}))
    latents, up, mask = x[None, :, :16], weight(16, 16), reference.KeyMask(torch.tensor([[70]]))
    query, far_latents = torch.randn(1, 1, 1, 24).to(FP16), far_x[None, :, :16]
    assert torch.equal(
        cuda.absorbed_attention(query, far_latents, far_latents, up, mask, 0.2),
        cuda.absorbed_attention(query, latents, latents, up, mask, 0.2),
    )


def test_a_wrong_width_is_refused_before_a_kernel_reads_past_the_input():
    with pytest.raises(ValueError, match=r"width 200 .* width 256"):
        cuda.linear(torch.randn(1, 200), weight(64, 256))


def test_no_tokens():
    x = torch.zeros(0, 32)
    assert cuda.swiglu(x, feed_forward(32, 16)).shape == (0, 32)
    assert cuda.experts(x, *choices(0, 2, 2), {0: feed_forward(32, 16)}).shape == (0, 32)


def test_a_kernel_is_launched_on_the_device_of_its_tensors(monkeypatch):
    entered, run = [], products._multiply_rows.run
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 3)
    monkeypatch.setattr(torch.cuda, "_exchange_device", entered.append)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda _: entered.append("left"))
    monkeypatch.setattr(products._multiply_rows, "run", lambda *a, **k: (entered.append("ran"), run(*a, **k)))
    cuda.linear(torch.randn(1, 16), weight(8, 16))
    assert entered == [3, "ran", "left"]


@both_cards
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stored", "shape"), [(FP8, (136, 150)), (FP32, (3, 150)), (FP32, (136, 1))])
def test_grouped_linear(interpreter, transposed, stored, shape):
    bounds = torch.tensor([2, 40, 40, 45, 52])  # rows before the first group, after the last, and in an absent one
    x, weights = torch.randn(55, shape[not transposed]).to(FP16), {g: weight(*shape, stored) for g in (0, 1, 3)}
    expected = reference.grouped_linear(x.double(), weights, bounds, transposed)
    assert_close(cuda.grouped_linear(x, weights, bounds, transposed), expected, TOLERANCE[FP16])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@few_examples
@given(seeds, st.sampled_from([1, 8, 140]), st.sampled_from([3, 140]))
def test_grouped_outer(dtype, seed, height, width):
    torch.manual_seed(seed)
    left, right, bounds = (
        torch.randn(55, height).to(dtype),
        torch.randn(55, width).to(dtype),
        torch.tensor([2, 40, 40, 52]),
    )
    expected = reference.grouped_outer(left.double(), right.double(), bounds, FP32)
    assert_close(cuda.grouped_outer(left, right, bounds, FP32), expected, TOLERANCE[FP32])
