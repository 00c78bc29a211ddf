"""Spec values: plain Python data written as protobuf messages."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from types import EllipsisType
from typing import TypeAlias

from modelkiln.v1 import spec_pb2

Value: TypeAlias = "bool | int | float | str | Sequence[Value] | Mapping[str, Value] | None"
Shape: TypeAlias = Sequence[int | str | EllipsisType] | str
"""Sizes, size names, `"_"` and `...`; or one `$` value that gives the whole list."""

_MAX_NESTING = 32
_NUMPY_BOOLS = {"numpy.bool", "numpy.bool_"}  # Unlike NumPy's numbers, they match none of Python's classes.
_REASONS = {
    "torch.nn.modules.module.Module": "a live module, which a spec cannot hold: make it a layer of its own",
    "torch.Tensor": "a tensor, which a spec cannot hold: pass a list, or load it from a checkpoint",
    "numpy.ndarray": "an array, which a spec cannot hold: pass a list",
    "torch.dtype": "a dtype, which is chosen when the model is compiled",
    "torch.device": "a device, which is chosen when the model is loaded",
    "builtins.function": "a function, and a spec holds no code",
    "builtins.builtin_function_or_method": "a function, and a spec holds no code",
    "builtins.type": "a class, and a spec holds no code",
}


def write_value(value: object, what: str, finite: bool = False, depth: int = 0) -> spec_pb2.Value:
    """Refuses anything but plain data, and says why. `what` names the value in that message."""
    if depth > _MAX_NESTING:
        raise ValueError(f"{what.partition('[')[0]} contains itself, or nests more than {_MAX_NESTING} deep")
    match value:
        case None:
            return spec_pb2.Value()
        case bool():
            return spec_pb2.Value(bool_value=value)
        case str():
            return spec_pb2.Value(string_value=value)
        case Integral():
            if not -(2**63) <= int(value) < 2**63:
                raise ValueError(f"{what} does not fit in 64 bits")
            return spec_pb2.Value(int_value=int(value))
        case Real():
            if finite and not math.isfinite(value):
                raise ValueError(f"{what} is {value}, and must be finite")
            return spec_pb2.Value(float_value=float(value))
        case list() | tuple() | range():
            items = [write_value(item, f"{what}[{index}]", finite, depth + 1) for index, item in enumerate(value)]
            return spec_pb2.Value(list_value=spec_pb2.ValueList(items=items))
        case Mapping():
            if not all(isinstance(key, str) for key in value):
                raise TypeError(f"{what} has a key that is not a string")
            entries = [
                spec_pb2.NamedValue(name=key, value=write_value(item, f"{what}[{key!r}]", finite, depth + 1))
                for key, item in value.items()
            ]
            return spec_pb2.Value(map_value=spec_pb2.ValueMap(entries=entries))
    classes = [f"{kind.__module__}.{kind.__qualname__}" for kind in type(value).__mro__]
    if not _NUMPY_BOOLS.isdisjoint(classes):
        return spec_pb2.Value(bool_value=bool(value))
    other = f"of type {type(value).__name__}, and a spec holds only None, bools, numbers, strings, lists and dicts"
    raise TypeError(f"{what} is {next((_REASONS[name] for name in classes if name in _REASONS), other)}")


def write_values(values: Mapping[str, Value]) -> list[spec_pb2.NamedValue]:
    return [spec_pb2.NamedValue(name=name, value=write_value(value, name)) for name, value in values.items()]


def write_contract(shape: Shape | None, dtype: str | None) -> spec_pb2.Contract:
    if not isinstance(dtype, str | None):
        raise TypeError(f"a dtype is given by name, such as 'int64', and this is {dtype!r}")
    contract = spec_pb2.Contract(dtype=dtype or "")
    if isinstance(shape, str):
        contract.shape.formula = shape
    elif shape is not None:
        contract.shape.SetInParent()
        for size in shape:
            if isinstance(size, str | EllipsisType):
                contract.shape.dims.add(name="..." if size is ... else size)
            elif isinstance(size, int | Integral) and not isinstance(size, bool):
                contract.shape.dims.add(size=int(size))
            else:
                raise TypeError(f"a size is an integer or a name, such as 'B', and this is {size!r}")
    return contract
