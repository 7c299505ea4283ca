"""Expert parallelism: tokens travel to the ranks that hold their experts, and the results travel back."""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..errors import UnsupportedError
from ..layers.moe import DeepseekV3MoE
from ..ops.derivatives import refuse_second_derivatives

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FINISHED = sys.maxsize  # the layer that a rank announces when it has no more tokens


class Traffic(NamedTuple):
    """How many rows go to each rank of the group, and how many come from each."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]

    def reversed(self) -> "Traffic":
        return Traffic(self.group, self.received, self.sent)


class Transfer:
    """An all-to-all under way. Row i of every matrix travels in one message; gradients travel the other way."""

    def __init__(self, traffic: Traffic, *matrices: Tensor) -> None:
        self.traffic, self.matrices = traffic, matrices
        outgoing = torch.cat([matrix.detach().contiguous().view(torch.uint8) for matrix in matrices], 1)
        self._incoming = outgoing.new_empty(sum(traffic.received), outgoing.shape[1])
        self._work = dist.all_to_all_single(
            self._incoming, outgoing, traffic.received, traffic.sent, traffic.group, async_op=True
        )

    def wait(self) -> tuple[Tensor, ...]:
        return _Arrival.apply(self, *self.matrices)

    def unpack(self) -> tuple[Tensor, ...]:
        self._work.wait()
        arrived = tuple(matrix.new_empty(len(self._incoming), matrix.shape[1]) for matrix in self.matrices)
        raw = [matrix.view(torch.uint8) for matrix in arrived]
        for target, columns in zip(raw, self._incoming.split([part.shape[1] for part in raw], 1), strict=True):
            target.copy_(columns)
        return arrived


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.traffic = transfer.traffic
        return transfer.unpack()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("Expert parallelism")
        wanted = [gradient for gradient, needed in zip(gradients, ctx.needs_input_grad[1:], strict=True) if needed]
        returned = iter(Transfer(ctx.traffic.reversed(), *wanted).unpack())
        return tuple(next(returned) if needed else None for needed in ctx.needs_input_grad)


class Exchange:
    """The ranks that share a model's experts. Each holds one run of them, so routing groups stay together.

    Without gradients the ranks need not keep in step. Before each transfer they announce which layer they are at;
    the lowest goes first, and the other ranks serve it with their experts while their own tokens wait.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, experts: int) -> None:
        self.group, self.device, self.ranks = group, device, group.size()
        self.experts_per_rank = experts // self.ranks
        self.own = range(group.rank() * self.experts_per_rank, (group.rank() + 1) * self.experts_per_rank)
        self._mixtures: list[ParallelMixture] = []

    def take_over(self, mixture: Any) -> None:
        """Drop the other ranks' experts. Those that stay keep their names."""
        for index in range(len(mixture.experts)):
            if index not in self.own:
                mixture.experts._modules[str(index)] = None
        mixture.__class__ = ParallelMixture
        mixture.exchange, mixture.order = self, len(self._mixtures)
        self._mixtures.append(mixture)

    def wait_for_turn(self, layer: int, counts: Tensor, dtype: torch.dtype) -> Traffic:
        """Announce `counts[r]` rows for each rank r, and return once they may be sent."""
        own = torch.stack([counts, torch.full_like(counts, layer), torch.full_like(counts, _DTYPES.index(dtype))], 1)
        while True:
            announced = torch.empty_like(own)
            dist.all_to_all_single(announced, own, group=self.group)
            rows, layers, dtypes = announced.T.tolist()
            turn = min(layers)
            if turn != max(layers) and torch.is_grad_enabled():
                raise UnsupportedError("With gradients enabled, every rank must run the same forward passes")
            received = [count if theirs == turn else 0 for count, theirs in zip(rows, layers, strict=True)]
            if turn == layer:
                return Traffic(self.group, counts.tolist(), received)
            self._mixtures[turn].serve(
                Traffic(self.group, [0] * self.ranks, received), _DTYPES[dtypes[layers.index(turn)]]
            )

    @torch.no_grad()
    def serve_until_all_finish(self) -> None:
        self.wait_for_turn(_FINISHED, torch.zeros(self.ranks, dtype=torch.int64, device=self.device), _DTYPES[0])


class ParallelMixture(DeepseekV3MoE):
    """A token goes once to each rank that holds any of its experts, and their weighted sum comes back."""

    exchange: Exchange
    order: int

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens, exchange = hidden_states.flatten(0, -2), self.exchange
        gates, indices = self._choose(hidden_states)
        visits = indices.new_zeros(exchange.ranks, len(tokens)).scatter_(0, indices.T // exchange.experts_per_rank, 1)
        traffic = exchange.wait_for_turn(self.order, visits.sum(1), tokens.dtype)
        travellers = visits.nonzero()[:, 1]  # sorted by destination
        outbound = Transfer(traffic, *(x.index_select(0, travellers) for x in (tokens, indices.int(), gates.float())))
        shared = None if self.shared_experts is None else self.shared_experts(tokens)
        results = self._answer(outbound)
        total = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
        output = total.index_add_(0, travellers, results.to(total.dtype)).to(tokens.dtype)
        return (output if shared is None else output + shared).view_as(hidden_states)

    def serve(self, traffic: Traffic, dtype: torch.dtype) -> None:
        """Take part in other ranks' forward, with no token of our own."""
        top_k = self.gate.top_k
        columns = (self.gate.weight.shape[1], dtype), (top_k, torch.int32), (top_k, torch.float32)
        nothing = [torch.empty(0, width, dtype=kind, device=self.exchange.device) for width, kind in columns]
        self._answer(Transfer(traffic, *nothing))

    def _answer(self, outbound: Transfer) -> Tensor:
        """Run our experts on the rows that arrive and send the results back. Returns the results for our rows."""
        rows, indices, gates = outbound.wait()
        count = len(rows)
        if not count:  # a row of zeros keeps this rank in the graph, so that it joins the transfers of backward
            rows, gates = F.pad(rows, (0, 0, 0, 1)), F.pad(gates, (0, 0, 0, 1))
            indices = (self.exchange.own.start + torch.arange(gates.shape[1], device=gates.device)[None]) % len(
                self.experts
            )
        results = self.experts(rows, indices.long(), gates)[:count].to(rows.dtype)
        return Transfer(outbound.traffic.reversed(), results).wait()[0]
