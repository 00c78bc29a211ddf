"""The model of one rank: model.py on fake tensors, which have shapes and a device, and no memory."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from modelkiln.loading.meta_build import build_on_meta, plugin_modules, wrap_plugin_calls
from modelkiln.loading.swapping import tensor_attributes
from modelkiln.tensor_parallel.one_rank import as_one_rank
from modelkiln.torch_compat import FakeTensor, FakeTensorMode, plain_fake_tensors
from modelkiln_service.backends.locating import NodeLocator
from modelkiln_service.backends.module import imported, lookup
from modelkiln_service.backends.source import lower
from modelkiln_service.memory import assumed_values
from modelkiln_service.memory.job import TrainingJob
from modelkiln_service.memory.meter import Meter, storage_id, tensors_in
from modelkiln_service.memory.saved_tensors import RunningNode, SavedTensors
from modelkiln_service.memory.schedules import Weight
from modelkiln_service.plan.model import Plan, join

DEVICE = "cpu"
FAKE_MODE = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@dataclass(eq=False)
class FakeModel:
    module: nn.Module
    job: TrainingJob
    helpers: str
    """The source of the functions that its classes call."""
    meter: Meter
    locator: NodeLocator
    running: RunningNode
    layers: Mapping[str, nn.Module]
    """The items of its outermost ModuleLists."""
    weights: Mapping[str, Weight]
    keys: Mapping[int, str]
    """Of its parameters and buffers, by `storage_id`."""
    saved: SavedTensors

    def __post_init__(self) -> None:
        for key in self.job.recomputed:
            module = lookup(self.module, key)
            module.forward, module.is_recomputed = partial(self._recompute, module.forward), True

    @contextmanager
    def recording_saved(self) -> Iterator[SavedTensors]:
        outer, self.saved = self.saved, SavedTensors(self.running, self.keys)
        try:
            with self.saved.recording():
                yield self.saved
        finally:
            self.saved = outer

    @contextmanager
    def watching_gradients(self, module: nn.Module) -> Iterator[set[str]]:
        """Starts from no gradients, or from an earlier microbatch's. Gives the keys of the parameters that get one."""
        reached: set[str] = set()
        blank = cache(torch.empty)  # Gradients that hold no values can be one tensor.
        with ExitStack() as stack:
            for key, each in module.named_parameters():
                if each.requires_grad:
                    stack.callback(setattr, each, "grad", each.grad)
                    each.grad = blank(each.shape, dtype=each.dtype) if self.job.keeps_gradients else None
                    stack.enter_context(each.register_hook(lambda _, key=key: reached.add(key)))
            yield reached

    def autocast(self, *, enabled: bool = True) -> torch.autocast:
        dtype = self.job.mixed_precision if self.job.dp == 1 else None
        return torch.autocast(DEVICE, getattr(torch, dtype or "bfloat16"), enabled and dtype is not None)

    def _recompute(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Arguments that passed through the hooks would come back as copies, and attention asks if `query is key`.
        result = checkpoint(partial(forward, *args, **kwargs), use_reentrant=False, preserve_rng_state=False)
        if any(each.requires_grad for each in tensors_in(result)):
            for each in tensors_in([args, kwargs]):
                self.saved.add(each)
        return result


@contextmanager
def fake_model(plan: Plan, job: TrainingJob) -> Iterator[FakeModel]:
    text = lower(plan)
    rewrite = partial(wrap_plugin_calls, modules=plugin_modules(text)) if plan.plugins else None
    with imported(text, rewrite) as source, warnings.catch_warnings(action="ignore"), plain_fake_tensors():
        vars(source).update(assumed_values.HELPERS)
        module = build_on_meta(source.Model, plugins_too=True)
        if job.tp > 1:
            as_one_rank(module, job.tp)
        layers, stored = dict(_layers(module, "")), _named_tensors(module)
        gathered = getattr(torch, job.mixed_precision) if job.mixed_precision and job.dp > 1 else None
        _make_fake(module, gathered)
        if gathered is not None:
            for wrapped in (module, *layers.values()):
                wrapped.register_forward_pre_hook(partial(_cast_inputs, gathered), with_kwargs=True)
        tensors, owners = _named_tensors(module), _owners(module, layers)
        weights = {key: _weight(each, stored[key].dtype, owners.get(id(each), "")) for key, each in tensors.items()}
        keys = {storage_id(each): key for key, each in tensors.items()}
        with FAKE_MODE:
            meter, locator = Meter(assumed_values.OPERATORS), NodeLocator(plan)
            running, helpers = RunningNode(module, locator), text.partition("\n\n\nclass ")[0]
            saved = SavedTensors(running, keys)
            # oneDNN's LSTM saves a workspace whose size fake tensors do not know, so torch's own loop is followed.
            with meter, running.following(), torch.backends.mkldnn.flags(not has_lstm(module), allow_tf32=None):
                yield FakeModel(module, job, helpers, meter, locator, running, layers, weights, keys, saved)


def has_lstm(module: nn.Module) -> bool:
    return any(isinstance(each, nn.LSTM) for each in module.modules())


def _named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _weight(tensor: torch.Tensor, stored: torch.dtype, layer: str) -> Weight:
    is_parameter = isinstance(tensor, nn.Parameter)
    name = str(stored).removeprefix("torch.")
    return Weight(tuple(tensor.shape), name, stored.itemsize, tensor.element_size(), is_parameter, layer)


def _make_fake(model: nn.Module, gathered: torch.dtype | None) -> None:
    """Tied tensors stay tied. `gathered` is FSDP2's `param_dtype`."""
    fakes: dict[int, torch.Tensor] = {}
    for module, name, old in list(tensor_attributes(model)):
        if id(old) not in fakes:
            is_parameter = isinstance(old, nn.Parameter)
            dtype = gathered if gathered and is_parameter and old.is_floating_point() else old.dtype
            fake = FakeTensor(FAKE_MODE, torch.empty(old.shape, dtype=dtype, device="meta"), torch.device(DEVICE))
            fakes[id(old)] = nn.Parameter(fake, old.requires_grad) if is_parameter else fake
        setattr(module, name, fakes[id(old)])


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As FSDP2 does for each module that it wraps."""

    def cast(value: Any) -> Any:
        is_other_float = torch.is_tensor(value) and value.is_floating_point() and value.dtype != dtype
        return value.to(dtype) if is_other_float else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


def _layers(module: nn.Module, key: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield join(key, name), child
        else:
            yield from _layers(child, join(key, name))


def _owners(model: nn.Module, layers: Mapping[str, nn.Module]) -> dict[int, str]:
    """By a tensor's id, the key of the one layer that holds it. What several layers hold is the root's."""
    holders = {id(inner): key for key, layer in layers.items() for inner in layer.modules()}
    owners: dict[int, str] = {}
    for key, layer in layers.items():
        for each in _named_tensors(layer).values():
            owners[id(each)] = "" if id(each) in owners else key
    return owners | {id(each): "" for module, _, each in tensor_attributes(model) if id(module) not in holders}
