"""The shape rules of cutting an image into columns of patches, and of summing those into an image."""

from collections.abc import Sequence

from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.dtypes import DType
from modelkiln_service.shapes.rules.windows import Windows, slide
from modelkiln_service.shapes.sizes import Size, product
from modelkiln_service.shapes.tensors import TensorType

_DTYPES = checks.FLOATING | {DType.BOOL}


def counts(along: Windows, sizes: Sequence[Size]) -> list[Size]:
    """How many patches fit along each axis."""
    return [(size + window.overhang()) // window.stride + 1 for window, size in zip(along, sizes, strict=True)]


def unfold(checker: Checker, along: Windows) -> TensorType:
    tensor = checks.of_dtype(checker, _DTYPES)
    leading, _ = checks.spatial(checker, len(along))
    return tensor.with_shape((*leading[:-1], leading[-1] * _area(along), product(slide(checker, along))))


def fold(checker: Checker, along: Windows, sizes: Sequence[Size]) -> TensorType:
    checks.of_dtype(checker, _DTYPES)
    tensor = checks.of_rank(checker, "N, values, patches", "values, patches")
    hint = "each column holds a whole patch of every channel"
    channels = checks.multiple_of(checker, -2, _area(along), param="kernel_size", hint=hint)
    patches = product(counts(along, sizes))
    if not checker.constraints.equal(tensor.shape[-1], patches):
        hint = "match the kernel_size, stride, padding and dilation that cut the patches"
        raise checker.mismatch("input", f"{patches} patches", expected=patches, actual=tensor.shape[-1], hint=hint)
    return tensor.with_shape((*tensor.shape[:-2], channels, *sizes))


def _area(along: Windows) -> int:
    area = product(window.kernel for window in along)
    assert isinstance(area, int)
    return area
