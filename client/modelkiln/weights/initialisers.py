"""The distributions that a tensor can be seeded from. The plan digest hashes their reprs, which must not change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Constant:
    value: float


@dataclass(slots=True, unsafe_hash=True)
class Uniform:
    """It is never changed, but analysis makes one for most layers, and frozen classes are slow to make."""

    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Normal:
    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True, slots=True)
class TruncatedNormal:
    """As in torch, `low` and `high` are values, not multiples of `std`."""

    mean: float
    std: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Eye:
    """Ones on the diagonal of a matrix."""

    columns: int


@dataclass(frozen=True, slots=True)
class Values:
    """Every element, in row-major order."""

    values: tuple[float, ...]


Random: TypeAlias = Uniform | Normal | TruncatedNormal
Distribution: TypeAlias = Constant | Eye | Values | Random
