"""Rotary positions: tables of cosines and sines, and the rotation of queries and keys by them."""

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import FixedFloat, Flag, Int, Tensor
from modelkiln_service.formulas.functions.rope_scaling import Scaling, read_scaling, tables_of
from modelkiln_service.formulas.terms import DEVICE, Pieces
from modelkiln_service.shapes import DType, Size, TensorType

FAMILY = Family("Rotary positions")

_ROPE = code.helper(
    "_rope",
    '''
    def _rope(x: torch.Tensor, theta: float) -> torch.Tensor:
        """Rotates the two halves of the last axis, by angles that grow along the axis before it."""
        width = x.size(-1)
        # In float32 whatever x is: bfloat16 cannot count positions past 256.
        frequencies = theta ** (torch.arange(0, -width, -2, dtype=torch.float32, device=x.device) / width)
        angles = torch.outer(torch.arange(x.size(-2), dtype=torch.float32, device=x.device), frequencies)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    ''',
)

_ROTATE = code.helper(
    "_rotate",
    '''
    def _rotate(
        x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False, partial: bool = False
    ) -> torch.Tensor:
        """Rotates pairs of features: neighbours if interleaved, and otherwise one from each half."""
        if cos.dim() == 3 and x.dim() == 4:
            cos, sin = cos[:, None], sin[:, None]
        cos, sin, pairs = cos.to(x.dtype), sin.to(x.dtype), cos.size(-1)
        parts = x.split([2 * pairs, x.size(-1) - 2 * pairs], -1) if partial else [x]
        axis = -1 if interleaved else -2
        first, second = parts[0].unflatten(-1, [pairs, 2] if interleaved else [2, pairs]).unbind(axis)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
        return torch.cat([turned, parts[1]], -1) if partial else turned
    ''',
)

_FREQUENCIES = code.helper(
    "_rope_frequencies",
    """
    def _rope_frequencies(width: int, theta: float, device: torch.device | None) -> torch.Tensor:
        # In float32 whatever the model is: an error here is multiplied by the position.
        return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)
    """,
)


@FAMILY.declare(Api.CUSTOM)
def rope(call: CallSite, x: Tensor, theta: FixedFloat = 10000.0) -> TensorType:
    checks.has_rank(checks.floating(x), "a tensor", 2)
    if not theta > 0:
        raise checks.invalid(f"has theta {theta}, which is not positive")
    if not call.constraints.divisible(x.shape[-1], 2):
        message = f"cannot rotate the halves of a last axis of size {x.shape[-1]}"
        raise checks.shape_error(message, "make that size even")
    call.write("rotate(x, theta)", rotate=_ROPE)
    return x


@FAMILY.declare(Api.CUSTOM, "rope")
def rope_by_tables(call: CallSite, x: Tensor, cos: Tensor, sin: Tensor, interleaved: Flag = False) -> TensorType:
    checks.has_rank(checks.floating(x), "a tensor", 2)
    checks.has_rank(checks.floating(cos), "tables", 2, x.rank)
    checks.same_shape(call, checks.floating(sin).shape, cos.shape, "a table of sines")
    *leading, pairs = cos.shape
    if (cos.rank, x.rank) == (3, 4):
        leading.insert(1, 1)
    checks.broadcasts_to(call, cos.with_shape(leading), x.shape[:-1], "the positions of the tables")
    checks.at_least(call, pairs, 1, "the width of the tables")
    if not call.constraints.at_least(x.shape[-1], 2 * pairs):
        message = f"has tables that rotate {2 * pairs} features, and a tensor with {x.shape[-1]}"
        raise checks.shape_error(message, "make the tables for the width of one head, or for less")
    if call.constraints.simplify(x.shape[-1] - 2 * pairs) != 0:
        call.pass_on(partial=True)
    call.write_call(_ROTATE)
    call.follows_model = x.follows(call.checker.dtype)
    return x


@FAMILY.declare(Api.CUSTOM)
def rope_tables(
    call: CallSite, positions: Tensor, width: Int, theta: FixedFloat = 10000.0, scaling: Scaling | None = None
) -> Pieces:
    if width < 2 or width % 2:
        raise checks.invalid(f"has width {width}, which should be even and positive", "features turn in pairs")
    if not 1 < theta < 1e38:
        raise checks.invalid(f"has theta {theta}, which should be above 1, and small enough for float32")
    plain = code.call(_FREQUENCIES, [width, theta, code.name(DEVICE)])
    written = read_scaling(scaling or {}).tables(call.values["positions"].code, plain, width, theta)
    return _tables(call, positions, width // 2, written)


@FAMILY.declare(Api.CUSTOM, "rope_tables")
def rope_tables_of(call: CallSite, positions: Tensor, frequencies: Tensor) -> Pieces:
    checks.has_rank(checks.floating(frequencies), "frequencies", 1, 1)
    _warn_if_coarse(call, frequencies, "frequencies")
    written = tables_of(call.values["positions"].code, call.values["frequencies"].code)
    return _tables(call, positions, frequencies.shape[0], written)


def _tables(call: CallSite, positions: TensorType, pairs: Size, written: Expr) -> Pieces:
    checks.has_rank(positions, "positions", 1)
    checks.numeric(positions.dtype)
    _warn_if_coarse(call, positions, "positions")
    call.write("tables", tables=written)
    call.follows_model = False
    table = TensorType((*positions.shape, pairs), DType.FLOAT32)
    return Pieces((table, table), ("cos", "sin"))


def _warn_if_coarse(call: CallSite, tensor: TensorType, what: str) -> None:
    if tensor.dtype in (DType.BFLOAT16, DType.FLOAT16):
        message = f"has {what} in {tensor.dtype}, which gives wrong angles after a few hundred positions"
        call.checker.warnings.append(Problem(Code.SUSPICIOUS_PARAM, message, "make or store them in float32"))
