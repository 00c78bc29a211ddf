"""Operations that make one tensor of several, taken in the order of their wires."""

from collections.abc import Mapping
from functools import reduce
from typing import ClassVar, LiteralString

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Function, torch_function
from modelkiln_service.catalog.component import Call, InferContext, Port
from modelkiln_service.catalog.params import Integer
from modelkiln_service.code import Expr
from modelkiln_service.shapes import DType, TensorType, checks
from modelkiln_service.shapes.rules import joining
from modelkiln_service.shapes.tensors import result_dtype

_LONGEST_CHAIN = 32
"""Python and TorchScript parse `a + b + ...` by recursion, so a longer chain is written as a loop."""

_FOLD = code.helper(
    "_fold",
    """
    def _fold(operands: list[torch.Tensor], sign: str) -> torch.Tensor:
        result = operands[0]
        for x in operands[1:]:
            if sign in ("+", "-"):
                result = result + x if sign == "+" else result - x
            else:
                result = result * x if sign == "*" else result / x
        return result
    """,
)


class _Merge(Function):
    input_ports = (Port("inputs", variadic=True),)


class _Arithmetic(_Merge):
    step: ClassVar[LiteralString]
    dtypes: ClassVar[frozenset[DType]] = checks.ANY
    gives_floats: ClassVar[bool] = False

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        result, *others = context.inputs.values()
        for port in context.inputs if others else ():
            checks.of_dtype(context, self.dtypes, port)
        for operand in others:
            dtype = result.dtype if operand.dtype is result.dtype else result_dtype([result, operand])
            dtype = checks.floating_result(dtype) if self.gives_floats else dtype
            # Of the shape so far, promotion looks only at whether it has axes.
            result = TensorType(result.shape or operand.shape, dtype)
        are_alike = all(tensor.shape == result.shape for tensor in context.inputs.values())
        return {"output": result.with_shape(result.shape if are_alike else checks.broadcast(context, *context.inputs))}

    def call(self, call: Call) -> Expr:
        operands = list(call.inputs.values())
        if len(operands) > _LONGEST_CHAIN:
            return code.call(_FOLD, [operands, self.step.split()[1]])
        return reduce(lambda left, right: code.expr(self.step, a=left, b=right), operands)


class Add(_Arithmetic):
    """The sum of its inputs, broadcast together."""

    step = "a + b"


class Subtract(_Arithmetic):
    """The first input less the others, broadcast together."""

    step = "a - b"
    dtypes = checks.NUMERIC


class Multiply(_Arithmetic):
    """The product of its inputs, broadcast together."""

    step = "a * b"


class Divide(_Arithmetic):
    """The first input divided by the others, broadcast together."""

    step = "a / b"
    gives_floats = True


class Concat(_Merge):
    """Joins its inputs along an axis that they have."""

    dim: Integer = -1

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": joining.concatenate(context, self.dim)}

    def call(self, call: Call) -> Expr:
        return torch_function("torch.cat", list(call.inputs.values()), dim=self.dim)


class Stack(_Merge):
    """Joins inputs of one shape along a new axis."""

    dim: Integer = 0

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": joining.stack(context, self.dim)}

    def call(self, call: Call) -> Expr:
        return torch_function("torch.stack", list(call.inputs.values()), dim=self.dim)
