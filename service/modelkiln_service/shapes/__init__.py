"""Tensor types with exact symbolic sizes, and the constraints that a model puts on its symbols."""

from modelkiln_service.shapes.constraints import Constraints
from modelkiln_service.shapes.dtypes import WEIGHT_DTYPES, DType, promote
from modelkiln_service.shapes.sizes import Size, Symbolic, evaluate, maximum, minimum, product, substitute, symbol
from modelkiln_service.shapes.tensors import Shape, TensorType, format_shape

__all__ = [
    "WEIGHT_DTYPES",
    "Constraints",
    "DType",
    "Shape",
    "Size",
    "Symbolic",
    "TensorType",
    "evaluate",
    "format_shape",
    "maximum",
    "minimum",
    "product",
    "promote",
    "substitute",
    "symbol",
]
