"""Every packed format that is not block FP8, and random matrices in it. Any bits are codes; scales are kept sane."""

import torch

from modeling_deepseek_v3.formats import PackedIntegers
from modeling_deepseek_v3.formats.channels import ScaledBytes
from modeling_deepseek_v3.formats.coding import Coded
from modeling_deepseek_v3.formats.fp4 import Mxfp4, Nvfp4
from modeling_deepseek_v3.formats.gguf import CODINGS, gguf_format
from modeling_deepseek_v3.formats.transposed import Awq, Gptq
from modeling_deepseek_v3.ops import Weight

GGUF = {name: gguf_format(name) for name in CODINGS}
BY_ROWS = GGUF | {
    "int4": PackedIntegers(),
    "int4-128-zeros": PackedIntegers(4, 128, has_zeros=True),
    "int4-64-reordered": PackedIntegers(4, 64, is_reordered=True),
    "int8-packed": PackedIntegers(8, 0),
    "fp8-rows": ScaledBytes(),
    "fp8-tensor": ScaledBytes(by_row=False),
    "int8-rows": ScaledBytes("int8"),
    "nvfp4": Nvfp4(),
    "nvfp4-modelopt": Nvfp4(is_modelopt=True),
    "mxfp4": Mxfp4(),
}
TRANSPOSED = {"awq": Awq(64), "gptq": Gptq(32), "gptq-v2-in-order": Gptq(128, 0, has_groups=False)}
FORMATS = BY_ROWS | TRANSPOSED


def random_weight(format, rows, columns, dtype="bfloat16"):
    """From PyTorch's global generator. The values are near 1 / √columns, and the scales differ."""
    parts = [_random_part(part, format, rows, columns) for part in format.parts((rows, columns), dtype)]
    size = columns**-0.5
    if isinstance(format, Coded) and format.coding.block:
        blocks = parts[0].view(rows, -1, format.coding.block[1])
        for _ in range(2):  # first to measure the values that factors near one give
            _set_factors(blocks, format.coding, 1.0 if _ == 0 else size / format.values(parts).std().item())
    elif (index := next((n for n, part in enumerate(parts) if n and part.itemsize > 1), None)) is not None:
        change = size / format.values(parts).std()
        parts[index] = parts[index] / change if format.keys[index] == "weight_global_scale" else parts[index] * change
    return Weight.of(format, parts)


def _set_factors(blocks, coding, size):
    for number in coding.scales + coding.offsets:
        start, factors = number.pieces[0].start, size * (0.5 + torch.rand(*blocks.shape[:2], 1))
        if number.kind == "float16":
            blocks[..., start : start + 2] = factors.half().view(torch.uint8)
        elif number.kind == "exponent":
            blocks[..., start : start + 1] = factors.log2().round() + number.bias


def _random_part(part, format, rows, columns):
    dtype = getattr(torch, part.dtype)
    if part.key == "weight_shape":
        return torch.tensor([rows, columns])
    if part.key.endswith("g_idx"):
        return (torch.randperm(columns) // format.group).int()
    if part.key == "weight_scale" and dtype == torch.uint8:
        return (torch.randint(-1, 2, part.shape) + 125 - columns.bit_length() // 2).byte()
    if dtype.is_floating_point:
        return (torch.randn(part.shape) * 50 if part.key == "weight" else 0.5 + torch.rand(part.shape)).to(dtype)
    return torch.randint(256, (*part.shape[:-1], part.shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
