"""The weights and inputs that two modules are compared on. They are drawn from torch's global generator."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from modelkiln.capturing.comparison.runs import Tensors
from modelkiln.capturing.comparison.sizes import evaluate
from modelkiln.report_data import TensorInfo

_INTEGER_RANGES = (range(64), range(8), range(2), range(1, 2), range(1))
"""A spec says only that an input holds integers. Token ids may be large, and segment ids may not."""


def perturbed_weights(module: nn.Module) -> dict[str, Any]:
    """The module's state dict, moved away from the zeros and ones that would hide a branch or a scale."""
    return _changed(module.state_dict(keep_vars=True), _perturbed)


def jittered(tensors: dict[str, Any]) -> dict[str, Any]:
    """Changed by about one rounding in float32, to find how much such errors grow in the model."""
    return _changed(tensors, lambda tensor: tensor.float() * (1 + 2**-22 * torch.randn(tensor.shape)))


def _changed(tensors: dict[str, Any], change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Changes those of floats, and keeps ties."""
    floats = {id(each): each for each in tensors.values() if isinstance(each, Tensor) and each.is_floating_point()}
    changed = {key: change(each) for key, each in floats.items()}
    result = copy.copy(tensors)  # A state dict's attributes say that it is not of an old version.
    result.update({key: changed.get(id(each), each) for key, each in tensors.items()})
    return result


def _perturbed(tensor: Tensor) -> Tensor:
    """Signs are kept, since a variance or a rate must stay positive, and so are the zeros of a mask."""
    values = tensor.detach().cpu().float()
    moved = values * (0.8 + 0.2 * torch.rand(tensor.shape))
    if isinstance(tensor, nn.Parameter) or not values.any():
        fan_in = tensor[0].numel() if tensor.dim() > 1 and len(tensor) else 1
        noise = torch.randn(tensor.shape) * 0.4 / max(fan_in, 2) ** 0.5
        moved += torch.where(values == 0, noise, noise.copysign(values))
    return moved.to(tensor.dtype)


def example_inputs(
    inputs: Sequence[TensorInfo], sizes: Mapping[str, int], works: Callable[[Tensors], bool]
) -> Tensors | None:
    """Random inputs that `works` accepts, with each input of integers drawn from as wide a range as it allows."""

    def draw(tensor: TensorInfo, integers: range) -> Tensor:
        shape, dtype = [evaluate(size, sizes) for size in tensor.shape], getattr(torch, tensor.dtype)
        if dtype.is_floating_point:
            return (torch.randn if integers is _INTEGER_RANGES[0] else torch.rand)(shape).to(dtype)
        if len(integers) > 1 and (dtype is torch.bool or "mask" in tensor.name):
            return _mask(shape).to(dtype)
        return torch.randint(integers.start, integers.stop, shape).to(dtype)

    for at, integers in enumerate(_INTEGER_RANGES):
        if works(values := {tensor.name: draw(tensor, integers) for tensor in inputs}):
            for tensor in inputs if len(inputs) > 1 else ():
                wider = (values | {tensor.name: draw(tensor, each)} for each in _INTEGER_RANGES[:at])
                values = next(filter(works, wider), values)
            return values
    return None


def _mask(shape: list[int]) -> Tensor:
    """Each row starts with a one and ends with a zero, so it hides something in either convention, and not all."""
    mask = torch.rand(shape) < 0.7
    if shape and shape[-1] > 1:
        mask[..., 0], mask[..., -1] = True, False
    return mask
