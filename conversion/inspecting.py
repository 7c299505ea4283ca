"""What a config amounts to: layers, parameters, bytes, cache and placement. Needs neither weights nor PyTorch."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, get_args

from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.gguf import GgufModel
from modeling_deepseek_v3.checkpoint.reading import map_together
from modeling_deepseek_v3.checkpoint.tensors import Component, TensorSpec, as_held, expected_tensors, layer_of
from modeling_deepseek_v3.checkpoint.validation import find_problems, refuse, with_stored_mtp
from modeling_deepseek_v3.errors import ConfigError, UnsupportedError
from modeling_deepseek_v3.formats import BlockFp8, Format
from modeling_deepseek_v3.placement.plan import Placement
from modeling_deepseek_v3.placement.planner import context_of, plan_placement
from modeling_deepseek_v3.units import format_bytes

from .configs import Config, architecture_of, read_config
from .display import format_table
from .gguf_files import open_gguf, refuse_gguf_folder
from .source import CONFIG, CONFIG_FILES, locate, read_index

_GROUPED_QUERY_HEADS = 8
_BF16_BYTES = 2
_MOST_LAYERS = 10_000
_LABELS = {
    "dense": "dense feed-forward",
    "shared_experts": "shared experts",
    "routed_experts": "routed experts",
    "norm": "layer norms",
    "mtp": "MTP, besides",
    "latent": "latent (this model)",
    "grouped_query": "grouped-query",
    "full": "full attention",
}


class Size(NamedTuple):
    total_parameters: int
    active_parameters: int  # those that one token uses, with the whole of the embedding and the head
    fp8_bytes: int
    bf16_bytes: int


@dataclass(frozen=True)
class Inspection:
    """It prints as a report. Parameters leave out FP8 scales and router biases; bytes include them."""

    architecture: Architecture
    model: Size  # without MTP
    components: dict[str, Size]
    mtp: Size  # its copies of the embedding and head count as bytes, but not as parameters
    context: int
    cache_bytes_per_token: dict[str, int]
    placement: Placement | None
    stored_bytes: dict[str, int] | None = None  # in a GGUF file, of each component, "model" and "mtp"

    @property
    def total_parameters(self) -> int:
        return self.model.total_parameters

    @property
    def active_parameters(self) -> int:
        return self.model.active_parameters

    def layers(self, moe: bool) -> list[int]:
        return [layer for layer in range(self.architecture.num_hidden_layers) if self.architecture.is_moe(layer) == moe]

    def to_dict(self) -> dict[str, Any]:
        usage = self.placement.usage if self.placement else {}
        return self.model._asdict() | {
            "dense_layers": self.layers(moe=False),
            "moe_layers": self.layers(moe=True),
            "components": {name: size._asdict() for name, size in self.components.items()},
            "mtp": {"layers": list(self.architecture.mtp_layers)} | self.mtp._asdict(),
            "stored_bytes": self.stored_bytes,
            "context": self.context,
            "cache_bytes_per_token": self.cache_bytes_per_token,
            "cache_bytes": {form: size * self.context for form, size in self.cache_bytes_per_token.items()},
            "placement": {str(device): use._asdict() for device, use in usage.items()} or None,
            "architecture": vars(self.architecture),
        }

    def __str__(self) -> str:
        a = self.architecture
        summary = (
            f"dense layers  {_runs(self.layers(moe=False))}\n"
            f"MoE layers    {_runs(self.layers(moe=True))}\n"
            f"MTP layers    {_runs(a.mtp_layers)}\n"
            f"experts       {a.num_experts_per_tok} of {a.n_routed_experts} routed, and {a.n_shared_experts} shared"
        )
        sizes = self.components | {"model": self.model} | ({"mtp": self.mtp} if a.mtp_layers else {})
        parameters: list[tuple[str, ...]] = [("", "parameters", "active", "as FP8", "as BF16")]
        for name, (total, active, fp8, bf16) in sizes.items():
            parameters.append((_LABELS.get(name, name), f"{total:,}", f"{active:,}", *map(format_bytes, (fp8, bf16))))
        if self.stored_bytes:
            column = "as stored", *(format_bytes(self.stored_bytes[name]) for name in sizes)
            parameters = [(*row, cell) for row, cell in zip(parameters, column, strict=True)]
        cache = [("cache, as BF16", "per token", f"{self.context:,} tokens")]
        for form, size in self.cache_bytes_per_token.items():
            cache.append((_LABELS[form], format_bytes(size), format_bytes(size * self.context)))
        plan = [str(self.placement)] if self.placement else []
        return "\n\n".join([summary, format_table(parameters), format_table(cache), *plan])


def inspect(
    source: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    context: int | None = None,
    max_memory: Mapping[Any, int | str] | None = None,
) -> Inspection:
    """Describe the model of a config file, a checkpoint's folder, a hub id or a GGUF file.

    Args:
        overrides: Config fields to change first, such as `{"n_routed_experts": 512}`.
        context: The number of cached tokens to size and reserve memory for.
        max_memory: Plan a placement on these devices, as `from_pretrained` would: `{0: "80GiB", "cpu": "512GiB"}`.
    """
    gguf = open_gguf(source)
    if gguf and overrides:
        raise UnsupportedError(f"--set changes a config, but the tensors of {source} have their own shapes and types")
    config, names = (gguf.config, gguf.tensors) if gguf else _config_and_names(source)
    architecture = architecture_of(config)
    if names:
        architecture = with_stored_mtp(architecture, names)
    architecture = _overridden(architecture, overrides or {})
    if architecture.mtp_layers.stop > _MOST_LAYERS:
        raise ConfigError(f"{architecture.mtp_layers.stop:,} layers are more than the limit of {_MOST_LAYERS:,}")
    context = context_of(config, context)

    components, mtp = defaultdict(list), []
    for spec, size in _sizes(architecture, BlockFp8()):
        if layer_of(spec.name) not in architecture.mtp_layers:
            components[spec.component].append(size)
        else:
            is_copy = spec.component in ("embedding", "head")
            mtp.append(size._replace(total_parameters=0, active_parameters=0) if is_copy else size)
    sums = {name: _sum(components[name]) for name in get_args(Component) if name in components}
    placement, stored = None, _stored_bytes(gguf, architecture) if gguf else None
    if max_memory:
        held = _held(gguf, replace(architecture, num_nextn_predict_layers=0)) if gguf else None
        placement = plan_placement(config | vars(architecture), max_memory, context=context, tensors=held)
    cache = _cache(architecture)
    return Inspection(architecture, _sum(sums.values()), sums, _sum(mtp), context, cache, placement, stored)


def _config_and_names(source: str | Path) -> tuple[Config, Iterable[str]]:
    """The names of the tensors, if an index lists them."""
    path = locate(source, CONFIG_FILES)
    if path.is_dir():
        if not (path / CONFIG).exists():
            refuse_gguf_folder(path)
        return read_config(path / CONFIG, nested=True), read_index(path)
    return read_config(path, nested=True), ()


def _held(gguf: GgufModel, a: Architecture) -> Iterator[TensorSpec]:
    return as_held(expected_tensors(a, dtype=gguf.config["torch_dtype"]), gguf.scheme.listed, gguf.tensors)


def _stored_bytes(gguf: GgufModel, a: Architecture) -> dict[str, int]:
    refuse(find_problems(expected_tensors(a), gguf.tensors, gguf.scheme, map_together), gguf.paths[0])
    sizes, counted = Counter[str](), set()
    for spec in _held(gguf, a):
        tensor = gguf.tensors[spec.name]
        if (place := (tensor.shard.path, tensor.offset)) not in counted:  # an MTP layer may borrow the model's tables
            counted.add(place)
            rows = ["mtp"] if layer_of(spec.name) in a.mtp_layers else [spec.component, "model"]
            sizes.update(dict.fromkeys(rows, tensor.nbytes))
    return dict(sizes)


def _overridden(architecture: Architecture, overrides: Mapping[str, Any]) -> Architecture:
    fields = vars(architecture)
    for name in overrides.keys() - fields.keys():
        choices = get_close_matches(name, fields) or fields
        raise ConfigError(f"{name} is not among the fields that shape the model: try {', '.join(choices)}")
    return Architecture.from_dict(fields | dict(overrides))


def _sizes(a: Architecture, packed: Format) -> Iterator[tuple[TensorSpec, Size]]:
    """One routed expert, and one row of the router, stand for all of their layer."""
    experts = a.n_routed_experts
    copies = {"routed_experts": (experts, a.num_experts_per_tok), "router": (experts, experts)}
    for spec in expected_tensors(replace(a, n_routed_experts=1, num_experts_per_tok=1, n_group=1), lambda _: packed):
        stored, used = copies.get(spec.component, (1, 1))
        count = math.prod(spec.shape) if spec.kind in ("projection", "parameter") else 0
        plain_bytes = spec.nbytes if spec.kind == "router_bias" else count * _BF16_BYTES
        yield spec, Size(stored * count, used * count, stored * spec.nbytes, stored * plain_bytes)


def _sum(sizes: Iterable[Size]) -> Size:
    return Size(*map(sum, zip(Size(0, 0, 0, 0), *sizes, strict=True)))


def _cache(a: Architecture) -> dict[str, int]:
    """Beside the latent cache, those of the same heads with their keys and values stored."""
    head = a.qk_nope_head_dim + a.qk_rope_head_dim + a.v_head_dim
    widths = {
        "latent": a.kv_lora_rank + a.qk_rope_head_dim,
        "grouped_query": min(_GROUPED_QUERY_HEADS, a.num_attention_heads) * head,
        "full": a.num_attention_heads * head,
    }
    return {form: a.num_hidden_layers * width * _BF16_BYTES for form, width in widths.items()}


def _runs(layers: Sequence[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"
