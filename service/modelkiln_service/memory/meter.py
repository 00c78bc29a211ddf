"""A dispatch mode that counts the bytes of the storages that torch's operators make, for as long as each lives."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from modelkiln.torch_compat import TorchDispatchMode, add_tensors, is_view
from modelkiln_service.memory.caveats import caveats_of
from modelkiln_service.memory.spans import Span


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def storage_id(tensor: torch.Tensor) -> int:
    """A storage keeps its one Python object for as long as it lives."""
    return id(tensor.untyped_storage())


def storage_bytes(value: Any) -> int:
    return sum({storage_id(each): each.untyped_storage().nbytes() for each in tensors_in(value)}.values())


def _is_whole(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor) and not is_view(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
    )


class _Ledger:
    def __init__(self) -> None:
        self.level = self.high = self.start = 0
        self.live: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.read: set[int] = set()
        self.caveats: set[str] = set()
        self.summed: tuple[int, int] | None = None
        """After a sum of two gradients: the storage of the first, and the high mark before the sum."""

    def settle(self) -> None:
        """Autograd adds to a gradient in place if nothing else holds it, except under a dispatch mode such as this."""
        if self.summed and self.summed[0] not in self.live:
            self.high = max(self.summed[1], self.level)
        self.summed = None

    def add(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def free(_: object) -> None:
            self.level -= size
            del self.live[key]

        if key not in self.live:
            self.live[key] = weakref.ref(storage, free)
            self.level += size
            self.high = max(self.high, self.level)


class Meter(TorchDispatchMode):
    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        """`replacements` stand in for operators that fake tensors cannot run."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._replacements = replacements
        self._ledger = _Ledger()
        self.in_backward = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ledger.settle()
        if self.in_backward and operator is add_tensors and not torch.is_grad_enabled() and _is_whole(args[0]):
            self._ledger.summed = storage_id(args[0]), self._ledger.high
        self._ledger.caveats |= caveats_of(operator, args, kwargs or {})
        result = self._replacements.get(operator, operator)(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor | list | tuple):
            read = set(map(storage_id, tensors_in([args, kwargs])))
            self._ledger.read |= read
            for storage in (each.untyped_storage() for each in tensors_in(result)):
                if id(storage) not in read:
                    self._ledger.add(storage)
        return result

    @property
    def caveats(self) -> set[str]:
        """Of the operators that have run."""
        return self._ledger.caveats

    def backward(self, loss: torch.Tensor) -> None:
        self.in_backward = True
        try:
            if loss.requires_grad:
                torch.autograd.backward(loss)
        finally:
            self.in_backward = False

    def spike(self, size_bytes: int) -> None:
        """Counts memory that is allocated and freed again."""
        self._ledger.settle()
        self._ledger.high = max(self._ledger.high, self._ledger.level + size_bytes)

    def cut(self) -> Span:
        """The span since the last cut."""
        ledger = self._ledger
        ledger.settle()
        span = Span(ledger.high - ledger.start, ledger.level - ledger.start)
        ledger.high = ledger.start = ledger.level
        return span

    def take_read(self) -> set[int]:
        """The `storage_id` of each operand since this was last called."""
        read, self._ledger.read = self._ledger.read, set()
        return read

    @contextmanager
    def aside(self) -> Iterator[None]:
        """What is made within counts from zero, and apart."""
        outer, self._ledger = self._ledger, _Ledger()
        try:
            yield
        finally:
            self._ledger = outer
