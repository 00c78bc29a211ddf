"""A trial construction of a plugin with its weights on the meta device, which is kept only if nothing needs values.

Small tensors that are not random stay real, so a plugin can compute a table, such as rotary frequencies, beside
weights of any size.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modelkiln.loading.swapping import release, stored_tensors

SMALL_BYTES = 1 << 20
_META = torch.device("meta")
_UNDETERMINED = {torch.empty, torch.empty_strided, torch.rand, torch.randn, torch.randint, torch.randperm}
_FACTORIES = {*_UNDETERMINED, torch.zeros, torch.ones, torch.full, torch.eye, torch.arange, torch.linspace}


def try_on_meta(construct: Callable[[], nn.Module]) -> nn.Module | None:
    """None if the plugin needs real tensors. Otherwise all that it keeps outside its state dict has true values."""
    trial = _Trial()
    try:
        with torch.device("cpu"), trial:
            module = construct()
    except Exception:  # If the meta device is not the cause, the real construction raises it again.
        return None
    stored = {id(each.untyped_storage()) for each in stored_tensors(module)}
    # The draws that were skipped would have moved the generator.
    has_other_draws = trial.drew and any(id(each) not in stored for each in trial.storages)
    # Once the weights have let go of their storages, any that is left on meta is one that no build would fill.
    release(module, lambda tensor: tensor.is_meta)
    has_unstored_meta = any(each.device == _META for each in trial.storages)
    held = (value for each in module.modules() for value in vars(each).values() if isinstance(value, torch.device))
    return None if trial.needs_values or has_other_draws or has_unstored_meta or _META in held else module


class _Trial(TorchFunctionMode):
    def __init__(self) -> None:
        self.needs_values = self.drew = False
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands, state = _tensors_in([*args, *kwargs.values()]), torch.get_rng_state()
        reads_meta = any(each.is_meta for each in operands)
        try:
            result = self._call(function, args, kwargs)
        except Exception:
            self.needs_values |= reads_meta  # Even if the constructor catches it.
            raise
        results = _tensors_in([result])
        # Some operators accept a meta operand, and leave their real result unwritten.
        written = operands[:1] if function is torch.Tensor.__setitem__ else results
        self.needs_values |= reads_meta and not all(each.is_meta for each in written)
        self.drew |= not reads_meta and ("generator" in kwargs or not torch.equal(state, torch.get_rng_state()))
        self.storages.update(each.untyped_storage() for each in results)
        return result

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _FACTORIES and kwargs.get("device") is None:
            blank = function(*args, **kwargs | {"device": "meta"})
            if function in _UNDETERMINED or blank.nbytes > SMALL_BYTES:
                return blank
        return function(*args, **kwargs)


def _tensors_in(values: list[Any]) -> list[torch.Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in items if isinstance(item, torch.Tensor)]
