"""Device maps from memory limits, and checks of those that users write. Needs sizes only, no weights."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ..architecture import Architecture
from ..checkpoint.tensors import DTYPES, TensorSpec, expected_tensors, owner_of
from ..errors import PlacementError
from ..formats import FLOAT_DTYPES, require_scheme
from ..units import format_bytes, parse_bytes
from .plan import HOST, Block, Device, Placement, as_device, block_of, fastest_first, label, lineage

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_DEFAULT_CONTEXT = 32768
_TOKENS_AT_ONCE = 4096  # activations are counted for a prefill of this many
_ALLOCATOR_SLACK = 0.02  # of a GPU's limit: PyTorch rounds each allocation up
_NAMES_SHOWN = 3
_MOST_EXPERTS = 250_000  # each is placed on its own; V3 has 14,848


def plan_placement(
    config: Any,
    max_memory: Mapping[Any, float | str],
    device_map: str = "auto",
    context: int | None = None,
    tensors: Iterable[TensorSpec] | None = None,
) -> Placement:
    """Where `from_pretrained` would put a model, with room for `context` cached tokens over the whole batch.

    `config` is a config object, or the contents of a config.json. The devices need not exist on this machine.
    `tensors` are those that the model will hold, if its config cannot tell their formats.
    """
    fields = config if isinstance(config, Mapping) else config.to_dict()
    architecture = replace(Architecture.from_dict(fields), num_nextn_predict_layers=0)
    experts = architecture.n_routed_experts * sum(map(architecture.is_moe, range(architecture.num_hidden_layers)))
    if experts > _MOST_EXPERTS:
        raise PlacementError(f"{experts:,} routed experts in all are more than a plan's limit of {_MOST_EXPERTS:,}")
    dtype = str(fields.get("dtype") or fields.get("torch_dtype") or "bfloat16").removeprefix("torch.")
    if dtype not in FLOAT_DTYPES:
        raise PlacementError(f"dtype is {dtype!r}, but must be one of {', '.join(FLOAT_DTYPES)}")
    if tensors is None:
        tensors = expected_tensors(architecture, require_scheme(fields.get("quantization_config")).format_of, dtype)
    sizes = module_sizes((spec.name, spec.nbytes) for spec in tensors)
    return plan(sizes, read_limits(max_memory), Reserve.of(fields, DTYPES[dtype][1], context), device_map)


def module_sizes(tensors: Iterable[tuple[str, int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, size in tensors:
        module = owner_of(name)
        sizes[module] = sizes.get(module, 0) + size
    return sizes


def read_limits(max_memory: Mapping[Any, float | str]) -> dict[Device, int]:
    return {as_device(device): parse_bytes(size) for device, size in max_memory.items()}


def context_of(config: Mapping[str, Any], context: int | None) -> int:
    """The number of cached tokens to count with."""
    if context is None:
        context = min(_DEFAULT_CONTEXT, config.get("max_position_embeddings") or _DEFAULT_CONTEXT)
    if type(context) is not int or context < 0:
        raise PlacementError(f"context is {context!r}, but must be a number of tokens")
    return context


@dataclass(frozen=True)
class Reserve:
    """The bytes that a device needs besides weights."""

    cache: int  # for each layer that it runs
    activations: int
    streamed_experts: int  # a count: a GPU borrows this many at a time during a long prefill

    @classmethod
    def of(cls, config: Mapping[str, Any], item_size: int, context: int | None = None) -> Self:
        a, context = Architecture.from_dict(config), context_of(config, context)
        attention = 2 * a.num_attention_heads * (a.qk_nope_head_dim + a.qk_rope_head_dim + a.v_head_dim)
        experts = a.num_experts_per_tok * (2 * a.moe_intermediate_size + a.hidden_size)
        per_token = 4 * a.hidden_size + max(attention, experts, 3 * a.intermediate_size)
        cache = context * (a.kv_lora_rank + a.qk_rope_head_dim) * item_size
        return cls(cache, min(context, _TOKENS_AT_ONCE) * per_token * item_size, a.num_experts_per_tok)


def plan(sizes: Mapping[str, int], limits: Mapping[Device, int], reserve: Reserve, strategy: str) -> Placement:
    """What every token uses comes first, then the routed experts. Each fills the GPUs, then RAM, then the disk."""
    if strategy not in STRATEGIES:
        raise PlacementError(f"device_map is {strategy!r}, but must be one of {', '.join(STRATEGIES)}")
    trunk, experts = _blocks(sizes)
    gpus = sorted(limits.keys() - HOST, key=fastest_first)
    tiers = {"sequential": [[gpu] for gpu in gpus], "balanced_low_0": [gpus[1:], gpus[:1]]}.get(strategy, [gpus])
    borrowed = reserve.streamed_experts * max(experts.values(), default=0)
    reserved = Counter({gpu: reserve.activations + borrowed + int(limits[gpu] * _ALLOCATOR_SLACK) for gpu in gpus})
    reserved["cpu"] = reserve.activations
    room = _room(limits, reserved, sum(sizes.values()))

    def cache(block: Block) -> int:
        return 0 if block.layer is None else reserve.cache

    costs = {block: size + cache(block) for block, size in trunk.items()}
    has_head = any(block.name == "lm_head" for block in trunk)  # if not, the embedding may be the head as well
    is_tight = has_head and sum(costs.values()) > sum(room[gpu] for gpu in gpus)
    # A token reads one row of the embedding, so that is the first to leave a small GPU.
    order = sorted(trunk, key=lambda block: is_tight and "embed_tokens" in block.name)
    homes = _fill({block: costs[block] for block in order}, tiers, room)
    for block in trunk:
        reserved[homes.get(block, "cpu")] += cache(block)
    room["cpu"] = max(0, limits.get("cpu", 0) - reserved["cpu"])
    homes |= _fill_to_the_last({block: trunk[block] for block in order if block not in homes}, [], room)
    homes |= _fill_to_the_last(experts, tiers, room)
    return Placement({block.name: homes[block] for block in (*trunk, *experts)}, sizes, limits, reserved)


def extend(placement: Placement, sizes: Mapping[str, int], beside: Device) -> Placement:
    """With one more layer. Unless the map has an entry for it, its experts take the room that the others left."""
    trunk, experts = _blocks(sizes)
    device_map = dict(placement.device_map)
    if not any(block.name in device_map for block in trunk):
        usage = placement.usage
        taken = Counter({device: use.weights + use.reserved for device, use in usage.items()})
        taken[beside] += sum(trunk.values())
        room = _room(placement.limits, taken, sum(sizes.values()))
        has_spilled = any(usage[device].experts for device in HOST if device in usage)
        gpus = [] if has_spilled else [device for device in usage if device not in HOST and device in room]
        homes = dict.fromkeys(trunk, beside) | _fill_to_the_last(experts, [gpus], room)
        device_map = {block.name: device for block, device in homes.items()} | device_map
    return replace(placement, device_map=device_map, sizes={**placement.sizes, **sizes})


def follow(
    device_map: Mapping[str, Device],
    sizes: Mapping[str, int],
    limits: Mapping[Device, int],
    modules: Collection[str],
    tensors: Collection[str],
) -> Placement:
    """A user's own map, if it is whole and fits. It may name any of `modules`, or a tensor in place of its module."""
    if unknown := [name for name in device_map if name not in modules and name not in tensors]:
        raise PlacementError(f"device_map names {_some(unknown)}, which the model does not have")
    entries: dict[str, Device] = {}
    for name, device in device_map.items():
        module = name if name in modules else owner_of(name)
        if entries.setdefault(module, device) != device:
            raise PlacementError(f"device_map puts the tensors of {module} on different devices")
    placement = Placement(entries, sizes, limits)
    if missed := [name for name in sizes if placement.get(name) is None]:
        covered = {module for entry in entries for module in lineage(entry)} | {""}
        widest = dict.fromkeys([m for m in lineage(name) if m not in covered][-1] for name in missed)
        raise PlacementError(
            f"device_map leaves out {_some(widest)}: {format_bytes(sum(map(sizes.__getitem__, missed)))}"
        )
    for device, use in placement.usage.items():
        if use.limit is not None and use.weights > use.limit:
            raise PlacementError(
                f"device_map puts {format_bytes(use.weights)} on {label(device)}, which has "
                f'{format_bytes(use.limit)}. Put more on "disk", or use device_map="auto".\n{placement}'
            )
    return placement


