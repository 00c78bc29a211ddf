"""model.pt: TorchScript, by scripting, so that the file obeys `train()` and `eval()`.

Compiling takes most of the time and does not depend on the weights. So the model is compiled once, into a skeleton:
a scripted module whose tensors are empty. Each build lends the skeleton its weights, and saves it.

Torch never frees a class that it has scripted. The server replaces a worker that has grown by that.
"""

from __future__ import annotations

import hashlib
import io
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from modelkiln import torch_compat
from modelkiln_service.analysis.plan import Plan
from modelkiln_service.backends.failures import first_cause
from modelkiln_service.backends.job import BuildJob, Output, Unsupported, distinct_layers
from modelkiln_service.backends.module import blank_weights, instantiate, lookup, make_weights
from modelkiln_service.backends.source import lower
from modelkiln_service.backends.tracing import trace
from modelkiln_service.diagnostics import Code, Diagnostic

_SKELETONS_KEPT = 8
_SLOW_START_NODES = 1000
_PLACE_IN_SOURCE = re.compile(r'File "(?:[^"]*/)?(?P<file>[^"/]+)", line (?P<line>\d+)')


class _Skeleton(NamedTuple):
    model: torch.jit.ScriptModule
    warnings: tuple[Diagnostic, ...]


_skeletons: OrderedDict[object, _Skeleton] = OrderedDict()


def build(job: BuildJob, output: Output) -> Sequence[Diagnostic]:
    weights, checkpoint_warnings = make_weights(job)
    model, caveats = _skeleton(job)
    path = output.scratch / "model.pt"
    try:
        for name, weight in weights.items():
            # In place, so that ties hold, and so do the lists of weights that recurrent layers keep.
            lookup(model, name).data = weight
        with warnings.catch_warnings(action="ignore"):
            torch_compat.save(model, path)
    finally:
        _drop_weights(model, job.plan)
    output.adopt(path)
    return [*checkpoint_warnings, *caveats, *_slow_start(job.plan)]


def warm_up() -> None:
    with warnings.catch_warnings(action="ignore"):
        _script(nn.Sequential(nn.Linear(1, 1), nn.ReLU()))


def _skeleton(job: BuildJob) -> _Skeleton:
    plan = job.plan
    key = (hashlib.sha256(lower(plan).encode()).digest(), plan.plugins, job.mode, tuple(plan.inputs.items()))
    if key not in _skeletons:
        _skeletons[key] = _compile(job)
    _skeletons.move_to_end(key)
    if len(_skeletons) > _SKELETONS_KEPT:
        _skeletons.popitem(last=False)
    return _skeletons[key]


def _compile(job: BuildJob) -> _Skeleton:
    plan = job.plan
    with instantiate(plan, blank_weights(plan)) as model:
        try:
            return _Skeleton(_hollowed(_script(model.train(job.mode != "eval")), plan), ())
        except Exception as error:
            culprit = _unscriptable(model, plan) or Unsupported(f"cannot be scripted: {first_cause(error)}")
            if not plan.plugins:
                raise culprit from error
    # A trace is judged by its results, which zeros would make all alike.
    with instantiate(plan, make_weights(job)[0]) as model:
        traced, caveats = trace(model, job, culprit)
        return _Skeleton(_hollowed(traced, plan), caveats)


def _script(module: nn.Module) -> torch.jit.ScriptModule:
    """`torch.jit.script`, but that parses a class's methods again for every instance, which is half of its time."""
    parsed: dict[object, object] = {}

    def methods_of(instance: Any) -> object:
        kind = instance if "forward" in vars(instance) else type(instance)
        if kind not in parsed:
            parsed[kind] = torch_compat.jit_recursive.infer_methods_to_compile(instance)
        return parsed[kind]

    try:
        prepared = torch_compat.call_prepare_scriptable_func(module)
        scripted: torch.jit.ScriptModule = torch_compat.jit_recursive.create_script_module(prepared, methods_of)
    except Exception:
        # Torch would remember the half-made class, and answer each later try with "can't redefine method".
        torch_compat.jit_recursive.concrete_type_store = torch_compat.jit_recursive.ConcreteTypeStore()
        raise
    return scripted


def _unscriptable(model: nn.Module, plan: Plan) -> Unsupported | None:
    """Scripts the layers one by one, to find which is at fault."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for placed in distinct_layers(plan).values():
        try:
            if placed.key in modules:
                # Some code scripts and saves, and then cannot be loaded.
                torch_compat.load(io.BytesIO(_script(modules[placed.key]).save_to_buffer()))
        except Exception as error:
            place = _PLACE_IN_SOURCE.search(str(error))
            at = f" ({place['file']}:{place['line']})" if place else ""
            return Unsupported(f"cannot be scripted: {first_cause(error)}{at}", placed)
    return None


def _hollowed(compiled: torch.jit.ScriptModule, plan: Plan) -> torch.jit.ScriptModule:
    """A copy without weights, and without debug records, which hold the paths of this machine's source files."""
    _drop_weights(compiled, plan)
    hollow = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(compiled.save_to_buffer())) as archive, zipfile.ZipFile(hollow, "w") as copy:
        for name in archive.namelist():
            if not name.endswith(".debug_pkl"):
                copy.writestr(name, archive.read(name))
    hollow.seek(0)
    loaded: torch.jit.ScriptModule = torch_compat.load(hollow)
    return loaded


def _drop_weights(model: torch.jit.ScriptModule, plan: Plan) -> None:
    for tensor in plan.tensors:
        held = lookup(model, tensor.name)
        held.data = held.new_empty(0)


def _slow_start(plan: Plan) -> Iterator[Diagnostic]:
    if (nodes := plan.root.totals.nodes) > _SLOW_START_NODES:
        yield Diagnostic(
            Code.FORMAT_CAVEAT,
            f"TorchScript optimises all {nodes:,} nodes as one graph, so the first two calls of model.pt may be slow",
            hint="call it under torch.jit.optimized_execution(False), or use the python format",
        )
