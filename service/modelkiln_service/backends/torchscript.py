"""model.pt: TorchScript, by scripting, so that the file obeys `train()` and `eval()`.

Compiling takes most of the time and does not depend on the weights. So the model is compiled once, into a skeleton:
a scripted module whose tensors are empty. Each build lends the skeleton its weights, and saves it.

A file that holds a plugin is loaded and called before it is delivered, and is traced if scripting does not serve.
Both depend on the weights and the constraints, so its skeleton is not kept.

Torch never frees a class that it has scripted. The server replaces a worker that has grown by that.
"""

from __future__ import annotations

import hashlib
import io
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from modelkiln.torch_compat import call_prepare_scriptable_func, jit_recursive, load, save, script
from modelkiln_service.backends.failures import first_cause
from modelkiln_service.backends.job import BuildJob, Output, Unsupported, distinct_layers
from modelkiln_service.backends.module import blank_weights, instantiate, lookup, make_weights
from modelkiln_service.backends.source import lower
from modelkiln_service.backends.torchscript_trials import Kind, Outcome, Trial, compare, first_wrong_layer, trials
from modelkiln_service.backends.tracing import judge, trace
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan

_SKELETONS_KEPT = 8
_SLOW_START_NODES = 1000
_PLACE_IN_SOURCE = re.compile(r'File "(?:[^"]*/)?(?P<file>[^"/]+)", line (?P<line>\d+)')


_skeletons: OrderedDict[object, ScriptModule] = OrderedDict()


def build(job: BuildJob, output: Output) -> Sequence[Diagnostic]:
    path = output.scratch / "model.pt"
    if job.plan.plugins:
        found = _write_with_plugins(job, path)
    else:
        weights, found = make_weights(job)
        _save(_kept_skeleton(job), weights, job.plan, path)
    output.adopt(path)
    return [*found, *_slow_start(job.plan)]


def check_torch() -> None:
    """Raises if this torch cannot make a TorchScript file. It also pays for what the first build would import."""
    with warnings.catch_warnings(action="ignore"):
        if not isinstance(script(nn.Identity()), ScriptModule):
            raise RuntimeError("scripting is switched off by PYTORCH_JIT")
        saved = io.BytesIO()
        save(_script(nn.Sequential(nn.Linear(1, 1), nn.ReLU())), saved)
        load(io.BytesIO(saved.getvalue()))


def _kept_skeleton(job: BuildJob) -> ScriptModule:
    """Scripting reads only the source, so a skeleton serves whatever the inputs and the constraints."""
    key = (hashlib.sha256(lower(job.plan).encode()).digest(), job.mode == "eval")
    if key not in _skeletons:
        with instantiate(job.plan, blank_weights(job.plan)) as model:
            _skeletons[key] = _scripted(model, job)
    _skeletons.move_to_end(key)
    if len(_skeletons) > _SKELETONS_KEPT:
        _skeletons.popitem(last=False)
    return _skeletons[key]


def _write_with_plugins(job: BuildJob, path: Path) -> tuple[Diagnostic, ...]:
    plan = job.plan
    with instantiate(plan, blank_weights(plan)) as model:
        tried = list(trials(plan, model.eval()))
    try:
        # Anew, since a call may leave a cache in a plugin.
        with instantiate(plan, blank_weights(plan)) as model:
            scripted = _scripted(model, job)
        return _write_scripted(scripted, job, tried, path)
    except Unsupported as failure:
        cause = Unsupported(failure.reason, failure.node)
    return _write_traced(job, [trial for trial in tried if trial.kind is not Kind.OPTIONAL], cause, path)


def _write_scripted(
    scripted: ScriptModule, job: BuildJob, tried: Sequence[Trial], path: Path
) -> tuple[Diagnostic, ...]:
    with _written(scripted, job, path) as (file, model, found):
        outcomes: list[Outcome] = []
        for mode in ("eval", "train"):
            for each in compare(file.train(mode == "train"), model.train(mode == "train"), tried):
                if not each.is_right:
                    fault = f"fails ({each.error})" if each.error else "is wrong"
                    node = first_wrong_layer(file, model, each.trial, job.plan)
                    raise Unsupported(f"{fault} when scripted, in {mode} mode {each.trial.where}", node)
                outcomes.append(each)
    return (*found, *_untried(outcomes))


