"""Check a source against its recipe, and write the result in the chosen precision."""

from functools import partial
from pathlib import Path

import torch

from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.reading import map_together, read_shards
from modeling_deepseek_v3.checkpoint.tensors import EMBEDDING, LM_HEAD, owner_of
from modeling_deepseek_v3.checkpoint.validation import find_problems, refuse
from modeling_deepseek_v3.errors import require
from modeling_deepseek_v3.formats import PLAIN, Scheme, true_entry
from modeling_deepseek_v3.ops import Weight

from ..encoding import TARGETS, encode
from ..output import check_output, published, write_folder
from ..source import CONFIG, fingerprint, locate, read_json, shard_paths
from .model_types import choose_recipe


def upcycle(
    source: str | Path,
    out: str | Path,
    *,
    to: str = "fp8",
    experts: int | None = None,
    dense_layers: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the Llama or Granite model in the folder or hub id `source` to `out`, as a DeepSeek-V3 checkpoint.

    Args:
        to: The precision, as for `convert`.
        experts: Routed experts in each MoE layer, equal until they are trained. 8 by default; refused for Granite.
        dense_layers: Layers that stay dense, from the first. 1 by default; refused for Granite.
        overwrite: Replace the checkpoint in `out`, once the new one is complete.
    """
    # These refusals come before a long download.
    require(to in TARGETS, "to", to, f"one of {', '.join(TARGETS)}")
    recipe = choose_recipe(read_json(locate(source, [CONFIG]) / CONFIG), experts=experts, dense_layers=dense_layers)
    check_output(Path(out).expanduser(), overwrite, [Path(source).expanduser()])

    folder = locate(source)
    stored = read_shards(shard_paths(folder), source)
    refuse(find_problems(recipe.source_tensors(stored), stored, Scheme(), map_together), source)
    weights = {name: tensor.map() for name, tensor in stored.items()}

    target = TARGETS[to]
    config = recipe.fields() | {"torch_dtype": target.dtype}
    if LM_HEAD in weights and config["tie_word_embeddings"]:  # as in Transformers, a stored head that differs is used
        config["tie_word_embeddings"] = torch.equal(weights[LM_HEAD], weights[EMBEDDING])
    specs = list(recipe.tensors(Architecture.from_dict(config), target.dtype))
    scheme, projections = target.scheme, (owner_of(spec.name) for spec in specs if spec.kind == "projection")
    formats = {module: scheme.format_of(module) for module in projections}
    if entry := true_entry(formats, Scheme()):
        config["quantization_config"] = entry

    def bands(name: str) -> list[Weight]:
        return [Weight(recipe.rewrite(name, weights).contiguous())]

    entries = [
        encode(spec, formats[owner_of(spec.name)] if spec.kind == "projection" else PLAIN, partial(bands, spec.name))
        for spec in specs
    ]
    job = f"upcycle {fingerprint(folder)} {config}"
    return write_folder(out, published(entries), {CONFIG: config}, folder, overwrite, job)
