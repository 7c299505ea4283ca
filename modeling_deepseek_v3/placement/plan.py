"""Where each module of a model lies, and what that takes on each device."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..checkpoint.tensors import owner_of
from ..errors import PlacementError
from ..units import format_bytes

Device = int | str  # as accelerate names them: a GPU's index, "cpu", "disk", "mps"
HOST = ("cpu", "disk")

_DEVICE = re.compile(r"(?:cuda:)?(\d+)|(cpu|disk)(?::0)?|([a-z]+(?::\d+)?)")
_BLOCK = re.compile(r"(?:model\.)?layers\.(?P<layer>\d+)(?:\.mlp\.experts\.(?P<expert>\d+))?(?![^.])")


class Block(NamedTuple):
    """What a planner keeps together: a routed expert, the rest of a layer, or a module outside the layers."""

    name: str
    layer: int | None = None
    expert: int | None = None


class Usage(NamedTuple):
    """One device's share of a model, in bytes but for the count of `experts`."""

    trunk_bytes: int  # everything but the routed experts
    experts: int
    expert_bytes: int
    reserved: int  # for the cache and activations
    limit: int | None

    @property
    def weights(self) -> int:
        return self.trunk_bytes + self.expert_bytes


@dataclass(frozen=True, repr=False)
class Placement:
    """A device map with its sizes. It prints as a table."""

    device_map: Mapping[str, Device]
    sizes: Mapping[str, int]  # bytes of each module that holds tensors
    limits: Mapping[Device, int] = field(default_factory=dict)
    reserved: Mapping[Device, int] = field(default_factory=dict)

    def get(self, name: str) -> Device | None:
        """The device of a module or tensor: that of the most specific entry, if there is one."""
        return next((self.device_map[entry] for entry in lineage(name) if entry in self.device_map), None)

    def device_of(self, name: str) -> Device:
        if (device := self.get(name)) is None:
            raise PlacementError(f"device_map has no entry for {name}")
        return device

    def experts(self, layer: int) -> dict[Device, list[int]]:
        """The routed experts of a layer, by device."""
        found = defaultdict(set)
        for name in self.sizes:
            if (block := block_of(name)).layer == layer and block.expert is not None:
                found[self.device_of(name)].add(block.expert)
        return {device: sorted(found[device]) for device in sorted(found, key=fastest_first)}

    @cached_property
    def usage(self) -> dict[Device, Usage]:
        """For each device that holds weights, from the fastest to the slowest."""
        trunk: Counter[Device] = Counter()
        experts: dict[Device, Counter[str]] = defaultdict(Counter)
        for name, size in self.sizes.items():
            device, block = self.device_of(name), block_of(name)
            if block.expert is None:
                trunk[device] += size
            else:
                experts[device][block.name] += size
        return {
            d: Usage(trunk[d], len(experts[d]), experts[d].total(), self.reserved.get(d, 0), self.limits.get(d))
            for d in sorted({*trunk, *experts}, key=fastest_first)
        }

    def __repr__(self) -> str:
        def size(count: int | None) -> str:
            return format_bytes(count) if count else "-"

        rows = [("device", "trunk", "experts", "expert bytes", "reserved", "limit")] + [
            (label(device), size(trunk), f"{experts:,}", size(expert_bytes), size(reserved), size(limit))
            for device, (trunk, experts, expert_bytes, reserved, limit) in self.usage.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def as_device(device: object) -> Device:
    """One name for each device, however it was written: "cuda:1", "1" and `torch.device(1)` are 1."""
    if not (match := _DEVICE.fullmatch("cuda:0" if str(device) == "cuda" else str(device))):
        raise PlacementError(f'{device!r} is no device; write a GPU\'s index, "cpu" or "disk"')
    return int(match[1]) if match[1] else match[2] or match[3]


def label(device: Device) -> str:
    return f"GPU {device}" if isinstance(device, int) else device


def fastest_first(device: Device) -> tuple[int, int]:
    return HOST.index(device) if device in HOST else -1, device if isinstance(device, int) else 0


def block_of(module: str) -> Block:
    if not (match := _BLOCK.match(module)):
        return Block(module)
    return Block(match[0], int(match["layer"]), int(match["expert"]) if match["expert"] else None)


def lineage(name: str) -> Iterator[str]:
    """The name, then those of the modules around it, out to the whole model's: the empty one."""
    while name:
        yield name
        name = owner_of(name)
    yield ""
