"""Normalisation of activations and of weights, with the tensors that a formula gives."""

import ast

from modelkiln_service import code
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Condition, FixedFloat, Int, Lengths, OptionalTensor, Tensor
from modelkiln_service.formulas.terms import Gap, source_of
from modelkiln_service.shapes import DType, Shape, Size, TensorType
from modelkiln_service.shapes.checks import of_rank
from modelkiln_service.shapes.rules import normalisation

FAMILY = Family("Normalisation")

_STATISTICS = ("running_mean", "running_var")
_TRAINED_STATISTICS = Gap("batch_norm has no derivative for its running statistics", "make them Buffer nodes")

_GROUP_NORM = code.helper(
    "_group_norm",
    '''
    def _group_norm(
        x: torch.Tensor, groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
    ) -> torch.Tensor:
        """torch's backward fails for a bias without a weight."""
        if weight is None and bias is not None:
            weight = torch.ones_like(bias)
        return F.group_norm(x, groups, weight, bias, eps)
    ''',
)
_COUNTING_BATCH_NORM = code.helper(
    "_counting_batch_norm",
    """
    def _counting_batch_norm(
        x: torch.Tensor,
        mean: torch.Tensor,
        variance: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        batches: torch.Tensor,
    ) -> torch.Tensor:
        if training:
            batches.add_(1)
        return F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    """,
)
_WEIGHT_NORM = code.helper(
    "_weight_norm",
    """
    def _weight_norm(v: torch.Tensor, g: torch.Tensor, axes: list[int]) -> torch.Tensor:
        return v * (g / torch.linalg.vector_norm(v, dim=axes, keepdim=True))
    """,
)


def _check_weights(call: CallSite, tensor: TensorType, shape: Shape, **weights: TensorType | None) -> None:
    # As in the layers, half precision may be normalised with float32 weights.
    dtypes = [tensor.dtype, DType.FLOAT32] if tensor.dtype.size_bytes == 2 else [tensor.dtype]
    for name, weight in weights.items():
        if weight is not None:
            checks.has_dtype(weight, f"the {name}", *dtypes)
            dtypes = [weight.dtype]
            checks.same_shape(call, weight.shape, shape, f"a {name}")


def _over_last_axes(call: CallSite, tensor: TensorType, shape: list[Size], **affine: TensorType | None) -> TensorType:
    checks.at_least(call, len(shape), 1, "the length of normalized_shape")
    checks.same_shape(call, checks.floating(tensor).shape[-len(shape) :], tuple(shape), "last axes")
    _check_weights(call, tensor, tuple(shape), **affine)
    return tensor


def _check_channels(call: CallSite, tensor: TensorType, **weights: TensorType | None) -> None:
    of_rank(checks.ports(call, checks.floating(tensor)), "N, C, ...")
    if any(weights.values()):
        checks.at_least(call, tensor.shape[1], 1, "the number of channels")
    _check_weights(call, tensor, tensor.shape[1:2], **weights)
    call.follows_model = tensor.follows(call.checker.dtype)


@FAMILY.declare(Api.FUNCTIONAL)
def layer_norm(
    call: CallSite,
    input: Tensor,
    normalized_shape: Lengths,
    weight: OptionalTensor | None = None,
    bias: OptionalTensor | None = None,
    eps: FixedFloat = 1e-5,
) -> TensorType:
    return _over_last_axes(call, input, normalized_shape, weight=weight, bias=bias)


@FAMILY.declare(Api.FUNCTIONAL)
def rms_norm(
    call: CallSite,
    input: Tensor,
    normalized_shape: Lengths,
    weight: OptionalTensor | None = None,
    eps: FixedFloat | None = None,
) -> TensorType:
    return _over_last_axes(call, input, normalized_shape, weight=weight)


