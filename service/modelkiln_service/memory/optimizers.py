"""The state and the temporaries of torch's optimisers, from a step on fake parameters of each distinct shape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import torch
from torch import nn

from modelkiln.torch_compat import disable_current_modes, read_scalar
from modelkiln_service.memory.fake_model import FAKE_MODE
from modelkiln_service.memory.job import Optimizer
from modelkiln_service.memory.meter import Meter
from modelkiln_service.memory.schedules import Shard
from modelkiln_service.memory.spans import Span


def optimizer_step(optimizer: Optimizer | None, shards: Sequence[Shard]) -> Span:
    """The first step: its `change` is the state, and what it rises above that is held only during a step."""
    if optimizer is None:
        return Span()
    alone = [_step(optimizer, shard) for shard in shards]
    state = sum(each.change for each in alone)
    if dict(optimizer.options).get("foreach"):
        return Span(sum(each.rise for each in alone), state)
    # The loop takes one parameter at a time, and still holds a temporary of the one before.
    pairs = [_step(optimizer, *pair) for pair in set(pairwise(shards))]
    return Span(state + max((each.rise - each.change for each in [*alone, *pairs]), default=0), state)


@lru_cache(maxsize=4096)
def _step(optimizer: Optimizer, *shards: Shard) -> Span:
    with disable_current_modes(), FAKE_MODE:
        parameters = [nn.Parameter(torch.empty(shape, dtype=getattr(torch, dtype))) for shape, dtype in shards]
        for each in parameters:
            each.grad = torch.empty_like(each)
        # Adafactor reads norms, on which no shape depends.
        with Meter({read_scalar: lambda tensor: 1.0}) as meter:
            instance = getattr(torch.optim, optimizer.class_name)(parameters, **dict(optimizer.options))
            instance.step()
            span: Span = meter.cut()
            return span
