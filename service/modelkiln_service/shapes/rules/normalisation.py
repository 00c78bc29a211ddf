"""The shape rules of batch and group normalisation. Their callers match the channels with their weights."""

from collections.abc import Sequence
from typing import TypeVar

from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.sizes import Size, product
from modelkiln_service.shapes.tensors import format_shape

SizeT = TypeVar("SizeT", bound=Size)


def needs_several(checker: Checker, sizes: Sequence[Size], where: str) -> None:
    """A variance is taken over axes of these sizes."""
    # One axis that is long enough settles it, and keeps a product that always holds out of the constraints.
    is_settled = any(checker.constraints.always_at_least(size, 2) for size in sizes)
    if not is_settled and not checker.constraints.at_least(product(sizes), 2):
        wants, shape = f"more than one value {where}", format_shape(checker.inputs["input"].shape)
        hint = "one value has no variance: use a larger input, or LayerNorm"
        raise checker.mismatch("input", wants, expected=wants, actual=shape, hint=hint)


def over_batch(checker: Checker, *, may_evaluate: bool) -> None:
    """Running statistics serve a batch of one in evaluation, so with `may_evaluate` a free batch size is left free."""
    batch, _, *sizes = checker.inputs["input"].shape
    counts = (batch, *sizes)
    is_several = any(isinstance(count, int) and count > 1 for count in counts)
    if not is_several and (not may_evaluate or checker.constraints.bounds(product(counts))[1] < 2):
        needs_several(checker, counts, "in each channel")


def over_groups(checker: Checker, groups: int) -> None:
    batch, _, *sizes = checks.not_empty(checker, first_axis=1).shape
    width = checks.multiple_of(checker, 1, groups, param="num_groups", hint="choose a divisor of the channels")
    needs_several(checker, (batch, width, *sizes), "in each group")


def norm_axes(rank: int, dim: int | None) -> list[int]:
    """The axes over which weight norm takes a norm: all but `dim`. As in torch, None and -1 both spare none."""
    return [axis for axis in range(rank) if dim in (None, -1) or dim not in (axis, axis - rank)]


def norm_shape(shape: Sequence[SizeT], dim: int | None) -> tuple[SizeT | int, ...]:
    """The shape of weight norm's magnitude `g`, for a direction `v` of this shape."""
    axes = norm_axes(len(shape), dim)
    return () if dim in (None, -1) else tuple(1 if axis in axes else size for axis, size in enumerate(shape))
