"""Rewrites of torch's operations on tensors: arithmetic, products, casts and reductions."""

import ast

from modelkiln_service import code
from modelkiln_service.capture.rewrites.matching import Arguments, Rewrite, is_tensor
from modelkiln_service.formulas.functions.arithmetic import BINARY
from modelkiln_service.formulas.numbers import write_operation
from modelkiln_service.shapes import DType

_CASTS = {"bool": DType.BOOL, "long": DType.INT64, "int": DType.INT32}
_SMALL_CASTS = {"byte": DType.UINT8, "char": DType.INT8, "short": DType.INT16}


def _operation(name: str) -> str:
    return ast.unparse(write_operation(BINARY[name].syntax())(code.name("input"), code.name("other")))


def _tensordot(a: Arguments) -> str:
    left, right = list("abcdefghijklm"[: a.a.rank]), list("nopqrstuvwxyz"[: a.b.rank])
    pairs = zip(*a.dims, strict=True) if isinstance(a.dims, list) else ((n - a.dims, n) for n in range(a.dims))
    for one, other in pairs:
        right[other] = left[one]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return f"einsum('{''.join(left)},{''.join(right)}->{''.join(kept)}', a, b)"


_SCALED = "*, beta=1, alpha=1"
_SPREAD = "input, dim=None, unbiased=True, keepdim=False, *, correction=None"
_SPREAD_OPTIONS = "dim=dim, unbiased=unbiased, keepdim=keepdim, correction=correction"
_NORM = ("norm(input, p, dim=dim, keepdim=keepdim)", "norm(to(input, dtype), p, dim=dim, keepdim=keepdim)")
_VECTOR_NORM = tuple(each.replace(" p,", " ord,") for each in _NORM)
_EUCLIDEAN = tuple(each.replace(" p,", "") for each in _NORM)

_ARITHMETIC = (
    *(Rewrite(name, "input, other", _operation(name)) for name in BINARY),
    Rewrite("pow", "input, exponent", "input ** exponent"),
    Rewrite("div", "input, other, *, rounding_mode=None", "input / other"),
    Rewrite("add", "input, other, *, alpha", "input + other * alpha", when=lambda a: not is_tensor(a.other)),
    Rewrite("sub", "input, other, *, alpha", "input - other * alpha", when=lambda a: not is_tensor(a.other)),
    Rewrite("rsub", "input, other, *, alpha=1", "other - input", "other - input * alpha"),
    Rewrite("neg", "input", "-input"),
    Rewrite("bitwise_not", "input", "~input"),
    Rewrite(
        "lshift bitwise_left_shift",
        "input, other",
        "input * 2 ** other",
        when=lambda a: a.other in range(8 * a.input.dtype.size_bytes - 1),
    ),
    Rewrite(
        "rshift bitwise_right_shift",
        "input, other",
        "input // 2 ** other",
        when=lambda a: a.other in range(8 * a.input.dtype.size_bytes - 1),
    ),
    Rewrite("sgn", "input", "sign(input)"),
    Rewrite("deg2rad", "input", "input * (pi / 180)"),
    Rewrite("rad2deg", "input", "input * (180 / pi)"),
    Rewrite("isposinf", "input", "input == inf"),
    Rewrite("isneginf", "input", "input == -inf"),
    Rewrite("special_ndtr", "input", "(1 + erf(input / sqrt(2))) / 2"),
    Rewrite("float_power", "input, exponent", "double(input) ** exponent"),
    Rewrite("xlogy", "input, other", "xlogy(full_like(other, input), other)", when=lambda a: type(a.input) is float),
    Rewrite(
        "addcmul",
        "input, tensor1, tensor2, *, value=1",
        "input + tensor1 * tensor2",
        "input + value * tensor1 * tensor2",
    ),
    Rewrite(
        "addcdiv",
        "input, tensor1, tensor2, *, value=1",
        "input + tensor1 / tensor2",
        "input + value * tensor1 / tensor2",
    ),
    Rewrite("Tensor.where", "input, condition, other", "where(condition, input, other)"),
    Rewrite("clamp_min", "input, min", "clamp(input, min=min)"),
    Rewrite("clamp_max", "input, max", "clamp(input, max=max)"),
    Rewrite(
        "nan_to_num", "input, nan=None, posinf=None, neginf=None", "nan_to_num(input, posinf=posinf, neginf=neginf)"
    ),
    Rewrite(
        "isin",
        "elements, test_elements, *, assume_unique: ... = False, invert=False",
        "any(elements[..., None] == flatten(test_elements), -1)",
    ),
    Rewrite(
        "isin",
        "elements, test_elements, *, assume_unique: ... = False, invert",
        "all(elements[..., None] != flatten(test_elements), -1)",
        when=lambda a: a.invert is True,
    ),
    Rewrite(
        "isin",
        "elements, test_element",
        "elements == test_element",
        when=lambda a: type(a.test_element) in (int, float),
    ),
)

