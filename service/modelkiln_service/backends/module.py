"""The eager model: model.py instantiated as an nn.Module with its weights, for torch to script or export."""

from __future__ import annotations

import linecache
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from modelkiln.loading.source import Rewrite, execute_source
from modelkiln.weights.elements import STORAGE, Array
from modelkiln_service.backends.job import BuildJob
from modelkiln_service.backends.source import lower
from modelkiln_service.catalog.initialisers import Computed
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.plan.model import Plan, Tensor
from modelkiln_service.weights.computed import compute
from modelkiln_service.weights.sources import Sources
from modelkiln_service.weights.stream import fill_arrays

SOURCE_FILE = "model.py"
MODULE_NAME = "modelkiln_model"


def make_weights(job: BuildJob) -> tuple[dict[str, torch.Tensor], tuple[Diagnostic, ...]]:
    """The tensors that model.safetensors holds, by name, and the checkpoint's warnings."""
    sources = Sources(job.plan, job.seed, job.checkpoint)
    arrays = {tensor.name: _zeros(tensor) for tensor in job.plan.tensors}
    fill_arrays(job.plan.tensors, sources, job.threads, arrays)
    return {tensor.name: _to_torch(arrays[tensor.name], tensor) for tensor in job.plan.tensors}, sources.warnings


def blank_weights(plan: Plan) -> dict[str, torch.Tensor]:
    """Zeros, which take no memory until something writes to them."""
    return {tensor.name: _to_torch(_zeros(tensor), tensor) for tensor in plan.tensors}


@contextmanager
def instantiate(plan: Plan, weights: Mapping[str, torch.Tensor], rewrite: Rewrite | None = None) -> Iterator[nn.Module]:
    """The model, holding these very tensors. Its source can be inspected until the context ends.

    `rewrite` changes the code that runs. It must keep the line numbers, by which a failure is traced to its node.
    """
    # model.py would raise for a formula that fails, with no word of its node, and would let a NaN by.
    for tensor in {each.weight: each for each in plan.unstored}.values():
        if isinstance(tensor.weight.initialiser, Computed):
            compute(tensor, seed=0)
    # Torch's warnings are for whoever calls it, which is us.
    with imported(lower(plan), rewrite) as source, warnings.catch_warnings(action="ignore"):
        # A plugin may hold tensors outside its state dict, which only its constructor can make.
        with torch.device("cpu" if plan.plugins else "meta"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model: nn.Module = source.Model()
        for tensor in plan.tensors:
            value, blank = weights[tensor.name], lookup(model, tensor.name)
            if plan.plugins:
                # In place, since a plugin may also hold the tensor elsewhere: in a list, or in a closure.
                blank.data, value = value, blank
            elif isinstance(blank, nn.Parameter):
                value = nn.Parameter(value, blank.requires_grad)
            for key in (tensor.name, *tensor.aliases):
                holder, _, name = key.rpartition(".")
                setattr(lookup(model, holder), name, value)
        yield model


def lookup(model: nn.Module, key: str) -> Any:
    """The submodule or tensor at a state-dict key. Unlike `get_parameter`, this works on scripted modules too."""

    def member(holder: Any, name: str) -> Any:
        # A scripted module has attributes of its own, such as `code` and `graph`, that would hide a plugin's.
        tables = (holder._modules, holder._parameters, holder._buffers)
        found = [table[name] for table in tables if name in table]
        return found[0] if found else getattr(holder, name)

    return reduce(member, key.split(".") if key else (), model)


@contextmanager
def imported(text: str, rewrite: Rewrite | None) -> Iterator[ModuleType]:
    """The module's name is written into TorchScript files, so it is fixed, and is registered only during a build."""
    try:
        yield execute_source(MODULE_NAME, SOURCE_FILE, text.encode(), rewrite)
    finally:
        sys.modules.pop(MODULE_NAME, None)
        linecache.cache.pop(SOURCE_FILE, None)


def _zeros(tensor: Tensor) -> Array:
    return np.zeros(math.prod(tensor.weight.shape), STORAGE[tensor.dtype])


def _to_torch(array: Array, tensor: Tensor) -> torch.Tensor:
    # Detached, so that it does not count as a view: torch.export treats those apart.
    return torch.from_numpy(array).view(getattr(torch, tensor.dtype)).view(tensor.weight.shape).detach()
