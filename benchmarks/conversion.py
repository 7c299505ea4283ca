"""Conversion beside a file copy and a plain PyTorch loop: python -m benchmarks.conversion [speed|memory|answers]."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modeling_deepseek_v3.conversion import convert, verify
from safetensors.torch import load_file, save_file

from benchmarks import shapes
from benchmarks.measure import GB, PeakAnonymousMemory, in_new_process, print_table, seconds
from modeling_deepseek_v3.checkpoint.tensors import is_projection
from modeling_deepseek_v3.formats import BlockFp8

COMMAND = Path(sys.executable).with_name("deepseek-v3")


def command(*arguments: object) -> None:
    subprocess.run([COMMAND, *map(str, arguments)], check=True, capture_output=True)


def convert_by_command(source: Path, out: Path, to: str) -> None:
    command("convert", source, out, "--to", to)


def copy(source: Path, out: Path) -> None:
    shutil.copytree(source, out, dirs_exist_ok=True)


def plain_loop(source: Path, out: Path, to: str) -> None:
    """Load a shard, convert each tensor with PyTorch's own operations, save the shard."""
    for path in sorted(source.glob("*.safetensors")):
        tensors = load_file(path)
        for name in [name for name in tensors if is_projection(name.removesuffix(".weight"))]:
            if to == "fp8":
                tensors[name], tensors[name + "_scale_inv"] = BlockFp8().quantize(tensors[name])
            else:
                tensors[name] = BlockFp8().values([tensors[name], tensors.pop(name + "_scale_inv")]).bfloat16()
        save_file(tensors, out / path.name)


def writing_seconds(source: Path, write: Callable[[Path, Path], object]) -> float:
    """With the source in the page cache, and nothing else waiting for the disk."""
    for path in source.iterdir():
        shutil.copyfile(path, os.devnull)
    os.sync()
    with tempfile.TemporaryDirectory(dir=shapes.CHECKPOINTS) as out:
        return seconds(partial(write, source, Path(out)), repeats=1, warmups=0)


def speed(shape: str, repeats: int) -> None:
    fp8, bf16 = shapes.checkpoint(shape), shapes.checkpoint(shape, fp8=False)
    for source, to in ((fp8, "bf16"), (bf16, "fp8")):
        writers = {
            "copy of the BF16 files": (bf16, copy),
            "convert, the function": (source, partial(convert, to=to)),
            "convert, the command": (source, partial(convert_by_command, to=to)),
        }
        rounds = [{name: writing_seconds(*writer) for name, writer in writers.items()} for _ in range(repeats)]
        times = {name: [taken[name] for taken in rounds] for name in writers}
        times["PyTorch loop"] = [writing_seconds(source, partial(plain_loop, to=to))]
        copying, *_, looping = map(min, times.values())
        rows = [
            (name, " ".join(f"{t:.2f}" for t in each), f"{min(each) / copying:.2f}", f"{looping / min(each):.1f}")
            for name, each in times.items()
        ]
        print_table((f"{shape} to {to}", "seconds", "best, × the copy's time", "best, × the loop's speed"), rows)


def peak_memory(work: Callable[[], object]) -> int:
    with PeakAnonymousMemory() as peak:
        work()
    return peak.bytes


def memory(shape: str) -> None:
    """Each step runs in a new process, which has imported PyTorch and Transformers."""
    fp8, rows = shapes.checkpoint(shape), []
    for options in ({"to": "fp8", "ue8m0": True}, {"to": "bf16"}):  # the first runs both kernels
        with tempfile.TemporaryDirectory(dir=shapes.CHECKPOINTS) as out:
            steps = partial(convert, fp8, out, **options), partial(verify, out, fp8)
            rows.append((options, *(f"{in_new_process(peak_memory, step) / GB:.2f}" for step in steps)))
    print_table((f"{shape}, peak anonymous GB", "convert", "verify --against"), rows)


def answers() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shapes.V3))
        devices = [f"--memory={gpu}=80GiB" for gpu in range(4)] + ["--memory=cpu=512GiB"]
        commands = {"--help": ["--help"], "inspect": ["inspect", folder], "with a plan": ["inspect", folder, *devices]}
        rows = [(name, f"{seconds(partial(command, *arguments)):.2f}") for name, arguments in commands.items()]
    print_table(("DeepSeek-V3", "seconds"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("speed", "memory", "answers"), default="speed")
    parser.add_argument("--shape", choices=shapes.SHAPES, default="lite")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    parts = {"speed": partial(speed, arguments.shape, arguments.repeats), "memory": partial(memory, arguments.shape)}
    parts.get(arguments.part, answers)()


if __name__ == "__main__":
    main()
