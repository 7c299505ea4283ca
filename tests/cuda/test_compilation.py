"""Every kernel compiles for each card, in the configurations that its launcher picks for the published shapes."""

import re
import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch

from modeling_deepseek_v3.formats import BlockFp8
from modeling_deepseek_v3.ops import KeyMask, LowRank, Routing, Slots, SwiGLU, Weight
from tests.cuda.operands import BF16, FP8, FP32

triton = pytest.importorskip("triton")
from benchmarks.gpu_checks._without_gpu import CARDS, compiled_for  # noqa: E402
from modeling_deepseek_v3.ops import cuda  # noqa: E402


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(rows, columns, stored=FP8, rank=0, ue8m0=False):
    packing = ((empty(*BlockFp8().grid((rows, columns)), dtype=FP32),), BlockFp8(ue8m0=ue8m0)) if stored == FP8 else ()
    adapters = (LowRank(empty(rank, columns, dtype=FP32), empty(rows, rank, dtype=FP32), 2.0),) if rank else ()
    return Weight(empty(rows, columns, dtype=stored), *packing, adapters=adapters)


def feed_forward(hidden=7168, width=2048, **options):
    return SwiGLU(weight(width, hidden, **options), weight(width, hidden, **options), weight(hidden, width, **options))


def linear(tokens, rows, columns, dtype=BF16, **options):
    cuda.linear(empty(tokens, columns, dtype=dtype), weight(rows, columns, **options))


def experts(tokens, count=256, top_k=8, hidden=7168, **options):
    indices, gates = empty(tokens, top_k, dtype=torch.int64), empty(tokens, top_k, dtype=FP32)
    cuda.experts(empty(tokens, hidden), indices, gates, dict.fromkeys(range(count), feed_forward(hidden, **options)))


def route(tokens, hidden, count, routing):
    cuda.route(empty(tokens, hidden), empty(count, hidden), empty(count, dtype=FP32), routing)


def key_mask(batch, queries, padded):
    valid = empty(batch, 8192, dtype=torch.bool) if padded else None
    return KeyMask(empty(batch, queries, dtype=torch.int64), valid=valid)


def decode(batch, queries, heads, padded=False, dtype=BF16, widths=(512, 128, 64, 128)):
    rank, plain, rotary, value = widths
    history = empty(batch, 8192, rank, dtype=dtype), empty(batch, 8192, rotary, dtype=dtype)
    query, up = empty(batch, queries, heads, plain + rotary, dtype=dtype), weight(heads * (plain + value), rank)
    cuda.absorbed_attention(query, *history, up, key_mask(batch, queries, padded), 0.1)


def prefill(padded=False, dtype=BF16, widths=(128, 64, 128)):
    plain, rotary, value = widths
    shapes = (16, plain + rotary), (16, plain + value), (rotary,)
    cuda.expanded_attention(*(empty(2, 8192, *shape, dtype=dtype) for shape in shapes), key_mask(2, 8192, padded), 0.1)


def small_kernels():
    cuda.add_rms_norm(empty(1, 7168), empty(1, 7168), empty(7168), 1e-6)
    latent, rope_key = empty(1, 1, 576).split([512, 64], -1)
    cuda.rms_norm(latent, empty(512), 1e-6)
    slots, angle = Slots(empty(1, 512, 512), empty(1, 512, 64), empty(dtype=torch.int64)), empty(1, 1, 32, dtype=FP32)
    cuda.rope_and_store(empty(1, 1, 128, 192), latent, rope_key, angle, angle, True, slots)
    cuda.dequantize(weight(576, 7168), BF16)


def training():
    bounds, wide = empty(257, dtype=torch.int64), empty(32768, 7168)
    cuda.grouped_linear(wide, {0: weight(7168, 2048)}, bounds, transposed=True)
    cuda.grouped_outer(wide, empty(32768, 2048), bounds, BF16)


def adapter_training():
    bounds, wide, narrow = empty(257, dtype=torch.int64), empty(32768, 7168), empty(32768, 8)
    cuda.grouped_linear(wide, {0: weight(8, 7168, FP32)}, bounds)
    cuda.grouped_linear(narrow, {0: weight(8, 7168, FP32)}, bounds, transposed=True)
    cuda.grouped_outer(narrow, wide, bounds, FP32)


def unusual_options():
    """Branches that no published model takes. Triton also turns each argument of 1 into a constant."""
    odd = Weight(
        empty(50, 70, dtype=FP8),
        (empty(3, 2, dtype=FP32),),
        BlockFp8((24, 40)),
        adapters=weight(50, 70, rank=1).adapters,
    )
    for tokens in (1, 3):
        cuda.linear(empty(tokens, 70), odd)
    route(1, 72, 30, Routing(4, 3, 2, 1, True, False, 16))
    slots, angle = Slots(empty(1, 9, 21), empty(1, 9, 6), 0), empty(1, 1, 3, dtype=FP32)
    cuda.rope_and_store(empty(1, 1, 1, 6), empty(1, 1, 21), empty(1, 1, 6), angle, angle, False, slots)
    packed, query, keys = KeyMask(*empty(2, 1, 1, dtype=torch.int64)), empty(1, 1, 1, 26), empty(1, 1, 6)
    cuda.expanded_attention(query, empty(1, 1, 1, 39), keys, packed, 0.1)
    cuda.absorbed_attention(query, empty(1, 1, 21), keys, weight(39, 21), packed, 0.1)
    cuda.grouped_outer(empty(5, 1), empty(5, 70), empty(2, dtype=torch.int64), FP32)


