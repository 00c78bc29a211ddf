"""The tensor methods that are no step of their own: queries such as `shape`, and spellings of another call."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from modelkiln.capturing.aliases import Variable, read
from modelkiln.capturing.numbers import TracedNumber
from modelkiln.capturing.recording import Recording


class TensorMethods:
    def __init__(
        self, recording: Recording, variable: Callable[[torch.Tensor], Variable], run: Callable[..., Any]
    ) -> None:
        """`variable` and `run` are the tracer's."""
        self.recording, self.variable, self.run = recording, variable, run
        self.handlers: dict[str, Callable[..., Any]] = {
            "Tensor.shape": self._shape,
            "Tensor.size": self._shape,
            **dict.fromkeys(("Tensor.numel", "Tensor.nelement", "torch.numel"), self._numel),
            "Tensor.nbytes": lambda tensor: self._numel(tensor) * self.variable(tensor).fake.element_size(),
            **dict.fromkeys(("Tensor.is_same_size", "torch.is_same_size"), self._is_same_size),
            "Tensor.new": self._new,
            "Tensor.__len__": self._len,
            "Tensor.stride": self._stride,
            "Tensor.requires_grad": self._requires_grad,
            "Tensor.data": lambda tensor: self.run(torch.Tensor.detach, [tensor], {}),
            "Tensor.__deepcopy__": lambda tensor, memo: self._deepcopy(tensor),
            "Tensor.__format__": lambda tensor, *_: "tensor(...)",
            "Tensor.register_hook": self._register_hook,
            "Tensor.cuda": lambda tensor, *_, **__: self.run(torch.Tensor.cpu, [tensor], {}),
        }

    def _shape(self, tensor: torch.Tensor, dim: Any = None) -> Any:
        value = read(self.variable(tensor), self.recording)
        if dim is not None:
            return self.recording.size(value, range(len(value.shape))[dim])
        return torch.Size([self.recording.size(value, axis) for axis in range(len(value.shape))])

    def _numel(self, tensor: torch.Tensor) -> Any:
        return math.prod(self._shape(tensor))

    def _is_same_size(self, tensor: torch.Tensor, other: torch.Tensor) -> bool:
        return bool(self._shape(tensor) == self._shape(other))

    def _new(self, tensor: torch.Tensor, *args: Any, **_: Any) -> Any:
        """It takes sizes, or else data."""
        if len(args) == 1 and not isinstance(args[0], int | torch.Size):
            return self.run(torch.Tensor.new_tensor, [tensor, *args], {})
        shape = args[0] if args and isinstance(args[0], torch.Size) else args or [0]
        return self.run(torch.Tensor.new_empty, [tensor, list(shape)], {})

    def _len(self, tensor: torch.Tensor) -> int:
        length = len(self.variable(tensor).fake)
        if isinstance(size := self._shape(tensor, 0), TracedNumber):
            size.pinned("len")
        return length

    def _stride(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.recording.pin_shape(read(self.variable(tensor), self.recording))
        return self.variable(tensor).fake.stride(*args, **kwargs)

    def _requires_grad(self, tensor: torch.Tensor) -> bool:
        value = self.variable(tensor).value
        return tensor.requires_grad or (value.held is None and value.differentiable and not value.under_no_grad)

    def _deepcopy(self, tensor: torch.Tensor) -> torch.Tensor:
        copy: torch.Tensor = self.run(torch.Tensor.clone, [tensor], {})
        vars(copy).update({name: each for name, each in vars(tensor).items() if name not in vars(copy)})
        return copy.requires_grad_(tensor.requires_grad)

    def _register_hook(self, tensor: torch.Tensor, hook: object) -> None:
        self.recording.obstacles.append(self.recording.obstacle("registers a hook on a gradient"))
