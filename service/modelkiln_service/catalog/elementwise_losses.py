"""Losses that compare each value with its own target."""

from collections.abc import Mapping
from typing import Literal

from modelkiln_service import code
from modelkiln_service.catalog.component import Call, InferContext, Port
from modelkiln_service.catalog.loss import INTEGERS, ClassWeights, Loss
from modelkiln_service.catalog.params import Flag, NonNegative, Positive, Real
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import TensorType, checks, format_shape

_GAUSSIAN_NLL = code.helper(
    "_gaussian_nll_loss",
    '''
    def _gaussian_nll_loss(
        mean: torch.Tensor,
        target: torch.Tensor,
        var: torch.Tensor,
        full: bool = False,
        eps: float = 1e-6,
        reduction: str = "mean",
    ) -> torch.Tensor:
        """torch's loss, which cannot be scripted. As there, the floor on `var` does not stop its gradient."""
        var = var.unsqueeze(-1) if var.dim() < mean.dim() else var
        var = var.detach().clamp(min=eps) + (var - var.detach())
        loss = 0.5 * (var.log() + (mean - target) ** 2 / var)
        if full:
            loss = loss + 0.9189385332046727  # log(2 * pi) / 2
        return loss.mean() if reduction == "mean" else loss.sum() if reduction == "sum" else loss
    ''',
)


class _ElementwiseLoss(Loss):
    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        dtype, shape = self.result_dtype(context), checks.broadcast(context, "input", "target")
        given, target = context.inputs["input"].shape, context.inputs["target"].shape
        if len(given) != len(target) or any(
            (left == 1) != (right == 1) for left, right in zip(given, target, strict=True)
        ):
            message = f"broadcasts {format_shape(given)} against a target of {format_shape(target)}"
            context.warnings.append(Problem(Code.SUSPICIOUS_SHAPE, message, "give both the same shape", port="target"))
        return self.reduced(shape, dtype)


class L1Loss(_ElementwiseLoss):
    """The absolute error."""

    function = "F.l1_loss"


class MSELoss(_ElementwiseLoss):
    """The squared error."""

    function = "F.mse_loss"
    target_dtypes = checks.ANY


class SmoothL1Loss(_ElementwiseLoss):
    """The squared error below `beta`, and the absolute error above it."""

    function = "F.smooth_l1_loss"

    beta: NonNegative = 1.0


class HuberLoss(_ElementwiseLoss):
    """The squared error below `delta`, and `delta` times the absolute error above it."""

    function = "F.huber_loss"
    target_dtypes = frozenset()

    delta: Positive = 1.0


class KLDivLoss(_ElementwiseLoss):
    """The Kullback-Leibler divergence of the target from an input of log-probabilities."""

    function = "F.kl_div"
    target_dtypes = checks.FLOATING

    reduction: Literal["none", "mean", "sum", "batchmean"] = "mean"  # type: ignore[assignment]
    log_target: Flag = False

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        if self.reduction == "mean":
            message = "takes the mean over every value, which is not the divergence"
            checks.warn(context, "reduction", message, "set reduction to batchmean")
        return super().infer(context)


class PoissonNLLLoss(_ElementwiseLoss):
    """The negative log-likelihood of counts, given their rates or log-rates."""

    function = "F.poisson_nll_loss"

    log_input: Flag = True
    full: Flag = False
    eps: Real = 1e-8


class GaussianNLLLoss(_ElementwiseLoss):
    """The negative log-likelihood of the target, given a mean and a variance."""

    input_ports = (*Loss.input_ports, Port("var"))

    full: Flag = False
    eps: NonNegative = 1e-6

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        shape, var = context.inputs["input"].shape, checks.of_dtype(context, checks.FLOATING, "var").shape
        expected = list(shape[:-1] if len(var) < len(shape) else shape)
        if len(var) == len(shape):
            shared = [axis for axis, size in enumerate(var) if size == 1 and shape[axis] != 1]
            for axis in shared[:1]:
                expected[axis] = 1
        hint = "it may also lack the input's last axis, or have one axis of 1"
        checks.of_shape(context, "var", tuple(expected), hint)
        return super().infer(context)

    def call(self, call: Call) -> Expr:
        return code.call(_GAUSSIAN_NLL, self.arguments(call), self.keywords())


class HingeEmbeddingLoss(_ElementwiseLoss):
    """The input where the target is 1, and its shortfall from `margin` where the target is -1."""

    function = "F.hinge_embedding_loss"
    target_dtypes = INTEGERS

    margin: Real = 1.0


class SoftMarginLoss(Loss):
    """The logistic loss, for targets of 1 and -1."""

    input_ports = (Port("input"), Port("target", differentiable=False))
    function = "F.soft_margin_loss"
    target_dtypes = INTEGERS

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        shape = checks.broadcast(context, "input", "target")
        checks.of_shape(context, "input", shape, "only the target can be broadcast")
        return self.reduced(shape, self.result_dtype(context))

    def arguments(self, call: Call) -> list[Expr]:
        # torch refuses a target that has a gradient.
        return [call.inputs["input"], code.expr("x.detach()", x=call.inputs["target"])]


class _Binary(Loss):
    target_dtypes = frozenset()

    weight: ClassWeights | None = None

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        hint = "give one target for each value"
        shape = checks.of_shape(context, "target", context.inputs["input"].shape, hint).shape
        self.check_weights(context, "weight", -1, broadcasts=True)
        return self.reduced(shape, self.result_dtype(context))


class BCELoss(_Binary):
    """Binary cross-entropy, of probabilities. `weight` lies along the last axis."""

    function = "F.binary_cross_entropy"


class BCEWithLogitsLoss(_Binary):
    """Binary cross-entropy, of logits. `weight` and `pos_weight` lie along the last axis."""

    function = "F.binary_cross_entropy_with_logits"

    pos_weight: ClassWeights | None = None

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        self.check_weights(context, "pos_weight", -1, broadcasts=True)
        return super().infer(context)
