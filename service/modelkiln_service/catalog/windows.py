"""The `output_size` argument and the `indices` port, which several convolution and pooling layers have."""

from collections.abc import Mapping

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Call, InferContext
from modelkiln_service.catalog.params import Flag
from modelkiln_service.code import Expr
from modelkiln_service.shapes import DType, TensorType


def output_size_keyword(call: Call, axes: int) -> dict[str, Expr]:
    if "output_size" not in call.inputs:
        return {}
    return {"output_size": code.expr("x.shape[start:]", x=call.inputs["output_size"], start=-axes)}


class MaxPoolBase(Builtin):
    """A pool that can say where each maximum was. Reading `indices` turns `return_indices` on."""

    output_ports = ("output", "indices")

    return_indices: Flag = False

    def gives_indices(self, context: InferContext) -> bool:
        return self.return_indices or "indices" in context.wanted

    def results(self, context: InferContext, output: TensorType) -> Mapping[str, TensorType]:
        if not self.gives_indices(context):
            return {"output": output}
        context.filled["return_indices"] = True
        origin = context.inputs["input"].shape[-self.axes :]
        return {"output": output, "indices": TensorType(output.shape, DType.INT64, indexes=origin)}