MOONLIGHT = {"count": 64, "top_k": 6, "hidden": 2048, "width": 1408}
# These reach every kernel, and every tile whose size depends on the card.
ON_EVERY_CARD = {
    "linear, large": lambda: linear(4096, 7168, 16384, ue8m0=True),
    "experts, one token": lambda: experts(1, **MOONLIGHT),
    "experts, 128 tokens": lambda: experts(128),
    "experts, large": lambda: experts(8192),
    "experts, BF16, large": lambda: experts(8192, stored=BF16),
    "routing, V3": lambda: route(1, 7168, 256, Routing(8, 8, 4, 2, False, True, 2.5)),
    "decode, 16 heads": lambda: decode(1, 1, 16, padded=True),
    "decode, 128 heads, large": lambda: decode(64, 1, 128),
    "prefill, large": prefill,
    "small kernels": small_kernels,
    "training, large": training,
}
ON_HOPPER = {
    "linear, one row": lambda: linear(1, 7168, 16384),
    "linear, few rows": lambda: linear(4, 576, 7168),
    "linear, 64 rows": lambda: linear(64, 7168, 16384),
    "linear, FP32": lambda: linear(4096, 7168, 16384, FP32),
    "experts, one token, adapted": lambda: experts(1, rank=8),
    "experts, BF16, one token": lambda: experts(1, stored=BF16),
    "experts, BF16, 128 tokens": lambda: experts(128, stored=BF16),
    "routing, Kimi K2": lambda: route(4096, 7168, 384, Routing(8, 1, 1, 2, False, True, 2.8)),
    "decode, two queries": lambda: decode(1, 2, 16),
    "decode, upcycled": lambda: decode(1, 1, 9, widths=(256, 0, 192, 64)),
    "prefill, padded": lambda: prefill(padded=True),
    "prefill, FP32": lambda: prefill(dtype=FP32),
    "prefill, upcycled": lambda: prefill(widths=(0, 192, 64)),
    "training, adapters": adapter_training,
}
CASES = ON_EVERY_CARD | ON_HOPPER
PRODUCTS = ("_multiply_tiles", "_outer", "decode_split", "prefill")
# A kernel held to a register limit parks the addresses of its output there, outside its loop.
MOST_STACK_BYTES = 128


def compile_case(card, name):
    with compiled_for(card) as kernels:
        CASES[name]()
    return kernels


def stack_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def assert_fits(kernel, card, folder):
    assert kernel.metadata.shared <= CARDS[card].shared_memory, kernel.name
    assert (kernel.metadata.tmem_size or 0) <= 512, f"{kernel.name} overflows Blackwell's tensor memory"
    assert stack_bytes(kernel, folder) <= MOST_STACK_BYTES, kernel.name


@pytest.mark.parametrize(("card", "name"), [*product(CARDS, ON_EVERY_CARD), *product(["H100"], ON_HOPPER)])
def test_kernels_fit_the_card(card, name, tmp_path):
    kernels = compile_case(card, name)
    assert kernels
    for kernel in kernels:
        ptx = kernel.asm["ptx"]
        assert_fits(kernel, card, tmp_path)
        if kernel.name in PRODUCTS:
            assert "cp.async.cg" in ptx, f"{kernel.name} does not load ahead, 16 bytes at a time"
            assert card != "H100" or "large" not in name or "wgmma" in ptx, kernel.name
        elif kernel.name == "_multiply_rows":
            assert not re.search(r"ld\.global\S*\.b8", ptx), "weights are read byte by byte"


@pytest.mark.parametrize("card", ["L40S", "H100"])
@pytest.mark.parametrize("name", ["linear, large", "experts, large"])
def test_many_rows_reach_the_fp8_tensor_cores(card, name):
    for kernel in compile_case(card, name):
        assert kernel.name != "_multiply_tiles" or "f32.e4m3.e4m3" in kernel.asm["ptx"]


def test_unusual_options_compile():
    with compiled_for("H100") as kernels:
        unusual_options()
    assert len(kernels) == 15 and all(kernel.asm["cubin"] for kernel in kernels)


def test_the_warp_groups_of_decoding_share_the_scores():
    (kernel,) = (each for each in compile_case("H100", "decode, 128 heads, large") if each.name == "decode_split")
    assert set(re.findall(r"nvidia_mma<.*warpsPerCTA = (\[\d, \d])", kernel.asm["ttgir"])) == {"[4, 2]"}


def test_no_kernel_is_left_out():
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(?:flash\.)?(\w+),", sources))
    assert launched == {kernel.name for name in ON_EVERY_CARD for kernel in compile_case("H100", name)}
