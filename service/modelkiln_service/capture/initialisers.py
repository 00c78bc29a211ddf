"""From the `init` of a tensor in a trace to an initialiser: a named one if it can be, or a formula, or its values."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from pydantic import ValidationError

from modelkiln.syntax import INIT_WAYS_OUT
from modelkiln_service.analysis.resolve.initialisers import read_scheme
from modelkiln_service.capture.distributions import Distributions, Known
from modelkiln_service.capture.init_steps import Init, UnwritableStep, formula, parsed
from modelkiln_service.capture.named_distributions import Orthogonal, Unset
from modelkiln_service.catalog.initialisers import Constant, Eye, Normal, TruncatedNormal, Uniform
from modelkiln_service.catalog.schemes import KINDS
from modelkiln_service.diagnostics import Code, Origin, Problem
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import TensorType
from modelkiln_service.spec.fields import Fields
from modelkiln_service.spec.findings import at_line
from modelkiln_service.spec.model import Value

_NAMES: Mapping[type, str] = {
    Normal: "normal",
    Uniform: "uniform",
    TruncatedNormal: "truncated_normal",
    Orthogonal: "orthogonal",
}
_DIGITS = 12
"""More than a draw has, and few enough to lose the rounding errors of a scaled `std`."""
_FAR_DEVIATIONS = 40
_LARGEST = 1e38
_VALUES_PER_STEP = 150


def initialiser(init: Value, tensor: TensorType, key: str, origin: Origin, fields: Fields) -> Value:
    """A tensor's initialiser. None if it is not known, or no spec can express it, which is then reported."""
    if init is None or 0 in tensor.shape:
        return None
    try:
        return _initialiser(json.dumps(init), tensor, fields.limits)
    except ValidationError as error:
        detail = error.errors()[0]
        fields.add(
            origin.at(*detail["loc"][:3]), Code.INVALID_VALUE, f"the init of {key} is not valid: {detail['msg']}"
        )
    except UnwritableStep as error:
        if fields.is_first("init", error.place):
            place = at_line(*error.place) if error.place[0] else origin
            fields.add(place, Code.NOT_CAPTURABLE, f"the initialiser of {key} {error.reason}", hint=INIT_WAYS_OUT)
    return None


def written(named: object) -> Value:
    """A distribution as a spec has it, or None if it has no name there."""
    match named:
        case Constant(0 | 1 as value):
            return "ones" if value else "zeros"
        case Constant(value):
            return value if abs(value) < _LARGEST and float(value) == value else None
        case Eye():
            return "eye"
        case TruncatedNormal(mean, std, low, high) if math.isinf(low) and math.isinf(high):
            return written(Normal(mean, std))
        case TruncatedNormal(mean, std, low, high) if math.isinf(low) or math.isinf(high):
            far = _FAR_DEVIATIONS * std
            return written(TruncatedNormal(mean, std, max(low, min(mean, high) - far), min(high, max(mean, low) + far)))
        case Normal() | Uniform() | TruncatedNormal() | Orthogonal():
            name = _NAMES[type(named)]
            defaults = KINDS[name].defaults
            numbers = dict(zip(defaults, (float(f"{each:.{_DIGITS}g}") for each in astuple(named)), strict=True))
            changed = {key: each for key, each in numbers.items() if each != defaults[key]}
            return {"name": name, **changed} if changed else name
    return None


def as_mapping(value: Value) -> dict[str, Value]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"name": value}
    return {"name": "values", "values": value} if isinstance(value, list) else {"name": "constant", "value": value}


@lru_cache(maxsize=64)
def _initialiser(text: str, tensor: TensorType, limits: Limits) -> Value:
    """Memoised, since each copy of a layer has the same."""
    init = Init.model_validate(json.loads(text))
    try:
        if init.steps or init.values is None:
            return _from_steps(init, tensor, limits)
    except UnwritableStep:
        if init.values is None:
            raise
    return _from_values(init.values or [], tensor, limits)


def _from_steps(init: Init, tensor: TensorType, limits: Limits) -> Value:
    steps, types = parsed(init.steps, limits)
    if init.value not in types:
        raise UnwritableStep(None, "has no result")
    distributions = Distributions(types)
    for position, step in enumerate(steps):
        distributions.follow(position, step.results, step.expr)
    known = distributions.known.get(init.value)
    if known and any(isinstance(named, Unset) for _, named in known.bands):
        raise UnwritableStep(steps[-1], "leaves some of its elements unset")
    if known and types[init.value].shape == tensor.shape and (value := _from_bands(known, tensor)) is not None:
        try:
            if not read_scheme(value, limits).misfit(tensor.shape):  # type: ignore[arg-type]
                return value
        except Problem as problem:
            raise UnwritableStep(steps[-1], problem.message) from None
    return formula(steps, types, init.value, tensor, limits)


def _from_bands(known: Known, tensor: TensorType) -> Value:
    """One distribution, perhaps with one row of zeros."""
    if known.only:
        return written(known.only)
    stops = [*(start for start, _ in known.bands[1:]), tensor.shape[known.axis]]
    rows = [
        start
        for (start, named), stop in zip(known.bands, stops, strict=True)
        if (named, stop) == (Constant(0), start + 1)
    ]
    others = {named for start, named in known.bands if [start] != rows}
    value = written(others.pop()) if len(others) == 1 and known.axis == 0 else None
    return None if value is None else {**as_mapping(value), "zero_row": rows[0]}


def _from_values(values: list[Any], tensor: TensorType, limits: Limits) -> Value:
    if len(values) != tensor.numel or len(values) > limits.max_value_items:
        raise UnwritableStep(
            None, f"has {len(values):,} values, for {tensor}; max_value_items is {limits.max_value_items:,}"
        )
    if all(not isinstance(each, str) and abs(each) < _LARGEST and float(each) == each for each in values):
        return values
    # Only a formula has infinities and the largest numbers.
    parts = [values[start : start + _VALUES_PER_STEP] for start in range(0, len(values), _VALUES_PER_STEP)]
    if len(parts) > limits.max_nesting:
        raise UnwritableStep(
            None, f"has {len(values):,} values with no pattern, and infinite or very large ones among them"
        )
    named = {
        f"part{at}": f"tensor([{', '.join(map(str, part))}], dtype={tensor.dtype})" for at, part in enumerate(parts)
    }
    return {"name": "formula", "let": named, "expr": f"reshape(cat([{', '.join(named)}]), shape)"}
