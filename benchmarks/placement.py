"""Device maps: planning, the 671B shape, a checkpoint larger than RAM, and disk against RAM and against stock.

python -m benchmarks.placement [plans] [scale] [cold] [cached] [stock]

Linux only. `cold` writes a checkpoint of 32 GB on first use.
"""

import argparse
import gc
import json
import mmap
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import shapes
from benchmarks.measure import (
    GB,
    PeakAnonymousMemory,
    decode_seconds,
    in_new_process,
    print_table,
    random_prompt,
    seconds,
)
from modeling_deepseek_v3 import DeepseekV3ForCausalLM
from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.tensors import DTYPES, expected_tensors
from modeling_deepseek_v3.formats import BlockFp8, require_scheme
from modeling_deepseek_v3.layers.router import DeepseekV3TopkRouter
from modeling_deepseek_v3.placement.plan import block_of, owner_of
from modeling_deepseek_v3.placement.planner import plan_placement

V3 = shapes.V3 | {"quantization_config": BlockFp8().to_entry()}
KIMI_K2 = V3 | {
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}
MACHINES = {
    "8 × 80 GB": dict.fromkeys(range(8), "80GB"),
    "8 × 141 GB": dict.fromkeys(range(8), "141GB"),
    "24 GB + 1 TB RAM": {0: "24GB", "cpu": "1TB"},
    "128 GB RAM": {"cpu": "128GB"},
}
PUBLISHED_SHARDS = 163


def plans() -> None:
    rows = []
    for name, config in {"V3": V3, "Kimi-K2": KIMI_K2}.items():
        for machine, limits in MACHINES.items():
            start = time.perf_counter()
            usage = plan_placement(config, limits).usage
            took = time.perf_counter() - start
            fullest = max((use.weights + use.reserved) / use.limit for use in usage.values() if use.limit)
            on_gpus = sum(use.experts for device, use in usage.items() if isinstance(device, int))
            on_host = (usage[device].experts if device in usage else 0 for device in ("cpu", "disk"))
            rows.append([name, machine, *(f"{n:,}" for n in (on_gpus, *on_host)), f"{fullest:.2%}", f"{took:.2f} s"])
    print_table(["Model", "Memory", "Experts on GPUs", "In RAM", "On disk", "Fullest device", "Time"], rows)


def scale() -> None:
    """Every weight is zero and no disk is read, so this shows scale only: no speed, and no quality."""
    with tempfile.TemporaryDirectory(dir=shapes.CHECKPOINTS) as folder:
        count = write_sparse(Path(folder), V3, PUBLISHED_SHARDS)
        with PeakAnonymousMemory() as loading:
            start = time.perf_counter()
            model = DeepseekV3ForCausalLM.from_pretrained(folder, device_map="auto")
            loaded = time.perf_counter() - start
        print(f"{count:,} tensors load in {loaded:.1f} s, with {loading.bytes / GB:.2f} GB of anonymous memory")
        print(model.placement(), flush=True)
        with PeakAnonymousMemory() as running:
            took = seconds(lambda: model.generate(random_prompt(model, 1), max_new_tokens=1), repeats=1, warmups=0)
        print(f"One token takes {took:.1f} s, with {running.bytes / GB:.2f} GB of anonymous memory")


def cold(shape: str = "full-lite", tokens: int = 3) -> None:
    folder = shapes.checkpoint(shape, fp8=False)
    generate(with_experts_on("disk", folder), 1, tokens)  # so that loading the kernels is not counted
    rows = []
    for seed in range(1, 4):
        read, took, chosen = cold_generation(folder, tokens, seed)
        disk_speed = direct_read_speed(sorted(folder.glob("*.safetensors"))[seed - 1])
        speeds = f"{read / took / GB:.2f} GB/s", f"{disk_speed / GB:.2f} GB/s", f"{read / took / disk_speed:.0%}"
        rows.append([f"{chosen / GB:.2f} GB", f"{read / chosen:.3f}×", *speeds])
    print_table(["Chosen experts", "Read", "Speed", "Disk", "Share"], rows)

    model = DeepseekV3ForCausalLM.from_pretrained(folder, device_map="auto")
    print(model.placement())
    generate(model, seed=0, tokens=1, length=64)  # reaches nearly every expert, and so overfills RAM
    before = bytes_read()
    took = seconds(lambda: generate(model, seed=4, tokens=16), repeats=1, warmups=0)
    print(f"With RAM full: {16 / took:.1f} tokens/s, reading {(bytes_read() - before) / 16 / GB:.2f} GB a token")


def cached(shape: str = "lite") -> None:
    rows = []
    for fp8 in (True, False):
        models = [with_experts_on(device, shapes.checkpoint(shape, fp8)) for device in ("cpu", "disk")]
        in_ram, on_disk = (1 / step for step in decode_in_turns(models, random_prompt(models[0], 16), turns=7))
        rows.append(["FP8" if fp8 else "BF16", f"{in_ram:.1f}", f"{on_disk:.1f}", f"{on_disk / in_ram:.0%}"])
    print_table(["Weights", '"cpu", tokens/s', '"disk", tokens/s', "Ratio"], rows)


