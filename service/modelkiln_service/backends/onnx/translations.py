"""Translations of ATen operators into ONNX that replace torch's own. They also reach the calls inside torch's layers.

Most are numerically stable forms of functions whose textbook form loses precision, overflows or rounds another way.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnxscript import INT64
from onnxscript.function_libs.torch_lib.ops import core
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat

# Torch translates into this opset, and converts from there. Its annotations do not allow what is traced.
op: Any = onnxscript.opset18
aten = torch.ops.aten

_SELU = (1.6732632423543772, 1.0507009873554805)


def _like(number: Any, tensor: Any) -> Any:
    """A plain number would become a float32 wherever the other operand's dtype is not yet inferred."""
    if isinstance(number, ir.Value):
        return op.CastLike(number, tensor)
    return op.CastLike(_double(number), tensor)


def _double(number: float) -> Any:
    return op.Constant(value=ir.tensor(float(number), dtype=ir.DataType.DOUBLE))


def _with_doubles(translation: Any) -> Callable[..., Any]:
    """Torch's own translation, whose numbers would reach a float64 tensor by way of float32."""

    def widened(argument: Any) -> Any:
        return _double(argument) if isinstance(argument, float) else argument

    @wraps(translation.func)
    def translate(*arguments: Any, **named: Any) -> Any:
        return translation(*map(widened, arguments), **{name: widened(each) for name, each in named.items()})

    return translate


def _expm1_by_tanh(x: Any) -> Any:
    """Exact to rounding up to a half, past which the denominator cancels."""
    half = op.Tanh(x * _like(0.5, x))
    return (half + half) / (_like(1, x) - half)


def _expm1(self: Any) -> Any:
    return op.Where(self < _like(0.5, self), _expm1_by_tanh(self), op.Exp(self) - _like(1, self))


def _log1p(self: Any) -> Any:
    """`1 + x` is rounded, so its logarithm is scaled by what was asked for over what was added."""
    one = _like(1, self)
    total = self + one
    logarithm = op.Log(total)
    corrected = op.Where(op.Equal(total, one), self, logarithm * (self / (total - one)))
    return op.Where(self < one, corrected, logarithm)


def _log_sigmoid(self: Any) -> Any:
    return op.Min(self, _like(0, self)) - _log1p(op.Exp(-op.Abs(self)))