@FAMILY.declare(Api.FUNCTIONAL)
def group_norm(
    call: CallSite,
    input: Tensor,
    num_groups: Int,
    weight: OptionalTensor | None = None,
    bias: OptionalTensor | None = None,
    eps: FixedFloat = 1e-5,
) -> TensorType:
    checks.at_least(call, num_groups, 1, "num_groups")
    if not eps >= 0:
        raise checks.invalid(f"has eps {eps}, which is negative")
    _check_channels(call, input, weight=weight, bias=bias)
    normalisation.over_groups(checks.ports(call, input), num_groups)
    if bias is not None and (weight is None or weight.optional):
        call.write("normalise(input, num_groups, weight, bias, eps)", normalise=_GROUP_NORM)
    return input


@FAMILY.declare(Api.FUNCTIONAL)
def batch_norm(
    call: CallSite,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: OptionalTensor | None = None,
    bias: OptionalTensor | None = None,
    training: Condition | None = None,
    momentum: FixedFloat = 0.1,
    eps: FixedFloat = 1e-5,
    *,
    num_batches_tracked: Tensor | None = None,
) -> TensorType:
    if not eps > 0:
        raise checks.invalid(f"has eps {eps}, which is not positive")
    if (running_mean is None) != (running_var is None):
        raise checks.invalid("has only one of running_mean and running_var", "give both, or None for both")
    _check_channels(call, input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if running_mean is None:
        if training not in (None, True):
            hint = "leave training out, to use the batch's statistics in both modes"
            raise checks.invalid("has no running statistics to use when it is not training", hint)
        call.pass_on(training=(training := True))
    elif training is None:
        # torch's default is False, with which the statistics would never be learned.
        call.pass_on(training=code.expr("self.training"))
    if training is not False:
        normalisation.over_batch(checks.ports(call, input), may_evaluate=training is not True)
        if running_mean is not None:
            _warn_of_lost_updates(call)
    if num_batches_tracked is not None:
        if running_mean is None:
            raise checks.invalid("has num_batches_tracked, and no running statistics")
        checks.has_dtype(num_batches_tracked, "num_batches_tracked", DType.INT64)
        checks.has_rank(num_batches_tracked, "a num_batches_tracked", 0, 0)
        template = "count(input, running_mean, running_var, weight, bias, training, momentum, eps, num_batches_tracked)"
        call.write(template, count=_COUNTING_BATCH_NORM)
    call.lacks_derivative(_TRAINED_STATISTICS, *_STATISTICS)
    return input


@FAMILY.declare(Api.FUNCTIONAL)
def instance_norm(
    call: CallSite,
    input: Tensor,
    *,
    weight: OptionalTensor | None = None,
    bias: OptionalTensor | None = None,
    eps: FixedFloat = 1e-5,
) -> TensorType:
    if not eps > 0:
        raise checks.invalid(f"has eps {eps}, which is not positive")
    _check_channels(call, input, weight=weight, bias=bias)
    checks.not_empty(call, input)
    normalisation.needs_several(checks.ports(call, input), input.shape[2:], "in each channel of a sample")
    return input


def _warn_of_lost_updates(call: CallSite) -> None:
    for name in _STATISTICS:
        whole = source_of(call.values[name])
        while isinstance(whole, ast.Subscript):
            whole = whole.value
        if not isinstance(whole, ast.Name):
            message = f"computes the {name} of batch_norm, so training may update only a temporary copy"
            hint = "name a Buffer node or a slice of one, or write training=False"
            call.checker.warnings.append(Problem(Code.SUSPICIOUS_PARAM, message, hint))
            return


@FAMILY.declare(Api.CUSTOM)
def weight_norm(call: CallSite, v: Tensor, g: Tensor, dim: Int | None = 0) -> TensorType:
    checks.axis_of(call, checks.floating(v), dim or 0)
    checks.not_empty(call, v)
    checks.has_dtype(g, "g", v.dtype)
    what = "a g, since a dim of -1 means the norm of the whole tensor," if dim == -1 else "a g"
    checks.same_shape(call, g.shape, normalisation.norm_shape(v.shape, dim), what)
    if axes := normalisation.norm_axes(v.rank, dim):
        call.write("normalise(v, g, axes)", normalise=_WEIGHT_NORM, axes=axes)
    else:
        call.write("torch.sign(v) * g")
    return v
