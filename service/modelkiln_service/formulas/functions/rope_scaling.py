"""The ways of scaling rotary frequencies to a longer context, with the field names of transformers' `rope_scaling`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import suggest
from modelkiln_service.formulas.evaluator import is_plain_data
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.kinds import ArgumentKind

Scaling = Annotated[
    dict[str, Any], ArgumentKind("a dict of fixed values", lambda v: type(v) is dict and is_plain_data(v))
]

_Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]
_Weight = Annotated[float, Field(ge=0, lt=1e30)]
_Context = Annotated[int, Field(gt=1, lt=2**62)]
_TYPE_KEYS = ("rope_type", "type")
_ARGUMENTS = {"rope_theta": "pass it as theta", "partial_rotary_factor": "multiply width by it"}

_TABLES = code.helper(
    "_rope_tables",
    """
    def _rope_tables(
        positions: torch.Tensor, frequencies: torch.Tensor, scale: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        angles = positions.float()[..., None] * frequencies.float()
        return angles.cos() * scale, angles.sin() * scale
    """,
)

_LLAMA3 = code.helper(
    "_llama3_frequencies",
    '''
    def _llama3_frequencies(plain: torch.Tensor, factor: float, low: float, high: float, context: int) -> torch.Tensor:
        """Slows the pairs that turn under `low` times in the context, keeps those over `high`, and blends the rest."""
        turns = context / (2 * math.pi / plain)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return (1 - kept) * plain / factor + kept * plain
    ''',
)

_YARN = code.helper(
    "_yarn_frequencies",
    '''
    def _yarn_frequencies(plain: torch.Tensor, factor: float, first: float, last: float) -> torch.Tensor:
        """Keeps the pairs up to the index `first`, slows those from `last` on, and blends the rest."""
        index = torch.arange(plain.size(0), dtype=plain.dtype, device=plain.device)
        slowed = ((index - first) / (last - first)).clamp(0, 1)
        return plain / factor * slowed + plain * (1 - slowed)
    ''',
)

_DYNAMIC = code.helper(
    "_dynamic_frequencies",
    '''
    def _dynamic_frequencies(positions: torch.Tensor, plain: torch.Tensor, factor: float, context: int) -> torch.Tensor:
        """NTK scaling: past the context, the last pair slows with the call's length, and earlier pairs slow less."""
        length = F.pad(positions.flatten().float() + 1, [0, 1], value=float(context)).max()
        excess = length / context - 1
        index = torch.arange(plain.size(0), dtype=plain.dtype, device=plain.device)
        return plain / (1 + factor * excess) ** (index / max(plain.size(0) - 1, 1))
    ''',
)

_LONGROPE = code.helper(
    "_longrope_tables",
    '''
    def _longrope_tables(
        positions: torch.Tensor, plain: torch.Tensor, short: list[float], long: list[float], context: int, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pair has its own factor: the long one if any position of the call is past the context."""
        factors = torch.tensor([short, long], dtype=torch.float32, device=plain.device)
        frequencies = plain / torch.where((positions >= context).any(), factors[1], factors[0])
        return _rope_tables(positions, frequencies, scale)
    ''',
    _TABLES,
)


def tables_of(positions: Expr, frequencies: Expr, scale: float = 1.0) -> Expr:
    return code.call(_TABLES, [positions, frequencies], {} if scale == 1 else {"scale": scale})


class Unscaled(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)

    # A config may give these with any type, so the types that do not read them take them too.
    max_position_embeddings: int | None = None
    original_max_position_embeddings: int | None = None

    def tables(self, positions: Expr, plain: Expr, width: int, theta: float) -> Expr:
        """The code of the cosines and sines, from that of the positions and of the unscaled frequencies."""
        return tables_of(positions, plain)


class Linear(Unscaled):
    factor: _Positive

    def tables(self, positions: Expr, plain: Expr, width: int, theta: float) -> Expr:
        return tables_of(positions, code.expr("plain / factor", plain=plain, factor=self.factor))


class Proportional(Unscaled):
    factor: _Positive = 1.0
    partial_rotary_factor: Annotated[float, Field(ge=0, le=1)] = 1.0

    def tables(self, positions: Expr, plain: Expr, width: int, theta: float) -> Expr:
        turning = int(self.partial_rotary_factor * width // 2)
        template = "F.pad(plain[:turning], [0, still]) / factor"
        frequencies = code.expr(template, plain=plain, turning=turning, still=width // 2 - turning, factor=self.factor)
        return tables_of(positions, frequencies)


class Dynamic(Unscaled):
    factor: _Positive
    max_position_embeddings: _Context

    def tables(self, positions: Expr, plain: Expr, width: int, theta: float) -> Expr:
        return tables_of(positions, code.call(_DYNAMIC, [positions, plain, self.factor, self.max_position_embeddings]))


class Llama3(Unscaled):
    factor: _Positive
    low_freq_factor: _Positive
    high_freq_factor: _Positive
    original_max_position_embeddings: _Context

    def tables(self, positions: Expr, plain: Expr, width: int, theta: float) -> Expr:
        low, high = self.low_freq_factor, self.high_freq_factor
        if high < low:
            raise checks.invalid(f"has a scaling whose high_freq_factor, {high}, is below low_freq_factor, {low}")
        numbers = self.factor, low, high, self.original_max_position_embeddings
        return tables_of(positions, code.call(_LLAMA3, [plain, *numbers]))


class Yarn(Unscaled):
    factor: _Positive
    original_max_position_embeddings: _Context
    attention_factor: _Positive | None = None
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    mscale: _Weight = 0.0
    mscale_all_dim: _Weight = 0.0
    truncate: bool = True

    def tables(self, positions: Expr, plain: Expr, width: int, theta: float) -> Expr:
        # The indices of the pairs that turn so many times within the original context.
        first, last = (
            width / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = float(max(first, 0)), float(min(last, width - 1))
        frequencies = code.call(_YARN, [plain, self.factor, first, last + 0.001 * (first == last)])
        return tables_of(positions, frequencies, self.attention_factor or self._scale())

    def _scale(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


class LongRope(Unscaled):
    short_factor: list[_Positive]
    long_factor: list[_Positive]
    original_max_position_embeddings: _Context
    factor: _Positive | None = None
    attention_factor: _Positive | None = None

    def tables(self, positions: Expr, plain: Expr, width: int, theta: float) -> Expr:
        for name, factors in (("short_factor", self.short_factor), ("long_factor", self.long_factor)):
            if len(factors) != width // 2:
                message = f"has a scaling whose {name} has {len(factors)} numbers, for {width // 2} pairs of features"
                raise checks.invalid(message)
        if not (self.factor or self.attention_factor):
            hint = "give one, or max_position_embeddings, from which factor follows"
            raise checks.invalid("has a longrope scaling with neither factor nor attention_factor", hint)
        context = self.original_max_position_embeddings
        scale = self.attention_factor or math.sqrt(1 + math.log(max(self.factor or 1, 1), context))
        return code.call(_LONGROPE, [positions, plain, self.short_factor, self.long_factor, context, scale])


_TYPES: Mapping[str, type[Unscaled]] = {
    "default": Unscaled,
    "linear": Linear,
    "proportional": Proportional,
    "dynamic": Dynamic,
    "llama3": Llama3,
    "yarn": Yarn,
    "longrope": LongRope,
}


def read_scaling(written: Mapping[str, Any]) -> Unscaled:
    """As in a config.json, a field that is None has its default."""
    fields = {name: value for name, value in written.items() if value is not None}
    names = {str(fields.pop(key)) for key in _TYPE_KEYS if key in fields}
    if len(names) != 1 and (names or fields):
        raise checks.invalid("has a scaling without exactly one rope_type", f"give one of {', '.join(_TYPES)}")
    name = next(iter(names), "default")
    checks.one_of(name, "rope_type", _TYPES)
    kind = _TYPES[name]
    if unknown := next((field for field in fields if field not in kind.model_fields), None):
        message = f"has a {name} scaling with the unknown field {unknown!r:.60}"
        raise checks.invalid(message, _ARGUMENTS.get(unknown) or suggest(unknown, kind.model_fields))
    context = fields.get("max_position_embeddings")
    if isinstance(context, int):
        original = fields.setdefault("original_max_position_embeddings", context)
        if kind in (Yarn, LongRope) and isinstance(original, int) and original > 0:
            fields.setdefault("factor", context / original)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = "is missing" if detail["type"] == "missing" else detail["msg"].removeprefix("Input ")
        raise checks.invalid(f"has a {name} scaling whose {detail['loc'][0]} {reason}") from None
