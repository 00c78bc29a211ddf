"""Functions that place values among others: running extremes, sorted searches and histograms."""

import math

from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Detached, FixedFloat, Flag, Int, Tensor
from modelkiln_service.formulas.functions.reductions import with_indices
from modelkiln_service.formulas.terms import Pieces
from modelkiln_service.shapes import DType, TensorType

FAMILY = Family("Searching and counting")


@FAMILY.declare(Api.TORCH, "cummax", "cummin")
def running_extreme(call: CallSite, input: Tensor, dim: Int) -> Pieces:
    checks.axis_of(call, input, dim)
    return with_indices(input)


@FAMILY.declare(Api.TORCH)
def searchsorted(
    call: CallSite, sorted_sequence: Tensor, input: Tensor, *, out_int32: Flag = False, right: Flag = False
) -> TensorType:
    checks.has_rank(sorted_sequence, "a sorted sequence", 1)
    for side in (sorted_sequence, input):
        checks.numeric(side.dtype)
    if sorted_sequence.rank > 1:
        checks.same_shape(call, input.shape[:-1], sorted_sequence.shape[:-1], "leading axes")
    # torch warns of any other layout.
    call.write("torch.searchsorted(sorted_sequence.contiguous(), input.contiguous(), out_int32=out_int32, right=right)")
    return input.with_dtype(DType.INT32 if out_int32 else DType.INT64)


@FAMILY.declare(Api.TORCH)
def bucketize(
    call: CallSite, input: Tensor, boundaries: Tensor, *, out_int32: Flag = False, right: Flag = False
) -> TensorType:
    checks.has_rank(boundaries, "boundaries", 1, 1)
    call.pass_on(sorted_sequence=call.values["boundaries"].code)
    return searchsorted(call, boundaries, input, out_int32=out_int32)


@FAMILY.declare(Api.TORCH)
def histc(call: CallSite, input: Detached, bins: Int, min: FixedFloat, max: FixedFloat) -> TensorType:
    checks.at_least(call, bins, 1, "bins")
    checks.has_dtype(input, "the values", DType.FLOAT32, DType.FLOAT64)
    if not -math.inf < min < max < math.inf:
        raise checks.invalid(f"has a range from {min} to {max}", hint="give finite numbers, the smaller first")
    call.write("torch.histc(input.detach(), bins, min, max)")
    return input.with_shape([bins])
