"""Every routing rule, against the papers' description in plain Python. Stock knows only one of them."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests.support import TINY, assert_close, dequantized, read_tensors, write_checkpoint

EXPERTS, GROUP, TOP_GROUPS, TOP_K = 16, 4, 2, 5
FIELDS = {
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 0,
}
MLP = "model.layers.1.mlp."
TOKENS = torch.randn(1, 24, TINY["hidden_size"], generator=torch.Generator().manual_seed(0))


def gates_of(logits, bias, scoring_func, topk_method, norm_topk_prob):
    """The gate of each expert that one token chooses."""
    if scoring_func == "softmax":
        scores = [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]
    else:
        scores = [1 / (1 + math.exp(-logit)) for logit in logits]
    merit = [score + offset for score, offset in zip(scores, bias, strict=True)]
    groups = [sorted(range(first, first + GROUP), key=lambda e: -merit[e]) for first in range(0, EXPERTS, GROUP)]
    if topk_method != "greedy":
        counted = 2 if topk_method == "noaux_tc" else 1
        groups = sorted(groups, key=lambda group: -sum(merit[e] for e in group[:counted]))[:TOP_GROUPS]
    chosen = sorted((e for group in groups for e in group), key=lambda e: -merit[e])[:TOP_K]
    total = sum(scores[e] for e in chosen) if norm_topk_prob else 1
    return {e: scores[e] / total * TINY["routed_scaling_factor"] for e in chosen}


def mixture(folder, **rule):
    weights = dequantized(read_tensors(folder))
    bias = weights.get(MLP + "gate.e_score_correction_bias", torch.zeros(EXPERTS)).tolist()

    def feed_forward(name, x):
        gate, up, down = (weights[f"{MLP}{name}.{part}_proj.weight"] for part in ("gate", "up", "down"))
        return down @ (F.silu(gate @ x) * (up @ x))

    def output(x):
        gates = gates_of((weights[MLP + "gate.weight"] @ x).tolist(), bias, **rule)
        return feed_forward("shared_experts", x) + sum(g * feed_forward(f"experts.{e}", x) for e, g in gates.items())

    return torch.stack([output(x) for x in TOKENS[0]])[None]


def assert_follows(folder, **rule):
    mlp = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model.layers[1].mlp
    expected = mixture(folder, **rule)
    assert_close(mlp(TOKENS), expected)
    with torch.no_grad():
        assert_close(mlp(TOKENS), expected)
        assert_close(mlp(TOKENS[:, :1]), expected[:, :1])


@pytest.mark.parametrize("scoring_func", ["sigmoid", "softmax"])
@pytest.mark.parametrize("topk_method", ["noaux_tc", "group_limited_greedy", "greedy"])
@pytest.mark.parametrize("norm_topk_prob", [True, False])
def test_each_rule(tmp_path, scoring_func, topk_method, norm_topk_prob):
    rule = {"scoring_func": scoring_func, "topk_method": topk_method, "norm_topk_prob": norm_topk_prob}
    assert_follows(write_checkpoint(tmp_path, **FIELDS, **rule), **rule)


def test_negative_biases_choose_no_expert_outside_the_chosen_groups(tmp_path):
    write_checkpoint(tmp_path, edit=lambda tensors: tensors[MLP + "gate.e_score_correction_bias"].fill_(-5), **FIELDS)
    assert_follows(tmp_path, scoring_func="sigmoid", topk_method="noaux_tc", norm_topk_prob=True)