def stock(shape: str = "lite") -> None:
    """Stock's own plans offload whole layers. A map that names only each layer's experts is its fastest."""
    folder = shapes.checkpoint(shape, fp8=False)
    config = transformers.DeepseekV3Config.from_pretrained(folder)
    with torch.device("meta"):
        owners = {owner_of(name) for name in transformers.DeepseekV3ForCausalLM(config).state_dict()}
    blocks = {block_of(name) for name in (*owners, "model.rotary_emb")}
    maps = {
        "MoE layers": {b.name: "disk" if (b.layer or 0) >= config.first_k_dense_replace else "cpu" for b in blocks},
        "experts": {name: "disk" if name.endswith(".experts") else "cpu" for name in (*owners, "model.rotary_emb")},
    }
    ours = with_experts_on("disk", shapes.checkpoint(shape))
    prompt, rows = random_prompt(ours, 16), []
    for name, device_map in maps.items():
        with tempfile.TemporaryDirectory(dir=shapes.CHECKPOINTS) as copy:
            load = transformers.DeepseekV3ForCausalLM.from_pretrained
            model = load(folder, device_map=device_map, offload_folder=copy)
            os.sync()  # or writing its second copy would slow it
            step, own_step = decode_in_turns([model, ours], prompt, turns=3)
        rows.append([name, f"{1 / step:.1f}", f"{1 / own_step:.1f}", f"{step / own_step:.1f}×"])
    print_table(["Stock has on disk", "Stock, tokens/s", "Ours, FP8", "Ratio"], rows)


def decode_in_turns(models: list, prompt: torch.Tensor, turns: int) -> list[float]:
    """Each model's median step. Taking turns exposes all alike to the drift of a shared machine."""
    times = [[decode_seconds(model, prompt, tokens=24) for model in models] for _ in range(turns)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def with_experts_on(device: str, folder: Path) -> DeepseekV3ForCausalLM:
    a = Architecture.from_dict(json.loads((folder / "config.json").read_text()))
    experts = [f"model.layers.{layer}.mlp.experts" for layer in range(a.num_hidden_layers) if a.is_moe(layer)]
    return DeepseekV3ForCausalLM.from_pretrained(folder, device_map={"": "cpu"} | dict.fromkeys(experts, device))


def generate(model: DeepseekV3ForCausalLM, seed: int, tokens: int, length: int = 1) -> None:
    model.generate(random_prompt(model, length, seed=seed), max_new_tokens=tokens)


def cold_generation(folder: Path, tokens: int, seed: int) -> tuple[int, float, int]:
    """Bytes read, seconds with all computing included, and the bytes of the experts that were chosen."""
    model = with_experts_on("disk", folder)
    for name, weight in model.named_parameters():
        if block_of(name).expert is None:
            weight.detach().view(torch.uint8).max()  # the trunk belongs in RAM, and is not what is measured
    drop_from_cache(folder)
    before = bytes_read()
    took = seconds(lambda: generate(model, seed, tokens), repeats=1, warmups=0)
    read = bytes_read() - before

    chosen = set()
    for module in model.modules():
        if isinstance(module, DeepseekV3TopkRouter):
            module.register_forward_hook(lambda own, _, out: chosen.update((own, i) for i in out[1].flatten().tolist()))
    generate(model, seed, tokens)
    on_disk = model.placement().usage["disk"]
    return read, took, len(chosen) * on_disk.expert_bytes // on_disk.experts


def bytes_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def drop_from_cache(folder: Path) -> None:
    """All but the pages that a live model has used."""
    gc.collect()
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def direct_read_speed(path: Path, readers: int = 8, chunk: int = 2**22) -> float:
    """Bytes a second past the page cache, with a full queue."""
    offsets = range(0, path.stat().st_size - chunk, chunk)

    def read(file: int, own: range) -> None:
        buffer = mmap.mmap(-1, chunk)  # aligned, as direct reads need
        for offset in own:
            os.preadv(file, [buffer], offset)

    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb") as file, ThreadPoolExecutor(readers) as pool:
        shares = [offsets[first::readers] for first in range(readers)]
        return len(offsets) * chunk / seconds(lambda: list(pool.map(partial(read, file.fileno()), shares)), 1, 0)


def write_sparse(folder: Path, config: dict, shards: int) -> int:
    """Real headers, and holes for the weights. Returns the number of tensors."""
    specs = list(
        expected_tensors(Architecture.from_dict(config), require_scheme(config["quantization_config"]).format_of)
    )
    weight_map = {}
    for number, part in enumerate(np.array_split(range(len(specs)), shards), 1):
        name, header, end = f"model-{number:05}-of-{shards:06}.safetensors", {}, 0
        for spec in map(specs.__getitem__, part):
            start, end = end, end + spec.nbytes
            header[spec.name] = {"dtype": DTYPES[spec.dtype][0], "shape": spec.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        (folder / name).write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(folder / name, 8 + len(text) + end)
        weight_map |= dict.fromkeys(header, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return len(specs)


PARTS = {part.__name__: part for part in (plans, scale, cold, cached, stock)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="part")
    names = parser.parse_args().parts
    if unknown := set(names) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    shapes.CHECKPOINTS.mkdir(parents=True, exist_ok=True)
    for part in names:
        in_new_process(PARTS[part])
