"""Expert parallelism on two ranks of one thread, beside one such rank; and V3's calculated memory and traffic.

python -m benchmarks.distributed
python -m benchmarks.distributed --calculate
"""

import argparse
import math
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from benchmarks import measure, shapes
from modeling_deepseek_v3 import DeepseekV3ForCausalLM
from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.tensors import TensorSpec, expected_tensors, layer_of
from modeling_deepseek_v3.formats import BlockFp8

RANKS = 2


def on_ranks(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """What the function returns on each rank of a new group on this machine."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, get_context("spawn")) as pool:
        runs = [pool.submit(_join_and_run, rank, folder, function, *arguments) for rank in range(RANKS)]
        return [run.result() for run in runs]


def _join_and_run(rank: int, folder: str, function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    try:
        return function(*arguments)
    finally:
        dist.destroy_process_group()


@torch.no_grad()
def rates(model: Any, lengths: list[int], sequences: int) -> list[float]:
    """Tokens a second on this rank: of prefill at each length, then of decoding."""
    found = []
    for length in lengths:
        prompt = measure.random_prompt(model, length, sequences, seed=dist.get_rank())
        found.append(prompt.numel() / measure.seconds(lambda prompt=prompt: model(prompt, logits_to_keep=1)))
    prompt = measure.random_prompt(model, 8, sequences, seed=dist.get_rank())
    return [*found, sequences / measure.decode_seconds(model, prompt, tokens=12)]


def sharded(folder: Path) -> Any:
    config = transformers.DistributedConfig(fsdp_size=RANKS, ep_size=RANKS)
    return DeepseekV3ForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, distributed_config=config)


def compare(folder: Path, lengths: list[int]) -> dict[str, list[float]]:
    """Each setting works on two sequences in all."""
    whole = DeepseekV3ForCausalLM.from_pretrained(folder)
    found = {"One rank": rates(whole, lengths, RANKS) if dist.get_rank() == 0 else [0.0] * (len(lengths) + 1)}
    dist.barrier()
    found["Two ranks, expert parallel"] = rates(sharded(folder), lengths, 1)
    found["Two whole copies"] = rates(whole, lengths, 1)
    return found


def calculate() -> None:
    v3 = Architecture()
    specs = [spec for spec in expected_tensors(v3) if (layer_of(spec.name) or 0) < v3.num_hidden_layers]
    routed = [spec for spec in specs if ".experts." in spec.name]
    rest = [spec for spec in specs if ".experts." not in spec.name]
    routers = [spec for spec in rest if spec.name.endswith(".gate.weight")]

    def as_fp8(some: list[TensorSpec]) -> int:
        return sum(
            math.prod(spec.shape) + 4 * math.prod(BlockFp8().grid(spec.shape))
            if spec.kind == "projection"
            else spec.nbytes
            for spec in some
        )

    def count(some: list[TensorSpec]) -> int:
        return sum(math.prod(spec.shape) for spec in some)

    rank_8 = 8 * sum(sum(spec.shape) for spec in routed), 8 * sum(sum(s.shape) for s in rest if s.kind == "projection")
    trip = 2 * 2 * v3.hidden_size + 8 * v3.num_experts_per_tok

    def column(ranks: int) -> dict[str, str]:
        trips = min(v3.num_experts_per_tok, v3.topk_group * ranks // v3.n_group)
        trained = (count(specs) - count(routers)) / ranks + count(routers)
        sizes = {
            "Routed experts, FP8": as_fp8(routed) / ranks,
            "All weights, FP8": as_fp8(routed) / ranks + as_fp8(rest),
            "Added by LoRA of rank 8 on all projections, with AdamW": 16 * (rank_8[0] / ranks + rank_8[1]),
            "Full training in FP32, with AdamW": 16 * trained,
            "FSDP2's traffic in each step of that": 3 * 4 * (count(rest) - count(routers)) * (ranks - 1) / ranks,
        }
        return {name: f"{size / measure.GB:,.1f} GB" for name, size in sizes.items()} | {
            "Ranks that a token visits in a layer, at most": str(trips),
            "Traffic for one token's forward pass, at most": f"{trips * trip * len(routers) / 1e6:.1f} MB",
        }

    columns = {f"{ranks} GPUs": column(ranks) for ranks in (8, 16, 64)}
    rows = [[name, *(cells[name] for cells in columns.values())] for name in columns["8 GPUs"]]
    measure.print_table(["Per GPU", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="lite", choices=shapes.SHAPES)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512])
    parser.add_argument("--calculate", action="store_true")
    args = parser.parse_args()
    if args.calculate:
        return calculate()

    first, second = on_ranks(compare, shapes.checkpoint(args.shape), args.lengths)
    totals = {name: torch.tensor(first[name]) + torch.tensor(second[name]) for name in first}
    rows = [
        [name, *(f"{rate:,.1f} ({rate / one:.2f}×)" for rate, one in zip(total, totals["One rank"], strict=True))]
        for name, total in totals.items()
    ]
    return measure.print_table(["Tokens a second", *(f"Prefill 2 × {n:,}" for n in args.lengths), "Decode"], rows)


if __name__ == "__main__":
    main()