_PRODUCTS = (
    Rewrite("matmul", "input, other", "input @ other"),
    Rewrite("mm bmm mv", "input, mat2", "input @ mat2"),
    # A beta of 0 ignores the input, even where it is NaN.
    Rewrite(
        "addmm baddbmm addmv",
        "input, batch1, batch2, *, beta, alpha=1",
        "batch1 @ batch2",
        "batch1 @ batch2 * alpha",
        when=lambda a: a.beta == 0,
    ),
    Rewrite(
        "addmm baddbmm addmv",
        f"input, batch1, batch2, {_SCALED}",
        "batch1 @ batch2 + input",
        "batch1 @ batch2 * alpha + input",
        "batch1 @ batch2 * alpha + input * beta",
        when=lambda a: abs(a.beta) > 0,
    ),
    Rewrite("inner", "input, other", "input @ t(other)", when=lambda a: a.input.rank and a.other.rank in (1, 2)),
    Rewrite("linalg_vecdot", "x, y, *, dim=-1", "sum(x * y, dim)"),
    Rewrite("tensordot", "a, b, dims: ... = 2", _tensordot),
)

_DTYPES = (
    # A cast to a float is kept, since it tells what happens when the module is cast.
    Rewrite("to", "input, dtype", "input", when=lambda a: a.input.dtype is a.dtype and not a.dtype.is_floating),
    Rewrite(" ".join(_CASTS), "input", "input", when=lambda a: a.input.dtype is _CASTS[a.name]),
    Rewrite(" ".join(_SMALL_CASTS), "input", lambda a: f"to(input, {_SMALL_CASTS[a.name]})"),
    Rewrite("contiguous cpu cuda positive conj resolve_conj real", "input", "input"),
    # A small tensor may be running statistics, which batch_norm would update in place.
    Rewrite("clone", "input", "input", when=lambda a: a.input.rank > 2 or not a.input.dtype.is_floating),
    Rewrite("data", "input", "detach(input)"),
)

_REDUCTIONS = (
    Rewrite("var", "input, unbiased", "var(input, unbiased=unbiased)", when=lambda a: type(a.unbiased) is bool),
    Rewrite("std", "input, unbiased", "std(input, unbiased=unbiased)", when=lambda a: type(a.unbiased) is bool),
    Rewrite(
        "var_mean std_mean", _SPREAD, lambda a: f"[{a.name[:3]}(input, {_SPREAD_OPTIONS}), mean(input, dim, keepdim)]"
    ),
    Rewrite("aminmax", "input, *, dim=None, keepdim=False", "[amin(input, dim, keepdim), amax(input, dim, keepdim)]"),
    Rewrite("count_nonzero", "input, dim=None", "sum(input != 0, dim)"),
    Rewrite("nansum", "input, dim=None, keepdim=False", "sum(masked_fill(input, isnan(input), 0), dim, keepdim)"),
    Rewrite(
        "searchsorted",
        "sorted_sequence, input, *, out_int32=False, side",
        lambda a: f"searchsorted(sorted_sequence, input, out_int32=out_int32, right={a.side == 'right'})",
        when=lambda a: a.side in ("left", "right"),
    ),
    Rewrite("trace", "input", "sum(diagonal(input))"),
    Rewrite(
        "norm",
        "input, p: ... = 'fro', dim=None, keepdim=False, *, dtype=None",
        *_EUCLIDEAN,
        when=lambda a: a.p in ("fro", None),
    ),
    Rewrite("norm", "input, p, dim=None, keepdim=False, *, dtype=None", *_NORM),
    Rewrite(
        "norm_except_dim",
        "v, pow, dim",
        lambda a: f"norm(v, pow, {[axis for axis in range(a.v.rank) if axis != a.dim % a.v.rank]}, True)",
        when=lambda a: a.dim != -1 and a.v.rank > 1,
    ),
    Rewrite("norm_except_dim", "v, pow, dim", "norm(v, pow)", when=lambda a: a.dim == -1),
    Rewrite("linalg_vector_norm", "input, ord=2, dim=None, keepdim=False, *, dtype=None", *_VECTOR_NORM),
    Rewrite(
        "linalg_norm",
        "input, ord: ... = None, dim=None, keepdim=False, *, dtype=None",
        *_EUCLIDEAN,
        when=lambda a: a.ord in ("fro", None),
    ),
    # Over two axes, an order is that of a matrix norm.
    Rewrite(
        "linalg_norm",
        "input, ord, dim=None, keepdim=False, *, dtype=None",
        *_VECTOR_NORM,
        when=lambda a: a.input.rank == 1 or type(a.dim) is int or len(a.dim) == 1,
    ),
)

REWRITES = (*_ARITHMETIC, *_PRODUCTS, *_DTYPES, *_REDUCTIONS)
