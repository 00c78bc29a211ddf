"""Finds whether an autograd Function's backward is just the derivative of its forward, written out to save memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from modelkiln import torch_compat
from modelkiln.capturing.numbers import plain

_MOST_ELEMENTS = 1 << 24
_SCALES = ((1.0, 1.0), (30.0, 1e4), (0.01, 1e-4))
"""Of the inputs and of the gradient that comes back. A backward that clips or masks differs at one of them."""


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def plain_forward(function: Any, args: Sequence[Any]) -> Any:
    """An `autograd.Function`'s forward, as ordinary code that autograd follows."""
    if function.setup_context is not torch.autograd.Function.setup_context:
        return function.forward(*args)
    context: Any = FunctionCtx()
    context.needs_input_grad = tuple(isinstance(each, torch.Tensor) for each in args)
    return function.forward(context, *args)


def is_plain_derivative(function: Any, apply: Any, args: Sequence[Any]) -> bool:
    """Whether a custom backward gives autograd's gradients on random tensors. `apply` is the unpatched one."""
    with torch_compat.DisableTorchFunction():
        operands = [_Operand(tuple(it.shape), it.dtype) if isinstance(it, torch.Tensor) else plain(it) for it in args]
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                return _agrees(function, apply, tuple(operands))
        except Exception:  # Such as a kernel for another device.
            return False


@lru_cache(maxsize=256)
def _agrees(function: Any, apply: Any, operands: tuple[Any, ...]) -> bool:
    if sum(torch.Size(each.shape).numel() for each in operands if isinstance(each, _Operand)) > _MOST_ELEMENTS:
        return False
    for scale, returning in _SCALES:
        ours = _gradients(lambda args: plain_forward(function, args), operands, scale, returning)
        theirs = _gradients(lambda args: apply(function, *args), operands, scale, returning)
        # A backward often has its constants to 7 digits.
        if not all(
            (one - other).abs().max() <= 1e-6 * other.abs().max() for one, other in zip(ours, theirs, strict=True)
        ):
            return False
    return True


def _gradients(call: Any, operands: tuple[Any, ...], scale: float, returning: float) -> Sequence[torch.Tensor]:
    torch.default_generator.manual_seed(0)
    args = [_drawn(each, scale) if isinstance(each, _Operand) else each for each in operands]
    result = call([each.clone() if isinstance(each, torch.Tensor) else each for each in args])
    outputs = [each for each in (result if isinstance(result, tuple) else [result]) if each.is_floating_point()]
    leaves = [each for each in args if isinstance(each, torch.Tensor) and each.requires_grad]
    given = [torch.randn_like(each) * returning for each in outputs]
    return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)


def _drawn(operand: _Operand, scale: float) -> torch.Tensor:
    if not operand.dtype.is_floating_point:
        return torch.randint(2, operand.shape, device="cpu").to(operand.dtype)
    return (torch.randn(operand.shape, dtype=torch.float64, device="cpu") * scale).requires_grad_()
