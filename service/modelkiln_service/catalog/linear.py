"""Dense layers.

With `weight_norm`, the weight of a `Linear` or a convolution is `g * v / norm(v)`, with a norm for each index along
`weight_norm_dim`, or one for the whole weight if that is null or -1. The keys are those of torch's
`parametrizations.weight_norm`: `parametrizations.weight.original0` for `g`, and `original1` for `v`. `v` starts as the
weight would. In torch `g` starts as the norm of `v`. Here it starts as a constant, the root mean square of that norm
over all draws, and does not follow an `init` of `v`: set both, or only `g`, which alone decides the scale.
"""

from collections.abc import Iterator, Mapping

from modelkiln_service.catalog.builtin import Builtin, by_fan_in, known, lazy
from modelkiln_service.catalog.component import InferContext, Port
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.catalog.params import Count, Flag, Integer
from modelkiln_service.catalog.weight_norm import WeightNormable
from modelkiln_service.shapes import TensorType, checks

_WRONG_AXIS = (
    "it maps the last axis: Transpose the features there, or pool that axis away; if they are there, set in_features"
)


class Identity(Builtin):
    """Hands its input on."""


class Linear(WeightNormable):
    """An affine map of the last axis."""

    in_features: Count | None = None
    out_features: Count
    bias: Flag = True
    weight_norm: Flag = False
    weight_norm_dim: Integer | None = 0

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.like_weights(context)
        tensor = checks.of_rank(context, "..., features")
        hint = _WRONG_AXIS if tensor.rank > 2 else ""
        context.size_param("in_features", self.in_features, tensor.shape[-1], "input features", if_unfixed=hint)
        context.count_macs(*tensor.shape, self.out_features)
        return {"output": tensor.with_shape((*tensor.shape[:-1], self.out_features))}

    def weights(self) -> Iterator[Weight]:
        return self.weight_and_bias((self.out_features, known(self.in_features)), self.out_features * self.bias)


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
