"""What a trace gives where Python reads a tensor's values. Those that follow from sizes and constants are known."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from modelkiln.capturing.calls import name_of
from modelkiln.capturing.numbers import is_number
from modelkiln.capturing.recording import Recording
from modelkiln.capturing.size_tensors import flattened, size_elements
from modelkiln.capturing.steps import Step, Value, mapped

_FACTORY = re.compile(r"torch\.(zeros|ones|empty|full|arange|linspace|eye|rand|randn)")
_TAKES_SIZES = re.compile(r"\w+\.(view|reshape|expand|repeat|split|narrow|unflatten|roll|topk|pad|interpolate|new_.*)")
_SHAPED_BY_VALUES = re.compile(r"\w+\.(nonzero|argwhere|unique|unique_consecutive|bincount)")
_MOST_REAL_ELEMENTS = 1 << 26
_MOST_LISTED = 4096

Call = tuple[Any, list[Any], dict[str, Any]]


class PythonValues:
    def __init__(self, recording: Recording, value_of: Callable[[Any], Any]) -> None:
        self.recording, self.value_of = recording, value_of
        self.handlers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("Tensor.__bool__", "Tensor.is_nonzero"), self._bool),
            **dict.fromkeys(("Tensor.__int__", "Tensor.__index__"), lambda tensor: int(self.item(tensor))),
            **dict.fromkeys(("Tensor.numpy", "Tensor.__array__"), self._numpy),
            "Tensor.__float__": lambda tensor: float(self.item(tensor)),
            "Tensor.item": self.item,
            "Tensor.tolist": self._tolist,
            "Tensor.data_ptr": lambda tensor: self._real(tensor, "passes a tensor to its own kernel").data_ptr(),
        }

    def item(self, tensor: torch.Tensor) -> Any:
        value = self.value_of(tensor)
        if not value.from_data:
            (number,) = flattened(size_elements(value, self.recording))
            return number
        number = self.recording.number("item", [value], 1.0 if value.dtype.is_floating_point else 1)
        assert number.value.step
        number.value.step.obstacle = self.recording.obstacle("takes a Python number from a tensor's values")
        return number

    def checked(self, condition: torch.Tensor) -> bool:
        """What `torch._check_tensor_all` asks. A check of sizes becomes an assumption."""
        if not (value := self.value_of(condition)).from_data:
            return all(flattened(size_elements(value, self.recording)))
        self.recording.caveats.append(self.recording.obstacle("checks a tensor's values, and the spec does not"))
        return True

    def as_size(self, argument: Any) -> Any:
        """A tensor that is given where a number is expected."""
        value = self._known(argument)
        is_size = value and not value.shape and value.dtype in (torch.int64, torch.int32)
        return self.item(argument) if is_size else argument

    def with_known_values(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Call:
        """The same call, with Python's numbers for the tensors whose values decide the shape of its result."""
        name = name_of(function)
        if name == "Tensor.__getitem__":
            index = mapped(args[1], self.as_size)
            parts = [each for part in (index if type(index) is tuple else [index]) for each in self._positions(part)]
            return function, [args[0], tuple(parts) if type(index) is tuple or parts[0] is not index else index], {}
        if _FACTORY.fullmatch(name) or _TAKES_SIZES.fullmatch(name):
            first = int(not _FACTORY.fullmatch(name))
            return function, [*args[:first], *mapped(args[first:], self.as_size)], mapped(kwargs, self.as_size)
        if name == "torch.div" and len(args) == 2 and all(isinstance(each, int) for each in args):
            mode = kwargs.get("rounding_mode")
            if mode == "floor" or (mode == "trunc" and args[0] >= 0 and args[1] > 0):
                return torch.tensor, [args[0] // args[1]], {}
        if _SHAPED_BY_VALUES.fullmatch(name) and len(args) == 1 and (value := self._known(args[0])):
            is_plain = all(each is None or is_number(each) for each in kwargs.values())
            result = function(self.recording.computed(value), **kwargs) if is_plain else None
            if isinstance(result, torch.Tensor) and 0 < result.numel() <= _MOST_LISTED:
                return torch.tensor, [result.tolist()], {"dtype": result.dtype}
        return function, args, kwargs

    def _positions(self, index: Any) -> list[Any]:
        """For a mask that is constant, the positions that it picks along each of its axes."""
        value = self._known(index)
        if value and value.dtype is torch.bool and value.shape:
            positions = self.recording.computed(value).nonzero()
            if 0 < positions.numel() <= _MOST_LISTED:
                return list(positions.T.tolist())
        return [index]

    def _known(self, argument: Any) -> Value | None:
        value = self.value_of(argument) if isinstance(argument, torch.Tensor) else None
        return None if value is None or value.from_data else value

    def _bool(self, tensor: torch.Tensor) -> bool:
        value = self.value_of(tensor)
        if not value.from_data:
            return bool(self.item(tensor))
        if (certain := _certain_draw(value)) is not None:
            return certain
        if (usual := _where_finite(value)) is not None:
            message = "looks for infinities or NaN in its activations, and the spec does what it does if there are none"
            self.recording.caveats.append(self.recording.obstacle(message))
            return usual
        return self.recording.branch(value)

    def _tolist(self, tensor: torch.Tensor) -> Any:
        if value := self._known(tensor):
            return size_elements(value, self.recording)
        return self._real(tensor, "reads a tensor's values as a list").tolist()

    def _numpy(self, tensor: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self._real(tensor, "computes with NumPy").numpy()

    def _real(self, tensor: torch.Tensor, reason: str) -> torch.Tensor:
        if value := self._known(tensor):
            return self.recording.computed(value).detach()
        self.recording.obstacles.append(self.recording.obstacle(reason))
        value = self.value_of(tensor)
        ones: torch.Tensor = stand_in(torch.empty(value.shape, dtype=value.dtype, device="meta"))
        return ones


def stand_in(argument: Any) -> Any:
    """Real ones for a fake tensor, so that a run can go on past an obstacle and find the next."""
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.numel() > _MOST_REAL_ELEMENTS:
        raise RuntimeError("the rest of the module cannot be traced")
    return torch.ones(argument.shape, dtype=argument.dtype, device="cpu")


def _where_finite(value: Value) -> bool | None:
    """A guard against overflow, such as `isinf(x).any()`, as it is if nothing overflows."""
    name, args = (value.step.name.rpartition(".")[2], value.step.args) if value.step else ("", [])
    if name in ("isinf", "isnan", "isfinite") and args:
        return name == "isfinite" if args[0].differentiable else None
    if name not in ("any", "all", "~", "logical_not", "|", "&") or not all(isinstance(each, Value) for each in args):
        return None
    found = set(map(_where_finite, args))
    if len(found) != 1 or None in found:
        return None
    return found.pop() != (name in ("~", "logical_not"))


def _certain_draw(value: Value) -> bool | None:
    """`torch.rand([]) < 0.0`, as LayerDrop has it when it is off."""
    match value.step:
        case Step(name="<" | ">=" as sign, args=[Value(step=Step(name="torch.rand")), int() | float() as bound]):
            return (sign == "<") == (bound >= 1) if not 0 < bound < 1 else None
    return None
