"""One forward and backward pass of a copy of a module, with given weights and repeatable random draws."""

from __future__ import annotations

import copy
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from modelkiln.torch_compat import TorchDispatchMode

Tensors = dict[str, Tensor]
Forward = Callable[[nn.Module, Tensors], Tensors]
"""Calls a module on named inputs, and names its outputs."""
Draws = Counter[tuple[str, int]]
"""How often each random operator made each number of elements."""


@dataclass(frozen=True)
class Trial:
    weights: dict[str, Any]
    inputs: Tensors
    training: bool
    dtype: torch.dtype | None = None
    """What the module and its inputs are cast to, if anything."""
    counts_draws: bool = True
    """If not, all draws of one operator and size are the same."""


@dataclass(frozen=True)
class Run:
    outputs: Tensors
    gradients: Tensors
    buffers: Tensors
    draws: Draws


def run(module: nn.Module, forward: Forward, trial: Trial) -> Run:
    """Raises whatever the module does. It works on a copy, since a call may change a module's tensors or attributes."""
    module = copied(module, lambda tensor: _cast(tensor, trial.dtype))
    module.load_state_dict(trial.weights, strict=True)
    module.train(trial.training)
    inputs = {name: _cast(tensor, trial.dtype) for name, tensor in trial.inputs.items()}
    sources = {f"input {name}": each.requires_grad_() for name, each in inputs.items() if each.is_floating_point()}
    sources |= {key: each for key, each in module.named_parameters(remove_duplicate=False) if each.requires_grad}
    with torch.enable_grad():
        with _AlignedDraws(trial.counts_draws) as aligned:
            outputs = forward(module, {name: each.clone() for name, each in inputs.items()})
        gradients = _gradients(outputs, sources)
    state = module.state_dict()
    buffers = {key: state[key] for key, _ in module.named_buffers(remove_duplicate=False) if key in state}
    return Run({name: each.detach() for name, each in outputs.items()}, gradients, buffers, aligned.draws)


def copied(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """A deep copy whose tensors are made by `convert`, so that tensors which are not leaves can be copied too."""
    memo: dict[int, Any] = {}
    for each in module.modules():
        for tensor in (*each.parameters(recurse=False), *each.buffers(recurse=False), *vars(each).values()):
            if isinstance(tensor, Tensor) and id(tensor) not in memo:
                new = convert(tensor.detach())
                memo[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
                vars(memo[id(tensor)]).update(vars(tensor))
    return copy.deepcopy(module, memo)


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to("cpu", dtype if dtype and tensor.is_floating_point() else tensor.dtype, copy=True)


def _gradients(outputs: Tensors, sources: Tensors) -> Tensors:
    """Of a random projection of the outputs. Their plain sum would be constant after a norm or a softmax."""
    terms = [
        (each * torch.randn(each.shape, generator=_generator(name)).to(each.dtype)).real.sum()
        for name, each in outputs.items()
        if each.requires_grad
    ]
    found: Sequence[Tensor | None] = [None] * len(sources)
    if terms and sources:
        try:
            found = torch.autograd.grad(terms, list(sources.values()), allow_unused=True)
        except RuntimeError:  # Such as a model for inference, which overwrites what backward needs.
            return {}
    pairs = zip(sources.items(), found, strict=True)
    return {
        key: torch.zeros(()).to(each).expand_as(each) if new is None else new.to_dense() for (key, each), new in pairs
    }


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


class _AlignedDraws(TorchDispatchMode):
    """Seeds each draw by its operator, its size and how many like it came before.

    Two modules then get the same masks, even if one also makes draws that it never uses.
    """

    def __init__(self, counts: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts
        self.draws: Draws = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        # The fused attention kernel is tagged as random, though on the CPU it never is.
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in name:
            return func(*args, **kwargs)
        shape = next(
            (each.shape if isinstance(each, Tensor) else each for each in args if hasattr(each, "__len__")), ()
        )
        key = name.removesuffix("_").removesuffix("_like"), torch.Size(shape).numel()
        self.draws[key] += 1
        torch.default_generator.manual_seed(zlib.crc32(repr((key, self.draws[key] * self._counts)).encode()))
        if name.endswith("_"):  # Elements are drawn in the order of memory, and the two modules' strides may differ.
            return args[0].copy_(func(args[0].contiguous(), *args[1:], **kwargs))
        return func(*args, **kwargs)
