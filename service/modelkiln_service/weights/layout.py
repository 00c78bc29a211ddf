"""The layout of model.safetensors. It depends on the Plan alone, so the header can be sent before any value.

The format allows no gaps between tensors. They are aligned all the same, because the widest elements come first.
"""

from __future__ import annotations

import json
import struct
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from modelkiln_service.plan.model import Plan, Tensor
from modelkiln_service.shapes import DType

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


def in_file_order(plan: Plan) -> list[Tensor]:
    return sorted(plan.tensors, key=lambda tensor: -tensor.dtype.size_bytes)


def layout(plan: Plan) -> FileLayout:
    tensors = in_file_order(plan)
    offsets = [0, *accumulate(tensor.size_bytes for tensor in tensors)]
    aliases = {alias: tensor.name for tensor in tensors for alias in tensor.aliases}
    # Hugging Face's loaders refuse metadata that does not name its framework.
    metadata = {"format": "pt", METADATA_KEY: _json({"version": METADATA_VERSION, "aliases": aliases})}
    fields: dict[str, object] = {"__metadata__": metadata}
    for tensor, start, stop in zip(tensors, offsets, offsets[1:], strict=False):
        code = DTYPE_CODES[tensor.dtype]
        fields[tensor.name] = {"dtype": code, "shape": tensor.weight.shape, "data_offsets": (start, stop)}
    text = _json(fields).encode()
    text += b" " * (-(HEADER_LENGTH.size + len(text)) % _ALIGNMENT_BYTES)
    header = HEADER_LENGTH.pack(len(text)) + text
    slots = tuple(TensorSlot(tensor, len(header) + offset) for tensor, offset in zip(tensors, offsets, strict=False))
    return FileLayout(header, slots, len(header) + offsets[-1])


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
