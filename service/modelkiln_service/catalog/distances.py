"""Distances between two tensors, which are broadcast together."""

from collections.abc import Mapping

from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import InferContext, Port
from modelkiln_service.catalog.params import Flag, Integer, NonNegative, Real
from modelkiln_service.shapes import TensorType, checks
from modelkiln_service.shapes.tensors import result_dtype


class _Distance(Builtin):
    input_ports = (Port("x1"), Port("x2"))


class CosineSimilarity(_Distance):
    """The cosine of the angle between the vectors along `dim`."""

    dim: Integer = 1
    eps: NonNegative = 1e-8

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        dtype = result_dtype(context.inputs.values())
        if not dtype.is_floating:
            checks.of_dtype(context, checks.FLOATING, "x1")
        shape = checks.broadcast(context, "x1", "x2")
        axis = context.axis(self.dim, len(shape))
        return {"output": TensorType(shape[:axis] + shape[axis + 1 :], dtype)}


class PairwiseDistance(_Distance):
    """The p-norm of the difference, along the last axis."""

    p: Real = 2.0
    eps: Real = 1e-6
    keepdim: Flag = False

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        dtype = checks.floating_result(
            result_dtype(checks.of_dtype(context, checks.NUMERIC, p) for p in context.inputs)
        )
        shape = checks.broadcast(context, "x1", "x2")
        checks.has_norm(context, self.p, shape)
        return {"output": TensorType(shape[:-1] + ((1,) if self.keepdim and shape else ()), dtype)}
