"""Stand-ins for the builtins that would fix a size: `len(x)` and `int(n)` must give a plain integer, and `min` decides.

A stand-in goes into the globals of a file only once that file has assumed something through the real one.
"""

import builtins
import math
import sys
from collections.abc import Callable
from types import CodeType, GenericAlias, SimpleNamespace
from typing import Any, Self

import torch

from modelkiln.capturing.numbers import TracedNumber, is_number, plain
from modelkiln.torch_compat import FakeTensor


def _traced(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def shim(*arguments: Any, **keywords: Any) -> Any:
        is_listed = name in ("min", "max") and len(arguments) == 1 and isinstance(arguments[0], list | tuple)
        operands = list(arguments[0] if is_listed else arguments)
        if name in ("int", "float") and len(operands) == 1 and isinstance(operands[0], torch.Tensor):
            operands = [operands[0].item()]
        traced = next((each for each in operands if isinstance(each, TracedNumber)), None)
        if traced is None or keywords or not all(map(is_number, operands)):
            return function(*arguments, **keywords)
        if is_listed and len(operands) == 1:
            return traced
        return traced.recorder.number(name, operands, function(*map(plain, operands)))

    return shim


def _type_shim(kind: type, convert: Callable[..., Any]) -> type:
    """It still serves `isinstance`, and equals the real type."""

    class Shim(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return convert(*arguments, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kind)

        def __getitem__(cls, parameters: Any) -> Any:
            return GenericAlias(kind, parameters)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

    return Shim(kind.__name__, (kind,), {})


def _type(*arguments: Any, **keywords: Any) -> Any:
    """What it is in a real run, as the caller's file now names it."""
    kind = type(*arguments, **keywords)
    kind = torch.Tensor if kind is FakeTensor else arguments[0].__class__ if issubclass(kind, TracedNumber) else kind
    return sys._getframe(2).f_globals.get(kind.__name__, kind) if kind is int or kind is float else kind


def _len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.dim() else len(sized)


_SQRT = _traced("sqrt", math.sqrt)
# Each name, the builtin whose assumption calls for it, what the name must be now, and its stand-in.
_SHIMS: list[tuple[str, str, object, object]] = [
    ("int", "int", int, _type_shim(int, _traced("int", int))),
    ("float", "float", float, _type_shim(float, _traced("float", float))),
    ("type", "type", type, _type_shim(type, _type)),
    ("len", "len", len, _len),
    ("min", "", min, _traced("min", min)),
    ("max", "", max, _traced("max", max)),
    ("sqrt", "float", math.sqrt, _SQRT),
    ("math", "float", math, SimpleNamespace(**{**vars(math), "sqrt": _SQRT})),
]


class Shims:
    """The stand-ins that are in place. They are taken out on exit."""

    def __init__(self) -> None:
        self.installed: list[tuple[dict[str, Any], str, object]] = []

    def install_type(self, code: CodeType, names: dict[str, Any]) -> None:
        """Nothing tells of a call of `type`, so this goes by the names in the code, as in `type(x) is Tensor`."""
        if "type" in code.co_names and not {"Tensor", "int", "float"}.isdisjoint(code.co_names):
            self.install(code, names, "type")

    def install(self, code: CodeType, names: dict[str, Any], builtin: str) -> None:
        for name, cause, real, shim in _SHIMS:
            if cause == builtin and name in code.co_names and names.get(name, vars(builtins).get(name)) is real:
                self.installed.append((names, name, names.get(name)))
                names[name] = shim

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for names, name, before in self.installed:
            if before is None:
                del names[name]
            else:
                names[name] = before
