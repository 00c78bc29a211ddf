"""Translations into ONNX that replace torch's own. They also reach the calls that torch's layers make inside."""

import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import INT64
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from modelkiln_service.backends.onnx_stable import STABLE, op


def _floor_divide(self: INT64, other: INT64) -> INT64:
    """For sizes. Torch's own translation rounds towards zero, which breaks the idiom `-(-T // 4)`."""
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


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **STABLE,
    operator.floordiv: _floor_divide,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
}
