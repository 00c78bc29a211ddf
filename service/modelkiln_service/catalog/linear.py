"""Dense layers."""

from collections.abc import Iterator, Mapping

from modelkiln_service.catalog.builtin import Builtin, by_fan_in, dense_weights, known, lazy
from modelkiln_service.catalog.component import InferContext, Port
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.catalog.params import Count, Flag
from modelkiln_service.shapes import TensorType, checks

_WRONG_AXIS = (
    "it maps the last axis: Transpose the features there, or pool that axis away; if they are there, set in_features"
)


class Identity(Builtin):
    """Hands its input on."""


class Linear(Builtin):
    """An affine map of the last axis."""

    in_features: Count | None = None
    out_features: Count
    bias: Flag = True

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.like_weights(context)
        tensor = checks.of_rank(context, "..., features")
        hint = _WRONG_AXIS if tensor.rank > 2 else ""
        context.size_param("in_features", self.in_features, tensor.shape[-1], "input features", if_unfixed=hint)
        context.count_macs(*tensor.shape, self.out_features)
        return {"output": tensor.with_shape((*tensor.shape[:-1], self.out_features))}

    def weights(self) -> Iterator[Weight]:
        return dense_weights(known(self.in_features), self.out_features, bias=self.bias)


LazyLinear = lazy(Linear, "in_features")


class Bilinear(Builtin):
    """A bilinear map of the last axes of two inputs."""

    input_ports = (Port("input1"), Port("input2"))

    in1_features: Count | None = None
    in2_features: Count | None = None
    out_features: Count
    bias: Flag = True

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        for port in context.inputs:
            checks.like_weights(context, port)
            checks.of_rank(context, "..., features", port=port)
        first, second = context.inputs["input1"], context.inputs["input2"]
        left = context.size_param("in1_features", self.in1_features, first.shape[-1], "input features", "input1")
        right = context.size_param("in2_features", self.in2_features, second.shape[-1], "input features", "input2")
        checks.of_shape(context, "input2", (*first.shape[:-1], right), "the inputs may differ only on their last axis")
        output = first.with_shape((*first.shape[:-1], self.out_features))
        context.count_macs(*output.shape, left + 1, right)
        return {"output": output}

    def weights(self) -> Iterator[Weight]:
        left, right = known(self.in1_features), known(self.in2_features)
        yield Weight("weight", (self.out_features, left, right), by_fan_in(left))
        if self.bias:
            yield Weight("bias", (self.out_features,), by_fan_in(left))
