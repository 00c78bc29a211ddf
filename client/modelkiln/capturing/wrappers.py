"""torch's wrappers that change how a module runs, and not what it computes. A capture goes straight through them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from modelkiln.torch_compat import CHECKPOINTED_MODULE, COMPILED_MODULE

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def wrapped(module: nn.Module) -> nn.Module | None:
    """What a wrapper holds."""
    names = ["module"] if isinstance(module, _PARALLEL) else [CHECKPOINTED_MODULE, COMPILED_MODULE]
    return next((child for name, child in module.named_children() if name in names), None)


def innermost(module: nn.Module) -> nn.Module:
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


def adds_no_key(module: nn.Module) -> bool:
    """Activation checkpointing keeps its wrapper out of the state dict's keys. The others do not."""
    return any(name == CHECKPOINTED_MODULE for name, _ in module.named_children())


@contextmanager
def bypassed(root: nn.Module) -> Iterator[None]:
    """Use it within `restored`, which gives each wrapper its own forward back."""
    for module in root.modules():
        if (inner := wrapped(module)) is not None:
            vars(module)["forward"] = inner.__call__
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield
