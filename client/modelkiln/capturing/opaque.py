"""Runs a module whose inside is not recorded, such as a plugin, only to learn what types it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from modelkiln import torch_compat
from modelkiln.capturing.module_state import restored
from modelkiln.capturing.numbers import TracedNumber, plain
from modelkiln.capturing.steps import mapped


def sample_result(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], fake_of: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    """On fake tensors if it can, and otherwise on real ones. `fake_of` gives a tensor's type in this run."""

    def attempt(context: AbstractContextManager[object], is_real: bool) -> Any:
        def made(argument: Any, is_held: bool = False) -> Any:
            if not isinstance(argument, torch.Tensor):
                return plain(argument)
            shape, dtype = types[id(argument)]
            if is_held and is_real and type(argument.data) is torch.Tensor and not argument.is_meta:
                return argument.detach().to("cpu", dtype, copy=True)
            values = torch.rand(shape) / (max(shape[1:], default=1) if is_held else 1)
            return values.to(dtype)

        with restored(module), torch.random.fork_rng(devices=[]), context, torch.no_grad():
            tensors = {name: made(each, is_held=True) for name, each in state.items()}
            return torch.func.functional_call(module, tensors, mapped(args, made), mapped(kwargs, made))

    state = dict([*module.named_parameters(), *module.named_buffers()])
    types: dict[int, tuple[torch.Size, torch.dtype]] = {}

    def note(argument: Any) -> None:
        if isinstance(argument, torch.Tensor):
            types[id(argument)] = fake_of(argument).shape, fake_of(argument).dtype

    mapped([state, args, kwargs], note)
    with suppress(Exception):
        return attempt(torch_compat.FakeTensorMode(allow_non_fake_inputs=True), is_real=False)
    return attempt(nullcontext(), is_real=True)


def unwirable_argument(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The first that is neither a tensor nor at its default, if there is one. A node's ports take only tensors."""
    signature = inspect.signature(type(module).forward)
    for name, value in list(signature.bind(module, *args, **kwargs).arguments.items())[1:]:
        default = signature.parameters[name].default
        is_default = not isinstance(value, TracedNumber) and type(value) is type(default) and value == default
        if not (isinstance(value, torch.Tensor) or is_default):
            return name
    return ""
