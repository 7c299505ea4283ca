"""A LoRA step on the grouped kernels."""

from collections.abc import Iterator

import torch

from benchmarks import measure
from benchmarks.training import adapted, training_step
from modeling_deepseek_v3 import ops

from . import Card, Row, agreement


def check_expert_gradients(card: Card) -> Iterator[Row]:
    """On one layer with given choices, since in a whole model rounding would change some token's experts."""
    mixture = adapted(card.model()).model.model.layers[1].mlp
    trained = [parameter for parameter in mixture.experts.parameters() if parameter.requires_grad]
    for parameter in trained:
        torch.nn.init.normal_(parameter, std=0.05)
    x = torch.randn(card.pick(512, 3), mixture.gate.weight.shape[1], device=card.device, dtype=card.dtype)
    with torch.no_grad():
        _, gates, indices = mixture.gate(x)
    weights = {index: expert.operand() for index, expert in enumerate(mixture.experts)}
    direction = torch.randn_like(x)

    def gradients(experts, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = experts(rows.requires_grad_(), indices, gates, weights)
        of_rows, *others = torch.autograd.grad(output, [rows, *trained], direction.to(output), materialize_grads=True)
        return of_rows, torch.cat([gradient.flatten() for gradient in others])

    actual, expected = gradients(ops.experts, x.clone()), gradients(ops.reference.experts, x.float())
    for name, one, other in zip(("input", "adapter"), actual, expected, strict=True):
        yield agreement(f"Experts' {name} gradients", one, other, 0.08)  # a GPU may quantize the activations


def check_lora_step(card: Card) -> Iterator[Row]:
    def seconds(model) -> float:
        return card.seconds(training_step(adapted(model), measure.random_prompt(model, card.pick(512, 3))))

    ours, stock = seconds(card.model()), seconds(card.stock())
    yield Row(
        "LoRA step, 512 tokens", f"{ours * 1e3:.0f} ms", f"stock {stock * 1e3:.0f} ms", "2× stock", stock >= 2 * ours
    )
