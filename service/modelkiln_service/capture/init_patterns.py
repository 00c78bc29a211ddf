"""The shortest way to write a model's initialisers: none for a layer's default, and a pattern for a common one."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import NamedTuple

from modelkiln_service.analysis.resolve.initialisers import read_scheme
from modelkiln_service.capture.held_tensors import HeldTensors
from modelkiln_service.capture.initialisers import as_mapping, initialiser, written
from modelkiln_service.capture.state import InitOf
from modelkiln_service.capture.trace import TensorRecord, Trace
from modelkiln_service.catalog.component import Component
from modelkiln_service.catalog.initialisers import ZEROS, Constructed, Initialiser, Normal, Uniform, Weight
from modelkiln_service.diagnostics import Origin
from modelkiln_service.limits import Limits
from modelkiln_service.plan.model import join
from modelkiln_service.spec.fields import Fields
from modelkiln_service.spec.model import Value

_BY_FANS: list[Value] = [
    {"name": f"{family}_{draw}", **arguments}
    for draw in ("normal", "uniform")
    for family, arguments in (
        ("kaiming", {}),
        ("kaiming", {"mode": "fan_out"}),
        ("kaiming", {"nonlinearity": "linear"}),
        ("kaiming", {"mode": "fan_out", "nonlinearity": "linear"}),
        ("xavier", {}),
    )
]
_LIMITS = Limits()
_BY_FANS_SCHEMES = [(each if len(each) > 1 else each["name"], read_scheme(each, _LIMITS)) for each in _BY_FANS]


class _Held(NamedTuple):
    """One key of a tensor."""

    key: str
    value: Value
    """What `initialiser` gave for the tensor."""
    is_alias: bool
    weight: Weight | None = None
    """The layer's, or None for a Parameter or Buffer node."""
    layer: str = ""


class FirstValues:
    """The initialisers of a trace's tensors. One that cannot be said is reported when it is first asked for."""

    def __init__(self, trace: Trace, held: HeldTensors, origin: Origin, fields: Fields) -> None:
        self._held, self._fields = held, fields
        self._origins = {id(each): origin.at("tensors", index, "init") for index, each in enumerate(trace.tensors)}
        self._values: dict[int, Value] = {}

    def hoisted(self, layers: Mapping[str, Component]) -> tuple[dict[str, Value], InitOf]:
        """The model's `init`, and what is left for its nodes. `layers` are the catalog's among them, by path."""
        weights = {
            join(path, weight.name): (weight, type(layer).type_name())
            for path, layer in layers.items()
            for weight in layer.weights()
        }
        patterns, on_nodes = _hoist(
            [
                _Held(key, self._of(key, record), key != record.keys[0], *weights.get(key, ()))
                for key, record in self._held.saved.items()
            ]
        )

        def init_of(key: str, record: TensorRecord) -> Value:
            value = on_nodes.get(key) if record.persistent else self._of(key, record)
            return None if value == "zeros" and not record.persistent else value

        return patterns, init_of

    def _of(self, key: str, record: TensorRecord) -> Value:
        if id(record) not in self._values:
            tensor, origin = self._held.type_of(record, key), self._origins[id(record)]
            self._values[id(record)] = initialiser(record.init, tensor, key or "a constant", origin, self._fields)
        return self._values[id(record)]


def _hoist(held: Sequence[_Held]) -> tuple[dict[str, Value], dict[str, Value]]:
    """The model's `init`, and by key the initialisers that must be written on nodes."""
    patterns: dict[str, Value] = {}
    on_nodes: dict[str, Value] = {}
    groups: defaultdict[str, list[_Held]] = defaultdict(list)
    for each in map(_with_padding_reconciled, held):
        if each.weight and each.weight.trainable and not isinstance(each.weight.initialiser, Constructed):
            groups[f"@{each.layer}.{each.weight.name}"].append(each)
        elif not (each.is_alias or _is_default(each)):
            on_nodes[each.key] = each.value
    for pattern, group in groups.items():
        spellings = {each.key: {repr(value): value for value in _spellings(each)} for each in group}
        owners = [each for each in group if not each.is_alias]
        spelled_out = [each.key for each in owners if not _is_default(each)]
        uses = Counter(text for key in spelled_out for text in spellings[key])
        if common := max(uses, key=uses.__getitem__, default=""):
            value = next(texts[common] for texts in spellings.values() if common in texts)
            others = [each for each in group if common not in spellings[each.key]]
            # A pattern that reaches a tied tensor by its other name must agree with the owner.
            if len(others) + 1 < len(spelled_out) and _suits_any_shape(value) and not any(e.is_alias for e in others):
                patterns[pattern], spelled_out = value, [each.key for each in others]
        on_nodes |= {key: spellings[key][max(spellings[key], key=uses.__getitem__)] for key in spelled_out}
    return patterns, on_nodes


def _with_padding_reconciled(held: _Held) -> _Held:
    """An Embedding zeroes its padding row after any initialiser, which the module may not have done."""
    padding = held.weight.zero_row if held.weight else None
    if held.value in (None, "zeros") or (padding is None and not held.is_alias):
        return held
    value = dict(as_mapping(held.value))
    row = value.pop("zero_row", None)
    if row != padding and not held.is_alias:
        value["zero_row"] = False if row is None else row
    return held._replace(value=value if len(value) > 1 else value["name"]) if value != as_mapping(held.value) else held


def _suits_any_shape(value: Value) -> bool:
    mapping = as_mapping(value)
    return mapping["name"] not in ("formula", "values") and "zero_row" not in mapping


def _distribution(value: Value, shape: tuple[int, ...]) -> Initialiser | None:
    return read_scheme(value, _LIMITS).initialiser(shape) if _suits_any_shape(value) else None


def _are_alike(first: Initialiser | None, second: Initialiser) -> bool:
    if first is None or type(first) is not type(second) or not isinstance(first, Normal | Uniform):
        return first == second
    return all(map(math.isclose, astuple(first), astuple(second)))


def _is_default(held: _Held) -> bool:
    if held.value is None or held.weight is None:
        return held.value in (None, written(ZEROS))
    return _are_alike(_distribution(held.value, held.weight.shape), held.weight.initialiser)


def _spellings(held: _Held) -> Iterator[Value]:
    """Best first. A number that a person would write beats a name that happens to give it."""
    assert held.weight
    value, shape = written(held.weight.initialiser) if held.value is None else held.value, held.weight.shape
    distribution = _distribution(value, shape)
    if isinstance(distribution, Normal | Uniform) and len(shape) > 1 and 0 not in shape:
        if all(round(number, 3) == number for number in astuple(distribution)):
            yield value
        yield from (name for name, scheme in _BY_FANS_SCHEMES if _are_alike(distribution, scheme.initialiser(shape)))
    yield value
