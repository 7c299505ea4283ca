"""Derivatives other than one plain backward pass, against stock with eager attention and experts."""

import pytest
import torch
from torch.autograd import forward_ad
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import UnsupportedError, ops
from modeling_deepseek_v3.training import losses
from tests.support import TINY, assert_close, stock_model, token_ids
from tests.training.adapting import PROJECTIONS, adapted, on_plain_modules

IDS = token_ids(2, 7)
EMBEDDED, DIRECTION = torch.randn(2, *IDS.shape, TINY["hidden_size"], generator=torch.Generator().manual_seed(0))
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
MASKS = {
    "causal": None,
    "padded": (torch.arange(7) < torch.tensor([[7], [5]])).long(),
    "4-D": torch.full((2, 1, 7, 7), -1e9).triu(1),  # PyTorch's attention runs, as it does on a GPU
}


@pytest.fixture(params=["fp8_folder", "bf16_folder"])
def both(request):
    folder = request.getfixturevalue(request.param)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), stock_model(folder, **EAGER)


def loss_of(model, **arguments):
    return lambda x: model(inputs_embeds=x, labels=IDS, **arguments).loss


def derivatives(function, parameters=(), order=2):
    """Each order differentiates the squared norm of the one before."""
    leaves = [EMBEDDED.clone().requires_grad_(), *parameters]
    value = function(leaves[0])
    for remaining in reversed(range(order)):
        gradients = torch.autograd.grad(value, leaves, create_graph=remaining > 0, materialize_grads=True)
        value = sum(gradient.square().sum() for gradient in gradients)
    return gradients


def assert_all_close(actual, expected, tolerance=2e-5):
    for one, other in zip(actual, expected, strict=True):
        if other.any():
            assert_close(one, other, tolerance)
        else:
            assert not one.any()


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("frozen", [False, True])
def test_second_derivatives(both, mask, frozen):
    if frozen:
        both[0].requires_grad_(False)
    assert_all_close(*(derivatives(loss_of(each, attention_mask=MASKS[mask])) for each in both))


def test_third_derivatives(both):
    assert_all_close(*(derivatives(loss_of(each), order=3) for each in both), 1e-4)


def test_second_derivatives_with_checkpointing_and_the_loss_in_chunks(both, monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 5 * TINY["vocab_size"])
    ours, theirs = both
    ours.train().activation_checkpointing_enable()

    def chunked(x):
        hidden = ours.model(inputs_embeds=x).last_hidden_state
        return losses.causal_lm_loss(hidden, IDS, TINY["vocab_size"], ours.lm_head)

    assert_all_close(derivatives(chunked, [ours.lm_head.weight]), derivatives(loss_of(theirs), [theirs.lm_head.weight]))


def test_second_derivatives_of_the_experts_weights(bf16_folder):
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(bf16_folder, dtype=torch.float32),
        stock_model(bf16_folder, **EAGER),
    )
    of_x, *of_experts = derivatives(loss_of(ours), [one.down_proj.weight for one in ours.model.layers[1].mlp.experts])
    expected = derivatives(loss_of(theirs), [theirs.model.layers[1].mlp.experts.down_proj])
    assert_all_close([of_x, torch.stack(of_experts)], expected)


def test_second_derivatives_of_adapters(both):
    """The oracle calls peft's own layers, and spells attention out because its weights are asked for."""
    results = []
    for base, spelled_out in ((both[0], False), (on_plain_modules(both[0]), True)):
        model = adapted(base, target_modules=PROJECTIONS)
        trained = [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]
        results.append(derivatives(loss_of(model, output_attentions=spelled_out), trained))
    assert_all_close(*results, 1e-4)


def forward_mode(function):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(EMBEDDED, DIRECTION))).tangent


TRANSFORMS = {
    "forward mode": forward_mode,
    "forward mode without gradients": torch.no_grad()(forward_mode),
    "grad": lambda function: torch.func.grad(function)(EMBEDDED),
    "jvp": lambda function: torch.func.jvp(function, (EMBEDDED,), (DIRECTION,))[1],
    "jacrev": lambda function: torch.func.jacrev(function)(EMBEDDED),
    "jvp of grad": lambda function: torch.func.jvp(torch.func.grad(function), (EMBEDDED,), (DIRECTION,))[1],
    "hvp": lambda function: torch.autograd.functional.hvp(function, EMBEDDED, DIRECTION)[1],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(both, transform):
    assert_close(*(TRANSFORMS[transform](loss_of(each)) for each in both), 5e-5)


@torch.no_grad()
def test_forward_mode_along_a_weight(both):
    name, tangents = "model.layers.1.input_layernorm.weight", []
    for model in both:
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(model.get_parameter(name), DIRECTION[0, 0])
            tangents.append(forward_ad.unpack_dual(torch.func.functional_call(model, {name: dual}, IDS).logits).tangent)
    assert_close(*tangents, 2e-5)


def test_forward_mode_through_the_backward_pass_of_attention():
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 5, 2, 12), (1, 5, 2, 16), (1, 5, 4)
    inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    output = ops.expanded_attention(*inputs, ops.KeyMask(torch.arange(1, 6)[None]), 0.3)
    direction = torch.randn(output.shape, generator=generator)
    expected = torch.autograd.grad(output, inputs, direction, retain_graph=True)  # backward is linear
    with forward_ad.dual_level():
        duals = torch.autograd.grad(output, inputs, forward_ad.make_dual(torch.ones_like(output), direction))
        assert_all_close([forward_ad.unpack_dual(dual).tangent for dual in duals], expected)


def test_vmap_over_a_dense_layer(both):
    assert_close(*(torch.func.vmap(each.model.layers[0].mlp)(EMBEDDED) for each in both), 1e-5)


def test_vmap_over_routed_tokens_is_refused(model):
    with pytest.raises(UnsupportedError, match="vmap"):
        torch.func.vmap(model.model.layers[1].mlp)(EMBEDDED)


def test_compiled_code_gives_first_derivatives_and_refuses_second_ones(model):
    """The other backends refuse them by themselves."""
    compiled = loss_of(torch.compile(model.requires_grad_(False), backend="eager"), use_cache=False)
    assert_all_close(derivatives(compiled, order=1), derivatives(loss_of(model), order=1))
    with pytest.raises(UnsupportedError, match="second derivatives"):
        derivatives(compiled)
