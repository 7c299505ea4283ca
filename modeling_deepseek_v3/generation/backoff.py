"""How many tokens to draft. Each one touches more experts, so on a CPU drafting can cost more than it saves."""

from collections import deque
from statistics import median_low

# Time is counted in plain steps.
_ALLOWANCE = 0.02  # what each token may lose to finding out whether drafting pays
_ADVANCE_TOKENS = 64  # the allowance of this many tokens can be spent ahead, while drafting seems to pay
_MOST_SAVINGS = 8.0  # bounds what a run of misses can give back
_PASSES_PER_PLAIN_STEP = 16  # a plain step grows with the context, so it is timed again
_MEMORY = 0.97  # the weight that a verdict keeps with each later one


class Backoff:
    """Picks the number of drafts that has been giving the most tokens a second, and keeps a ledger of the losses."""

    def __init__(self, most_drafts: int, most_tokens: int) -> None:
        self.most_drafts = most_drafts
        self.advance = _ALLOWANCE * min(most_tokens, _ADVANCE_TOKENS)
        self.balance = 0.0
        self.plain_seconds: deque[float] = deque(maxlen=4)
        self.plain_steps_due = 2.0
        self.draft_costs: deque[float] = deque(maxlen=8)
        self.latest_drafts = 0
        self.hits, self.tries = 1.7, 2.0  # until there are verdicts, DeepSeek's published 85%

    def choose(self) -> int:
        if self.most_drafts < 1 or self.plain_steps_due >= 1:
            return 0
        if not self.draft_costs:
            return 1
        cost, acceptance = median_low(self.draft_costs), self.hits / self.tries

        def speed(drafts: int) -> float:
            return sum(acceptance**depth for depth in range(drafts + 1)) / (1 + drafts * cost)

        within_reach = range(min(self.most_drafts, self.latest_drafts + 1) + 1)
        best = max((n for n in within_reach if n * cost <= self.balance + self.advance), key=speed, default=0)
        return best or int(cost <= self.balance)  # a try, to notice when drafting begins to pay

    def record(self, drafts: int, accepted: int, seconds: float) -> None:
        """One forward pass, with its drafting, gave `accepted` + 1 tokens."""
        tokens = accepted + 1
        self.balance += _ALLOWANCE * tokens
        if not drafts:
            self.plain_seconds.append(seconds)
            self.plain_steps_due = max(self.plain_steps_due - 1, 0)
            return
        self.latest_drafts = drafts
        self.hits = _MEMORY * self.hits + accepted
        self.tries = _MEMORY * self.tries + min(tokens, drafts)
        # Much more than a whole step per draft is paid only once: compiling, paging in, reading the prompt.
        steps = min(seconds / median_low(self.plain_seconds), 1 + 1.5 * drafts)
        if steps < 1:  # the plain steps were still warming up
            self.plain_steps_due = 2
            return
        self.plain_steps_due += 1 / _PASSES_PER_PLAIN_STEP
        self.draft_costs.append((steps - 1) / drafts)
        self.balance = min(self.balance + tokens - steps, _MOST_SAVINGS)
