"""Example inputs for running a module for real.

A spec says only that an input holds integers. They may be token ids, a mask, lengths, offsets or a permutation, and no
one set of values is right for all of those, so there is a list of recipes to try.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from modelkiln_service.registry.python.probe_result import Types
from modelkiln_service.shapes import DType, evaluate

Recipe = tuple[int, ...]
"""For each input, the index of its filler."""
_Filler = Callable[[list[int], Sequence[int]], torch.Tensor]
"""From the tensor's shape, and that of the input with the most axes."""


def _bits(shape: list[int], largest: Sequence[int]) -> torch.Tensor:
    return torch.randint(2, shape)


def _ones(shape: list[int], largest: Sequence[int]) -> torch.Tensor:
    return torch.ones(shape)


def _zeros(shape: list[int], largest: Sequence[int]) -> torch.Tensor:
    return torch.zeros(shape)


def _positions(shape: list[int], largest: Sequence[int]) -> torch.Tensor:
    return torch.arange(shape[-1]).expand(shape).contiguous() if shape else torch.tensor(2)


def _full_lengths(axis: int) -> _Filler:
    return lambda shape, largest: torch.full(shape, largest[axis % len(largest)] if largest else 1)


_OF_FLOATS: Sequence[_Filler] = (lambda shape, _: torch.randn(shape), lambda shape, _: torch.rand(shape))
_OF_BOOLEANS: Sequence[_Filler] = (_bits, _ones, _zeros)
_OF_INTEGERS: Sequence[_Filler] = (*_OF_BOOLEANS, _positions, *map(_full_lengths, (1, 0, -1)))


def recipes(inputs: Types) -> list[Recipe]:
    """Random values; then ones, which suit the most uses; then each other filler, for all inputs and for one."""
    counts = [len(_fillers(tensor.dtype)) for tensor in inputs.values()]
    for_all = [tuple(min(index, count - 1) for count in counts) for index in range(len(_OF_INTEGERS))]
    ones = for_all[1]
    for_one = [(*ones[:at], index, *ones[at + 1 :]) for at, count in enumerate(counts) for index in range(count)]
    return list(dict.fromkeys([*for_all, *for_one]))


def examples(inputs: Types, values: Mapping[str, int], recipe: Recipe) -> list[torch.Tensor]:
    shapes = [[evaluate(size, values) for size in tensor.shape] for tensor in inputs.values()]
    largest = max(shapes, key=len, default=[])
    return [
        _fillers(tensor.dtype)[index](shape, largest).to(getattr(torch, tensor.dtype))
        for tensor, shape, index in zip(inputs.values(), shapes, recipe, strict=True)
    ]


def _fillers(dtype: DType) -> Sequence[_Filler]:
    return _OF_FLOATS if dtype.is_floating else _OF_BOOLEANS if dtype is DType.BOOL else _OF_INTEGERS
