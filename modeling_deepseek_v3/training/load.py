"""How many tokens each expert gets, and the bias update that evens that out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import UnsupportedError
from .routing import PADDING, routed_sequences, routers, sequence_ids, trunk_of, watch_routers

Load = Mapping[int, Tensor]
"""By the index of a layer, the number of tokens that chose each of its experts."""


class ExpertLoad:
    """Counts each forward pass of a model until closed. Padding is left out, and recomputed layers count once.

    With `training_only`, so are passes in eval mode or without gradients, such as those of a DPO reference.
    """

    def __init__(self, model: nn.Module, training_only: bool = True) -> None:
        self._trunk = trunk = trunk_of(model)
        self._training_only = training_only
        self._counts: dict[int, Tensor] = {}
        self._awaited: set[int] = set()
        self._hooks = watch_routers(trunk, self._count)
        self._hooks.callback(trunk.register_forward_pre_hook(self._begin_pass, with_kwargs=True).remove)

    def take(self) -> Load:
        """The counts since the last call, summed over all ranks. Each of them must call."""
        counts, self._counts = self._counts, {}
        devices = {layer: next(router.parameters()).device for layer, router in routers(self._trunk).items()}
        if not devices:
            return {}
        idle = torch.zeros(self._trunk.config.n_routed_experts, dtype=torch.int64, device=devices[min(devices)])
        table = torch.stack([counts.get(layer, idle).to(idle.device) for layer in devices])
        is_alone = getattr(self._trunk, "is_pipeline_stage", False)  # the other ranks hold other layers
        return dict(zip(devices, table if is_alone else sum_over_ranks(table), strict=True))

    def close(self) -> None:
        self._hooks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin_pass(self, trunk: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        given = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False)) | kwargs
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        self._awaited = set()
        if tokens is not None and (not self._training_only or (trunk.training and torch.is_grad_enabled())):
            self._awaited = set(routers(trunk))
            self._sequences = sequence_ids(tokens, given.get("attention_mask"), given.get("position_ids"))

    @torch.no_grad()
    def _count(self, layer: int, logits: Tensor, chosen: Tensor) -> None:
        # Checkpointing calls a layer again, and drafting calls an MTP layer on other tokens.
        if layer in self._awaited and len(chosen) == self._sequences.numel():
            self._awaited.remove(layer)
            is_token = routed_sequences(self._trunk, layer, self._sequences).to(chosen.device) != PADDING
            counts = self._counts.get(layer, chosen.new_zeros(logits.shape[1]))
            self._counts[layer] = counts.index_add(
                0, chosen.flatten(), is_token.repeat_interleave(chosen.shape[1]).long()
            )


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def update_router_bias(model: nn.Module, load: Load, speed: float = 1e-3) -> None:
    """The auxiliary-loss-free update, for after an optimizer step: `load` is that of the step's whole batch."""
    trunk = trunk_of(model)
    if not trunk.config.architecture.has_router_bias:
        raise UnsupportedError(
            f"topk_method is {trunk.config.topk_method!r}: only noaux_tc has a router bias to update"
        )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UnsupportedError("A learned prompt is saved without the router biases, so they must not be updated")
    for layer, router in routers(trunk).items():
        if layer in load and load[layer].any():
            is_overloaded = load[layer] * len(load[layer]) > load[layer].sum()
            # peft's wrapper for `modules_to_save` answers for its copy of the router; the one for LoRA does not.
            bias = getattr(router, "base_layer", router).e_score_correction_bias
            bias.add_(torch.where(is_overloaded, -speed, speed).to(bias.device))


def relative_load(load: Load) -> dict[int, Tensor]:
    """Each expert's load over its layer's mean, for the layers that had any."""
    return {layer: counts.cpu() / counts.cpu().float().mean() for layer, counts in load.items() if counts.any()}


def plot_expert_load(load: Load, path: str | Path | None = None) -> Any:
    """A layer × expert heat map, as a matplotlib figure. It is also saved if there is a `path`."""
    from matplotlib.colors import TwoSlopeNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if not (relative := relative_load(load)):
        raise ValueError("No token was counted: outside training, use ExpertLoad(model, training_only=False)")
    table = torch.stack(list(relative.values()))
    figure = Figure(figsize=(9, 2 + 0.15 * len(table)), layout="constrained")
    axes = figure.subplots()
    colors = TwoSlopeNorm(vmin=0, vcenter=1, vmax=max(2, table.max().item()))
    image = axes.imshow(table, aspect="auto", cmap="RdBu_r", norm=colors, interpolation="nearest")
    axes.set_yticks(range(len(table)), map(str, relative))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Expert", ylabel="Layer", title=f"The busiest expert has {table.max():.2f}× the mean load")
    figure.colorbar(image, label="Load / mean")
    if path is not None:
        figure.savefig(path)
    return figure
