"""The CPU's products in each weight format: python -m benchmarks.formats [format ...]

One token reads weights that are far larger than any cache, and is replayed as in `generate`, so no Python is timed.
"""

import argparse
from functools import partial

import torch

from benchmarks.measure import GB, print_table, read_bandwidth, seconds
from modeling_deepseek_v3.formats import PLAIN, BlockFp8
from modeling_deepseek_v3.ops import Weight, cpu
from modeling_deepseek_v3.ops.recording import record
from tests.formats.samples import FORMATS, random_weight

QUANTIZERS = {"bf16": PLAIN, "fp8": BlockFp8()}
OUTPUTS, INPUTS = 7168, 2048  # the down projection of one of V3's experts
STREAMED_BYTES = 2**30
TOKENS = (32, 512)


def make_weight(name: str) -> Weight:
    if name in QUANTIZERS:
        return cpu.quantize(torch.randn(OUTPUTS, INPUTS).bfloat16(), QUANTIZERS[name])
    return random_weight(FORMATS[name], OUTPUTS, INPUTS)._replace(may_round_input=True)


def streaming_rate(weight: Weight) -> float:
    """Bytes a second, as the best of several passes, like the bandwidth beside it."""
    size, x = sum(part.nbytes for part in weight.parts), torch.randn(1, INPUTS).bfloat16()
    clones = ([part.clone() for part in weight.parts] for _ in range(STREAMED_BYTES // size))
    copies = [weight._replace(data=data, scales=tuple(scales)) for data, *scales in clones]
    _, replay = record(lambda: [cpu.linear(x, copy) for copy in copies])
    return len(copies) * size / min(seconds(replay, repeats=1, warmups=0) for _ in range(9))


def measure(name: str) -> list[str]:
    weight = make_weight(name)
    rate, bandwidth = streaming_rate(weight), read_bandwidth()
    row = [name, f"{rate / GB:.1f}", f"{bandwidth / GB:.1f}", f"{rate / bandwidth:.0%}"]
    for product, width in ((cpu.linear, INPUTS), (cpu.input_gradient, OUTPUTS)):
        for tokens in TOKENS:
            time = seconds(partial(product, torch.randn(tokens, width).bfloat16(), weight), repeats=7)
            row.append(f"{2 * tokens * OUTPUTS * INPUTS / time / 1e9:.0f}")
    return row


def main() -> None:
    names = [*QUANTIZERS, *(name for name in FORMATS if "reordered" not in name)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=names, help=f"of {', '.join(names)}")
    chosen = parser.parse_args().formats
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown formats: {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    rates = [f"{product} GFLOPS, {tokens} tokens" for product in ("Forward", "Gradient") for tokens in TOKENS]
    print_table(["Format", "One token, GB/s", "Bandwidth, GB/s", "Share", *rates], map(measure, chosen))


if __name__ == "__main__":
    main()
