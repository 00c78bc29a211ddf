"""The stateless layers of torch.nn.functional: dropout, normalisation, padding and resampling."""

import math
from fractions import Fraction

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Call, Family, Home
from modelkiln_service.formulas.functions.kinds import (
    Condition,
    FixedFloat,
    FixedFloats,
    Flag,
    Float,
    Int,
    Lengths,
    OptionalTensor,
    Tensor,
    Text,
)
from modelkiln_service.formulas.terms import code_of
from modelkiln_service.shapes import Size, TensorType

FAMILY = Family("Stateless layers")

_INTERPOLATION_RANKS = {
    **dict.fromkeys(("nearest", "nearest-exact", "area"), (3, 5)),
    "linear": (3, 3),
    "bilinear": (4, 4),
    "bicubic": (4, 4),
    "trilinear": (5, 5),
}


@FAMILY.declare(Home.FUNCTIONAL)
def dropout(call: Call, input: Tensor, p: Float = 0.5, training: Condition | None = None) -> TensorType:
    checks.probability(call, "p")
    if p == 0:
        call.write("input")
    elif training is None:
        # torch's default is True, which leaves dropout on in eval mode.
        call.pass_on(training=code.expr("self.training"))
    return checks.floating(input)


@FAMILY.declare(Home.TORCH)
def bernoulli(call: Call, input: Tensor) -> TensorType:
    return checks.floating(input)


@FAMILY.declare(Home.FUNCTIONAL)
def gumbel_softmax(call: Call, logits: Tensor, tau: Float = 1.0, hard: Flag = False, *, dim: Int = -1) -> TensorType:
    checks.axis_of(call, logits, dim)
    return checks.floating(logits)


@FAMILY.declare(Home.FUNCTIONAL)
def normalize(call: Call, input: Tensor, p: FixedFloat = 2.0, dim: Int = 1, eps: FixedFloat = 1e-12) -> TensorType:
    axis = checks.axis_of(call, input, dim)
    checks.at_least(call, input.shape[axis], 1, f"the size of axis {dim}")
    return checks.floating(input)


@FAMILY.declare(Home.FUNCTIONAL)
def cosine_similarity(call: Call, x1: Tensor, x2: Tensor, dim: Int = 1, eps: FixedFloat = 1e-8) -> TensorType:
    if eps < 0:
        raise checks.invalid(f"has eps {eps}, which is negative")
    both = checks.floating(TensorType(checks.broadcast(call, x1, x2), checks.promoted(x1, x2)))
    return checks.resized(both, checks.axis_of(call, both, dim))


def _normalised(call: Call, tensor: TensorType, shape: list[Size], **affine: TensorType | None) -> TensorType:
    checks.at_least(call, len(shape), 1, "the length of normalized_shape")
    checks.same_shape(call, checks.floating(tensor).shape[-len(shape) :], tuple(shape), "last axes")
    for name, factor in affine.items():
        if factor is not None:
            checks.has_dtype(factor, f"the {name}", tensor.dtype)
            checks.same_shape(call, factor.shape, tuple(shape), f"a {name}")
    return tensor


@FAMILY.declare(Home.FUNCTIONAL)
def layer_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Lengths,
    weight: OptionalTensor | None = None,
    bias: OptionalTensor | None = None,
    eps: FixedFloat = 1e-5,
) -> TensorType:
    return _normalised(call, input, normalized_shape, weight=weight, bias=bias)


@FAMILY.declare(Home.FUNCTIONAL)
def rms_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Lengths,
    weight: OptionalTensor | None = None,
    eps: FixedFloat | None = None,
) -> TensorType:
    return _normalised(call, input, normalized_shape, weight=weight)


@FAMILY.declare(Home.FUNCTIONAL)
def pad(
    call: Call, input: Tensor, pad: Lengths, mode: Text = "constant", value: FixedFloat | None = None
) -> TensorType:
    checks.one_of(mode, "mode", ["constant", "reflect", "replicate", "circular"])
    count, odd = divmod(len(pad), 2)
    if odd or count > input.rank:
        raise checks.invalid(f"has {len(pad)} amounts to pad {input}", "give two for each axis, from the last one back")
    if mode == "constant":
        checks.fits(value, input.dtype)
    elif value or not 1 <= count <= 3:
        raise checks.invalid(f"has mode {mode!r}, which pads one to three axes and takes no value")
    else:
        checks.has_rank(input, f"a tensor, for mode {mode!r},", count + 1, count + 2)
        checks.numeric(input.dtype)
    shape = list(input.shape)
    for position, amount in enumerate(pad):
        axis = -1 - position // 2
        what = f"the size of axis {axis}"
        if mode != "constant":
            checks.at_least(call, amount, 0, f"an amount of {mode} padding")
            checks.at_least(call, input.shape[axis], {"reflect": amount + 1, "circular": amount}.get(mode, 1), what)
        elif not call.constraints.always_at_least(amount, 0):
            checks.at_least(call, call.constraints.minimum(shape[axis], input.shape[axis]), -amount, what)
        shape[axis] += amount
    return input.with_shape(shape)


