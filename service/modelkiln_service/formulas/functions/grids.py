"""Sampling of images and volumes at given coordinates, as in spatial transformers and deformable attention."""

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Flag, Lengths, Tensor, Text
from modelkiln_service.shapes import DType, TensorType

FAMILY = Family("Sampling grids")

_GRID_SAMPLE = code.helper(
    "_grid_sample",
    '''
    def _grid_sample(
        x: torch.Tensor, grid: torch.Tensor, mode: str, padding_mode: str, align_corners: bool
    ) -> torch.Tensor:
        """In float32 at least: in half precision, torch's CPU kernel picks the wrong pixels or gives NaN."""
        wide = torch.promote_types(x.dtype, torch.float32)
        return F.grid_sample(x.to(wide), grid.to(wide), mode, padding_mode, align_corners).to(x.dtype)
    ''',
)
_AFFINE_GRID = code.helper(
    "_affine_grid",
    '''
    def _affine_grid(theta: torch.Tensor, size: list[int], align_corners: bool) -> torch.Tensor:
        """In float32 at least: in half precision, torch's is coarse, and fails on an axis of one pixel."""
        wide = theta.to(torch.promote_types(theta.dtype, torch.float32))
        return F.affine_grid(wide, size, align_corners).to(theta.dtype)
    ''',
)


@FAMILY.declare(Api.FUNCTIONAL)
def grid_sample(
    call: CallSite,
    input: Tensor,
    grid: Tensor,
    mode: Text = "bilinear",
    padding_mode: Text = "zeros",
    align_corners: Flag | None = None,
) -> TensorType:
    checks.one_of(mode, "mode", ("bilinear", "nearest", "bicubic"))
    checks.one_of(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    checks.has_rank(checks.floating(input), "an input", 4, 4 if mode == "bicubic" else 5)
    checks.has_rank(grid, "a grid", input.rank, input.rank)
    checks.has_dtype(grid, "the grid", input.dtype, *[DType.FLOAT32] * (input.dtype.size_bytes == 2))
    batch, channels, *sizes = input.shape
    places = grid.shape[1:-1]
    checks.same_shape(call, grid.shape, (batch, *places, len(sizes)), "a grid")
    checks.not_empty(call, input.with_shape(sizes))
    call.follows_model = input.follows(call.checker.dtype)
    template = "sample(input, grid, mode, padding_mode, align_corners=aligned)"
    call.write(template, sample=_GRID_SAMPLE, aligned=bool(align_corners))
    return input.with_shape((batch, channels, *places))


@FAMILY.declare(Api.FUNCTIONAL)
def affine_grid(call: CallSite, theta: Tensor, size: Lengths, align_corners: Flag | None = None) -> TensorType:
    if len(size) not in (4, 5):
        raise checks.invalid(f"has {len(size)} sizes", "give [N, C, H, W] or [N, C, D, H, W], as size(x) does")
    for length in size:
        checks.at_least(call, length, 1, "each size")
    batch, _, *places = size
    axes = len(places)
    checks.same_shape(call, checks.floating(theta).shape, (batch, axes, axes + 1), "a theta")
    call.write("generate(theta, size, align_corners=aligned)", generate=_AFFINE_GRID, aligned=bool(align_corners))
    call.checker.count_macs(batch, *places, axes, axes + 1)
    return theta.with_shape((batch, *places, axes))
