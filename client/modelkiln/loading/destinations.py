"""Destinations: the torch tensors that boxes of a build's tensors are written into, a piece at a time."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np
import torch

from modelkiln.manifest import StoredTensor
from modelkiln.weights.boxes import Box
from modelkiln.weights.elements import STORAGE, Array


class Destination:
    """A box of a stored tensor, and the tensor of that shape which is to hold it."""

    def __init__(self, stored: StoredTensor, box: Box, tensor: torch.Tensor) -> None:
        self.stored, self.box, self.tensor = stored, box, tensor
        self.storage = STORAGE[stored.dtype]
        self.size_bytes = box.size * self.storage.itemsize
        self.memory: Array | None = None
        """The tensor's own memory, flat, if the build's elements can be written there as they are."""
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
        if is_plain and tensor.dtype == dtype_of(stored) and self.size_bytes:
            # Not `tensor.numpy()`, after which its storage could never be resized, as offloading does.
            memory = (ctypes.c_char * self.size_bytes).from_address(tensor.data_ptr())
            self.memory = np.frombuffer(memoryview(memory), self.storage)

    def write(self, start: int, stop: int, fill: Callable[[Array], object]) -> None:
        """`fill` writes these elements into the array that it is given."""
        if self.memory is not None:
            fill(self.memory[start:stop])
        else:
            staged = torch.empty((stop - start) * self.storage.itemsize, dtype=torch.uint8, device="cpu")
            fill(staged.numpy().view(self.storage))
            self.copy_from(start, staged)

    def copy_from(self, start: int, staged: torch.Tensor, *, non_blocking: bool = False) -> None:
        """Casts and moves the bytes of some elements into their places."""
        _copy_flat(self.tensor, start, staged.view(dtype_of(self.stored)), non_blocking)


def dtype_of(stored: StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, stored.dtype)
    return dtype


def _copy_flat(tensor: torch.Tensor, start: int, values: torch.Tensor, non_blocking: bool) -> None:
    """`tensor.view(-1)[start:]` = values, for a tensor of any strides: the end of a row, whole rows, and a start."""
    if len(values) == tensor.numel():
        tensor.copy_(values.view(tensor.shape), non_blocking=non_blocking)
        return
    width = tensor.numel() // len(tensor)
    while len(values):
        row, within = divmod(start, width)
        if within or len(values) < width:
            count = min(width - within, len(values))
            _copy_flat(tensor[row], within, values[:count], non_blocking)
        else:
            count = len(values) // width * width
            _copy_flat(tensor[row : row + count // width], 0, values[:count], non_blocking)
        start, values = start + count, values[count:]
