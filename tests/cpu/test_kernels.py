"""Each CPU kernel against the reference, computed in FP64 on the same inputs."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modeling_deepseek_v3.formats import BlockFp8
from modeling_deepseek_v3.ops import KeyMask, LowRank, Routing, Slots, SwiGLU, Weight, cpu, reference
from tests.support import assert_close, assert_same_bits

FP8 = torch.float8_e4m3fn
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Two roundings of the result's own dtype; FP32 sums differ by their order.
TOLERANCE = {BF16: 2**-7, FP16: 2**-10, FP32: 5e-6}
seeds = st.integers(0, 2**31)
# 1 to 8 tokens each have code of their own; 9 to 11 end a panel in each way; 200 needs two tiles.
token_counts = st.sampled_from([*range(1, 12), 200])


@pytest.fixture(autouse=True)
def kernels_only(monkeypatch, request):
    """A test that fell back to the reference would compare it with itself."""
    if "falls_back" not in request.node.name:
        for module in (cpu.attention, cpu.norm, cpu.projections, cpu.rope, cpu.routing):
            monkeypatch.setattr(module, "reference", None)
        monkeypatch.setattr(cpu.projections, "_linear_by_pytorch", None)
        monkeypatch.setattr(cpu.target, "HAS_MATRIX_UNIT", False)


def weight(rows, columns, dtype=FP8, rank=0, block=(128, 128)):
    matrix = torch.randn(rows, columns) * columns**-0.5
    adapters = (LowRank(torch.randn(rank, columns) * columns**-0.5, torch.randn(rows, rank), 0.3),) if rank else ()
    if dtype != FP8:
        return Weight(matrix.to(dtype), adapters=adapters)
    codes, scale = BlockFp8(block).quantize(matrix)
    return Weight(codes, (scale * (0.5 + torch.rand_like(scale)),), BlockFp8(block), adapters=adapters)


def feed_forward(hidden, width, dtype=FP8, rank=0):
    return SwiGLU(weight(width, hidden, dtype, rank), weight(width, hidden, dtype), weight(hidden, width, dtype, rank))


@pytest.mark.parametrize(("dtype", "stored"), [(BF16, FP8), (BF16, BF16), (FP32, FP8), (FP32, FP32), (FP16, FP16)])
@given(seeds, token_counts, st.integers(1, 300), st.integers(1, 400) | st.just(2500), st.booleans())
def test_linear(dtype, stored, seed, tokens, rows, columns, has_bias):
    torch.manual_seed(seed)
    x, w = torch.randn(tokens, columns).to(dtype), weight(rows, columns, stored, block=(1 + seed % 128, 128))
    w = w._replace(bias=torch.randn(rows).to(dtype)) if has_bias else w
    expected = reference.linear(x.double(), w)
    # A lone output may be near zero by chance, so the scale of its terms stands beside it.
    unit = torch.ones(1, rows)
    assert_close(torch.cat([cpu.linear(x, w), unit]), torch.cat([expected, unit]), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("tokens", [8, 256])
def test_linear_decodes_every_code_exactly(dtype, tokens):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 0)
    w = Weight(torch.stack([codes.roll(shift) for shift in range(256)]).view(FP8), (torch.ones(2, 2),), BlockFp8())
    assert torch.equal(cpu.linear(torch.eye(256, dtype=dtype)[:tokens], w), w.data.to(dtype).T[:tokens])


@pytest.mark.parametrize("stored", [FP8, BF16])
@pytest.mark.parametrize("columns", [600, 6000])  # the longer rows go in passes
def test_a_token_gets_the_same_bits_alone_and_among_a_few(stored, columns):
    torch.manual_seed(0)
    x, w = torch.randn(8, columns).to(BF16), weight(333, columns, stored)
    alone = torch.cat([cpu.linear(row, w) for row in x.split(1)])
    for count in range(2, 9):
        assert torch.equal(cpu.linear(x[:count], w), alone[:count])


@pytest.mark.parametrize(("dtype", "rank"), [(BF16, 0), (FP32, 0), (FP32, 5), (FP32, 24)])
@given(seeds, token_counts, st.integers(20, 300))
def test_swiglu(dtype, rank, seed, tokens, width):
    torch.manual_seed(seed)
    x, weights = torch.randn(1, tokens, 144).to(dtype), feed_forward(144, width, rank=rank)
    assert_close(cpu.swiglu(x, weights), reference.swiglu(x.double(), weights), 2 * TOLERANCE[dtype])


@pytest.mark.parametrize(("dtype", "stored", "rank"), [(BF16, FP8, 0), (BF16, BF16, 0), (FP32, FP8, 4)])
@given(seeds, token_counts, st.sets(st.integers(0, 5), min_size=5))
def test_experts(dtype, stored, rank, seed, tokens, present):
    torch.manual_seed(seed)
    x, (gates, indices) = torch.randn(tokens, 136).to(dtype), torch.rand(tokens, 6).topk(3)
    weights = {index: feed_forward(136, 150, stored, rank * (index % 3)) for index in present}
    expected = reference.experts(x.double(), indices, gates, weights)
    assert_close(cpu.experts(x, indices, gates, weights), expected, 2 * TOLERANCE[dtype])


def spans(seed):
    """Five groups with rows before and after them; one is empty, and one needs two blocks."""
    sizes = torch.randint(0, 20, (5,))
    sizes[seed % 5], sizes[(seed + 1) % 5] = 0, 200
    bounds = torch.cat([torch.zeros(1, dtype=torch.long), sizes.cumsum(0)]) + seed % 2
    return bounds, int(bounds[-1]) + seed % 3


sides = st.integers(1, 9) | st.integers(120, 300) | st.just(600)


@pytest.mark.parametrize(("dtype", "stored"), [(BF16, FP8), (BF16, FP32), (FP32, FP8)])
@given(seeds, sides, sides, st.booleans(), st.sets(st.integers(0, 4), min_size=4))
def test_grouped_linear(dtype, stored, seed, rows, columns, transposed, present):
    torch.manual_seed(seed)
    bounds, count = spans(seed)
    x, weights = (
        torch.randn(count, rows if transposed else columns).to(dtype),
        {g: weight(rows, columns, stored) for g in present},
    )
    expected = reference.grouped_linear(x.double(), weights, bounds, transposed)
    assert_close(cpu.grouped_linear(x, weights, bounds, transposed), expected, TOLERANCE[dtype])


@pytest.mark.parametrize(("dtype", "stored"), [(BF16, FP8), (FP16, FP16)])
@given(seeds, token_counts, sides, sides)
def test_input_gradient(dtype, stored, seed, tokens, rows, columns):
    torch.manual_seed(seed)
    gradient, w = torch.randn(8, tokens, rows).to(dtype), weight(rows, columns, stored)
    assert_close(cpu.input_gradient(gradient, w), reference.input_gradient(gradient.double(), w), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@given(seeds, sides, sides)
def test_grouped_outer(dtype, seed, height, width):
    torch.manual_seed(seed)
    bounds, count = spans(seed)
    left, right = torch.randn(count, height).to(dtype), torch.randn(count, width).to(dtype)
    expected = reference.grouped_outer(left.double(), right.double(), bounds, torch.float64)
    assert_close(cpu.grouped_outer(left, right, bounds, FP32), expected, TOLERANCE[FP32])


def test_long_inputs_go_through_in_batches(monkeypatch):
    monkeypatch.setattr(cpu.projections, "_BATCH_ELEMENTS", 3000)
    torch.manual_seed(0)
    x, (gates, indices) = torch.randn(50, 136), torch.rand(50, 4).topk(2)
    weights = {index: feed_forward(136, 150) for index in range(4)}
    assert_close(cpu.linear(x, weights[0].up), reference.linear(x, weights[0].up), 5e-6)
    assert_close(cpu.swiglu(x, weights[0]), reference.swiglu(x, weights[0]), 5e-6)
    assert_close(cpu.experts(x, indices, gates, weights), reference.experts(x, indices, gates, weights), 5e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: weight(70, 160, block=(32, 32)),
        lambda: Weight(torch.randn(160, 70).T),
        lambda: (w := weight(70, 160, rank=3))._replace(adapters=w.adapters * 2),
    ],
    ids=["small blocks", "transposed", "two adapters"],
)
def test_linear_falls_back_on_what_it_cannot_read(make):
    torch.manual_seed(0)
    w = make()
    x = torch.randn(3, w.data.shape[1])
    assert_close(cpu.linear(x, w), reference.linear(x.double(), w), 5e-6)


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_narrow_matrix_is_read_within_its_bounds(tokens):
    torch.manual_seed(0)
    memory = torch.full((3, 30, 20), torch.nan)
    x, w = torch.randn(tokens, 20), Weight(memory[1].normal_())
    assert_close(cpu.linear(x, w), reference.linear(x.double(), w), TOLERANCE[FP32])


def test_a_wrong_shape_falls_back_to_an_error():
    with pytest.raises(RuntimeError, match="shapes"):
        cpu.linear(torch.randn(1, 200), weight(64, 256))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@given(seeds, st.integers(1, 200), st.integers(1, 300), st.sampled_from([(128, 128), (1, 128), (7, 20)]), st.booleans())
def test_fp8_conversion_is_bit_exact(dtype, seed, rows, columns, block, ue8m0):
    torch.manual_seed(seed)
    matrix = (torch.randn(rows, columns) * 2 ** torch.randint(-20, 8, (rows, columns)).float()).to(dtype)
    matrix[: rows // 2, : columns // 2] *= seed % 2  # some blocks are all zero
    actual, w = cpu.quantize(matrix, BlockFp8(block, ue8m0)), reference.quantize(matrix, BlockFp8(block, ue8m0))
    assert_same_bits(dict(enumerate(actual.parts)), dict(enumerate(w.parts)))
    assert_same_bits({0: cpu.dequantize(w, dtype)}, {0: reference.dequantize(w, dtype)})


def test_fp8_conversion_keeps_nan():
    matrix = torch.ones(2, 256)
    matrix[0, 3] = torch.nan
    restored = cpu.dequantize(cpu.quantize(matrix, BlockFp8((1, 128))), BF16)
    assert restored[0, 3].isnan() and torch.equal(restored[1], torch.ones(256, dtype=BF16))


@given(
    seeds,
    token_counts,
    st.sampled_from([(1, 1), (4, 2), (8, 3)]),
    st.sampled_from([1, 2]),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_route(seed, tokens, groups, group_rank, switches):
    torch.manual_seed(seed)
    softmax, normalize, biased = switches
    routing = Routing(4, *groups, group_rank, softmax, normalize, 2.5)
    x, w = torch.randn(tokens, 160).to(BF16), weight(24, 160, BF16).data
    bias = torch.randn(24) * 0.1 - 5 * (seed % 2) if biased else None
    (logits, gates, indices), expected = cpu.route(x, w, bias, routing), reference.route(x, w, bias, routing)
    assert_close(logits, expected[0], 5e-6)
    assert torch.equal(indices.sort().values, expected[2].sort().values)
    assert_close(gates.sort().values, expected[1].sort().values, 5e-6)


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
@given(seeds, st.integers(1, 24))
def test_route_with_biases_that_are_not_finite(softmax, value, seed, count):
    torch.manual_seed(seed)
    bias = torch.randn(24).index_fill(0, torch.randperm(24)[:count], value)
    arguments = torch.randn(3, 160), weight(24, 160, FP32).data, bias, Routing(4, 4, 2, 2, softmax, True, 2.5)
    assert torch.equal(cpu.route(*arguments)[2], reference.route(*arguments)[2])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@given(seeds, token_counts, st.integers(1, 200))
def test_norms(dtype, seed, tokens, width):
    torch.manual_seed(seed)
    x, residual, gain = (
        torch.randn(2, tokens, width + 3).to(dtype)[..., 3:],
        torch.randn(2, tokens, width).to(dtype),
        torch.randn(width).to(dtype),
    )
    assert_close(cpu.rms_norm(x, gain, 0.01), reference.rms_norm(x.double(), gain, 0.01), TOLERANCE[dtype])
    summed, normalized = cpu.add_rms_norm(x, residual, gain, 0.01)
    assert torch.equal(summed, x + residual)
    assert_close(normalized, reference.rms_norm(summed.double(), gain, 0.01), TOLERANCE[dtype])


@pytest.mark.parametrize(("dtype", "interleaved"), [(BF16, True), (FP32, True), (FP32, False)])
@given(seeds, token_counts, st.sampled_from([1, 2]), st.integers(0, 5))
def test_rope_and_store(dtype, interleaved, seed, length, angle_batch, start):
    torch.manual_seed(seed)
    query, latent, key = (torch.randn(2, length, *rest).to(dtype) for rest in [(3, 19 + 38), (21,), (38,)])
    angles = torch.randn(angle_batch, length, 19)
    results = []
    for backend in (cpu, reference):
        slots = Slots(*(torch.zeros(2, length + 9, width, dtype=dtype)[:, :-2] for width in (21, 38)), start)
        rotated = backend.rope_and_store(query, latent, key, angles.cos(), angles.sin(), interleaved, slots)
        results.append((rotated, *slots[:2]))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, TOLERANCE[dtype])


def key_mask(kind, queries, keys):
    end = (torch.arange(queries) + keys - queries + 1).repeat(2, 1)
    if kind == "padded":
        valid = torch.rand(2, keys) < 0.8
        valid[0, : keys * 2 // 3] = False  # whole tiles of padding, and queries that see nothing
        valid[1, -1] = True
        return KeyMask(end, valid=valid)
    if kind == "packed":
        return KeyMask(end, start=(torch.rand(2, queries) * end).long())
    return KeyMask(end - keys // 2 + queries if kind == "static" and keys > 4 * queries else end)


masks = st.sampled_from(["causal", "padded", "packed", "static"])


@pytest.mark.parametrize(("dtype", "plain"), [(BF16, 32), (BF16, 7), (FP32, 20)])
@given(seeds, st.integers(1, 60) | st.just(450), st.sampled_from([0, 5, 300]), masks)
def test_expanded_attention(dtype, plain, seed, queries, past, kind):
    torch.manual_seed(seed)
    keys = queries + past
    inputs = [torch.randn(2, *rest).to(dtype) for rest in [(queries, 3, plain + 10), (keys, 3, plain + 27), (keys, 10)]]
    mask = key_mask(kind, queries, keys)
    exact = [x.double().requires_grad_() for x in inputs]
    expected, _ = reference.attention_with_weights(*exact, mask, 0.3)
    actual = cpu.expanded_attention(*(x.requires_grad_() for x in inputs), mask, 0.3)
    assert_close(actual, expected, TOLERANCE[dtype])
    of_output = torch.randn_like(actual)
    # Together, since a lone key leaves the queries a gradient of exactly zero.
    ours, theirs = (
        torch.autograd.grad(actual, inputs, of_output),
        torch.autograd.grad(expected, exact, of_output.double()),
    )
    assert_close(*(torch.cat([x.flatten() for x in each]) for each in (ours, theirs)), 2 * TOLERANCE[dtype])


@pytest.mark.parametrize(("dtype", "stored", "rank"), [(BF16, FP8, 0), (BF16, BF16, 0), (FP32, FP8, 0), (FP32, FP8, 6)])
@given(seeds, st.integers(1, 12), st.sampled_from([1, 5, 20, 70]), st.sampled_from([0, 40, 700]), masks)
def test_absorbed_attention(dtype, stored, rank, seed, queries, heads, past, kind):
    torch.manual_seed(seed)
    keys = queries + past
    inputs = [torch.randn(2, *rest).to(dtype) for rest in [(queries, heads, 22 + 10), (keys, 150), (keys, 10)]]
    up, mask = weight(heads * (22 + 19), 150, stored, rank), key_mask(kind, queries, keys)
    expected = reference.absorbed_attention(*(x.double() for x in inputs), up, mask, 0.2)
    assert_close(cpu.absorbed_attention(*inputs, up, mask, 0.2), expected, 2 * TOLERANCE[dtype])


def test_absorbed_attention_keeps_its_bits_however_threads_share_the_heads_and_keys():
    torch.manual_seed(0)
    inputs = [torch.randn(1, *rest).to(BF16) for rest in [(1, 70, 32), (700, 150), (700, 10)]]
    arguments, before = (*inputs, weight(70 * 41, 150), KeyMask(torch.tensor([[700]])), 0.2), torch.get_num_threads()
    try:
        results = [(torch.set_num_threads(threads), cpu.absorbed_attention(*arguments))[1] for threads in (1, 3, 16)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("keys", [100, 258, 900, 4610])
def test_a_query_gets_the_same_bits_alone_and_among_a_few(keys):
    torch.manual_seed(0)
    query, latents, rope_keys = (torch.randn(1, *rest).to(BF16) for rest in [(4, 16, 32), (keys, 150), (keys, 10)])
    up, end = weight(16 * 41, 150), torch.arange(keys - 3, keys + 1)[None]
    together = cpu.absorbed_attention(query, latents, rope_keys, up, KeyMask(end), 0.2)
    for index, seen in zip(itertools.count(), end[0].tolist()):
        one = slice(index, index + 1)
        alone = cpu.absorbed_attention(
            query[:, one], latents[:, :seen], rope_keys[:, :seen], up, KeyMask(end[:, one]), 0.2
        )
        assert torch.equal(alone, together[:, one])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@given(seeds, st.integers(1, 100))
def test_a_sum_has_pytorchs_bits(dtype, seed, width):
    torch.manual_seed(seed)
    x, other = torch.randn(2, 3, width).to(dtype)
    assert torch.equal(cpu.add(x, other), x + other)


def test_a_sum_falls_back_to_broadcast():
    x, other = torch.randn(3, 20), torch.randn(1, 20)
    assert torch.equal(cpu.add(x, other), x + other)
