"""Activation functions."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, InPlace
from modelkiln_service.catalog.component import Call, InferContext
from modelkiln_service.catalog.initialisers import Constant, Weight
from modelkiln_service.catalog.params import Count, Integer, NonNegative, Real
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import DType, TensorType, checks
from modelkiln_service.shapes.rules import layout


class _Elementwise(Builtin):
    dtypes: ClassVar[frozenset[DType]] = checks.FLOATING
    keeps_integers: ClassVar[bool] = False
    converted: ClassVar[tuple[str, ...]] = ()
    """Params that torch converts to the input's dtype."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_dtype(context, self.dtypes)
        for param in self.converted:
            checks.fits(param, getattr(self, param), tensor.dtype)
        return {"output": tensor if self.keeps_integers else tensor.with_dtype(checks.floating_result(tensor.dtype))}


class _InPlace(InPlace, _Elementwise):
    pass


class _Clamp(_InPlace):
    dtypes = checks.NUMERIC
    keeps_integers = True


class ReLU(_Clamp):
    """`max(x, 0)`"""


class ReLU6(_Clamp):
    """`min(max(x, 0), 6)`"""


class Threshold(_Clamp):
    """`x if x > threshold else value`"""

    converted = ("threshold", "value")

    threshold: Real
    value: Real


class Hardtanh(_Clamp):
    """`min(max(x, min_val), max_val)`"""

    converted = ("min_val", "max_val")

    min_val: Real = -1.0
    max_val: Real = 1.0

    def conflicts(self) -> Iterator[Problem]:
        if self.max_val <= self.min_val:
            yield self.refuse("max_val", f"which is not above its min_val {self.min_val}", "swap or separate them")


class LeakyReLU(_InPlace):
    """`x if x > 0 else negative_slope * x`"""

    negative_slope: Real = 0.01


class RReLU(_InPlace):
    """A leaky ReLU whose slope is random in training, and the mean of its bounds in evaluation."""

    is_random = True

    lower: Real = 1 / 8
    upper: Real = 1 / 3

    def conflicts(self) -> Iterator[Problem]:
        if self.upper < self.lower:
            yield self.refuse("upper", f"which is below its lower {self.lower}", "swap them")

    def call(self, call: Call) -> Expr:
        # On a CPU, torch has a kernel for every floating dtype but float16.
        template = "module(x.float() if x.dtype == torch.float16 else x).type_as(x)"
        return code.expr(template, module=call.module, x=call.inputs["input"])


class PReLU(Builtin):
    """A leaky ReLU that learns its slope: one for all channels, or one for each."""

    num_parameters: Count = 1
    init: Real = 0.25

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.like_weights(context)
        channels = tensor.shape[1] if tensor.rank > 1 else 1
        if self.num_parameters > 1:
            context.size_param("num_parameters", self.num_parameters, channels, "channels")
        return {"output": tensor}

    def weights(self) -> Iterator[Weight]:
        yield Weight("weight", (self.num_parameters,), Constant(self.init))


class ELU(_InPlace):
    """`x if x > 0 else alpha * (exp(x) - 1)`"""

    alpha: Real = 1.0


class CELU(_InPlace):
    """`x if x > 0 else alpha * (exp(x / alpha) - 1)`"""

    alpha: Real = 1.0

    def conflicts(self) -> Iterator[Problem]:
        if self.alpha == 0:
            yield self.refuse("alpha", "and cannot divide by it", "use ReLU, which is its limit")


class SELU(_InPlace):
    """An ELU scaled to keep the mean and variance of its input."""


class GELU(_Elementwise):
    """`x` times the standard normal distribution function of `x`."""

    approximate: Literal["none", "tanh"] = "none"


class SiLU(_InPlace):
    """`x * sigmoid(x)`"""


class Mish(_InPlace):
    """`x * tanh(softplus(x))`"""


class Sigmoid(_Elementwise):
    """`1 / (1 + exp(-x))`"""

    dtypes = checks.ANY


class LogSigmoid(_Elementwise):
    """`log(sigmoid(x))`"""


class Hardsigmoid(_InPlace):
    """`relu6(x + 3) / 6`"""


class Hardswish(_InPlace):
    """`x * hardsigmoid(x)`"""


class Tanh(_Elementwise):
    """The hyperbolic tangent."""

    dtypes = checks.ANY


class Tanhshrink(_Elementwise):
    """`x - tanh(x)`"""

    dtypes = checks.NUMERIC


class Hardshrink(_Elementwise):
    """`x if abs(x) > lambd else 0`"""

    converted = ("lambd",)

    lambd: Real = 0.5


class Softshrink(_Elementwise):
    """`sign(x) * max(abs(x) - lambd, 0)`"""

    converted = ("lambd",)

    lambd: NonNegative = 0.5


class Softplus(_Elementwise):
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is past `threshold`."""

    beta: Real = 1.0
    threshold: Real = 20.0


class Softsign(_Elementwise):
    """`x / (1 + abs(x))`"""

    dtypes = checks.NUMERIC


class GLU(Builtin):
    """The first half of an axis, gated by the sigmoid of the second."""

    dim: Integer = -1

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": layout.glu(context, self.dim)}


class _SoftmaxBase(Builtin):
    dim: Integer | None = None

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_dtype(context, checks.FLOATING)
        if self.dim is None:
            context.filled["dim"] = dim = 0 if tensor.rank in (0, 1, 3) else 1
            message = f"has no dim, so it works along axis {dim}, as torch would"
            checks.warn(context, "dim", message, "set dim, often to -1")
        else:
            context.axis(self.dim, tensor.rank)
        return {"output": tensor}


class Softmax(_SoftmaxBase):
    """`exp(x)`, scaled to sum to 1 along `dim`."""


class Softmin(_SoftmaxBase):
    """`softmax(-x)`"""


class LogSoftmax(_SoftmaxBase):
    """`log(softmax(x))`"""


class Softmax2d(Builtin):
    """A softmax over the channels of each pixel."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.spatial(context, 2)
        return {"output": checks.of_dtype(context, checks.FLOATING)}
