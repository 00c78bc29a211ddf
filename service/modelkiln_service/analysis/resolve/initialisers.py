"""The initialisers that a spec can name. Each has the arguments, and the distribution, of its twin in torch.nn.init."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelkiln_service.analysis.resolve.params import read_choice
from modelkiln_service.catalog.initialisers import Constant, Initialiser, Normal, TruncatedNormal, Uniform
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.spec.model import Value

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
_GAINS |= {f"conv{kind}{axes}d": 1.0 for kind in ("", "_transpose") for axes in (1, 2, 3)}
_CHOICES = {"mode": ("fan_in", "fan_out"), "nonlinearity": ("leaky_relu", *_GAINS)}


def _xavier(fans: Mapping[str, int], gain: float) -> float:
    return gain * math.sqrt(2 / (fans["fan_in"] + fans["fan_out"]))


def _kaiming(fans: Mapping[str, int], a: float, mode: str, nonlinearity: str) -> float:
    return _GAINS.get(nonlinearity, math.sqrt(2 / (1 + a * a))) / math.sqrt(fans[mode])


def _uniform_with(std: float) -> Uniform:
    return Uniform(-math.sqrt(3) * std, math.sqrt(3) * std)


class _Kind(NamedTuple):
    torch_name: str
    defaults: Mapping[str, Any]
    distribution: Callable[..., Initialiser]
    needs_fans: bool = False


_KAIMING = {"a": 0.0, "mode": "fan_in", "nonlinearity": "leaky_relu"}
KINDS: Mapping[str, _Kind] = {
    "zeros": _Kind("zeros_", {}, lambda: Constant(0.0)),
    "ones": _Kind("ones_", {}, lambda: Constant(1.0)),
    "constant": _Kind("constant_", {"val": None}, lambda val: Constant(val)),
    "normal": _Kind("normal_", {"mean": 0.0, "std": 1.0}, Normal),
    "uniform": _Kind("uniform_", {"a": 0.0, "b": 1.0}, lambda a, b: Uniform(a, b)),
    "truncated_normal": _Kind(
        "trunc_normal_",
        {"mean": 0.0, "std": 1.0, "a": -2.0, "b": 2.0},
        lambda mean, std, a, b: TruncatedNormal(mean, std, a, b),
    ),
    "xavier_uniform": _Kind("xavier_uniform_", {"gain": 1.0}, lambda **a: _uniform_with(_xavier(**a)), True),
    "xavier_normal": _Kind("xavier_normal_", {"gain": 1.0}, lambda **a: Normal(0.0, _xavier(**a)), True),
    "kaiming_uniform": _Kind("kaiming_uniform_", _KAIMING, lambda **a: _uniform_with(_kaiming(**a)), True),
    "kaiming_normal": _Kind("kaiming_normal_", _KAIMING, lambda **a: Normal(0.0, _kaiming(**a)), True),
}
_OTHER_NAMES = {"trunc_normal": "truncated_normal", "value": "val", "low": "a", "high": "b"}


@dataclass(frozen=True, slots=True)
class Scheme:
    name: str
    arguments: Mapping[str, Any]
    """Those that are not at their defaults."""

    @property
    def torch_name(self) -> str:
        return KINDS[self.name].torch_name

    def suits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) >= 2 or not KINDS[self.name].needs_fans

    def initialiser(self, shape: tuple[int, ...]) -> Initialiser:
        kind = KINDS[self.name]
        arguments = {**kind.defaults, **self.arguments}
        if kind.needs_fans:
            field = math.prod(shape[2:])
            arguments["fans"] = {"fan_in": shape[1] * field, "fan_out": shape[0] * field}
        return kind.distribution(**arguments)


def read_scheme(value: Value) -> Scheme:
    if type(value) in (int, float):
        value = {"name": "constant", "val": value}
    try:
        written, given = read_choice(value, "init")
    except Problem:
        raise _invalid(
            f"{value!r:.80}, which is not an initialiser", "write a name, or {name: normal, std: 0.02}"
        ) from None
    name = _OTHER_NAMES.get(written.removesuffix("_"), written.removesuffix("_"))
    if name not in KINDS:
        raise _invalid(f"the unknown initialiser {written:.80}", suggest(written, KINDS))
    defaults = KINDS[name].defaults
    arguments = dict(defaults)
    for written_key, item in given.items():
        key = _OTHER_NAMES.get(written_key, written_key)
        if key not in defaults:
            raise _invalid(f"{name} with {written_key}, which it does not take", suggest(key, defaults))
        if key in _CHOICES and item not in _CHOICES[key]:
            raise _invalid(f"{name} with the unknown {key} {item!r:.80}", suggest(str(item), _CHOICES[key]))
        if key not in _CHOICES and not (type(item) in (int, float) and abs(item) < 1e38):
            raise _invalid(f"{name} with {key} {item!r:.80}, which is not a finite number")
        arguments[key] = item if key in _CHOICES else float(item)
    if None in arguments.values():
        raise _invalid(f"{name} without its value", "write {name: constant, value: 0.5}")
    if arguments.get("std", 1) <= 0 or arguments.get("gain", 1) <= 0:
        raise _invalid(f"{name} with a spread that is not positive")
    if "b" in arguments and arguments["a"] >= arguments["b"]:
        raise _invalid(f"{name} whose lower end, a, is not below its upper end, b")
    return Scheme(name, {key: item for key, item in arguments.items() if item != defaults[key]})


def _invalid(what: str, hint: str = "") -> Problem:
    return Problem(Code.INVALID_INIT, f"asks for {what}", hint)
