"""The record of what autograd saves, and of the node that saves it."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from modelkiln_service.backends.locating import NodeLocator
from modelkiln_service.backends.module import SOURCE_FILE
from modelkiln_service.memory.meter import storage_id

_SHARES = "modelkiln_shares"


class RunningNode:
    """Tells which node of the spec is running."""

    def __init__(self, model: nn.Module, locator: NodeLocator) -> None:
        self._keys = {id(module): key for key, module in model.named_modules()}
        self._locator = locator
        self._stack: list[str] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        """Hooks follow the modules, since reading a frame's locals would keep its tensors alive."""

        def enter(module: nn.Module, _: object) -> None:
            self._stack.append(self._keys.get(id(module), self._stack[-1] if self._stack else ""))

        def leave(*_: object) -> None:
            self._stack.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def module_path(self) -> str:
        return self._locator.path_of(self._stack[-1])

    def path(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame and (frame.f_code.co_filename, frame.f_code.co_name) != (SOURCE_FILE, "forward"):
            frame = frame.f_back
        return self._locator.path_at(self._stack[-1], frame.f_lineno if frame else None) if self._stack else ""


def count_as(tensor: torch.Tensor, shares: Mapping[str, int]) -> None:
    """If it is saved, these bytes are counted for these nodes, in place of its own for the one that is running."""
    vars(tensor)[_SHARES] = shares


class _Saved(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]
    shares: Mapping[str, int]


class SavedTensors:
    def __init__(self, running: RunningNode, weights: Mapping[int, str]) -> None:
        self._running, self._weights = running, weights
        self._saved: dict[int, _Saved] = {}
        self._by_node: Counter[str] = Counter()

    def recording(self) -> torch.autograd.graph.saved_tensors_hooks:
        def pack(tensor: torch.Tensor) -> torch.Tensor:
            self.add(tensor)
            return tensor.detach()  # An output that held its own grad_fn would never be freed.

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)

    def add(self, tensor: torch.Tensor) -> None:
        if storage_id(tensor) not in self._weights and self.shares(tensor) is None:
            storage = tensor.untyped_storage()
            shares = vars(tensor).pop(_SHARES, None) or {self._running.path(): storage.nbytes()}
            self._saved[id(storage)] = _Saved(weakref.ref(storage), shares)
            self._by_node.update(shares)

    def shares(self, tensor: object) -> Mapping[str, int] | None:
        """Its bytes by the path of the node that saved them, or None if it is not saved."""
        saved = self._saved.get(storage_id(tensor)) if isinstance(tensor, torch.Tensor) else None
        return saved.shares if saved and saved.storage() is not None else None

    def take(self) -> Counter[str]:
        """The bytes that each node has saved since this was last called."""
        taken, self._by_node = self._by_node, Counter()
        return taken

    def live_bytes(self) -> int:
        """Without what has been freed since it was saved, as where no output depends on it."""
        return sum(storage.nbytes() for each in self._saved.values() if (storage := each.storage()) is not None)
