"""The table of formats: what each holds and needs, and so what its cache key is made of.

A format is written by the `build` function of the module or package of its name, which only a build worker imports.
"""

from __future__ import annotations

import errno
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from typing import Any

from modelkiln.torch_compat import SUPPORTED_RELEASES
from modelkiln_service.backends.job import BuildJob, BuildOutput, Unsupported, distinct_layers
from modelkiln_service.backends.source import lower
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Problem
from modelkiln_service.plan.attribute_names import uncompilable_parts
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.registry.crashes import PluginCall, calling_plugin
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.installed import installed_version


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    name: str
    holds_code: bool = True
    holds_weights: bool = True
    stores_weights: bool = True
    """Whether its files have the bytes of every weight, and so grow with the model."""
    is_sharded: bool = False
    holds_config: bool = False
    """Whether it has a config.json, and so the keys of a public checkpoint in place of the model's own."""
    packages: tuple[str, ...] = ()
    """The packages on whose versions the file depends, besides modelkiln and the plugins."""
    extra: str = "server"

    @property
    def is_compiled(self) -> bool:
        """Whether torch makes the file from a live module."""
        return self.holds_code and self.holds_weights

    def unavailability(self) -> Diagnostic | None:
        """Why this server can write no model in this format. For a compiled format, finding out imports torch."""
        if absent := [package for package in self.packages if not installed_version(package)]:
            message = f"this server cannot write {self.name}, since it lacks {', '.join(absent)}"
            return Diagnostic(Code.MISSING_EXTRA, message, hint=f"install modelkiln[{self.extra}] on the server")
        return _torch_incompatibility(self.name) if self.is_compiled else None

    def needs_torch(self, job: BuildJob) -> bool:
        return self.is_compiled or (self.holds_weights and not job.plan.portable)

    def key(self, job: BuildJob) -> Mapping[str, object]:
        """JSON data on which the files and their warnings depend, and nothing else."""
        plan, checkpoint = job.plan, job.checkpoint
        packages = ["modelkiln", *self.packages, *(["torch"] if self.needs_torch(job) else [])]
        key: dict[str, object] = {
            "format": self.name,
            "versions": {package: installed_version(package) for package in packages},
            "plugins": plan.plugins,
        }
        if self.holds_code:
            key["source"] = _sha256(lower(plan))
        if self.holds_weights:
            key |= {"plan": plan_digest(plan), "seed": job.seed}
        if self.holds_weights and checkpoint:
            key["checkpoint"] = checkpoint.cache_key(plan)
        if self.holds_weights and not self.stores_weights:
            key["omit_constructed"] = job.omit_constructed and not plan.portable
        if self.is_sharded:
            key["max_shard_bytes"] = job.max_shard_bytes
        if self.holds_config:
            key |= {"config": repr(plan.huggingface_config), "edits": plan.edits, "key_rules": repr(plan.key_rules)}
        if self.is_compiled:
            key |= {
                "mode": job.mode,
                "inputs": _names(plan.inputs),
                "outputs": _names(plan.outputs),
                # A graph is captured, and is right, only at the sizes that these allow.
                "constraints": plan.constraints.describe(),
                # Warnings name nodes and count them, which neither the source nor the plan's digest does.
                "nodes": (plan.root.totals.nodes, _sha256(" ".join(placed.path for placed in plan.walk()))),
            }
        return key

    def build(self, job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
        """Returns warnings for the manifest. Raises `DiagnosticError` where the format cannot hold the model."""
        if reason := self.unavailability():
            raise DiagnosticError(reason)
        if obstacles := list(self.obstacles(job)):
            raise self._refusal(job, obstacles)
        libraries = " and ".join(dict.fromkeys(plugin.library for plugin in job.plan.plugins))
        runs_plugins = self.is_compiled and bool(libraries)
        try:
            with calling_plugin(PluginCall(self.name, libraries)) if runs_plugins else nullcontext():
                warnings: Sequence[Diagnostic] = _writer(self.name).build(job, output)
        except Unsupported as failure:
            raise self._refusal(job, [failure]) from failure.__cause__
        except (DiagnosticError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            # Without plugins the fault is the server's, as a full disk is.
            if not runs_plugins or getattr(error, "errno", None) == errno.ENOSPC:
                raise
            raise _plugin_failure(self.name, job, libraries, error) from error
        return warnings

    def obstacles(self, job: BuildJob) -> Iterator[Unsupported]:
        """What is known, without trying, to keep the model out of this format."""
        size_bytes, allowed_bytes = job.plan.weight_bytes, job.limits.max_artifact_bytes
        if self.stores_weights and size_bytes > allowed_bytes:
            excess = (
                f"has {size_bytes:,} bytes of weights, and max_artifact_bytes is {allowed_bytes:,}; "
                "the format recipe, which load and fill use, needs no file of weights"
            )
            yield Unsupported(excess, code=Code.LIMIT_EXCEEDED)
            return
        if not self.holds_code:
            return
        if self.is_compiled and job.plan.weights_only:
            yield Unsupported("holds weights only, and has no forward")
            return
        nodes, limit = job.plan.root.totals.nodes, job.limits.max_torchscript_nodes
        if self.is_compiled and nodes > limit:
            yield Unsupported(f"has {nodes:,} nodes, and max_torchscript_nodes is {limit:,}", code=Code.LIMIT_EXCEEDED)
            return
        if self.is_compiled:
            yield from _uncompilable_names(job, is_scripted=self.name == "torchscript")
        for layer, placed in distinct_layers(job.plan).items():
            if reason := layer.component.format_obstacle(self.name, layer.inputs):
                yield Unsupported(reason, placed)

    def _refusal(self, job: BuildJob, failures: Sequence[Unsupported]) -> DiagnosticError:
        ruled_out = {self.name}.union(*(failure.formats for failure in failures))
        able = (each for each in FORMATS.values() if each.name not in ruled_out and not any(each.obstacles(job)))
        others = [each.name for each in able if not each.is_sharded and not each.unavailability()]
        hint = f"formats that can hold it: {', '.join(others)}"
        return DiagnosticError(*(replace(failure.diagnostic(self.name), hint=hint) for failure in failures))


FORMATS: Mapping[str, Format] = {
    each.name: each
    for each in (
        Format(name="safetensors", holds_code=False),
        Format(name="python", holds_weights=False, stores_weights=False),
        Format(name="torchscript", packages=("torch",)),
        Format(name="pt2", packages=("torch",)),
        Format(name="onnx", packages=("torch", "onnx", "onnxruntime", "onnxscript"), extra="onnx"),
        Format(name="recipe", holds_code=False, stores_weights=False),
        Format(name="sharded_safetensors", holds_code=False, is_sharded=True),
        Format(name="huggingface", holds_code=False, is_sharded=True, holds_config=True),
    )
}


def versions(format_names: Iterable[str]) -> dict[str, str]:
    """Package versions, for the manifest of a build in these formats."""
    packages = ["modelkiln", "torch", "numpy", *(each for name in format_names for each in FORMATS[name].packages)]
    return {package: version for package in packages if (version := installed_version(package))}


def warm_up() -> None:
    """Imports torch and scripts a small module, so that a worker's first build does not wait for that."""
    FORMATS["torchscript"].unavailability()


@cache
def _torch_incompatibility(format_name: str) -> Diagnostic | None:
    """A writer imports the private names of torch that it needs, and may have a `check_torch` that tries them."""
    try:
        getattr(_writer(format_name), "check_torch", lambda: None)()
    except MemoryError:
        raise
    except Exception as error:
        message = f"this server cannot write {format_name} with torch {installed_version('torch')}: {summary(error)}"
        return Diagnostic(Code.FORMAT_UNAVAILABLE, message, hint=f"install torch {SUPPORTED_RELEASES} on the server")
    return None


def _uncompilable_names(job: BuildJob, *, is_scripted: bool) -> Iterator[Unsupported]:
    if job.plan.root.totals.has_sharing:  # As any model with an `attribute` has. Ids are renamed to suit.
        parts = partial(uncompilable_parts, is_scripted=is_scripted)
        holders = {part: placed for placed in job.plan.walk() for part in parts(placed.key)}
        for name, placed in holders.items():
            yield Unsupported(f"has {name!r} in its key, a name that this format's module cannot have", placed)


def _plugin_failure(format_name: str, job: BuildJob, libraries: str, error: BaseException) -> DiagnosticError:
    """The model is made and written as a whole, so its plugins are made again one by one, to find which is at fault."""
    for layer, placed in distinct_layers(job.plan).items():
        try:
            layer.component.constructed_tensors(job.seed, job.plan.dtype)
        except Problem as problem:
            return problem.in_build_of(placed.path, placed.step.node.origin)
    message = f"{format_name} could not be written of this model, which uses {libraries}: {summary(error)}"
    return DiagnosticError(Diagnostic(Code.PLUGIN_FAILED, message))


def _writer(format_name: str) -> Any:
    return import_module(f"{__package__}.{format_name}")


def _names(tensors: Mapping[str, object]) -> list[tuple[str, str]]:
    return [(name, str(tensor)) for name, tensor in tensors.items()]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
