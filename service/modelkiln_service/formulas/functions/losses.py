"""The losses over classes. Those that work element by element are short formulas."""

from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import FixedFloat, Int, Tensor, Text
from modelkiln_service.shapes import DType, TensorType

FAMILY = Family("Losses")


@FAMILY.declare(Api.FUNCTIONAL)
def nll_loss(
    call: CallSite, input: Tensor, target: Tensor, *, ignore_index: Int = -100, reduction: Text = "mean"
) -> TensorType:
    checks.has_rank(checks.floating(input), "scores of [batch, classes, ...],", 2)
    checks.not_empty(call, input)
    checks.has_dtype(target, "the classes", DType.INT64)
    checks.same_shape(call, target.shape, checks.resized(input, 1).shape, "a target")
    checks.one_of(reduction, "reduction", ["mean", "sum", "none"])
    return input.with_shape(target.shape if reduction == "none" else ())


@FAMILY.declare(Api.FUNCTIONAL)
def cross_entropy(
    call: CallSite,
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: Int = -100,
    reduction: Text = "mean",
    label_smoothing: FixedFloat = 0.0,
) -> TensorType:
    checks.probability(call, "label_smoothing")
    return nll_loss(call, input, target, reduction=reduction)
