"""The tracer for code that builds or initialises a module.

A call that gives a tensor all new values becomes a step `init.NAME(numbers)`, which reads nothing. So a tensor's last
value leads back to its last initialiser, and to none before that.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from modelkiln import torch_compat
from modelkiln.capturing.aliases import Variable
from modelkiln.capturing.calls import TorchCall
from modelkiln.capturing.literals import is_readable
from modelkiln.capturing.recording import Recording
from modelkiln.capturing.shims import Shims
from modelkiln.capturing.steps import Obstacle, Step, Value, mapped, values_in
from modelkiln.capturing.tracer import Tracer

EMPTY, CONSTANT, LITERAL = "init.empty", "init.constant", "literal"

_Source = tuple[Any, ...]
"""A step's name, and then its numbers."""


def _kaiming_uniform(tensor: torch.Tensor, a: float, mode: str, nonlinearity: Any, **_: Any) -> _Source:
    fan = tensor.shape[mode.lower() == "fan_in"] * math.prod(tensor.shape[2:])
    bound = nn.init.calculate_gain(nonlinearity, a) * math.sqrt(3 / (fan or 1))
    return "init.uniform", -bound, bound


def _uniform(tensor: torch.Tensor, a: float = 0, b: float = 1, **others: Any) -> _Source:
    return "init.uniform", others.get("from", a), others.get("to", b)


