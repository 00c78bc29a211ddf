"""The shape rules of max pooling, average pooling, their adaptive forms and unpooling."""

from collections.abc import Collection, Sequence

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.dtypes import DType
from modelkiln_service.shapes.rules import Conflict
from modelkiln_service.shapes.rules.windows import Windows, slide, unslide
from modelkiln_service.shapes.sizes import Size
from modelkiln_service.shapes.tensors import TensorType, format_shape

_AVERAGED = checks.FLOATING | {DType.INT64}


def conflicts(along: Windows) -> list[Conflict]:
    if any(isinstance(window.kernel, int) and 2 * window.padding > window.kernel for window in along):
        return [Conflict("padding", "which is more than half of its kernel_size", "use less padding")]
    return []


def max_pool(checker: Checker, along: Windows, *, ceil_mode: bool, with_indices: bool = False) -> TensorType:
    tensor = checks.of_dtype(checker, checks.NUMERIC if len(along) > 1 or with_indices else checks.FLOATING)
    leading, _ = checks.spatial(checker, len(along))
    sizes = slide(checker, along, ceil_mode=ceil_mode)
    for window in along:
        # Such a window can step over a short input, and torch's gradient then writes out of bounds.
        if window.padding > 0 and window.dilation > 1:
            hint = "a window would hold only padding: use less dilation"
            checks.long_enough(checker, window.axis, window.dilation, param="dilation", hint=hint)
    return tensor.with_shape(leading + sizes)


def average_pool(
    checker: Checker, along: Windows, *, ceil_mode: bool, dtypes: Collection[DType] = _AVERAGED
) -> TensorType:
    tensor = checks.of_dtype(checker, dtypes)
    leading, _ = checks.spatial(checker, len(along))
    for window in along if len(along) == 3 else ():
        hint = "in three dimensions, torch wants the kernel to fit without the padding"
        checks.long_enough(checker, window.axis, window.kernel, param="kernel_size", hint=hint)
    return tensor.with_shape(leading + slide(checker, along, ceil_mode=ceil_mode))


def adaptive_max_pool(checker: Checker, sizes: Sequence[Size | None]) -> TensorType:
    """`sizes` has an item for each spatial axis. None keeps that axis as it is."""
    checks.spatial(checker, len(sizes))
    return _pooled_to(checker, sizes)


def adaptive_average_pool(checker: Checker, sizes: Sequence[Size | None]) -> TensorType:
    tensor, axes = checker.inputs["input"], len(sizes)
    if axes > 1 and all(size == 1 for size in sizes):
        # torch takes a plain mean here, under any number of leading axes.
        checks.of_rank(checker, f"..., {checks.spatial_form(axes)}")
        if tensor.rank == axes:
            message = f"averages every axis of {format_shape(tensor.shape)}, the first included"
            checker.warnings.append(Problem(Code.SUSPICIOUS_SHAPE, message, "pool over fewer axes", port="input"))
    else:
        checks.spatial(checker, axes)
    return _pooled_to(checker, sizes)


def _pooled_to(checker: Checker, sizes: Sequence[Size | None]) -> TensorType:
    tensor, axes = checks.of_dtype(checker, checks.FLOATING), len(sizes)
    pairs = zip(sizes, tensor.shape[-axes:], strict=True)
    return tensor.with_shape((*tensor.shape[:-axes], *(size if wanted is None else wanted for wanted, size in pairs)))


def unpool(checker: Checker, along: Windows) -> TensorType:
    tensor = checks.of_dtype(checker, checks.FLOATING)
    leading, _ = checks.spatial(checker, len(along))
    checks.of_dtype(checker, (DType.INT64,), "indices")
    origin = checks.of_shape(checker, "indices", tensor.shape, "wire the indices port of the matching pool").indexes
    sizes = unslide(checker, along, may_shrink=True)
    # Indices count along the flattened input of the pool, so at any other size they are misplaced or out of range.
    if origin and (len(origin) != len(sizes) or not all(map(checker.constraints.equal, origin, sizes))):
        expected, actual = format_shape(sizes), format_shape(origin)
        message = f"unpools to {expected}, and {checker.producer('indices')} gives places in {actual}"
        hint = "wire the pool's input to output_size, and match the pool's kernel_size, stride and padding"
        raise Problem(Code.SHAPE_MISMATCH, message, hint, port="indices", expected=expected, actual=actual)
    return tensor.with_shape(leading + sizes)
