"""A module's `forward` on shards: its own code on plain local tensors, between the collectives of its style."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modelkiln.tensor_parallel.experts import with_own_experts
from modelkiln.tensor_parallel.ranks import Ranks
from modelkiln.tensor_parallel.splits import Split


def has_forward(module: nn.Module) -> bool:
    """Lists and other containers have none."""
    return type(module).forward is not nn.Module.forward


def holders(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules whose tensors this one's `forward` reads, each with the prefix of their names."""
    yield prefix, module
    for name, child in module.named_children():
        if not has_forward(child) or isinstance(module, nn.MultiheadAttention):
            yield from holders(child, f"{prefix}{name}.")


class ShardedForward:
    """Takes the place of `forward` on one instance, so that hooks, such as FSDP2's, run around it."""

    def __init__(self, module: nn.Module, split: Split, ranks: Ranks) -> None:
        self.module, self.split, self.ranks = module, split, ranks
        self.patched = vars(module).get("forward")
        self.parameters = [
            (holder, name, prefix + name)
            for prefix, holder in holders(module)
            for name, _ in holder.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self.buffers = [
            (holder, name, prefix + name)
            for prefix, holder in holders(module)
            for name, _ in holder.named_buffers(recurse=False, remove_duplicate=False)
            if prefix + name in split.axes
        ]
        self.features = module.get_parameter("weight").size(split.axes["weight"]) if self._gathers else 0

    @property
    def _gathers(self) -> bool:
        return self.split.style == "gathered_columns"

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module's `forward` was before."""
        if self.patched:
            return self.patched(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.split.summed_inputs:
            args, kwargs = self._with_summed_inputs(args, kwargs)
        with self._local_tensors():
            if self.split.style == "whole":
                return self._forward(*args, **kwargs)
            if self.split.style == "experts":
                return with_own_experts(type(self.module).forward, self.ranks)(self.module, *args, **kwargs)
            return self._styled(*args, *kwargs.values())

    def _styled(self, x: Tensor, *placement: Any) -> Tensor:
        """A block may also be passed its device and dtype."""
        module, split, ranks = self.module, self.split, self.ranks
        if split.style == "gathered":
            return ranks.slice(self._forward(ranks.gather(x, x.size(-1) * ranks.degree), *placement))
        if split.style != "rows":
            y = self._forward(ranks.sum_gradient(x))
            return ranks.gather(y, self.features) if self._gathers else ranks.deal(y, -1, split.parts)
        if isinstance(module, nn.Embedding):
            return ranks.sum(_look_up(module, x, ranks.span(module.num_embeddings)))
        x = ranks.slice(x) if split.whole_input else ranks.deal(x, -1, split.parts, back=True)
        return ranks.sum(self._forward(x))

    def _with_summed_inputs(self, args: Any, kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = inspect.signature(type(self.module).forward).bind(self.module, *args, **kwargs)
        for position, name in enumerate(list(bound.signature.parameters)[1:]):
            if position in self.split.summed_inputs and bound.arguments.get(name) is not None:
                bound.arguments[name] = self.ranks.sum_gradient(bound.arguments[name])
        return bound.args[1:], bound.kwargs

    @contextmanager
    def _local_tensors(self) -> Iterator[None]:
        """An instance's own attribute hides the registered tensor of that name."""
        split, ranks = self.split, self.ranks
        tensors = [ranks.local(getattr(holder, name)) for holder, name, _ in self.parameters]
        tensors += [ranks.shard(getattr(holder, name), split.axes[key]) for holder, name, key in self.buffers]
        places = [*self.parameters, *self.buffers]
        try:
            for (holder, name, key), tensor in zip(places, tensors, strict=True):
                holder.__dict__[name] = self._as_used(key, tensor)
            yield
        finally:
            for holder, name, _ in places:
                holder.__dict__.pop(name, None)

    def _as_used(self, key: str, tensor: Tensor) -> Tensor:
        split, ranks = self.split, self.ranks
        if key in split.axes:
            return ranks.deal(tensor, split.axes[key], split.tensor_parts.get(key, 1))
        if split.style == "rows":  # A bias, which the sum over ranks must hold once.
            return ranks.sum_gradient(tensor) * (ranks.rank == 0)
        return ranks.sum_gradient(tensor) if key in split.summed_weights else tensor


def _look_up(table: nn.Embedding, ids: Tensor, own: range) -> Tensor:
    """The vectors of the ids that are this rank's, and zeros for the others."""
    weight = table.weight if own else functional.pad(table.weight, [0, 0, 0, 1])
    is_elsewhere = (ids < own.start) | (ids >= own.stop)
    is_unknown = (ids < 0) | (ids >= table.num_embeddings)
    # An id that no rank has stays out of range, so that every rank raises.
    rows = torch.where(is_unknown, weight.size(0), (ids - own.start).masked_fill(is_elsewhere, 0))
    padding = table.padding_idx
    padding = padding - own.start if padding is not None and padding in own else None
    return functional.embedding(rows, weight, padding).masked_fill(is_elsewhere[..., None], 0)
