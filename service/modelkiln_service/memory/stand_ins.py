"""Stand-ins for layers: each distinct layer is profiled once, and every call then only allocates what that one did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from cachetools import LRUCache
from torch import nn

from modelkiln.module_keys import KEY_ATTRIBUTE
from modelkiln_service.backends.module import MODULE_NAME
from modelkiln_service.memory.fake_model import DEVICE, FakeModel
from modelkiln_service.memory.meter import storage_bytes, storage_id
from modelkiln_service.memory.profiles import Layout, Profile, profile
from modelkiln_service.memory.saved_tensors import count_as
from modelkiln_service.memory.spans import Run
from modelkiln_service.plan.model import Plan, join
from modelkiln_service.plan.outline import outline

_ARGUMENTS = (torch.Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)
_NOT_SETTINGS = {*vars(nn.Module()), "forward", KEY_ATTRIBUTE}

_PROFILES: LRUCache[Hashable, Profile | None] = LRUCache(4096)
"""A worker keeps them for later requests, since the candidates of a search have layers in common."""


class StandIns:
    """Takes over the `forward` of each layer that has its weights to itself, and is no plugin's."""

    def __init__(self, plan: Plan, model: FakeModel) -> None:
        self.model, job = model, model.job
        self.cached: list[torch.Tensor] = []
        """Stands for autocast's cache."""
        self.gradients: dict[str, torch.Tensor] = {}
        """One tensor for all those of each layer."""
        self.trained: set[str] = set()
        self.withdrawn: set[str] = set()
        """The layers that run their own code, since a profile does not describe how the model uses them."""
        self.bypassed: set[str] = set()
        """The layers whose weights the run has read itself, as a second method such as `forward_2` does."""
        self._replayed: set[str] = set()
        self._lost_casts = False
        self._anchor = torch.empty(0, requires_grad=True)
        """Gives a layer's outputs a gradient where only its weights need one."""
        settings = model.helpers, job.tp, job.dp > 1, job.mixed_precision, job.keeps_gradients
        paths = _paths_within(plan, {model.locator.path_of(key) for key in model.layers})
        for key, layer in model.layers.items():
            is_own = all(model.weights[model.keys[storage_id(each)]].layer == key for each in layer.parameters())
            if is_own and (identity := _identity(layer)):
                nodes = tuple(paths[model.locator.path_of(key)])
                layer.forward = partial(self._call, key, layer.forward, (settings, identity, nodes))

    def faithful_run(self, run: Callable[[], Run]) -> Run:
        """Runs again where a stand-in turned out to differ from its layer, or a new profile disturbed the run."""
        known = len(self.withdrawn)
        result = self._afresh(run)
        if self._lost_casts or len(self.withdrawn) > known:
            known = len(self.withdrawn)
            result = self._afresh(run)
        if len(self.withdrawn) > known:  # Otherwise each layer of a chain could cost one more run.
            self.withdrawn.update(self.model.layers)
            result = self._afresh(run)
        return result

    def _afresh(self, run: Callable[[], Run]) -> Run:
        for each in (self.cached, self.gradients, self.trained, self.bypassed, self._replayed):
            each.clear()
        self._lost_casts = False
        result = run()
        self.withdrawn |= self.bypassed & self._replayed  # Their gradients would count twice.
        return result

    def _call(self, key: str, forward: Callable[..., Any], identity: Hashable, /, *args: Any, **kwargs: Any) -> Any:
        casts = torch.is_autocast_enabled(DEVICE)
        if casts and key in self._replayed and not self.model.meter.in_backward:
            self.withdrawn.add(key)  # Autocast casts its weights in the first call only.
        if key in self.withdrawn or kwargs or not all(isinstance(each, _ARGUMENTS) for each in args):
            return forward(*args, **kwargs)
        layer = self.model.layers[key]
        inputs = tuple(Layout.of(each) if isinstance(each, torch.Tensor) else each for each in args)
        call = identity, inputs, tuple(map(type, inputs)), layer.training, torch.is_grad_enabled()
        if call not in _PROFILES:
            self._lost_casts |= casts  # A profile empties autocast's cache.
            _PROFILES[call] = profile(self.model, layer, forward, inputs)
        if (found := _PROFILES[call]) is None:
            return forward(*args)
        self._replayed.add(key)
        outputs = _Replay.apply(self, key, found, self._anchor, *args)  # type: ignore[no-untyped-call]
        return outputs if found.is_tuple else outputs[0]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, owner: StandIns, key: str, found: Profile, _: torch.Tensor, *args: Any) -> Any:
        context.call = owner, key, found
        wanting = zip(args, found.gradients, strict=True)
        context.types = [(each.shape, each.dtype) if is_wanted else None for each, is_wanted in wanting]
        context.set_materialize_grads(False)

        owner.model.meter.spike(found.forward_rise)
        owner.model.meter.caveats.update(found.caveats)
        outputs = tuple(each and each.empty() for each in found.outputs)
        made = zip(outputs, found.outputs, strict=True)
        context.mark_non_differentiable(*(each for each, layout in made if layout and not layout.requires_grad))
        ends: list[Any] = [*args, *outputs]
        path, within = owner.model.running.module_path(), _allocate(found.kept_bytes)
        count_as(within, {join(path, inner): size for inner, size in found.saved_within.items()})
        for at, inner in found.saved_ends.items():
            count_as(ends[at], {join(path, inner): storage_bytes(ends[at])})
        context.save_for_backward(*(ends[at] for at in found.saved_ends), within)
        owner.cached += [_allocate(found.cached_bytes)] if found.cached_bytes else []
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        owner, key, found = context.call
        if any(
            given is None and out and out.requires_grad for given, out in zip(gradients, found.outputs, strict=True)
        ):
            owner.withdrawn.add(key)  # A profile takes every output to be used.
        saved = context.saved_tensors  # Within a recomputed block, this runs that block again.
        owner.model.meter.spike(found.backward_rise)
        # The layer frees what it saved as it makes its gradients, and the engine would free it only afterwards.
        del saved
        context.maybe_clear_saved_tensors()
        owner.trained.update(join(key, name) for name in found.trained)
        if not owner.model.job.keeps_gradients and key not in owner.gradients:
            parameters = map(owner.model.layers[key].get_parameter, found.trained)
            owner.gradients[key] = _allocate(sum(each.nbytes for each in parameters))
        return None, None, None, None, *(each and torch.empty(each[0], dtype=each[1]) for each in context.types)


