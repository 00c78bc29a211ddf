"""The profile of a layer: how one call of it uses memory, found by running it alone, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from modelkiln_service.memory.fake_model import FakeModel
from modelkiln_service.memory.meter import storage_id, tensors_in


class Layout(NamedTuple):
    """All that is known of a fake tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage_elements: int
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        elements, offset = tensor.untyped_storage().nbytes() // tensor.element_size(), int(tensor.storage_offset())
        return cls(tuple(tensor.shape), tensor.stride(), offset, elements, tensor.dtype, tensor.requires_grad)

    def empty(self) -> torch.Tensor:
        if self.storage_elements == math.prod(self.shape) and not self.offset and all(self.strides):
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)
        storage = torch.empty(self.storage_elements, dtype=self.dtype)
        return storage.as_strided(self.shape, self.strides, self.offset).detach()


@dataclass(frozen=True, slots=True)
class Profile:
    """Its paths and keys are within the layer."""

    outputs: tuple[Layout | None, ...]
    is_tuple: bool
    forward_rise: int
    backward_rise: int
    saved_ends: Mapping[int, str]
    """The node that saves each of the inputs and outputs that are saved, by position among them all."""
    saved_within: Mapping[str, int]
    """The other bytes that each node saves."""
    kept_bytes: int
    """The part of those that is still held when the call returns."""
    cached_bytes: int
    """Autocast's copies of weights that are not saved."""
    gradients: tuple[bool, ...]
    """Whether each input gets one."""
    trained: frozenset[str]
    caveats: frozenset[str]


def profile(model: FakeModel, layer: nn.Module, forward: Callable[..., Any], inputs: Sequence[Any]) -> Profile | None:
    """`inputs` has a Layout for each tensor. None if an output is no tensor with memory of its own."""
    meter, start = model.meter, len(model.running.module_path())
    with meter.aside(), model.watching_gradients(layer) as trained:
        leaves = [
            each.empty().requires_grad_(each.requires_grad) if isinstance(each, Layout) else each for each in inputs
        ]
        # Autocast would take a leaf for a weight, and cast it only once.
        args = [torch.ops.aten.alias(each) if isinstance(each, torch.Tensor) else each for each in leaves]
        meter.cut()
        with model.recording_saved() as saved:
            result = forward(*args)
        forward_rise = meter.cut().rise
        torch.clear_autocast_cache()
        cached_bytes = -meter.cut().change

        outputs = list(result) if (is_tuple := type(result) is tuple) else [result]
        storages = {storage_id(each) for each in outputs if isinstance(each, torch.Tensor)}
        own = storages - model.keys.keys() - set(map(storage_id, tensors_in(args)))
        if len(own) < sum(each is not None for each in outputs):
            return None
        within, kept_bytes, saved_ends = saved.take(), saved.live_bytes(), {}
        for at, shares in enumerate(saved.shares(each) for each in [*args, *outputs]):
            for path, size in (shares or {}).items():
                saved_ends[at], kept_bytes = path[start:].lstrip("."), kept_bytes - size
                within[path] -= size
        layouts = tuple(None if each is None else Layout.of(each) for each in outputs)

        loss = seed_gradients(outputs, meter.cut)
        del result, outputs
        with model.autocast(enabled=False):
            meter.backward(loss)
        return Profile(
            outputs=layouts,
            is_tuple=is_tuple,
            forward_rise=forward_rise,
            backward_rise=meter.cut().rise,
            saved_ends=saved_ends,
            saved_within={path[start:].lstrip("."): size for path, size in within.items() if size},
            kept_bytes=kept_bytes,
            cached_bytes=cached_bytes,
            gradients=tuple(getattr(each, "grad", None) is not None for each in leaves),
            trained=frozenset(trained),
            caveats=frozenset(meter.caveats),
        )


def seed_gradients(outputs: object, on_seeded: Callable[[], object] = lambda: None) -> torch.Tensor:
    """A loss that saves nothing, and gives each output a dense gradient, which the engine frees once it is used."""
    wanting = (each for each in tensors_in(outputs) if each.requires_grad)
    loss: torch.Tensor = _Seed.apply(on_seeded, *wanting)  # type: ignore[no-untyped-call]
    return loss


class _Seed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, on_seeded: Callable[[], object], *outputs: torch.Tensor) -> torch.Tensor:
        context.on_seeded, context.types = on_seeded, [(each.shape, each.dtype) for each in outputs]
        return torch.empty(())

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = [torch.empty(shape, dtype=dtype) for shape, dtype in context.types]
        context.on_seeded()
        return None, *gradients
