"""Reading stored tensors, or this rank's share of them, straight into the memory where they will live.

A tensor is stored row after row, so any run of rows is one range of the file. All the ranges go in one request, and
each block that arrives is copied to its place. The weights are therefore in memory once.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from modelkiln.errors import InvalidRequestError, LoadError, NotFoundError
from modelkiln.loading.modules import Device, materialize
from modelkiln.manifest import FileInfo, Manifest, StoredTensor
from modelkiln.transport.blobs import Blobs, Block

_WRAPPER_ATTRIBUTE = "_orig_mod."  # What torch.compile adds to keys.
_MISFITS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class _Share:
    """The box within a stored tensor that starts at `corner`, and the tensor of that shape which is to hold it."""

    stored: StoredTensor
    corner: Sequence[int]
    destination: torch.Tensor

    @property
    def rows_shape(self) -> tuple[int, ...]:
        return (*self.destination.shape[:1], *self.stored.shape[1:])

    @property
    def span(self) -> range:
        stored = self.stored
        first, count, of = (self.corner[0], len(self.destination), stored.shape[0]) if stored.shape else (0, 1, 1)
        start = stored.offset_bytes + first * (stored.size_bytes // of)
        return range(start, start + count * (stored.size_bytes // of))


class _Receiver:
    """Takes one share's rows as they come. They pass through a buffer only if they must be cut, cast or moved."""

    def __init__(self, share: _Share) -> None:
        self.share, self.span = share, share.span
        destination, dtype = share.destination, _dtype(share.stored)
        in_place = destination.is_cpu and destination.is_contiguous() and destination.dtype == dtype
        if in_place and destination.shape == share.rows_shape:
            self._rows = destination
        else:
            self._rows = torch.empty(share.rows_shape, dtype=dtype, device="cpu")
        self._memory = memoryview((ctypes.c_char * self._rows.nbytes).from_address(self._rows.data_ptr())).cast("B")

    def take(self, offset: int, data: bytes) -> bool:
        """Copies what it needs of a block. Returns whether it needs more."""
        span = self.span
        start, stop = max(offset, span.start), min(offset + len(data), span.stop)
        self._memory[start - span.start : stop - span.start] = memoryview(data)[start - offset : stop - offset]
        if stop < span.stop:
            return True
        if (box := self._rows) is not (destination := self.share.destination):
            for axis in range(1, box.dim()):
                box = box.narrow(axis, self.share.corner[axis], destination.shape[axis])
            destination.copy_(box)
        return False


def fill(model: nn.Module, manifest: Manifest, blobs: Blobs, device: Device | None) -> None:
    stored = _by_key(manifest)
    if misfits := list(_misfits(model, stored)):
        more = [f"and {len(misfits) - _MISFITS_SHOWN} more"] if len(misfits) > _MISFITS_SHOWN else []
        raise LoadError("\n  ".join(["the module does not fit the manifest", *misfits[:_MISFITS_SHOWN], *more]))
    tensors = _state(model).values()
    if device is not None or any(tensor.is_meta for tensor in tensors):
        materialize(model, _default_device(tensors) if device is None else device)
    distinct = {id(tensor): (stored[key], tensor) for key, tensor in _state(model).items()}
    with torch.no_grad():
        _read([_local_share(*pair) for pair in distinct.values()], manifest, blobs)


def read_rows(manifest: Manifest, wanted: Mapping[str, slice | None], blobs: Blobs) -> dict[str, torch.Tensor]:
    by_key = _by_key(manifest)
    shares = {}
    for key, rows in wanted.items():
        if (stored := by_key.get(key)) is None:
            raise NotFoundError(f"this build has no tensor named {key}")
        shape, corner = list(stored.shape), [0] * len(stored.shape)
        if rows is not None:
            if not shape or rows.step not in (None, 1):
                raise InvalidRequestError(f"{rows} is not a run of rows of {key}, whose shape is {shape}")
            run = range(shape[0])[rows]
            corner[0], shape[0] = run.start, len(run)
        shares[key] = _Share(stored, corner, torch.empty(shape, dtype=_dtype(stored), device="cpu"))
    _read(list(shares.values()), manifest, blobs)
    return {key: share.destination for key, share in shares.items()}


def _read(shares: list[_Share], manifest: Manifest, blobs: Blobs) -> None:
    file = _weights_file(manifest)
    shares = sorted((share for share in shares if share.destination.numel()), key=lambda share: share.span.start)

    def scatter(blocks: Iterator[Block]) -> None:
        waiting, receivers = shares[::-1], []
        for offset, data in blocks:
            while waiting and waiting[-1].span.start < offset + len(data):
                receivers.append(_Receiver(waiting.pop()))
            receivers = [receiver for receiver in receivers if receiver.take(offset, data)]

    spans = [share.span for share in shares]
    if sum(map(len, set(spans))) == sum(tensor.size_bytes for tensor in manifest.tensors):
        spans = [range(file.size_bytes)]  # With the header, since the whole file has a digest and can be cached.
    blobs.read(file, spans, scatter)


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    model = getattr(model, "_orig_mod", model)  # torch.compile goes around DDP as often as within it.
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    return {key.replace(_WRAPPER_ATTRIBUTE, ""): value for key, value in model.state_dict(keep_vars=True).items()}


def _local_share(stored: StoredTensor, tensor: torch.Tensor) -> _Share:
    if hasattr(tensor, "__create_chunk_list__"):  # How a DTensor tells torch's own checkpoints what this rank holds.
        (chunk,) = tensor.__create_chunk_list__()
        return _Share(stored, chunk.offsets, tensor.to_local().detach())  # type: ignore[attr-defined]
    return _Share(stored, [0] * tensor.dim(), tensor.detach())


def _misfits(model: nn.Module, stored: Mapping[str, StoredTensor]) -> Iterator[str]:
    """A module may lack tensors, as a stage of a pipeline does."""
    state = _state(model)
    for key, tensor in state.items():
        if key not in stored:
            yield f"{key} is not in the build"
        elif list(tensor.shape) != stored[key].shape:
            yield f"{key} has the shape {list(tensor.shape)}, and {stored[key].shape} in the build"
    filled = set(map(id, state.values()))
    for key, buffer in model.named_buffers():
        if buffer.is_meta and id(buffer) not in filled:
            yield f'{key} is on meta, and no build stores it: give it values first, as load(device="meta") does'


def _default_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """That of the mesh for a sharded module, or wherever the module's real tensors are."""
    device = torch.device("cpu")
    for tensor in tensors:
        if hasattr(tensor, "device_mesh"):
            return torch.device(tensor.device_mesh.device_type)
        device = device if tensor.is_meta else tensor.device
    return device


def _weights_file(manifest: Manifest) -> FileInfo:
    if (file := manifest.file("safetensors")) is None:
        raise LoadError('this build has no weights to read; compile it with the format "safetensors"')
    return file


def _by_key(manifest: Manifest) -> dict[str, StoredTensor]:
    return {key: tensor for tensor in manifest.tensors for key in (tensor.name, *tensor.aliases)}


def _dtype(stored: StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, stored.dtype)
    return dtype