def _write_traced(job: BuildJob, tried: Sequence[Trial], cause: Unsupported, path: Path) -> tuple[Diagnostic, ...]:
    traced = trace(job, tried, cause)
    with _written(_strip_weights(traced.module, job.plan), job, path) as (file, model, found):
        outcomes = list(compare(file, model.train(job.mode == "train"), tried))
    return (*found, *judge(traced, outcomes, job, cause), *_untried(outcomes))


@contextmanager
def _written(
    skeleton: ScriptModule, job: BuildJob, path: Path
) -> Iterator[tuple[ScriptModule, nn.Module, tuple[Diagnostic, ...]]]:
    """Saves the file. Gives it as its user will load it, the eager model, and the checkpoint's warnings."""
    weights, found = make_weights(job)
    _save(skeleton, weights, job.plan, path)
    with instantiate(job.plan, weights) as model:
        yield load(path), model, found


def _save(skeleton: ScriptModule, weights: Mapping[str, torch.Tensor], plan: Plan, path: Path) -> None:
    try:
        for name, weight in weights.items():
            # In place, so that ties hold, and so do the lists of weights that recurrent layers keep.
            lookup(skeleton, name).data = weight
        with warnings.catch_warnings(action="ignore"):
            save(skeleton, path)
    finally:
        _drop_weights(skeleton, plan)


def _scripted(model: nn.Module, job: BuildJob) -> ScriptModule:
    try:
        return _strip_weights(_script(model.train(job.mode != "eval")), job.plan)
    except Exception as error:
        raise _unscriptable(model, job.plan) or Unsupported(f"cannot be scripted: {first_cause(error)}") from error


def _script(module: nn.Module) -> ScriptModule:
    """`torch.jit.script`, but that parses a class's methods again for every instance, which is half of its time."""
    parsed: dict[object, object] = {}

    def methods_of(instance: Any) -> object:
        kind = instance if "forward" in vars(instance) else type(instance)
        if kind not in parsed:
            parsed[kind] = jit_recursive.infer_methods_to_compile(instance)
        return parsed[kind]

    try:
        prepared = call_prepare_scriptable_func(module)
        scripted: ScriptModule = jit_recursive.create_script_module(prepared, methods_of)
    except Exception:
        # Torch would remember the half-made class, and answer each later try with "can't redefine method".
        jit_recursive.concrete_type_store = jit_recursive.ConcreteTypeStore()
        raise
    return scripted


def _unscriptable(model: nn.Module, plan: Plan) -> Unsupported | None:
    """Scripts the layers one by one, to find which is at fault."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for placed in distinct_layers(plan).values():
        try:
            if placed.key in modules:
                # Some code scripts and saves, and then cannot be loaded.
                load(io.BytesIO(_script(modules[placed.key]).save_to_buffer()))
        except Exception as error:
            place = _PLACE_IN_SOURCE.search(str(error))
            at = f" ({place['file']}:{place['line']})" if place else ""
            return Unsupported(f"cannot be scripted: {first_cause(error)}{at}", placed)
    return None


def _strip_weights(compiled: ScriptModule, plan: Plan) -> ScriptModule:
    """A copy without weights, and without debug records, which hold the paths of this machine's source files."""
    _drop_weights(compiled, plan)
    hollow = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(compiled.save_to_buffer())) as archive, zipfile.ZipFile(hollow, "w") as copy:
        for name in archive.namelist():
            if not name.endswith(".debug_pkl"):
                copy.writestr(name, archive.read(name))
    hollow.seek(0)
    with warnings.catch_warnings(action="ignore"):
        loaded: ScriptModule = load(hollow)
    return loaded


def _drop_weights(model: ScriptModule, plan: Plan) -> None:
    for tensor in plan.tensors:
        held = lookup(model, tensor.name)
        held.data = held.new_empty(0)


def _untried(outcomes: Sequence[Outcome]) -> Iterator[Diagnostic]:
    if not outcomes:
        message = "model.pt was never called, since the model refuses every input that was made up for it"
        yield Diagnostic(Code.FORMAT_CAVEAT, message, hint="compare it with the python format on real inputs")


def _slow_start(plan: Plan) -> Iterator[Diagnostic]:
    if (nodes := plan.root.totals.nodes) > _SLOW_START_NODES:
        yield Diagnostic(
            Code.FORMAT_CAVEAT,
            f"TorchScript optimises all {nodes:,} nodes as one graph, so the first two calls of model.pt may be slow",
            hint="call it under torch.jit.optimized_execution(False), or use the python format",
        )
