"""The ranks that share a model, and the differentiable collectives between its whole and its split regions.

A whole value is equal on all ranks, and so is its gradient. Shards are cut as `torch.chunk` cuts them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_Move = Callable[[Tensor], Tensor]


class Ranks(ABC):
    """A subclass says how bytes move."""

    def __init__(self, rank: int, degree: int) -> None:
        self.rank, self.degree = rank, degree

    @abstractmethod
    def local(self, parameter: Tensor) -> Tensor:
        """What this rank holds of a parameter, as a plain tensor."""

    @abstractmethod
    def own_rows(self, ends: Tensor, rows: int) -> range:
        """Of rows that are sorted by rank, this one's. `ends` says where each rank's end."""

    @abstractmethod
    def _all_reduce(self, x: Tensor) -> None: ...

    @abstractmethod
    def _all_gather(self, result: list[Tensor], x: Tensor) -> None: ...

    @abstractmethod
    def _all_to_all(self, result: Tensor, x: Tensor, received: list[int], sent: list[int]) -> None: ...

    def span(self, size: int) -> range:
        """This rank's indices along a split axis."""
        share = -(-size // self.degree)
        return range(size)[self.rank * share : (self.rank + 1) * share]

    def shard(self, x: Tensor, axis: int) -> Tensor:
        """A view of this rank's part."""
        span = self.span(x.size(axis))
        return x.narrow(axis, span.start, len(span))

    def sum(self, x: Tensor) -> Tensor:
        """From partial sums to a whole value."""
        return _collective(x, self._summed, _unchanged)

    def sum_gradient(self, x: Tensor) -> Tensor:
        """A whole value, for use with shards."""
        return _collective(x, _unchanged, self._summed) if x.requires_grad else x

    def gather(self, x: Tensor, size: int) -> Tensor:
        """From shards of the last axis to a whole value, in which that axis has this size."""
        return _collective(x, partial(self._gathered, size), self._sliced)

    def slice(self, x: Tensor) -> Tensor:
        """From a whole value to this rank's shard of its last axis."""
        return _collective(x, self._sliced, partial(self._gathered, x.size(-1)))

    def deal(self, x: Tensor, axis: int, parts: int, *, back: bool = False) -> Tensor:
        """From one run of an axis that has equal parts, to this rank's shard of each part; or back.

        Weights can then stay plain shards. torch misplaces a strided one that FSDP2 cuts again.
        """
        if parts == 1:
            return x
        exchange = partial(self._exchanged, axis, parts)
        return _collective(x, partial(exchange, back), partial(exchange, not back))

    def _summed(self, x: Tensor) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        self._all_reduce(result)
        return result

    def _sliced(self, x: Tensor) -> Tensor:
        return self.shard(x, -1).clone(memory_format=torch.contiguous_format)

    def _gathered(self, size: int, x: Tensor) -> Tensor:
        share = -(-size // self.degree)
        x = x.contiguous() if x.size(-1) == share else functional.pad(x, [0, share - x.size(-1)]).contiguous()
        shards = [torch.empty_like(x) for _ in range(self.degree)]
        self._all_gather(shards, x)
        return torch.cat([shard[..., : max(size - rank * share, 0)] for rank, shard in enumerate(shards)], -1)

    def _exchanged(self, axis: int, parts: int, back: bool, x: Tensor) -> Tensor:
        # Of the axis's `parts * degree` pieces, number n is in the run of rank n // parts, and is dealt to n % degree.
        dealt_to = [(self.rank * parts + part) % self.degree for part in range(parts)]
        dealt_from = [(part * self.degree + self.rank) // parts for part in range(parts)]
        targets, sources = (dealt_from, dealt_to) if back else (dealt_to, dealt_from)
        pieces = x.tensor_split(parts, axis)
        sent = torch.stack([pieces[part] for part in sorted(range(parts), key=targets.__getitem__)]).contiguous()
        received = torch.empty_like(sent)
        ranks = range(self.degree)
        self._all_to_all(received, sent, list(map(sources.count, ranks)), list(map(targets.count, ranks)))
        arrivals = sorted(range(parts), key=sources.__getitem__)
        return torch.cat([received[arrivals.index(part)] for part in range(parts)], axis)


def _unchanged(x: Tensor) -> Tensor:
    return x.view_as(x)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: _Move, move_gradient: _Move) -> Tensor:
        ctx.moves = move_gradient, move
        return move(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _collective(gradient, *ctx.moves), None, None


def _collective(x: Tensor, move: _Move, move_gradient: _Move) -> Tensor:
    result: Tensor = _Collective.apply(x, move, move_gradient)  # type: ignore[no-untyped-call]
    return result