def _elu(self: Any, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Any:
    inner = self if input_scale == 1 else self * _like(input_scale, self)
    below = (_expm1_by_tanh(inner) if input_scale > 0 else _expm1(inner)) * _like(alpha * scale, self)
    return op.Where(self > _like(0, self), self if scale == 1 else self * _like(scale, self), below)


def _hardtanh(self: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return op.Clip(self, _like(min_val, self), _like(max_val, self))


def _selu(self: Any) -> Any:
    return _elu(self, *_SELU)


def _celu(self: Any, alpha: float = 1.0) -> Any:
    return _elu(self, alpha, 1.0, 1 / alpha)


def _is_negative(x: Any) -> Any:
    """True of minus zero too."""
    return x + op.Reciprocal(x) < _like(0, x)


def _atan2(self: Any, other: Any) -> Any:
    rise, run = op.Abs(self), op.Abs(other)
    slope = op.Where(op.Equal(rise, run), op.Sign(rise), rise / run)  # Zeros and infinities have no quotient.
    angle = op.Atan(slope)
    angle = op.Where(_is_negative(other), _like(math.pi, self) - angle, angle)
    return op.Where(_is_negative(self), -angle, angle)


def _sign(self: Any) -> Any:
    return op.Where(op.IsNaN(self), _like(0, self), op.Sign(self)) if _are_floats(self) else core.aten_sign(self)


def _are_floats(*operands: Any) -> bool:
    return any(isinstance(each, ir.Value) and each.dtype.is_floating_point() for each in operands)  # type: ignore[union-attr]


def _tensors(self: Any, other: Any) -> tuple[Any, Any]:
    return (self, _like(other, self)) if _are_floats(self) else (_like(self, other), other)


def _truncated_remainder(self: Any, other: Any) -> tuple[Any, Any]:
    """The exact remainder of a division towards zero, and where flooring would have gone one lower."""
    rest, zero = op.Mod(self, other, fmod=1), _like(0, self)
    return rest, op.And(op.Not(op.Equal(rest, zero)), op.Xor(rest < zero, other < zero))


def _remainder(self: Any, other: Any) -> Any:
    """Not `a - floor(a / b) * b`, which is far off once the quotient is rounded."""
    if not _are_floats(self, other):
        return op.Mod(self, other)
    self, other = _tensors(self, other)
    rest, is_lower = _truncated_remainder(self, other)
    return op.Where(is_lower, rest + other, rest)


def _floor_divide(self: Any, other: Any) -> Any:
    """Not `floor(a / b)`: 37 // 0.1 is 369, though 37 / 0.1 rounds to 370."""
    if not _are_floats(self, other):
        return core.aten_floor_divide(self, other)
    self, other = _tensors(self, other)
    rest, is_lower = _truncated_remainder(self, other)
    quotient = op.Round((self - rest) / other) - op.CastLike(is_lower, self)
    return op.Where(op.Equal(other, _like(0, self)), self / other, quotient)


def _divide(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    """Torch's translation divides integers in float32."""
    if rounding_mode == "floor":
        return _floor_divide(self, other)
    if rounding_mode == "trunc" and not _are_floats(self, other):
        return op.Div(self, other)
    return core.aten_div_mode(self, other, rounding_mode)


@onnxscript.script(default_opset=op)
def _running_logsumexp(x: TFloat, dim: int) -> TFloat:
    """Each round doubles the stretch that an element sums up."""
    axis = op.Reshape(op.Constant(value_int=dim), [1])
    length, step = op.Gather(op.Shape(x), axis), op.Constant(value_ints=[1])
    goes_on = op.Squeeze(step < length)
    while goes_on:
        later, earlier = op.Slice(x, step, length, axis), op.Slice(x, [0], length - step, axis)
        gap = op.Where(op.Equal(later, earlier), op.CastLike(0, x), -op.Abs(later - earlier))
        summed = op.Max(later, earlier) + op.Softplus(gap)
        x = op.Concat(op.Slice(x, [0], step, axis), summed, axis=dim)
        step = step * 2
        goes_on = op.Squeeze(step < length)
    return x


def _logcumsumexp(self: Any, dim: int) -> Any:
    """Not shifted by the largest of all, beside which the earlier elements may underflow."""
    return _running_logsumexp(self, dim % len(self.shape)) if len(self.shape) else op.Identity(self)


def _floor_divide_sizes(self: INT64, other: INT64) -> INT64:
    """Torch's own translation rounds towards zero, which breaks the idiom `-(-T // 4)`."""
    quotient: INT64 = op.Div(op.Sub(self, op.Mod(self, other)), other)
    return quotient


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query from which the mask hides every key gives zeros in torch, and NaN or a mean in torch's translation."""
    result = aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is None:
        return result
    is_bool = attn_mask.dtype == ir.DataType.BOOL
    hidden = op.Not(attn_mask) if is_bool else op.IsInf(attn_mask, detect_positive=0)
    all_hidden = op.ReduceMin(op.Cast(hidden, to=ir.DataType.INT32), [-1])
    zero = op.Constant(value=ir.tensor(0.0, dtype=query.dtype))
    return op.Where(op.Cast(all_hidden, to=ir.DataType.BOOL), zero, result)


_CAST_NUMBERS = {
    aten.clamp.default: core.aten_clamp,
    aten.clamp_max.default: core.aten_clamp_max,
    aten.clamp_min.default: core.aten_clamp_min,
    aten.full.default: core.aten_full,
    aten.full_like.default: core.aten_full_like,
    aten.masked_fill.Scalar: core.aten_masked_fill,
    aten.new_full.default: core.aten_new_full,
    aten.scalar_tensor.default: core.aten_scalar_tensor,
}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **{operation: _with_doubles(translation) for operation, translation in _CAST_NUMBERS.items()},
    aten.atan2.default: _atan2,
    aten.celu.default: _celu,
    aten.div.Scalar_mode: _divide,
    aten.div.Tensor_mode: _divide,
    aten.elu.default: _elu,
    aten.expm1.default: _expm1,
    aten.floor_divide.default: _floor_divide,
    aten.hardtanh.default: _hardtanh,
    aten.log1p.default: _log1p,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logcumsumexp.default: _logcumsumexp,
    aten.remainder.Scalar: _remainder,
    aten.remainder.Scalar_Tensor: _remainder,
    aten.remainder.Tensor: _remainder,
    aten.scaled_dot_product_attention.default: _attention,
    aten.selu.default: _selu,
    aten.sign.default: _sign,
    aten.special_expm1.default: _expm1,
    aten.special_log1p.default: _log1p,
    operator.floordiv: _floor_divide_sizes,
}
