"""The decoders of low-bit formats compile under each loop at the published shapes, and load as widely as they can."""

import re
from itertools import product

import pytest
import torch

from modeling_deepseek_v3.formats.gguf import SplitUpProjection
from modeling_deepseek_v3.ops import Weight
from tests.cuda.operands import BF16, FP32
from tests.cuda.test_compilation import CARDS, assert_fits, compiled_for, cuda, empty, key_mask
from tests.formats.samples import FORMATS

# The size of their blocks allows no more. The other formats load 16 bytes at a time.
NARROW_LOADS = {"Q5_1": 8, "IQ4_XS": 8, "Q4_1": 4, "Q2_K": 4, "MXFP4": 1}
NARROW_LOADS |= dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "Q3_K", "Q6_K", "IQ4_NL"], 2)


def weight(name, rows, columns):
    parts = FORMATS[name].parts((rows, columns))
    return Weight.of(FORMATS[name], [empty(*part.shape, dtype=getattr(torch, part.dtype)) for part in parts])


def one_token(name):
    """Gate and up of eight experts."""
    (bank,) = cuda.matrices.banks_of([(0, weight(name, 2048, 7168))], 256)
    groups = cuda.products.Groups(256, empty(8, dtype=torch.int64))
    cuda.products.multiply_rows(empty(1, 7168), bank, empty(8, 2048), groups, up=bank)


def grouped(name, rows, transposed=False, dtype=BF16):
    x, bounds = empty(rows, 2048 if transposed else 7168, dtype=dtype), empty(257, dtype=torch.int64)
    cuda.grouped_linear(x, {0: weight(name, 2048, 7168)}, bounds, transposed)


def attend(up):
    history = empty(1, 8192, 512), empty(1, 8192, 64)
    cuda.absorbed_attention(empty(1, 1, 16, 192), *history, up, key_mask(1, 1, False), 0.1)


def attend_split(name):
    keys, values = weight("Q5_0", 16 * 512, 128), weight(name, 16 * 128, 512)
    attend(Weight(keys.data, values.parts, SplitUpProjection(keys.format, values.format, 128, 128, 512)))


LOOPS = {
    "one token": one_token,
    "few rows": lambda name: grouped(name, 1024),
    "many rows": lambda name: grouped(name, 65536),
    "gradient": lambda name: grouped(name, 65536, transposed=True),
    "FP32": lambda name: grouped(name, 1024, dtype=FP32),
    "attention": lambda name: attend(weight(name, 16 * 256, 512)),
    "split attention": attend_split,
    "dequantize": lambda name: cuda.dequantize(weight(name, 576, 7168), BF16),
}
CASES = {
    *product(["H100"], ["one token"], FORMATS),
    *product(["H100"], ["few rows"], ["Q8_0", "Q5_0", "Q3_K", "Q6_K", "IQ4_XS", "fp8-rows", "nvfp4", "awq", "gptq"]),
    *product(CARDS, ["one token", "few rows", "many rows"], ["int4", "Q4_K"]),
    # e4m3 scales, which not every card knows; and the most bytes for a value, which fill the smallest shared memory.
    *product(CARDS, ["many rows"], ["nvfp4", "gptq"]),
    *product(["H100"], ["gradient", "FP32", "attention", "dequantize"], ["Q4_K", "awq"]),
    ("H100", "split attention", "Q4_K"),
}


def compile_case(card, loop, name):
    with compiled_for(card) as kernels:
        LOOPS[loop](name)
    return kernels


@pytest.mark.parametrize(("card", "loop", "name"), sorted(CASES))
def test_kernels_fit_the_card(card, loop, name, tmp_path):
    kernels = compile_case(card, loop, name)
    assert kernels
    for kernel in kernels:
        assert_fits(kernel, card, tmp_path)
        assert card != "H100" or loop not in ("many rows", "gradient") or "wgmma" in kernel.asm["ptx"]


def loads(kernel):
    """The bytes of each of a thread's loads."""
    found = re.findall(r"ld\.global(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def tile_of(kernel):
    """The rows and columns that a step of `_multiply_rows` decodes."""
    rows, columns = re.search(r"arith.mulf .*: tensor<(\d+)x(\d{3,})xf32", kernel.asm["ttgir"]).groups()
    return int(rows), int(columns)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gptq"])  # whose tile gives a thread 8 bytes
def test_one_token_loads_codes_as_widely_as_their_blocks_allow(name):
    (kernel,) = compile_case("H100", "one token", name)
    width, (rows, columns) = NARROW_LOADS.get(name, 16), tile_of(kernel)
    codes = weight(name, 2048, 7168).data.nbytes / (2048 * 7168) * rows * columns / 128  # a thread's bytes
    # Of gate and up. In a GGUF block up to a quarter is factors, and a fifth bit may be loaded apart.
    assert width * loads(kernel).count(width) >= 2 * codes * 2 / 3


@pytest.mark.parametrize("name", ["int4", "Q4_K"])
def test_the_commonest_formats_load_each_code_once_and_keep_it_in_registers(name):
    (kernel,) = compile_case("H100", "one token", name)
    rows, columns = tile_of(kernel)
    assert loads(kernel).count(16) * 16 * 128 == 2 * (rows * columns // 2 + 2 * columns)  # codes and x, twice
    assert not re.search(rf"convert_layout .*: tensor<{rows}x{columns}x", kernel.asm["ttgir"])

    (kernel,) = compile_case("H100", "few rows", name)
    assert re.search(r"async_copy_global_to_local .*!tt.ptr<i32>", kernel.asm["ttgir"]), "codes are not loaded ahead"
    assert "cp.async.ca" not in kernel.asm["ptx"], "fewer than 16 bytes at a time"
