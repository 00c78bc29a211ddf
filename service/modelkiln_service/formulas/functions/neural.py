"""The stateless layers of torch.nn.functional: dropout, unit vectors, padding and resampling."""

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import (
    Condition,
    FixedFloat,
    FixedFloats,
    Flag,
    Float,
    Int,
    Lengths,
    Tensor,
    Text,
)
from modelkiln_service.formulas.terms import code_of
from modelkiln_service.shapes import TensorType
from modelkiln_service.shapes.rules import padding, resizing, spread

FAMILY = Family("Stateless layers")

_DROP_PATH = code.helper(
    "_drop_path",
    '''
    def _drop_path(x: torch.Tensor, drop_prob: float, training: bool, scale_by_keep: bool) -> torch.Tensor:
        """Stochastic depth: zeroes whole samples."""
        if not training or drop_prob == 0.0:
            return x
        # Half precision has too few values to draw with a small probability.
        wide = torch.promote_types(x.dtype, torch.float32)
        kept = torch.rand([x.size(0)] + [1] * (x.dim() - 1), dtype=wide, device=x.device) >= drop_prob
        return (x / (1.0 - drop_prob) if scale_by_keep and drop_prob < 1.0 else x) * kept.to(x.dtype)
    ''',
)


@FAMILY.declare(Api.FUNCTIONAL)
def dropout(call: CallSite, input: Tensor, p: Float = 0.5, training: Condition | None = None) -> TensorType:
    checks.probability(call, "p")
    if p == 0:
        call.write("input")
    elif training is None:
        # torch's default is True, which leaves dropout on in eval mode.
        call.pass_on(training=code.expr("self.training"))
    return checks.floating(input)


@FAMILY.declare(Api.FUNCTIONAL, "dropout1d", "dropout2d", "dropout3d")
def channel_dropout(call: CallSite, input: Tensor, p: Float = 0.5, training: Condition | None = None) -> TensorType:
    rank = int(call.name[-2]) + 2
    checks.has_rank(input, "a batch of channels", rank, rank)
    return dropout(call, input, p, training)


@FAMILY.declare(Api.CUSTOM)
def drop_path(
    call: CallSite, input: Tensor, drop_prob: Float = 0.0, training: Condition | None = None, scale_by_keep: Flag = True
) -> TensorType:
    checks.probability(call, "drop_prob")
    checks.has_rank(checks.floating(input), "a batch", 1)
    if training is None:
        call.pass_on(training=code.expr("self.training"))
    call.write("input" if drop_prob == 0 else "drop(input, drop_prob, training, scale_by_keep)", drop=_DROP_PATH)
    return input


@FAMILY.declare(Api.TORCH)
def bernoulli(call: CallSite, input: Tensor) -> TensorType:
    return checks.floating(input)


@FAMILY.declare(Api.FUNCTIONAL)
def gumbel_softmax(
    call: CallSite, logits: Tensor, tau: Float = 1.0, hard: Flag = False, *, dim: Int = -1
) -> TensorType:
    axis = checks.axis_of(call, logits, dim)
    if hard:
        checks.at_least(call, logits.shape[axis], 1, f"the size of axis {dim}")
    return checks.floating(logits)


@FAMILY.declare(Api.FUNCTIONAL)
def normalize(call: CallSite, input: Tensor, p: FixedFloat = 2.0, dim: Int = 1, eps: FixedFloat = 1e-12) -> TensorType:
    axis = checks.axis_of(call, input, dim)
    checks.at_least(call, input.shape[axis], 1, f"the size of axis {dim}")
    return checks.floating(input)


@FAMILY.declare(Api.FUNCTIONAL)
def cosine_similarity(call: CallSite, x1: Tensor, x2: Tensor, dim: Int = 1, eps: FixedFloat = 1e-8) -> TensorType:
    if eps < 0:
        raise checks.invalid(f"has eps {eps}, which is negative")
    both = checks.floating(TensorType(checks.broadcast(call, x1, x2), checks.promoted(x1, x2)))
    return checks.resized(both, checks.axis_of(call, both, dim))


@FAMILY.declare(Api.FUNCTIONAL)
def pad(call: CallSite, input: Tensor, pad: Lengths, mode: Text = "constant", value: Float | None = None) -> TensorType:
    checks.one_of(mode, "mode", padding.MODES)
    count, odd = divmod(len(pad), 2)
    if odd or count > input.rank:
        raise checks.invalid(f"has {len(pad)} amounts to pad {input}", "give two for each axis, from the last one back")
    if mode == "constant":
        checks.fits(value, input.dtype)
    elif value or not 1 <= count <= 3:
        raise checks.invalid(f"has mode {mode!r}, which pads one to three axes and takes no value")
    return padding.pad(checks.ports(call, input), pad, mode)


@FAMILY.declare(Api.FUNCTIONAL)
def interpolate(
    call: CallSite,
    input: Tensor,
    size: Lengths | None = None,
    scale_factor: FixedFloats | None = None,
    mode: Text = "nearest",
    align_corners: Flag | None = None,
    recompute_scale_factor: Flag | None = None,
    antialias: Flag = False,
) -> TensorType:
    checks.one_of(mode, "mode", resizing.SPATIAL_AXES)
    if size is None and scale_factor is None:
        raise checks.invalid("needs size or scale_factor", "add one of them to its arguments")
    checks.no_conflicts(call, resizing.conflicts(mode, size, scale_factor, align_corners, recompute_scale_factor))
    factors = tuple(scale_factor) if isinstance(scale_factor, list) else scale_factor
    if factors is not None and not all(0 < factor < 2**31 for factor in spread(factors, 1)):
        raise checks.invalid(f"has scale_factor {scale_factor}, which should be above 0 and below 2 ** 31")
    sizes = None if size is None else size[0] if len(size) == 1 else tuple(size)
    result = resizing.interpolate(checks.ports(call, input), mode, sizes, factors)
    if antialias and (mode not in ("bilinear", "bicubic") or input.dtype.size_bytes < 4):
        raise checks.invalid("has antialias, which needs mode 'bilinear' or 'bicubic', and float32 or float64")
    for length in size or ():
        checks.at_least(call, length, 1, "each size")
    if size and len(size) == 1:
        call.pass_on(size=code_of(call.values["size"][0]))
    return result


@FAMILY.declare(Api.FUNCTIONAL)
def pixel_shuffle(call: CallSite, input: Tensor, upscale_factor: Int) -> TensorType:
    checks.at_least(call, upscale_factor, 1, "upscale_factor")
    return resizing.pixel_shuffle(checks.ports(call, input), upscale_factor)


@FAMILY.declare(Api.FUNCTIONAL)
def pixel_unshuffle(call: CallSite, input: Tensor, downscale_factor: Int) -> TensorType:
    checks.at_least(call, downscale_factor, 1, "downscale_factor")
    return resizing.pixel_unshuffle(checks.ports(call, input), downscale_factor)