def _allocate(size_bytes: int) -> torch.Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8)


def _paths_within(plan: Plan, layers: set[str]) -> dict[str, list[str]]:
    """The nodes of each layer, by the layer's path. A profile names them, and the code need not."""
    holders, paths = {path: path for path in layers}, defaultdict(list)
    for row in outline(plan):
        if holder := holders.get(row.parent):
            holders[row.path] = holder
            paths[holder].append(row.path.removeprefix(holder))
    return paths


def _identity(layer: nn.Module) -> Hashable | None:
    """Equal for layers that run the same code on the same shapes. None for a plugin's, which may depend on anything."""
    parts: list[Hashable] = []
    for name, module in layer.named_modules():
        kind = type(module)
        if kind.__module__ == MODULE_NAME:
            code: object = tuple(each.__code__ for key, each in vars(kind).items() if key.startswith("forward"))
        elif kind.__module__.startswith("torch.nn."):
            code = kind
        else:
            return None
        settings = [each for each in vars(module).items() if each[0] not in _NOT_SETTINGS]
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        parts.append((name, code, repr(settings), *((key, t.shape, t.dtype, t.requires_grad) for key, t in tensors)))
    # Which names stand for one module, or one tensor.
    first: dict[int, str] = {}
    named = [*layer.named_modules(remove_duplicate=False), *layer.named_parameters(remove_duplicate=False)]
    return (*parts, *((name, first.setdefault(id(each), name)) for name, each in named))
