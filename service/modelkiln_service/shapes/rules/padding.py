"""The shape rule of padding. As in torch, the amounts list the last axis first, and a negative one crops."""

from collections.abc import Sequence

from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.constraints import Constraints
from modelkiln_service.shapes.identities import as_one_floor
from modelkiln_service.shapes.sizes import Size
from modelkiln_service.shapes.tensors import TensorType

MODES = ("constant", "reflect", "replicate", "circular")
_EDGE_MODES = ("reflect", "replicate")
"""Their kernels take no bools, and no empty axis but the batch."""


def pad(checker: Checker, amounts: Sequence[Size], mode: str) -> TensorType:
    axes, is_edge = len(amounts) // 2, mode in _EDGE_MODES
    tensor = checks.of_dtype(checker, checks.NUMERIC if is_edge else checks.ANY)
    if mode != "constant":
        form = checks.spatial_form(axes)
        checks.of_rank(checker, f"N, C, {form}", f"C, {form}", may_be_empty=not is_edge)
    elif 1 <= axes <= 3:
        checks.of_rank(checker, f"..., {checks.spatial_form(axes)}")
    shape = list(tensor.shape)
    for axis, before, after in zip(range(-1, -axes - 1, -1), amounts[::2], amounts[1::2], strict=True):
        for amount in (before, after) if mode != "constant" else ():
            if not isinstance(amount, int) and not checker.constraints.at_least(amount, 0):
                wants, hint = f"an amount of {mode} padding that is at least 0", "crop with a slice"
                raise checker.mismatch("input", wants, expected=">= 0", actual=amount, hint=hint)
        if (least := _least_size(checker.constraints, mode, before, after)) != 0:
            checks.long_enough(checker, axis, least, param="padding", hint="pad or crop by less")
        shape[axis] = as_one_floor(shape[axis] + before + after)
    return tensor.with_shape(shape)


def _least_size(constraints: Constraints, mode: str, before: Size, after: Size) -> Size:
    """The shortest axis that can be padded by these amounts."""
    widest = constraints.maximum(constraints.maximum(before, after), 0)
    if mode in _EDGE_MODES:
        return constraints.maximum(widest + 1 if mode == "reflect" else 1, 1 - before - after)
    cropped = constraints.maximum(-before, 0) + constraints.maximum(-after, 0)
    return cropped + widest if mode == "circular" else cropped
