"""Random operands for the tests of the Triton kernels."""

import torch
from hypothesis import HealthCheck, settings

from modeling_deepseek_v3.formats import BlockFp8
from modeling_deepseek_v3.ops import LowRank, SwiGLU, Weight, reference

FP8, BF16, FP16, FP32 = torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32
# Two roundings of the result's own dtype; FP32 sums differ by their order.
TOLERANCE = {BF16: 2**-7, FP16: 2**-10, FP32: 5e-6}

few_examples = settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])


def weight(rows, columns, stored=FP8, ranks=(), block=(128, 128), ue8m0=False):
    """Blocks differ in size, so that a wrong scale shows."""
    matrix = torch.randn(rows, columns) * columns**-0.5
    adapters = tuple(LowRank(torch.randn(r, columns) * columns**-0.5, torch.randn(rows, r), 0.6 / r) for r in ranks)
    if stored != FP8:
        return Weight(matrix.to(stored), adapters=adapters)
    codes, scale = BlockFp8(block).quantize(matrix)
    return Weight(codes, (scale * (0.5 + torch.rand_like(scale)),), BlockFp8(block, ue8m0), adapters=adapters)


def feed_forward(hidden, width, stored=FP8, ranks=(), **options):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return SwiGLU(*(weight(*shape, stored, ranks, **options) for shape in shapes))


def quantized_linear(x, weight):
    """The paper's product: activations are rounded to FP8 in tiles of 1×128. Adapters take them as they are."""
    rounded = reference.quantize(x, BlockFp8((1, 128), weight.format.ue8m0))
    product = reference.linear(reference.dequantize(rounded, torch.float64), weight._replace(adapters=()))
    return reference.add_adapters(product, x.double(), weight)
