"""The writer of model.pt. It scripts the model, so that the file obeys `train()` and `eval()`.

Compiling takes most of the time and does not depend on the weights. So the scripted module is kept in an LRU cache with
empty tensors, and each build puts its weights in, saves it, and takes them out again.

A file that holds a plugin is loaded and verified before it is delivered, and is traced if scripting does not serve.
Both depend on the weights and the constraints, so it is not cached.

Torch never frees a class that it has scripted. The server replaces a worker that has grown by that.
"""

from __future__ import annotations

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import nn
from torch.jit import ScriptModule

from modelkiln.torch_compat import call_prepare_scriptable_func, jit_recursive, load, save, script
from modelkiln_service.backends.failures import root_cause
from modelkiln_service.backends.job import BuildJob, BuildOutput, Unsupported, distinct_layers
from modelkiln_service.backends.module import blank_weights, instantiate, lookup, make_weights
from modelkiln_service.backends.source import lower
from modelkiln_service.backends.torchscript.tracing import trace, trace_warnings
from modelkiln_service.backends.torchscript.verifier import describe, first_wrong_layer, samples_for, tolerance
from modelkiln_service.backends.verification.comparison import Comparison, references
from modelkiln_service.backends.verification.samples import Sample, SampleKind
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan

_CACHED_MODULES = 8
_SLOW_START_NODES = 1000
_PLACE_IN_SOURCE = re.compile(r'File "(?:[^"]*/)?(?P<file>[^"/]+)", line (?P<line>\d+)')


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    path = output.scratch / "model.pt"
    if job.plan.plugins:
        caveats = _write_with_plugins(job, path)
    else:
        weights, caveats = make_weights(job)
        _save(_cached_scripted(job), weights, job.plan, path)
    output.adopt(path)
    return [*caveats, *_slow_start_warning(job.plan)]


def check_torch() -> None:
    """Raises if this torch cannot make a TorchScript file. It also pays for what the first build would import."""
    with warnings.catch_warnings(action="ignore"):
        if not isinstance(script(nn.Identity()), ScriptModule):
            raise RuntimeError("scripting is switched off by PYTORCH_JIT")
        saved = io.BytesIO()
        save(_script(nn.Sequential(nn.Linear(1, 1), nn.ReLU())), saved)
        load(io.BytesIO(saved.getvalue()))


@cached(LRUCache(_CACHED_MODULES), key=lambda job: (lower(job.plan), job.mode == "eval"))
def _cached_scripted(job: BuildJob) -> ScriptModule:
    """Scripting reads only the source, so the result serves whatever the inputs and the constraints."""
    return _scripted(job)


def _write_with_plugins(job: BuildJob, path: Path) -> tuple[Diagnostic, ...]:
    plan = job.plan
    with instantiate(plan, blank_weights(plan)) as model:
        samples = list(samples_for(plan, model.eval()))
    try:
        return _write_scripted(job, samples, path)
    except Unsupported as failure:
        cause = Unsupported(failure.reason, failure.node)
    return _write_traced(job, [each for each in samples if each.kind is not SampleKind.OPTIONAL], cause, path)


def _write_scripted(job: BuildJob, samples: Sequence[Sample], path: Path) -> tuple[Diagnostic, ...]:
    comparisons: list[Comparison] = []
    with _written(_scripted(job), job, path) as (file, model, caveats):
        for mode in ("eval", "train"):
            for reference in references(samples, model.train(mode == "train"), tolerance):
                comparisons.append(found := reference.compare(file.train(mode == "train")))
                if not found.is_right:
                    fault = "is wrong" if found.error is None else f"fails ({describe(found.error)})"
                    node = first_wrong_layer(file, model, found.sample, job.plan)
                    raise Unsupported(f"{fault} when scripted, in {mode} mode {found.sample.where}", node)
    return (*caveats, *_unverified_warning(comparisons))


def _write_traced(job: BuildJob, samples: Sequence[Sample], cause: Unsupported, path: Path) -> tuple[Diagnostic, ...]:
    traced = trace(job, samples, cause)
    with _written(_strip_weights(traced.module, job.plan), job, path) as (file, model, caveats):
        comparisons = [each.compare(file) for each in references(samples, model.train(job.mode == "train"), tolerance)]
    return (*caveats, *trace_warnings(traced, comparisons, job, cause), *_unverified_warning(comparisons))


@contextmanager
def _written(
    compiled: ScriptModule, job: BuildJob, path: Path
) -> Iterator[tuple[ScriptModule, nn.Module, tuple[Diagnostic, ...]]]:
    """Saves the file. Yields it as its user will load it, the eager model, and the checkpoint's warnings."""
    weights, caveats = make_weights(job)
    _save(compiled, weights, job.plan, path)
    with instantiate(job.plan, weights) as model:
        yield load(path), model, caveats


def _save(compiled: ScriptModule, weights: Mapping[str, torch.Tensor], plan: Plan, path: Path) -> None:
    try:
        for name, weight in weights.items():
            # In place, so that ties hold, and so do the lists of weights that recurrent layers keep.
            lookup(compiled, name).data = weight
        with warnings.catch_warnings(action="ignore"):
            save(compiled, path)
    finally:
        _drop_weights(compiled, plan)


def _scripted(job: BuildJob) -> ScriptModule:
    """Without weights, and from a new instance, since a call may leave a cache in a plugin."""
    plan = job.plan
    with instantiate(plan, blank_weights(plan)) as model:
        try:
            return _strip_weights(_script(model.train(job.mode != "eval")), plan)
        except Exception as error:
            raise _unscriptable(model, plan) or Unsupported(f"cannot be scripted: {root_cause(error)}") from error


def _script(module: nn.Module) -> ScriptModule:
    """`torch.jit.script`, parsing each class's methods once. Torch spends half its time doing so per instance."""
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
            return Unsupported(f"cannot be scripted: {root_cause(error)}{at}", placed)
    return None


def _strip_weights(compiled: ScriptModule, plan: Plan) -> ScriptModule:
    """A copy without weights, and without debug records, which hold the paths of this machine's source files."""
    _drop_weights(compiled, plan)
    stripped = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(compiled.save_to_buffer())) as archive, zipfile.ZipFile(stripped, "w") as copy:
        for name in archive.namelist():
            if not name.endswith(".debug_pkl"):
                copy.writestr(name, archive.read(name))
    stripped.seek(0)
    with warnings.catch_warnings(action="ignore"):
        loaded: ScriptModule = load(stripped)
    return loaded


def _drop_weights(model: ScriptModule, plan: Plan) -> None:
    for tensor in plan.tensors:
        held = lookup(model, tensor.name)
        held.data = held.new_empty(0)


def _unverified_warning(comparisons: Sequence[Comparison]) -> Iterator[Diagnostic]:
    if not comparisons:
        message = "model.pt was never called, since the model refuses every input that was made up for it"
        yield Diagnostic(Code.FORMAT_CAVEAT, message, hint="compare it with the python format on real inputs")


def _slow_start_warning(plan: Plan) -> Iterator[Diagnostic]:
    if (nodes := plan.root.totals.nodes) > _SLOW_START_NODES:
        yield Diagnostic(
            Code.FORMAT_CAVEAT,
            f"TorchScript optimises all {nodes:,} nodes as one graph, so the first two calls of model.pt may be slow",
            hint="call it under torch.jit.optimized_execution(False), or use the python format",
        )
