"""A LoRA config's targets: as they are meant on per-expert modules, and as stock's fused experts must read them."""

import re
from collections import defaultdict
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import nn

from ..training.adapters import FUSED

ATTENTION = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")

_ROUTER = r".*\.mlp\.gate"
_EXPERT_PROJECTION = re.compile(r"(.*\.experts)\.\d+\.(\w+_proj)")
_WRAPPING = re.compile(r"^base_model\.model\.|\.base_layer|\.original_module")


def unwrapped(name: str) -> str:
    """What a module or tensor of the base was called before peft wrapped it."""
    return _WRAPPING.sub("", name)


def resolve_targets(config: Any, model: nn.Module) -> None:
    """Rewrite the config in place. One that has been rewritten, or saved, means the same again."""
    names = [name for name, _ in model.named_modules()]
    is_default = config.target_modules is None and not config.target_parameters
    if is_default or str(config.target_modules).lower() == "all-linear":
        # By leaf name: peft would list every module, and then take quadratic time to shorten the list.
        config.target_modules = {name.rpartition(".")[2] for name in names} & {*ATTENTION, *FEED_FORWARD, "eh_proj"}
    _unfuse_experts(config, names)
    _target_routers_as_parameters(config, names)


def state_fused_ranks(config: Any, model: nn.Module, adapter_name: str) -> None:
    """Add the rank and alpha of stock's fused experts to the patterns, where stock would derive others.

    It doubles `r` and `lora_alpha` for gate and up, which is wrong for rsLoRA, and it overlooks their patterns.
    """
    found = defaultdict(set)
    for name, module in model.named_modules():
        if (match := _EXPERT_PROJECTION.fullmatch(name)) and adapter_name in getattr(module, "r", ()):
            found[match[2]].add((module.r[adapter_name], module.lora_alpha[adapter_name]))
    for fused, parts in FUSED.items():
        if len(settings := set().union(*(found[part] for part in parts))) != 1:
            continue
        ((rank, alpha),), count = settings, len(parts)
        stated = rank * count, alpha * (count**0.5 if config.use_rslora else count)
        if stated != (config.r * count, config.lora_alpha * count):
            config.rank_pattern[f"experts.{fused}"], config.alpha_pattern[f"experts.{fused}"] = stated


def _unfuse_experts(config: Any, names: list[str]) -> None:
    """Turn each `target_parameters` entry for stock's fused experts into the projections that it stacks."""
    parameters = {f"{name}.{fused}": (name, fused) for name in names if name.endswith(".experts") for fused in FUSED}
    entries = {entry for entry in config.target_parameters or () if entry.rpartition(".")[2] in FUSED}
    wanted = {key: parameters[key] for key in parameters if any(f".{key}".endswith(f".{entry}") for entry in entries)}
    regexes = {key: rf"{re.escape(path)}\.\d+\.({'|'.join(FUSED[fused])})" for key, (path, fused) in wanted.items()}

    for patterns in (config.rank_pattern, config.alpha_pattern):
        own = {regexes[key]: patterns.get(get_pattern_key(patterns, key)) for key in wanted}
        others = {pattern: value for pattern, value in patterns.items() if not _names_fused_only(pattern, names)}
        if not wanted and "experts.down_proj" in patterns:  # unlike gate and up, it has the same rank fused or not
            own[r"experts\.\d+\.down_proj"] = patterns["experts.down_proj"]
        patterns.clear()
        patterns.update({regex: value for regex, value in own.items() if value is not None} | others)
    if not wanted:
        return

    config.target_parameters = sorted(set(config.target_parameters) - entries) or None
    config.target_modules = config.target_modules or set()
    matched = {name for name in names if check_target_module_exists(config, name)}
    is_wanted = re.compile("|".join(regexes.values())).fullmatch
    if not all(name in matched for name in names if is_wanted(name)):
        # A list cannot say "of every expert" without naming each, and peft tries each entry on each module.
        config.target_modules = "|".join(
            [*regexes.values(), *(re.escape(name) for name in sorted(matched) if not is_wanted(name))]
        )
        config.layers_to_transform = config.layers_pattern = None


def _names_fused_only(pattern: str, names: list[str]) -> bool:
    """One that ends so may still name a module: "shared_experts.down_proj"."""
    is_like_fused = pattern.endswith(("gate_up_proj", "experts.down_proj"))
    return is_like_fused and not any(map(re.compile(rf"(.*\.)?({pattern})").fullmatch, names))


def _target_routers_as_parameters(config: Any, names: list[str]) -> None:
    """A router is no `nn.Linear`. This is also how peft adapts stock's, so that the tensors have the same names."""
    routers = [name for name in names if re.fullmatch(_ROUTER, name)]
    if not (named := [name for name in routers if config.target_modules and check_target_module_exists(config, name)]):
        return
    weights = ["gate.weight"] if named == routers else [f"{name}.weight" for name in named]
    config.target_parameters = sorted({*(config.target_parameters or ()), *weights})
    if isinstance(config.target_modules, str):
        config.target_modules = f"(?!{_ROUTER}$)({config.target_modules})"
    else:
        config.target_modules = {entry for entry in config.target_modules if entry.rpartition(".")[2] != "gate"}
