"""Both forms of attention, RoPE, norms and routing, in the interpreter against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modeling_deepseek_v3.ops import KeyMask, Routing, Slots, reference
from tests.cuda.operands import BF16, FP8, FP16, FP32, TOLERANCE, few_examples, weight
from tests.support import assert_close

cuda = pytest.importorskip("modeling_deepseek_v3.ops.cuda")

pytestmark = pytest.mark.usefixtures("interpreter")
seeds = st.integers(0, 2**31)
masks = pytest.mark.parametrize("kind", ["causal", "padded", "packed"])


@pytest.fixture(autouse=True)
def kernels_only(monkeypatch, request):
    """A test that fell back to the reference would compare it with itself."""
    if "too_wide" not in request.node.name:
        monkeypatch.setattr(cuda.attention, "reference", None)


def key_mask(kind, queries, keys):
    end = (torch.arange(queries) + keys - queries + 1).repeat(2, 1)
    if kind == "padded":
        valid = torch.rand(2, keys) < 0.8
        valid[0, : keys * 2 // 3], valid[1, -1] = False, True  # whole tiles of padding; queries that see nothing
        return KeyMask(end, valid=valid)
    return KeyMask(end, start=(torch.rand(2, queries) * end).long() if kind == "packed" else None)


def with_spare_room(history, room=70):
    """As in a cache, whose unused end may hold anything."""
    return torch.cat([history, history.new_full((2, room, *history.shape[2:]), torch.nan)], 1)


@masks
@pytest.mark.parametrize(
    ("dtype", "plain", "queries", "past"), [(FP16, 32, 150, 0), (BF16, 7, 40, 100), (FP32, 0, 20, 3), (FP32, 20, 1, 0)]
)
def test_expanded_attention(kind, dtype, plain, queries, past):
    keys = queries + past
    shapes = (queries, 2, plain + 10), (keys, 2, plain + 27), (keys, 10)
    query, *history = (torch.randn(2, *shape).to(dtype) for shape in shapes)
    mask = key_mask(kind, queries, keys)
    expected, _ = reference.attention_with_weights(query.double(), *(x.double() for x in history), mask, 0.3)
    assert_close(cuda.expanded_attention(query, *map(with_spare_room, history), mask, 0.3), expected, TOLERANCE[dtype])


@masks
@pytest.mark.parametrize(
    ("dtype", "stored", "ranks", "queries", "heads", "plain", "value"),
    [
        (BF16, FP8, (), 1, 2, 128, 128),  # the published head, where a tile of `up` has one scale
        (FP16, FP16, (), 23, 3, 22, 19),  # two tiles of 64 rows, the first ending inside a query
        (FP32, FP8, (6,), 3, 4, 22, 19),  # heads that straddle blocks, and an adapter
        (FP32, FP8, (), 1, 3, 0, 16),  # an upcycled model: keys are all rotary
    ],
)
def test_absorbed_attention(kind, dtype, stored, ranks, queries, heads, plain, value):
    keys, rank = 70, 136 if plain == 128 else 40
    shapes = (queries, heads, plain + 10), (keys, rank), (keys, 10)
    query, *history = (torch.randn(2, *shape).to(dtype) for shape in shapes)
    up, mask = weight(heads * (plain + value), rank, stored, ranks), key_mask(kind, queries, keys)
    expected = reference.absorbed_attention(query.double(), *(x.double() for x in history), up, mask, 0.2)
    actual = cuda.absorbed_attention(query, *map(with_spare_room, history), up, mask, 0.2)
    assert_close(actual, expected, 2 * TOLERANCE[dtype])


@few_examples
@given(seeds, st.integers(1, 300), st.sampled_from([3, 12]))
def test_any_split_of_the_keys_is_right_and_spare_room_changes_no_bit(monkeypatch, seed, keys, processors):
    gpu = cuda.device.describe(None)._replace(processors=processors)
    monkeypatch.setattr(cuda.attention, "gpu_of", lambda _: gpu)
    torch.manual_seed(seed)
    query, *history = (torch.randn(2, *shape) for shape in [(1, 1, 32), (keys, 16), (keys, 16)])
    up, mask = weight(32, 16), key_mask("padded", 1, keys)
    mask.valid[0] &= bool(seed % 2)
    actual = cuda.absorbed_attention(query, *history, up, mask, 0.2)
    assert_close(actual, reference.absorbed_attention(query, *history, up, mask, 0.2), TOLERANCE[FP32])
    roomy = mask._replace(valid=torch.cat([mask.valid, torch.ones(2, 70, dtype=torch.bool)], 1))
    assert torch.equal(cuda.absorbed_attention(query, *map(with_spare_room, history), up, roomy, 0.2), actual)


def test_heads_too_wide_for_shared_memory_take_the_reference():
    query, latents, rope_keys = torch.randn(2, 1, 1, 4096), torch.randn(2, 5, 2048), torch.randn(2, 5, 4096)
    up, mask = weight(8, 2048), key_mask("causal", 1, 5)
    for name, rest in [
        ("absorbed_attention", (latents, rope_keys, up)),
        ("expanded_attention", (latents[:, :, None], rope_keys)),
    ]:
        assert torch.equal(*(getattr(backend, name)(query, *rest, mask, 0.01) for backend in (cuda, reference)))


@pytest.mark.parametrize(("dtype", "interleaved"), [(BF16, True), (FP32, True), (FP32, False)])
@few_examples
@given(seeds, st.integers(1, 3), st.sampled_from([1, 2]), st.sampled_from([0, 4, torch.tensor(3)]))
def test_rope_and_store(dtype, interleaved, seed, length, angle_batch, start):
    torch.manual_seed(seed)
    query, joined = torch.randn(2, length, 18, 19 + 38).to(dtype), torch.randn(2, length, 21 + 38).to(dtype)
    angles, results = torch.randn(angle_batch, length, 19), []
    for backend in (cuda, reference):  # in this order, a kernel that changes its input fails
        slots = Slots(*(torch.zeros(2, length + 9, width, dtype=dtype)[:, :-2] for width in (21, 38)), start)
        rotated = backend.rope_and_store(
            query, *joined.split([21, 38], -1), angles.cos(), angles.sin(), interleaved, slots
        )
        results.append((rotated, *slots[:2]))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, TOLERANCE[dtype])


def test_a_full_cache_or_another_batch_is_refused():
    def store(slots):
        new, angle = torch.ones(1, 1, 2), torch.ones(1, 1, 1)
        cuda.rope_and_store(new[None], new, new, angle, angle, True, slots)

    with pytest.raises(Exception, match="the cache is full"):
        store(Slots(torch.zeros(1, 4, 2), torch.zeros(1, 4, 2), torch.tensor(4)))
    with pytest.raises(ValueError, match="2 sequences"):
        store(Slots(torch.zeros(2, 4, 2), torch.zeros(2, 4, 2), 0))


@pytest.mark.parametrize("dtype", [BF16, FP32])
@few_examples
@given(seeds, st.integers(1, 3), st.integers(1, 200))
def test_norms(dtype, seed, tokens, width):
    torch.manual_seed(seed)
    x, residual = torch.randn(2, tokens, width + 3).to(dtype)[..., 3:], torch.randn(2, tokens, width).to(dtype)
    gain = torch.randn(width).to(dtype)
    assert_close(cuda.rms_norm(x, gain, 0.01), reference.rms_norm(x.double(), gain, 0.01), TOLERANCE[dtype])
    total, normalized = cuda.add_rms_norm(x, residual, gain, 0.01)
    assert torch.equal(total, x + residual)
    assert_close(normalized, reference.rms_norm(total.double(), gain, 0.01), TOLERANCE[dtype])


@pytest.mark.parametrize(
    "routing",
    [
        Routing(5, 6, 3, 2, False, True, 2.5),  # V3's rule, with counts that are no powers of two
        Routing(4, 3, 2, 1, True, False, 16),  # V2's
        Routing(3, 1, 1, 2, False, True, 1.0),  # Moonlight's
    ],
)
@few_examples
@given(seeds, st.integers(1, 3), st.sampled_from([None, 0, -5]), st.sampled_from([BF16, FP32]))
def test_route(routing, seed, tokens, offset, stored):
    torch.manual_seed(seed)
    x, w = torch.randn(tokens, 72).to(BF16), weight(30, 72, stored).data
    bias = None if offset is None else torch.randn(30) * 0.1 + offset
    (logits, gates, indices), expected = cuda.route(x, w, bias, routing), reference.route(x, w, bias, routing)
    assert_close(logits, expected[0], TOLERANCE[FP32])
    assert torch.equal(indices, expected[2])
    assert_close(gates, expected[1], TOLERANCE[FP32])


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_ties_and_nan_choose_the_lowest_experts(value):
    x, w, routing = torch.full((1, 16), value), torch.ones(12, 16), Routing(4, 4, 2, 2, False, True, 1.0)
    assert cuda.route(x, w, None, routing)[2].tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(("value", "count"), [(-torch.inf, 12), (-torch.inf, 9), (torch.inf, 5), (torch.nan, 1)])
def test_route_with_biases_that_are_not_finite(value, count):
    bias = torch.randn(12).index_fill(0, torch.randperm(12)[:count], value)
    arguments = torch.randn(2, 16), torch.randn(12, 16), bias, Routing(4, 4, 2, 2, False, True, 1.0)
    assert torch.equal(cuda.route(*arguments)[2], reference.route(*arguments)[2])
