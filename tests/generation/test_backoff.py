"""The choice of how many tokens to draft, on a simulated clock whose unit is a plain step."""

import itertools
import random

import pytest

from modeling_deepseek_v3.generation.backoff import Backoff


def time_per_token(tokens, draft_cost, acceptance, seed=0, first_draft_cost=0.0):
    """`acceptance` maps the number of tokens so far to the chance that a draft is right."""
    backoff, chance, done, elapsed = Backoff(4, tokens), random.Random(seed), 0, 0.0
    while done < tokens:
        drafts, accepted = min(backoff.choose(), tokens - done - 1), 0
        while accepted < drafts and chance.random() < acceptance(done):
            accepted += 1
        seconds = 1 + drafts * draft_cost
        if drafts:
            seconds, first_draft_cost = seconds + first_draft_cost, 0.0
        backoff.record(drafts, accepted, seconds)
        done, elapsed = done + accepted + 1, elapsed + seconds
    return elapsed / tokens


@pytest.mark.parametrize("tokens", [20, 30, 64, 200])
@pytest.mark.parametrize("acceptance", [0, 0.1, 0.3, 0.5, 0.7, 0.9])
def test_drafting_never_costs_more_than_five_percent(tokens, acceptance):
    """A grid, since the worst cases are rare: a short answer, drafts that just fail to pay, and a run of bad luck."""
    for draft_cost, seed in itertools.product([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 1], range(10)):
        assert time_per_token(tokens, draft_cost, lambda _: acceptance, seed) <= 1.05, (draft_cost, seed)


@pytest.mark.parametrize(("draft_cost", "acceptance"), [(0.1, 0.85), (0.5, 0.85), (0.15, 0.5)])
def test_it_comes_close_to_the_best_fixed_number_of_drafts(draft_cost, acceptance):
    best = min((1 + k * draft_cost) / sum(acceptance**depth for depth in range(k + 1)) for k in range(5))
    assert time_per_token(2000, draft_cost, lambda _: acceptance) < 1.08 * best


def test_it_follows_the_text_as_that_gets_easy_or_hard():
    assert time_per_token(2000, 0.3, lambda done: 0.9 * (done > 1000)) < 0.9
    assert time_per_token(2000, 0.3, lambda done: 0.9 * (done < 1000)) < 0.85


def test_compiling_on_the_first_draft_does_not_end_drafting():
    assert time_per_token(1000, 0.2, lambda _: 0.85, first_draft_cost=100) < 0.8


def test_slow_first_steps_do_not_make_drafting_look_free():
    backoff = Backoff(4, 100)
    for drafts, seconds in [(0, 3.0), (0, 3.0), (1, 1.5), (0, 1.0), (0, 1.0), (1, 1.5)]:
        assert backoff.choose() == drafts
        backoff.record(drafts, 0, seconds)
    assert backoff.choose() == 0
