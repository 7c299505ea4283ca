"""Each reference dequantizer against its format's own library, bit for bit."""

import gguf
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from hypothesis import given
from hypothesis import strategies as st

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.formats import PLAIN, BlockFp8, PackedIntegers, read_scheme
from modeling_deepseek_v3.formats.gguf import SplitUpProjection, gguf_format
from tests.formats.checkpoints import BYTES, INTEGERS, MXFP4, NVFP4, compressed
from tests.formats.samples import FORMATS, GGUF, random_weight
from tests.support import assert_same_bits

seeds = st.integers(0, 2**16)
COMPRESSED = {
    "int4": ("pack-quantized", INTEGERS),
    "int4 with zeros": ("pack-quantized", INTEGERS | {"group_size": 128, "symmetric": False}),
    "int4 by row": ("pack-quantized", INTEGERS | {"strategy": "channel", "group_size": None}),
    "packed int8": ("pack-quantized", INTEGERS | {"num_bits": 8, "group_size": 64}),
    "fp8": ("float-quantized", BYTES),
    "fp8 with one scale": ("float-quantized", BYTES | {"strategy": "tensor"}),
    "int8": ("int-quantized", BYTES | {"type": "int"}),
    "nvfp4": ("nvfp4-pack-quantized", NVFP4),
    "mxfp4": ("mxfp4-pack-quantized", MXFP4),
}


def decompressed(layout, weights, weight):
    tensors = dict(zip(weight.format.keys, weight.parts, strict=True))
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return BaseCompressor.get_value_from_registry(layout).decompress(tensors, scheme)["weight"]


@pytest.mark.parametrize("name", GGUF)
@given(seeds, st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_gguf_types(name, seed, rows, blocks, has_any_bits):
    torch.manual_seed(seed)
    weight = random_weight(GGUF[name], rows, blocks * GGUF[name].tile[1])
    if has_any_bits:  # subnormal, negative and infinite scales too
        weight.data.random_(256)
    expected = torch.from_numpy(gguf.dequantize(weight.data.numpy(), gguf.GGMLQuantizationType[name]))
    actual = GGUF[name].values(weight.parts)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits({0: actual[~actual.isnan()]}, {0: expected[~actual.isnan()]})


@pytest.mark.parametrize("name", COMPRESSED)
@given(seeds, st.integers(1, 20), st.integers(1, 3), st.sampled_from(["bfloat16", "float16", "float32"]))
def test_compressed_tensors(name, seed, rows, groups, dtype):
    torch.manual_seed(seed)
    (format,) = read_scheme(compressed(*COMPRESSED[name])).formats
    weight = random_weight(format, rows, 128 * groups, dtype)
    expected = decompressed(*COMPRESSED[name], weight)
    assert_same_bits({0: ops.reference.dequantize(weight, expected.dtype)}, {0: expected})


def test_compressed_tensors_block_fp8():
    weights = BYTES | {"strategy": "block", "block_structure": [128, 128]}
    (format,) = read_scheme(compressed("float-quantized", weights)).formats
    weight = ops.quantize(torch.randn(256, 384), format)
    assert isinstance(format, BlockFp8)
    assert torch.equal(ops.dequantize(weight, torch.float32), decompressed("float-quantized", weights, weight))


def nibble(word, place):
    return int(word) >> 4 * place & 15


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq-v2-in-order", "int4-64-reordered", "nvfp4-modelopt"])
@given(seeds, st.integers(0, 15), st.integers(0, 255))
def test_layouts_whose_libraries_need_a_gpu_follow_their_definitions(name, seed, n, k):
    torch.manual_seed(seed)
    weight = random_weight(format := FORMATS[name], 16, 256)
    codes, scales, *rest = weight.parts
    if name == "awq":
        place, group = [0, 2, 4, 6, 1, 3, 5, 7].index(n % 8), k // 64
        expected = (nibble(codes[k, n // 8], place) - nibble(rest[0][group, n // 8], place)) * scales[group, n].float()
    elif name.startswith("gptq"):
        group = rest[1][k] if name == "gptq" else k // 128
        zero = (nibble(rest[0][group, n // 8], n % 8) + (name == "gptq")) % 16
        expected = (nibble(codes[k // 8, n], k % 8) - zero) * scales[group, n].float()
    elif name == "nvfp4-modelopt":
        code = nibble(codes[n, k // 2], k % 2)
        expected = (-1) ** (code // 8) * [0, 0.5, 1, 1.5, 2, 3, 4, 6][code % 8] * (scales[n, k // 16].float() * rest[0])
    else:
        expected = (nibble(codes[n, k // 8], k % 8) - 8) * scales[n, rest[0][k]].float()
    assert format.values(weight.parts)[n, k] == expected


@pytest.mark.parametrize("name", FORMATS)
@given(seeds, st.integers(0, 2), st.integers(1, 3))
def test_rows_are_a_view_with_the_same_values(name, seed, first, count):
    torch.manual_seed(seed)
    weight = random_weight(FORMATS[name], 40, 256)
    rows = weight.rows(8 * first, 8 * (first + count))
    assert rows.shape == (8 * count, 256)
    assert torch.equal(rows.format.values(rows.parts), weight.format.values(weight.parts)[8 * first :][: 8 * count])


def test_a_type_without_a_decoder_goes_through_the_gguf_package():
    format, matrix = gguf_format("TQ2_0"), torch.randint(-1, 2, (3, 512)).float()
    blocks = torch.from_numpy(gguf.quantize(matrix.numpy(), gguf.GGMLQuantizationType.TQ2_0))
    assert [part.shape for part in format.parts((3, 512))] == [blocks.shape]
    assert torch.equal(ops.dequantize(ops.Weight(blocks, (), format), torch.float32), matrix)


def test_the_halves_of_a_split_up_projection_interleave_by_head():
    keys, values = random_weight(GGUF["Q5_0"], 3 * 48, 32), torch.randn(3 * 5, 48)
    weight = ops.Weight(keys.data, (values,), SplitUpProjection(keys.format, PLAIN, 32, 5, 48))
    by_head = ops.dequantize(weight, torch.float32).unflatten(0, (3, 37))
    assert torch.equal(by_head[1, :32].T, ops.dequantize(keys, torch.float32)[48:96])
    assert torch.equal(by_head[2, 32:], values[10:])
    assert torch.equal(ops.dequantize(weight.rows(37, 111), torch.float32), by_head[1:].flatten(0, 1))


@given(seeds, st.integers(1, 20), st.integers(1, 5), st.integers(-30, 10))
def test_our_int4_is_read_by_its_library_and_beats_rounding_to_nearest(seed, rows, groups, exponent):
    matrix = torch.randn(rows + 16, 32 * groups, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    matrix[0, :32] = 0
    weight = ops.quantize(matrix, PackedIntegers())
    values = ops.dequantize(weight, torch.float32)
    assert torch.equal(values.bfloat16(), decompressed(*COMPRESSED["int4"], weight))
    grouped = matrix.unflatten(1, (-1, 32))
    step = (grouped.abs().amax(-1, keepdim=True) / 7.5).clamp_min(1e-30)
    assert (values - matrix).norm() < ((grouped / step).round().clamp(-8, 7) * step - grouped).norm()