def _blocks(sizes: Mapping[str, int]) -> tuple[dict[Block, int], dict[Block, int]]:
    """The trunk's blocks, layers last, and the experts in an order of which any run is spread evenly over the layers.

    The order also hops across each layer, since a token's experts come from a few groups of neighbours: a GPU that
    held whole groups would often idle.
    """
    blocks: Counter[Block] = Counter()
    for name, size in sizes.items():
        blocks[block_of(name)] += size
    ordered = sorted(blocks, key=lambda block: (-1 if block.layer is None else block.layer, block.name))
    experts = [block for block in ordered if block.expert is not None]
    experts.sort(key=lambda block: f"{block.expert:b}"[::-1])  # bits reversed: 0, 128, 64, 192, 32, ...
    return {block: blocks[block] for block in ordered if block.expert is None}, {
        block: blocks[block] for block in experts
    }


def _room(limits: Mapping[Device, int], taken: Counter[Device], total: int) -> dict[Device, int]:
    """The disk already holds the checkpoint, so it has room for all of it unless the user says otherwise."""
    return {"cpu": 0, "disk": total} | {device: max(0, limit - taken[device]) for device, limit in limits.items()}


def _fill(blocks: Mapping[Block, int], tiers: list[list[Device]], room: dict[Device, int]) -> dict[Block, Device]:
    """Fill one tier after another, using up `room`. The devices of a tier take runs in proportion to their room."""
    homes, waiting = {}, dict(blocks)

    def take(device: Device, share: float) -> None:
        for block, size in list(waiting.items()):
            if share < size / 2:
                break
            if size <= room[device]:
                homes[block] = device
                room[device] -= size
                share -= waiting.pop(block)

    for tier in tiers:
        for position, device in enumerate(tier):
            take(device, sum(waiting.values()) * room[device] / max(1, sum(room[d] for d in tier[position:])))
        for device in tier:  # what rounding left over
            take(device, float("inf"))
    return homes


def _fill_to_the_last(
    blocks: Mapping[Block, int], gpu_tiers: list[list[Device]], room: dict[Device, int]
) -> dict[Block, Device]:
    homes = _fill(blocks, [*gpu_tiers, ["cpu"], ["disk"]], room)
    if left := sum(size for block, size in blocks.items() if block not in homes):
        raise PlacementError(f'max_memory has no room for at least {format_bytes(left)}: raise or drop its "disk"')
    return homes


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, list(names)[:_NAMES_SHOWN])) + more
