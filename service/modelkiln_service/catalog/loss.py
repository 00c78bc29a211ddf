"""The base class of the losses. Each is written as a call of torch's function, since none has state to save."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, LiteralString, TypeAlias

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Function, torch_function, widened
from modelkiln_service.catalog.component import Call, InferContext, Port
from modelkiln_service.catalog.params import listed, number
from modelkiln_service.code import Expr
from modelkiln_service.shapes import DType, Shape, TensorType, checks, promote

ClassWeights: TypeAlias = Annotated[tuple[float, ...], listed(number(-65504, 65504), most=1 << 17, bare=True)]
"""A tensor in torch, and a list here. The bounds are those of float16."""

INTEGERS = checks.NUMERIC - checks.FLOATING


class Loss(Function):
    input_ports: ClassVar[tuple[Port, ...]] = (Port("input"), Port("target"))
    function: ClassVar[LiteralString]
    target_dtypes: ClassVar[frozenset[DType]] = checks.NUMERIC
    """Those that the other inputs may have, beside that of the first."""
    has_half_kernel: ClassVar[bool] = True

    reduction: Literal["none", "mean", "sum"] = "mean"

    def result_dtype(self, context: InferContext) -> DType:
        first, *others = context.inputs
        dtype = checks.of_dtype(context, checks.FLOATING, first).dtype
        for port in others:
            # Whether torch promotes for a tensor without axes differs from loss to loss, and by reduction.
            has_axes = context.inputs[first].shape and context.inputs[port].shape
            allowed = self.target_dtypes if has_axes else self.target_dtypes - checks.FLOATING
            checks.of_dtype(context, allowed | {dtype}, port)
        return promote(*(tensor.dtype for tensor in context.inputs.values()))

    def reduced(self, shape: Shape, dtype: DType) -> Mapping[str, TensorType]:
        return {"output": TensorType(shape if self.reduction == "none" else (), dtype)}

    def arguments(self, call: Call) -> list[Expr]:
        return list(call.inputs.values())

    def call(self, call: Call) -> Expr:
        first, *others = self.arguments(call)
        prediction = first if self.has_half_kernel else widened(first)
        keywords = {
            name: code.expr("torch.tensor(items, dtype=x.dtype, device=x.device)", items=list(value), x=prediction)
            if isinstance(value, tuple)
            else value
            for name, value in self.keywords().items()
        }
        loss = torch_function(self.function, prediction, *others, **keywords)
        return loss if self.has_half_kernel else code.expr("loss.type_as(x)", loss=loss, x=first)

    def check_weights(self, context: InferContext, param: str, axis: int, *, broadcasts: bool = False) -> None:
        """A list with a weight for each class, where the classes lie along this axis of the input."""
        weights = getattr(self, param)
        if weights is None or (broadcasts and len(weights) == 1 and context.inputs["input"].shape):
            return
        classes = checks.of_rank(context, "..., C").shape[axis]
        if not context.constraints.equal(classes, len(weights)):
            wants, hint = f"{len(weights)} classes", f"give {param} one number for each class"
            raise context.mismatch("input", wants, expected=len(weights), actual=classes, hint=hint, param=param)