@FAMILY.declare(Home.FUNCTIONAL)
def interpolate(
    call: Call,
    input: Tensor,
    size: Lengths | None = None,
    scale_factor: FixedFloats | None = None,
    mode: Text = "nearest",
    align_corners: Flag | None = None,
    recompute_scale_factor: Flag | None = None,
    antialias: Flag = False,
) -> TensorType:
    checks.one_of(mode, "mode", _INTERPOLATION_RANKS)
    checks.has_rank(checks.floating(input), f"a tensor, for mode {mode!r},", *_INTERPOLATION_RANKS[mode])
    if align_corners is not None and not mode.endswith(("linear", "cubic")):
        raise checks.invalid(f"has align_corners, which mode {mode!r} does not take")
    if antialias and (mode not in ("bilinear", "bicubic") or input.dtype.size_bytes < 4):
        raise checks.invalid("has antialias, which needs mode 'bilinear' or 'bicubic', and float32 or float64")
    spatial = input.shape[2:]
    if size is not None and scale_factor is None and not recompute_scale_factor:
        sizes = size * len(spatial) if len(size) == 1 else size
        if len(size) == 1:
            call.pass_on(size=code_of(call.values["size"][0]))
    elif size is None and scale_factor is not None:
        sizes = _scaled(spatial, scale_factor if isinstance(scale_factor, list) else [scale_factor] * len(spatial))
    else:
        raise checks.invalid("wants either size or scale_factor", hint="recompute_scale_factor goes with scale_factor")
    if len(sizes) != len(spatial):
        raise checks.misshapen(f"has {len(sizes)} sizes for the {len(spatial)} spatial axes of {input}")
    for length in (*input.shape[1:], *sizes):
        checks.at_least(call, length, 1, "each size")
    return input.with_shape((*input.shape[:2], *sizes))


def _scaled(spatial: tuple[Size, ...], factors: list[float]) -> list[Size]:
    if len(factors) != len(spatial) or not all(0 < factor < 2**31 for factor in factors):
        raise checks.invalid(f"wants one positive scale_factor, or {len(spatial)} of them")
    sizes: list[Size] = []
    for size, factor in zip(spatial, factors, strict=True):
        ratio = Fraction(factor)
        # torch multiplies in floating point, which a formula in integers matches only if the factor is exact.
        if not isinstance(size, int) and ratio.denominator > 1024:
            message = f"cannot tell exactly what {size} becomes at scale_factor {factor}"
            raise checks.invalid(message, hint="give size, or a factor such as 0.5, 1.5 or 2")
        sizes.append(
            math.floor(size * factor) if isinstance(size, int) else size * ratio.numerator // ratio.denominator
        )
    return sizes


@FAMILY.declare(Home.FUNCTIONAL)
def pixel_shuffle(call: Call, input: Tensor, upscale_factor: Int) -> TensorType:
    checks.has_rank(input, "a tensor", 3)
    checks.at_least(call, upscale_factor, 1, "upscale_factor")
    *batch, channels, height, width = input.shape
    if not call.constraints.divisible(channels, upscale_factor**2):
        raise checks.misshapen(f"wants a multiple of {upscale_factor**2} channels, and has {channels}")
    return input.with_shape((*batch, channels // upscale_factor**2, height * upscale_factor, width * upscale_factor))


@FAMILY.declare(Home.FUNCTIONAL)
def pixel_unshuffle(call: Call, input: Tensor, downscale_factor: Int) -> TensorType:
    checks.has_rank(input, "a tensor", 3)
    checks.at_least(call, downscale_factor, 1, "downscale_factor")
    *batch, channels, height, width = input.shape
    if not all(call.constraints.divisible(size, downscale_factor) for size in (height, width)):
        raise checks.misshapen(f"wants sides that are multiples of {downscale_factor}, and has {height} by {width}")
    sides = (height // downscale_factor, width // downscale_factor)
    return input.with_shape((*batch, channels * downscale_factor**2, *sides))
