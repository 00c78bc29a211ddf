"""Padding: what each mode needs of its input. A negative amount crops."""

from modelkiln_service.shapes.constraints import Constraints
from modelkiln_service.shapes.dtypes import DType
from modelkiln_service.shapes.sizes import Size

EDGE_MODES = ("reflect", "replicate")
"""Their kernels take no bools, and no empty axis but the batch."""


def dtypes_for(mode: str) -> frozenset[DType]:
    return frozenset(DType) - ({DType.BOOL} if mode in EDGE_MODES else set())


def least_size(constraints: Constraints, mode: str, before: Size, after: Size) -> Size:
    """The shortest axis that can be padded by these amounts."""
    widest = constraints.maximum(constraints.maximum(before, after), 0)
    if mode in EDGE_MODES:
        return constraints.maximum(widest + 1 if mode == "reflect" else 1, 1 - before - after)
    cropped = constraints.maximum(-before, 0) + constraints.maximum(-after, 0)
    return cropped + widest if mode == "circular" else cropped
