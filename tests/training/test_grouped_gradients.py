"""The grouped, differentiable experts against autograd on their definition."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from modeling_deepseek_v3.formats import BlockFp8
from modeling_deepseek_v3.ops import LowRank, SwiGLU, Weight, autograd, reference
from tests.support import assert_close

HIDDEN, WIDTH, EXPERTS = 136, 144, 5  # past one FP8 block on both axes
# Whether a projection is FP8 or trains, and the ranks of its adapters: experts of one layer need not be alike.
PROJECTION = st.tuples(st.booleans(), st.lists(st.sampled_from([1, 4]), max_size=2))


def weight(rows, columns, fp8, ranks):
    matrix = torch.randn(rows, columns) * columns**-0.5
    adapters = tuple(
        LowRank(torch.randn(rank, columns).requires_grad_(), torch.randn(rows, rank).requires_grad_(), 0.01 / rank)
        for rank in ranks
    )
    base = reference.quantize(matrix, BlockFp8()) if fp8 else Weight(matrix.requires_grad_())
    return base._replace(adapters=adapters)


@given(
    kinds=st.dictionaries(st.integers(0, EXPERTS - 1), st.tuples(PROJECTION, PROJECTION, PROJECTION), min_size=1),
    tokens=st.integers(1, 40),
    top_k=st.integers(1, 3),
)
def test_outputs_and_gradients_equal_the_definitions(kinds, tokens, top_k):
    torch.manual_seed(tokens)
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    weights = {
        index: SwiGLU(*(weight(*shape, *kind) for shape, kind in zip(shapes, three, strict=True)))
        for index, three in kinds.items()
    }
    x, gates = torch.randn(tokens, HIDDEN, requires_grad=True), torch.rand(tokens, top_k, requires_grad=True)
    indices = torch.rand(tokens, EXPERTS).argsort()[:, :top_k].contiguous()
    indices[0, 0] = min(kinds)  # the others may be absent, as experts on other devices are
    leaves = [x, gates, *(t for expert in weights.values() for one in expert for t in one.tensors() if t.requires_grad)]
    direction = torch.randn_like(x)

    output, wanted = autograd.experts(x, indices, gates, weights), reference.experts(x, indices, gates, weights)
    actual = [output, *torch.autograd.grad(output, leaves, direction)]
    expected = [wanted, *torch.autograd.grad(wanted, leaves, direction, materialize_grads=True)]
    for results in (actual, expected):  # a lone gate's gradient may be near zero by chance, so that of x joins it
        results[1:3] = [torch.cat(results[1:3], 1)]
    for one, other in zip(actual, expected, strict=True):
        if other.any():
            assert_close(one, other)
        else:
            assert not one.any()
