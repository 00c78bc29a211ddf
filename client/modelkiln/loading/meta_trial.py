"""A trial construction of a plugin with its large parameters on the meta device, kept only if nothing needs them.

Everything else is real, because a constructor may compute tables, and keep them in a cache that outlives it. A large
new tensor is allocated only when it is first used, so one that goes straight into a parameter never is.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modelkiln.errors import LoadError
from modelkiln.loading.swapping import SMALL_BYTES, is_large, release, release_tensor, swap_data

_HINT = 'hint: restart this process, and load the model without device="meta"'
_CPU = torch.device("cpu")
_FACTORIES = {torch.empty, torch.empty_strided, torch.zeros, torch.ones, torch.full, torch.eye, torch.rand, torch.randn}


def try_on_meta(construct: Callable[[], nn.Module]) -> nn.Module | None:
    """Constructs a plugin with large parameters on meta and all else real. None if it needs their values."""
    with torch.random.fork_rng(devices=[]):
        torch.rand(1)  # Now no seed gives the generator's state, so seeding it shows.
        trial = _Trial()
        module = trial.run(construct)
    if module is None and trial.met_foreign_meta:
        raise LoadError(
            f"a plugin needs the values of a tensor that it shares with another, which is on meta\n  {_HINT}"
        )
    if module is None and trial.holds_meta():
        gc.collect()
        if trial.holds_meta():
            raise LoadError(
                "a plugin has kept a large parameter outside its module, as in a cache, where it now has no values\n"
                f"  {_HINT}"
            )
    return module


class _Trial(TorchFunctionMode):
    def __init__(self) -> None:
        self.met_foreign_meta = False
        """Constructing the plugin for real would not give that tensor values either."""
        self._failed = False
        self._generator_state = torch.get_rng_state()
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()
        self._deferred: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._factories: dict[int, Callable[[], torch.Tensor]] = {}

    def run(self, construct: Callable[[], nn.Module]) -> nn.Module | None:
        try:
            with _CPU, self:
                module = construct()
        except Exception:  # If the meta device is not the cause, the real construction raises it again.
            module = None
        for tensor in list(self._deferred.values()):
            self._allocate(tensor)
        if module is None or self._failed:
            return None
        # Once the weights have let go of their storages, any that is left on meta is one that no build would fill.
        release(module, lambda tensor: tensor.is_meta)
        return None if self.holds_meta() else module

    def holds_meta(self) -> bool:
        return any(each.device.type == "meta" for each in self._made)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = _tensors_in([*args, *kwargs.values()])
        # A constructor that seeds wants particular values, which follow only if no draw is skipped.
        # The server refuses a plugin that keeps any other random values.
        self._failed |= not torch.equal(self._generator_state, torch.get_rng_state())
        self._failed |= kwargs.get("generator") is not None
        for each in operands:
            self._allocate(each)
            is_own = each.untyped_storage() in self._made
            self.met_foreign_meta |= each.is_meta and not is_own
            # Registering a parameter comes by here too.
            if is_own and isinstance(each, nn.Parameter) and is_large(each) and not self._failed:
                release_tensor(each)
                self._made.add(each.untyped_storage())
        is_deferrable = function in _FACTORIES and kwargs.get("device") is None and not (operands or self._failed)
        if is_deferrable and (blank := function(*args, **kwargs | {"device": "meta"})).nbytes > SMALL_BYTES:
            args, kwargs = deepcopy((args, kwargs | {"device": _CPU, "dtype": blank.dtype}))
            self._deferred[id(blank)], self._factories[id(blank)] = blank, partial(function, *args, **kwargs)
            self._made.add(blank.untyped_storage())
            return blank
        return self._call(function, operands, partial(function, *args, **kwargs))

    def _call(self, function: Any, operands: list[torch.Tensor], call: Callable[[], Any]) -> Any:
        reads_meta = any(each.is_meta for each in operands)
        read = {each.untyped_storage() for each in operands}
        try:
            result = call()
        except Exception:
            self._failed |= reads_meta  # Even if the constructor catches it.
            raise
        written = operands[:1] if function is torch.Tensor.__setitem__ else _tensors_in([result])
        # Some operators accept a meta operand, and leave their real result unwritten.
        self._failed |= reads_meta and not all(each.is_meta for each in written)
        self._made |= {each.untyped_storage() for each in written} - read
        self._generator_state = torch.get_rng_state()
        return _CPU if reads_meta and isinstance(result, torch.device) else result

    def _allocate(self, tensor: torch.Tensor) -> None:
        if self._deferred.pop(id(tensor), None) is not None:
            blank = ref(tensor.untyped_storage())
            swap_data(tensor, self._call(None, [], self._factories.pop(id(tensor))))
            self._failed |= blank() is not None  # A parameter was made of it, and the two must share memory.


def _tensors_in(values: list[Any]) -> list[torch.Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    tensors = (item for item in items if isinstance(item, torch.Tensor) and not nn.parameter.is_lazy(item))
    return [each for each in tensors if each.layout == torch.strided]
