"""The shape rules of concatenation and stacking. The inputs are the ports "0", "1", ..."""

from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.dtypes import promote
from modelkiln_service.shapes.sizes import Size
from modelkiln_service.shapes.tensors import TensorType


def concatenate(checker: Checker, dim: int) -> TensorType:
    shape = checks.of_rank(checker, "..., features", port="0").shape
    axis = checker.axis(dim, len(shape))
    hint = f"it may differ from {checker.producer('0')} only on axis {axis}; check dim"
    total: Size = 0
    for port, tensor in checker.inputs.items():
        size = (tensor.shape if tensor.rank == len(shape) else shape)[axis]
        checks.of_shape(checker, port, (*shape[:axis], size, *shape[axis + 1 :]), hint)
        total += size
    dtype = promote(*(tensor.dtype for tensor in checker.inputs.values()))
    return TensorType((*shape[:axis], total, *shape[axis + 1 :]), dtype)


def stack(checker: Checker, dim: int) -> TensorType:
    shape = checker.inputs["0"].shape
    axis = checker.axis(dim, len(shape) + 1)
    hint = f"it must have the shape of {checker.producer('0')}"
    dtype = promote(*(checks.of_shape(checker, port, shape, hint).dtype for port in checker.inputs))
    return TensorType((*shape[:axis], len(checker.inputs), *shape[axis:]), dtype)
