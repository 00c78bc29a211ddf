"""StateDictFile: tensors in memory, presented as a safetensors file. Only the part that is being read is copied."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modelkiln.checkpoints.file import DTYPES, VirtualFile, VirtualTensor
from modelkiln.errors import InvalidRequestError
from modelkiln.weights.box_views import span_slices

if TYPE_CHECKING:
    import torch

_LEAVE_OUT = "leave it out of the mapping"
_GATHER = (
    "save it with torch.distributed.checkpoint.save and give that folder, or gather it with "
    "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))"
)


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    memory: Hashable
    """Equal for tensors of one dtype and shape that are tied."""
    bytes_of: Callable[[tuple[slice, ...]], NDArray[np.uint8]]

    def read_elements(self, start: int, stop: int, buffer: memoryview) -> None:
        for box in span_slices(self.shape, start, stop):
            part = self.bytes_of(box)
            buffer[: len(part)] = part.data
            buffer = buffer[len(part) :]


class StateDictFile(VirtualFile):
    """A state dict as a file. It refers to the tensors, torch's or NumPy's, so they must not change meanwhile."""

    def __init__(self, state_dict: Mapping[str, object]) -> None:
        if not state_dict:
            raise InvalidRequestError("the state dict is empty\n  hint: with cpu_offload, only rank 0 gets the tensors")
        entries = {key: _entry(key, value) for key, value in state_dict.items()}
        ties: dict[Hashable, list[str]] = {}
        for key, entry in sorted(entries.items()):
            # Empty tensors have no memory to share, whatever their addresses.
            ties.setdefault((entry.dtype, entry.shape, entry.memory) if all(entry.shape) else key, []).append(key)
        tensors = (
            VirtualTensor(key, entries[key].dtype, entries[key].shape, entries[key].read_elements, tuple(aliases))
            for key, *aliases in ties.values()
        )
        super().__init__("state_dict.safetensors", tensors)


def _entry(key: object, value: object) -> _Entry:
    if not isinstance(key, str) or key == "__metadata__":
        raise _refusal(key, "cannot be the key of a tensor", _LEAVE_OUT)
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        memory = array.__array_interface__["data"][0], array.strides, array.dtype.byteorder
        entry = _Entry(array.dtype.name, array.shape, memory, partial(_array_bytes, array))
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        entry = _tensor_entry(key, value)
    elif isinstance(value, Mapping):
        raise _refusal(key, "is a mapping, not a tensor", "give the model's own state dict, such as state['model']")
    else:
        raise _refusal(key, f"is of type {type(value).__name__}, not a tensor", _LEAVE_OUT)
    if entry.dtype not in DTYPES:
        raise _refusal(key, f"is {entry.dtype}, which safetensors cannot hold", f"convert it, or {_LEAVE_OUT}")
    return entry


def _tensor_entry(key: str, tensor: torch.Tensor) -> _Entry:
    import torch

    if torch.nn.parameter.is_lazy(tensor):
        raise _refusal(key, "belongs to a lazy module, and has no values yet", "run the model once first")
    tensor = _whole(key, tensor)
    if tensor.is_meta:
        hint = "fill the model first; if it is offloaded, give the checkpoint that it was loaded from"
        raise _refusal(key, "is on the meta device, and has no values", hint)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise _refusal(key, "is not a dense tensor", "convert it, as with to_dense()")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        hint = "convert it to a plain tensor, as with dequantize()"
        raise _refusal(key, f"is of type {type(tensor).__name__}, which does not store plain values", hint)
    if tensor.device.type in ("cuda", "xpu"):  # Other threads will read it, and do not wait for this one's stream.
        getattr(torch, tensor.device.type).synchronize(tensor.device)
    memory = tensor.device, tensor.data_ptr() or key, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _Entry(dtype, tuple(tensor.shape), memory, partial(_tensor_bytes, tensor.detach()))


def _whole(key: str, tensor: Any) -> torch.Tensor:
    """The values of a distributed tensor, if this rank has all of them."""
    if hasattr(tensor, "device_mesh"):
        spread = [each for axis, each in enumerate(tensor.placements) if tensor.device_mesh.size(axis) > 1]
        if all(each.is_replicate() for each in spread) and (local := tensor.to_local()).shape == tensor.shape:
            tensor = local
    if hasattr(tensor, "device_mesh") or hasattr(tensor, "local_shards"):
        raise _refusal(key, f"is a {type(tensor).__name__}, of which this rank has only a part", _GATHER)
    whole: torch.Tensor = tensor
    return whole


def _array_bytes(array: NDArray[Any], box: tuple[slice, ...]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array[box], array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


def _tensor_bytes(tensor: torch.Tensor, box: tuple[slice, ...]) -> NDArray[np.uint8]:
    import torch

    part = tensor[box].resolve_conj().resolve_neg().contiguous().cpu()
    # A single element is contiguous with any stride, and `view` wants that to be 1.
    return part.as_strided([part.numel()], [1]).view(torch.uint8).numpy()


def _refusal(key: object, problem: str, hint: str) -> InvalidRequestError:
    return InvalidRequestError(f"{key!r:.200} in the state dict {problem}\n  hint: {hint}")
