"""Operands that torch takes and ONNX does not: bools in arithmetic, sizes as numbers, and mixed dtypes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from modelkiln_service.backends.export.decompositions import Decompositions, is_symbolic
from modelkiln_service.backends.onnx.decompositions.spellings import by_name, spellings

_MULTIPLY = ("mul", "__mul__", "__rmul__")
_DIVIDE = ("div", "true_divide", "floor_divide", "__truediv__", "__rtruediv__", "__floordiv__")
_TAKE_NUMBERS = ("remainder", "__mod__", "fmod", "pow", "__pow__", "clamp", "clip")


def of_sizes(usual: Callable[..., Tensor], input: Any, *operands: Any, **named: Any) -> Tensor:
    """Torch's translation takes a constant or a tensor, and not a number that follows from a size."""
    operands = tuple(int(each) if isinstance(each, bool) and not _is_bools(input) else each for each in operands)
    if not isinstance(input, Tensor) or not any(map(is_symbolic, (*operands, *named.values()))):
        return usual(input, *operands, **named)

    def as_tensor(each: Any) -> Any:
        if each is None or isinstance(each, Tensor):
            return each
        is_float = isinstance(each, float | torch.SymFloat) and not input.is_floating_point()
        return torch.scalar_tensor(each, dtype=torch.float32 if is_float else input.dtype)

    return usual(input, *map(as_tensor, operands), **{name: as_tensor(each) for name, each in named.items()})


def _by_number(usual: Callable[..., Tensor], input: Any, *operands: Any, **named: Any) -> Tensor:
    """Torch multiplies and divides halves by a number in float32. ONNX would round it first, perhaps to 0 or inf."""
    is_half = isinstance(input, Tensor) and input.dtype is torch.float16
    if is_half and len(operands) == 1 and not isinstance(operands[0], Tensor) and "out" not in named:
        return usual(input.float(), *operands, **named).half()
    return usual(input, *operands, **named)


def _rounded(usual: Callable[..., Tensor], input: Tensor, **named: Any) -> Tensor:
    """ONNX rounds only floats."""
    return usual(input, **named) if input.is_floating_point() or named else input.clone()


def _joined(join: Callable[..., Tensor], tensors: Sequence[Tensor], *axis: int, **named: int) -> Tensor:
    """ONNX joins only tensors of one dtype."""
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return join([tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in tensors], *axis, **named)


def _of_bools(logical: Callable[..., Tensor], usual: Callable[..., Tensor], *operands: Any, **named: Any) -> Tensor:
    """ONNX has no arithmetic on bools."""
    if len(operands) == 2 and all(map(_is_bools, operands)):
        return logical(*operands)
    return usual(*operands, **named)


def _where(condition: Tensor, *choices: Any, **named: Any) -> Any:
    """ONNX Runtime cannot choose between bools."""
    if len(choices) == 2 and all(map(_is_bools, choices)):
        return (condition & choices[0]) | (~condition & choices[1])
    return torch.where(condition, *choices, **named)


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if _is_bools(input) and isinstance(value, int | float):
        return input | mask if value else input & ~mask
    return input.masked_fill(mask, value)


def _is_bools(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.dtype is torch.bool


DECOMPOSITIONS: Decompositions = {
    **{usual: partial(_of_bools, torch.logical_or, usual) for usual in spellings("add", "__add__", "maximum")},
    **{usual: partial(_of_bools, torch.logical_and, usual) for usual in spellings("minimum")},
    **{usual: partial(_of_bools, torch.logical_and, partial(_by_number, usual)) for usual in spellings(*_MULTIPLY)},
    **{usual: partial(_by_number, usual) for usual in spellings(*_DIVIDE)},
    **{usual: partial(of_sizes, usual) for usual in spellings(*_TAKE_NUMBERS)},
    **{usual: partial(_joined, usual) for usual in spellings("cat", "concat", "stack")},
    **{usual: partial(_rounded, usual) for usual in spellings("floor", "ceil", "round", "trunc")},
    **by_name(masked_fill=_masked_fill),
    torch.where: _where,
}
