"""The initialisation schemes that a spec can name, with the arguments and distributions of torch.nn.init."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelkiln_service.catalog.initialisers import Constant, Initialiser, Normal, TruncatedNormal, Uniform

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
_GAINS |= {f"conv{kind}{axes}d": 1.0 for kind in ("", "_transpose") for axes in (1, 2, 3)}
CHOICES = {"mode": ("fan_in", "fan_out"), "nonlinearity": ("leaky_relu", *_GAINS)}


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
