"""The layout of a safetensors file. It depends on the Plan alone, so the header can be sent before any value.

The format allows no gaps between tensors. They are aligned all the same, because the widest elements come first.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeVar

from modelkiln.checkpoints.file import write_header
from modelkiln_service.plan.model import Plan, Tensor
from modelkiln_service.weights.saving import SavedTensor

AnyTensor = TypeVar("AnyTensor", Tensor, SavedTensor)


class TensorSlot(NamedTuple):
    tensor: Tensor
    offset_bytes: int
    """From the start of the file."""


@dataclass(frozen=True, slots=True)
class FileLayout:
    header: bytes
    """Everything before the first tensor."""
    slots: tuple[TensorSlot, ...]
    size_bytes: int


def in_file_order(tensors: Iterable[AnyTensor]) -> list[AnyTensor]:
    return sorted(tensors, key=lambda tensor: -tensor.dtype.size_bytes)


def layout(plan: Plan) -> FileLayout:
    """The layout of model.safetensors."""
    tensors = in_file_order(plan.tensors)
    header = file_header(tensors, {alias: tensor.name for tensor in tensors for alias in tensor.aliases})
    offsets = list(accumulate((tensor.size_bytes for tensor in tensors), initial=len(header)))
    return FileLayout(header, tuple(map(TensorSlot, tensors, offsets)), offsets[-1])


def file_header(tensors: Sequence[Tensor | SavedTensor], aliases: Mapping[str, str]) -> bytes:
    """Everything before the first of these tensors, which are in file order."""
    shapes = (each.weight.shape if isinstance(each, Tensor) else each.shape for each in tensors)
    described = ((each.name, each.dtype.value, shape) for each, shape in zip(tensors, shapes, strict=True))
    return write_header(described, aliases)
