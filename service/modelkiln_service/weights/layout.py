"""The layout of a safetensors file. It depends on the Plan alone, so the header can be sent before any value.

The format allows no gaps between tensors. They are aligned all the same, because the widest elements come first.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeVar

from modelkiln_service.plan.model import Plan, Tensor
from modelkiln_service.shapes import DType
from modelkiln_service.weights.saving import SavedTensor

DTYPE_CODES = {
    DType.BOOL: "BOOL",
    DType.UINT8: "U8",
    DType.INT8: "I8",
    DType.INT16: "I16",
    DType.INT32: "I32",
    DType.INT64: "I64",
    DType.FLOAT16: "F16",
    DType.BFLOAT16: "BF16",
    DType.FLOAT32: "F32",
    DType.FLOAT64: "F64",
}
HEADER_LENGTH = struct.Struct("<Q")
METADATA_KEY = "modelkiln"
METADATA_VERSION = 1

_ALIGNMENT_BYTES = 64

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
    """Of model.safetensors."""
    tensors = in_file_order(plan.tensors)
    header = file_header(tensors, {alias: tensor.name for tensor in tensors for alias in tensor.aliases})
    offsets = list(accumulate((tensor.size_bytes for tensor in tensors), initial=len(header)))
    return FileLayout(header, tuple(map(TensorSlot, tensors, offsets)), offsets[-1])


def file_header(tensors: Sequence[Tensor | SavedTensor], aliases: Mapping[str, str]) -> bytes:
    """Everything before the first of these tensors, which are in file order."""
    offsets = [0, *accumulate(tensor.size_bytes for tensor in tensors)]
    # Hugging Face's loaders refuse metadata that does not name its framework.
    metadata = {"format": "pt", METADATA_KEY: _json({"version": METADATA_VERSION, "aliases": aliases})}
    fields: dict[str, object] = {"__metadata__": metadata}
    for tensor, start, stop in zip(tensors, offsets, offsets[1:], strict=False):
        shape = tensor.weight.shape if isinstance(tensor, Tensor) else tensor.shape
        fields[tensor.name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": shape, "data_offsets": (start, stop)}
    text = _json(fields).encode()
    text += b" " * (-(HEADER_LENGTH.size + len(text)) % _ALIGNMENT_BYTES)
    return HEADER_LENGTH.pack(len(text)) + text


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
