"""Example input tensors, for probing a plugin and for exporting and verifying a model. Importing this imports torch.

A spec says only that an input holds integers. They may be token ids, a mask, lengths, offsets or a permutation, and no
one set of values is right for all of those, so the caller chooses how each input is filled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Generator, Tensor

from modelkiln_service.shapes import DType, TensorType, evaluate

Filler: TypeAlias = Callable[[list[int], Sequence[int], Generator | None], Tensor]
"""Makes values from the tensor's shape, the shape of the input with the most axes, and a random generator."""
Recipe: TypeAlias = tuple[Filler, ...]
"""A filler for each input."""
_Choice = TypeVar("_Choice")


def constant(value: int) -> Filler:
    return lambda shape, _, __: torch.full(shape, value)


def integers_below(limit: int) -> Filler:
    return lambda shape, _, generator: torch.randint(limit, shape, generator=generator)


def _full_lengths(axis: int) -> Filler:
    return lambda shape, largest, _: torch.full(shape, largest[axis % len(largest)] if largest else 1)


def _positions(shape: list[int], *_: object) -> Tensor:
    return torch.arange(shape[-1]).expand(shape).contiguous() if shape else torch.tensor(2)


NORMAL: Filler = lambda shape, _, generator: torch.randn(shape, generator=generator)  # noqa: E731
UNIFORM: Filler = lambda shape, _, generator: torch.rand(shape, generator=generator)  # noqa: E731
BITS = integers_below(2)

_OF_FLOATS = (NORMAL, UNIFORM)
_OF_BOOLEANS = (BITS, constant(1), constant(0))
_OF_INTEGERS = (*_OF_BOOLEANS, _positions, *map(_full_lengths, (1, 0, -1)))


def recipes(inputs: Mapping[str, TensorType]) -> list[Recipe]:
    """Recipes to try in turn: random values; ones, which suit most uses; each other filler, for all inputs or one."""
    options = [_by_dtype(tensor.dtype, _OF_FLOATS, _OF_BOOLEANS, _OF_INTEGERS) for tensor in inputs.values()]
    for_all = [tuple(each[min(index, len(each) - 1)] for each in options) for index in range(len(_OF_INTEGERS))]
    ones = for_all[1]
    for_one = [(*ones[:at], filler, *ones[at + 1 :]) for at, each in enumerate(options) for filler in each]
    return list(dict.fromkeys([*for_all, *for_one]))


def example_inputs(
    inputs: Mapping[str, TensorType], sizes: Mapping[str, int], recipe: Recipe, generator: Generator | None = None
) -> list[Tensor]:
    shapes = [[evaluate(size, sizes) for size in tensor.shape] for tensor in inputs.values()]
    largest = max(shapes, key=len, default=[])
    return [
        filler(shape, largest, generator).to(getattr(torch, tensor.dtype))
        for tensor, shape, filler in zip(inputs.values(), shapes, recipe, strict=True)
    ]


def seeded_inputs(
    inputs: Mapping[str, TensorType],
    sizes: Mapping[str, int],
    floats: Filler = NORMAL,
    booleans: Filler = BITS,
    integers: Filler = BITS,
) -> list[Tensor]:
    """The same values on every call, with one filler for each kind of dtype."""
    recipe = tuple(_by_dtype(tensor.dtype, floats, booleans, integers) for tensor in inputs.values())
    return example_inputs(inputs, sizes, recipe, Generator().manual_seed(0))


def _by_dtype(dtype: DType, floats: _Choice, booleans: _Choice, integers: _Choice) -> _Choice:
    return floats if dtype.is_floating else booleans if dtype is DType.BOOL else integers
