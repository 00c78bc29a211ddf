"""The inputs that a module is captured for: checked, bound to its forward's parameters, and given sizes to trace at."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from modelkiln.capturing.wrappers import innermost
from modelkiln.errors import InvalidRequestError
from modelkiln.requests import dtype_name, whole_number

# For an axis of an image, and for any other but the first. Each further symbol of a kind is a step larger.
_GUESSES = [
    ((64, 32), (12, 4)),
    ((224, 32), (64, 16)),
    ((64, 0), (16, 0)),
    ((224, 0), (128, 0)),
    ((256, 0), (512, 0)),
    ((32, 0), (4, 0)),
    ((384, 0), (2, 0)),
    ((65, 32), (15, 2)),
]
_BATCH = 2


class InputType(NamedTuple):
    shape: tuple[int | str, ...]
    dtype: torch.dtype | None
    """None is the model's."""
    optional: bool = False

    def shape_at(self, sizes: Mapping[str, int]) -> list[int]:
        return [sizes[size] if isinstance(size, str) else size for size in self.shape]


@dataclass(frozen=True, slots=True)
class Signature:
    inputs: dict[str, InputType]
    arguments: Mapping[str, Any]
    """The other arguments of forward, which are fixed."""
    positional: list[str]
    """The inputs that forward takes only by position."""

    @classmethod
    def of(cls, module: nn.Module, inputs: Mapping[str, Any], arguments: Mapping[str, Any]) -> Signature:
        if not isinstance(inputs, Mapping):
            raise InvalidRequestError('inputs are a mapping, as in a spec: {"x": {"shape": ["B", 8]}}')
        if not isinstance(arguments, Mapping):
            raise InvalidRequestError('arguments are a mapping, by name: {"use_cache": False}')
        parameters = inspect.signature(innermost(module).forward).parameters
        kinds = {each.kind for each in parameters.values()}
        named = [name for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        positional = [name for name in named if parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY]
        unknown = [name for name in inputs if name not in named]
        missing = [name for name in named if parameters[name].default is inspect.Parameter.empty]
        missing = [name for name in missing if name not in inputs and name not in arguments]
        # torch's layers and Sequential call their one input `input`, which no one would choose.
        if (unknown and missing == ["input"] and len(unknown) == 1) or (
            not named and inspect.Parameter.VAR_POSITIONAL in kinds
        ):
            positional, missing = unknown, []
        elif unknown and (missing or inspect.Parameter.VAR_KEYWORD not in kinds):
            raise InvalidRequestError(f"forward has no argument {unknown[0]}: it takes {', '.join(named) or 'none'}")
        if missing:
            raise InvalidRequestError(f"forward needs {missing[0]}: add it to the inputs, or to the fixed arguments")
        return cls({name: _input_type(name, each) for name, each in inputs.items()}, arguments, positional)

    def without(self, name: str) -> Signature:
        """This signature, with None for an optional input."""
        inputs = {each: kind for each, kind in self.inputs.items() if each != name}
        return Signature(inputs, {**self.arguments, name: None}, self.positional)

    def bound(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        given = {**self.arguments, **tensors}
        return [given.pop(name) for name in self.positional if name in given], given

    @property
    def symbols(self) -> list[str]:
        return list(
            dict.fromkeys(size for each in self.inputs.values() for size in each.shape if isinstance(size, str))
        )

    @property
    def batch(self) -> str | None:
        shape = next((each.shape for each in self.inputs.values()), ())
        return shape[0] if len(shape) > 1 and isinstance(shape[0], str) else None

    def guesses(self, given: Mapping[str, int], side: int | None = None) -> Iterator[dict[str, int]]:
        """Sizes at which the module may run. They differ where they can, since a test of equality would join them.

        `side` is that of the images which the module was made for, if it says.
        """
        if unknown := [name for name in given if name not in self.symbols]:
            raise InvalidRequestError(f"no input has the size {unknown[0]}")
        checked = {name: whole_number(f"the size {name}", size, 1, 2**31) for name, size in given.items()}
        for guess in [*([((side, side), _GUESSES[0][1]), ((side, 0), _GUESSES[0][1])] if side else []), *_GUESSES]:
            sizes: dict[str, int] = {}
            counts = [0, 0]
            for shape in (each.shape for each in self.inputs.values()):
                for axis, name in enumerate(shape):
                    if not isinstance(name, str) or name in sizes:
                        continue
                    if axis == 0 and not sizes and len(shape) > 1:
                        sizes[name] = _BATCH
                        continue
                    kind = int(len(shape) < 4 or axis < len(shape) - 2)
                    sizes[name] = guess[kind][0] + counts[kind] * guess[kind][1]
                    counts[kind] += 1
            yield sizes | checked


def _input_type(name: str, written: Any) -> InputType:
    fields = dict(written) if isinstance(written, Mapping) else {"shape": written}
    if unknown := fields.keys() - {"shape", "dtype", "optional"}:
        raise InvalidRequestError(f"input {name} has the unknown key {unknown.pop()}: it takes shape and dtype")
    shape = fields.get("shape")
    if not isinstance(shape, list | tuple) or not all(map(_is_size, shape)):
        found = "a tensor" if isinstance(shape, torch.Tensor) else f"{shape!r:.80}"
        raise InvalidRequestError(
            f'input {name} needs a shape of positive sizes and names, such as ["B", 8], and has {found}'
        )
    dtype = None if fields.get("dtype") is None else getattr(torch, dtype_name(fields["dtype"]), "")
    if not isinstance(dtype, torch.dtype | None):
        raise InvalidRequestError(f"input {name} has the unknown dtype {fields['dtype']}")
    sizes = (f"{name}_{axis}" if size == "_" else size for axis, size in enumerate(shape))
    return InputType(tuple(sizes), dtype, bool(fields.get("optional")))


def _is_size(size: object) -> bool:
    return size.isidentifier() if isinstance(size, str) else type(size) is int and size > 0