_SOURCE_TABLE: Mapping[str, Callable[..., _Source | None]] = {
    "torch.empty torch.empty_like torch.empty_strided Tensor.new_empty": lambda *_, **__: (EMPTY,),
    "torch.zeros torch.zeros_like Tensor.new_zeros Tensor.zero torch.zero": lambda *_, **__: (CONSTANT, 0),
    "torch.ones torch.ones_like Tensor.new_ones": lambda *_, **__: (CONSTANT, 1),
    "torch.full torch.full_like": lambda _=None, fill_value=None, **__: (CONSTANT, fill_value),
    "Tensor.new_full": lambda _, size, fill_value, **__: (CONSTANT, fill_value),
    "Tensor.fill torch.fill": lambda _, value: None if isinstance(value, torch.Tensor) else (CONSTANT, value),
    "init.constant": lambda _, val: (CONSTANT, val),
    "torch.rand torch.rand_like": lambda *_, **__: ("init.uniform", 0, 1),
    "torch.randn torch.randn_like": lambda *_, **__: ("init.normal", 0, 1),
    "Tensor.uniform init.uniform": _uniform,
    "Tensor.normal init.normal": lambda _, mean=0, std=1, **__: ("init.normal", mean, std),
    "torch.normal": lambda mean, std=1, size=None, **_: None if size is None else ("init.normal", mean, std),
    "init.kaiming_uniform": _kaiming_uniform,
    "torch.eye": lambda n, m=None, **_: ("init.eye", n if m is None else m),
}
_SOURCES = {name: source for names, source in _SOURCE_TABLE.items() for name in names.split()}
_SEEN_BY_MODES = {name: getattr(nn.init, name) for name in ("uniform_", "normal_", "constant_", "kaiming_uniform_")}
"""Each gives a mode whatever has its name in torch.nn.init, where transformers puts wrappers while it initialises."""
_SKIPPED_ON_META = {
    "_no_grad_trunc_normal_": ("init.truncated_normal", "mean", "std", "a", "b"),
    "orthogonal_": ("init.orthogonal", "gain"),
}
"""Functions of torch.nn.init that a mode does not see, and whose own calls loop on data or factor a matrix."""
_READS_NO_ELEMENTS = frozenset(
    f"Tensor.{name}"
    for name in ("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "random", "new_tensor")
)
_LIKE_ANOTHER = {
    "Tensor.type_as": "to",
    "Tensor.reshape_as": "reshape",
    "Tensor.view_as": "reshape",
    "Tensor.expand_as": "expand",
}


class InitTracer(Tracer):
    def __init__(self) -> None:
        super().__init__(_InitRecording(nn.Module(), Shims()), self._first_value)
        self.originals: dict[int, torch.Tensor | None] = {}
        """By `id`, the tensors that stand for others: each with the one whose values it starts with, if any."""
        self.literals: dict[Step, torch.Tensor] = {}
        self._by_memory: dict[object, torch.Tensor] = {}
        self._handlers |= {"Tensor.is_meta": self._is_meta, "Tensor.requires_grad_": torch.Tensor.requires_grad_}
        self.gradient_hooks: list[Obstacle] = []
        """They change no first value, so they are obstacles only to capturing forward."""
        self._handlers["Tensor.register_hook"] = self._register_hook
        self._handlers["Tensor.requires_grad="] = torch.Tensor.requires_grad_
        self._handlers |= dict.fromkeys(("Tensor.set_", "torch.set_"), self._set)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        legacy = _LegacyConstructors()  # type: ignore[no-untyped-call]
        # `Module.to` swaps a fake parameter for its cast, behind the back of any mode.
        with patch.object(torch.utils, "swap_tensors", self._swap), torch_compat.plain_fake_tensors(), legacy, self:
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not args and "tensor" in (kwargs or {}):
            function = _SEEN_BY_MODES.get(function.__name__, function)
        with torch_compat.disable_current_modes():
            if _is_importing():  # What a module makes as it is imported outlives the capture.
                return function(*args, **kwargs or {})
            return super().__torch_function__(function, types, args, kwargs)

    def variable(self, tensor: torch.Tensor) -> Variable:
        """`nn.Parameter(real)` is a new object for the same memory, and must see what was done to the old one."""
        if id(tensor) not in self._variables and type(tensor) in (torch.Tensor, nn.Parameter):
            with torch_compat.DisableTorchFunction():
                is_dense = tensor.layout == torch.strided
                memory = is_dense and (tensor.untyped_storage(), tensor.storage_offset(), tensor.stride())
                first = self._by_memory.setdefault((memory or id(tensor), tensor.shape, tensor.dtype), tensor)
            if first is not tensor:
                self.stand_for(tensor, first)
        return super().variable(tensor)

    def stand_for(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        self._variables[id(tensor)] = tensor, self.variable(other)

    def _register_hook(self, tensor: torch.Tensor, hook: object) -> None:
        self.gradient_hooks.append(self.recording.obstacle("registers a hook on a gradient"))

    def _on_fakes(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, str]:
        """Where fake tensors cannot tell a shape, real ones can, unless it is left to chance."""
        result, obstacle = super()._on_fakes(function, args, kwargs)
        if not obstacle:
            return result, ""
        given = mapped([args, kwargs], self.value_of)
        if any(value.from_data for value in values_in(given)):
            self.recording.obstacles.append(self.recording.obstacle(obstacle))
            return result, obstacle
        args, kwargs = mapped(given, lambda each: self._computed(each) if isinstance(each, Value) else each)
        result = function(*args, **kwargs)
        return mapped(result, lambda each: self._fake_like(each) if isinstance(each, torch.Tensor) else each), ""

    def _computed(self, value: Value) -> torch.Tensor:
        return self.recording.computed(value).clone()

    def _set(self, tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """As registering a parametrization does."""
        self._set_data(tensor, source)
        return tensor

    def _swap(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        tensor.data = other

    def _first_value(self, tensor: torch.Tensor) -> Value:
        original = self.originals.get(id(tensor), tensor)
        if original is None or not is_readable(original):
            return self.recording.add(EMPTY, [], like=[tensor]).results[0]
        step = self.recording.add(LITERAL, [], like=[tensor], function=lambda: original.detach().cpu())
        self.literals[step] = original
        return step.results[0]

    def _is_meta(self, tensor: torch.Tensor) -> bool:
        """Records a function that skips meta tensors as one step, and has it skip this one."""
        frame: Any = sys._getframe(1)
        while frame.f_globals["__name__"].startswith((__package__, "torch.overrides", "torch.utils._device")):
            frame = frame.f_back
        if frame.f_globals is not vars(nn.init) or frame.f_code.co_name not in _SKIPPED_ON_META:
            return False
        name, *arguments = _SKIPPED_ON_META[frame.f_code.co_name]
        numbers = [frame.f_locals[each] for each in arguments]
        self._overwrite(tensor, self._source(name, numbers, self.variable(tensor).fake))
        return True

    def _record(self, call: TorchCall, results: list[torch.Tensor]) -> Step:
        if call.name in _SOURCES and (source := _SOURCES[call.name](*call.args, **call.kwargs)):
            return self._source(source[0], source[1:], results[0])
        if call.name in ("Tensor.copy", "Tensor.fill") and isinstance(call.args[-1], torch.Tensor) and call.args[1:]:
            value, (result,) = self.value_of(call.args[1]), results
            cast = Value(dtype=result.dtype, shape=value.shape)
            step = self.recording.add("Tensor.to", [value, result.dtype], like=[cast], function=torch.Tensor.to)
            if value.shape == result.shape:
                return step
            arguments = [step.results[0], list(result.shape)]
            return self.recording.add("Tensor.expand", arguments, like=results, function=torch.Tensor.expand)
        if call.name in _READS_NO_ELEMENTS and (call.target is not None or call.name == "Tensor.new_tensor"):
            blank = self._source(CONSTANT, [0], self.variable(call.args[0]).fake).results[0]
            call = call._replace(args=[blank, *call.args[1:]])
        return super()._record(call, results)

    def _source(self, name: str, given: Any, like: torch.Tensor) -> Step:
        numbers = [self._python.item(each) if isinstance(each, torch.Tensor) else each for each in given]
        shape, dtype = tuple(like.shape), like.dtype
        functions = {
            CONSTANT: lambda value: torch.full(shape, value, dtype=dtype, device="cpu"),
            "init.eye": lambda _: torch.eye(*shape, dtype=dtype, device="cpu"),
        }
        return self.recording.add(name, list(map(self.value_of, numbers)), like=[like], function=functions.get(name))


def _is_importing() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") not in (
        "importlib._bootstrap",
        f"{__package__}.initialisers",
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "importlib._bootstrap"


class _InitRecording(Recording):
    def add(self, name: str, args: Sequence[Any], *others: Any, **keywords: Any) -> Step:
        """A step that takes only a shape or a dtype from its second tensor is spelled so that it does not read it."""
        step = super().add(name, args, *others, **keywords)
        if name in _LIKE_ANOTHER and len(args) == 2:
            (result,), method = step.results, _LIKE_ANOTHER[name]
            step.name, step.function = f"Tensor.{method}", getattr(torch.Tensor, method)
            step.args[1], result.from_data = result.dtype if method == "to" else list(result.shape), args[0].from_data
        return step


class _LegacyConstructors(torch_compat.TorchDispatchMode):
    """`torch.Tensor(3, 4)` reaches no function mode. On meta it takes no memory, and is not mistaken for values."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_meta = {"device": torch.device("meta")} if function is torch.ops.aten.empty.memory_format else {}
        return function(*args, **(kwargs or {}) | on_meta)
