"""Resizing: what each mode of interpolation takes, and what a scale factor makes of a size."""

import math
from fractions import Fraction

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.dtypes import DType
from modelkiln_service.shapes.sizes import Size

SPATIAL_AXES = {
    **dict.fromkeys(("nearest", "nearest-exact", "area"), (1, 2, 3)),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}
"""By mode, the numbers of spatial axes that it works on."""


def takes_corners(mode: str) -> bool:
    return mode.endswith(("linear", "cubic"))


def dtypes_for(mode: str) -> frozenset[DType]:
    takes_bytes = mode not in ("area", "linear", "trilinear")
    return frozenset(dtype for dtype in DType if dtype.is_floating or (takes_bytes and dtype is DType.UINT8))


def scale(checker: Checker, size: Size, factor: float, param: str) -> Size:
    """The size times the factor, rounded down. torch multiplies floats, which can fall short of the ratio."""
    size = checker.constraints.simplify(size)
    result: Size
    if isinstance(size, int):
        result = math.floor(size * factor)
    else:
        ratio = Fraction(factor).limit_denominator(1 << 20)
        result = size * ratio.numerator // ratio.denominator
        if ratio - Fraction(factor) > ratio / 2**54:
            message = f"has {param} {factor}, which is just under {ratio} as a float: some sizes come out 1 smaller"
            hint = f"use {math.nextafter(factor, math.inf)}, or give the size itself"
            checker.warnings.append(Problem(Code.SUSPICIOUS_PARAM, message, hint, param))
    if not checker.constraints.at_least(result, 1):
        message = f"has {param} {factor}, which leaves nothing of a size of {size}"
        raise Problem(Code.SHAPE_MISMATCH, message, f"use a larger {param}", param, "input", actual=str(size))
    return result
