"""Compares a compiled spec with the module that it was captured from, at sizes other than those of the capture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from modelkiln import resources
from modelkiln.capturing.comparison import differences, examples
from modelkiln.capturing.comparison.runs import Forward, Run, Tensors, Trial, copied, run
from modelkiln.capturing.comparison.sizes import Sizes, evaluate, other_sizes
from modelkiln.capturing.leaves import named_leaves
from modelkiln.capturing.signature import Signature
from modelkiln.report_data import ReportData, TensorInfo
from modelkiln.text import format_bytes
from modelkiln.torch_compat import FakeTensorMode

_BYTES_PER_ELEMENT = 64
"""Both modules' weights, those that they are given, and three sets of gradients in float64."""
_TOLERANCE = 1e-6
_FLOAT32_TOLERANCE = 1e-4
"""For a model that does not run in float64, where the errors of each operation add up."""


@dataclass
class Comparison:
    differences: list[str] = field(default_factory=list)
    sizes: list[Sizes] = field(default_factory=list)
    """Those at which values were compared."""
    notes: list[str] = field(default_factory=list)
    """What could not be compared, and why."""


def lacks_memory(module: nn.Module) -> str:
    """Why this machine cannot compare the module's values, if it cannot."""
    needed = _BYTES_PER_ELEMENT * sum(each.numel() for each in (*module.parameters(), *module.buffers()))
    if needed <= (free := resources.free_memory_bytes()):
        return ""
    return f"that would take {format_bytes(needed)} of memory, and {format_bytes(free)} is free"


def is_on_meta(module: nn.Module) -> bool:
    return any(each.is_meta for each in (*module.parameters(), *module.buffers()))


def compare(original: nn.Module, compiled: nn.Module, report: ReportData, captured: Mapping[str, int]) -> Comparison:
    """Compares keys, and then outputs, gradients and buffers, in eval mode and in train mode.

    `report` is the compiled spec's, and `captured` has the sizes that it was traced at. If either module is on the meta
    device, only keys and the outputs' types are compared. Neither module is changed, nor is torch's generator.
    """
    states = map(differences.described_state, (original, compiled))
    found = Comparison(list(differences.unlike("key", *states)))
    if found.differences or not report.outputs:
        return found
    try:
        copied(original, lambda tensor: tensor.to("meta"))
    except Exception as error:
        return Comparison(notes=[f"only keys were compared: the module cannot be copied ({_summary(error)})"])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if is_on_meta(original) or is_on_meta(compiled):
            found.notes.append(f"values were not compared: {lacks_memory(original) or 'it is on the meta device'}")
            for sizes in other_sizes(report, captured):
                _compare_types(original, report, sizes, found)
        else:
            pair = _Pair(original, compiled, report, found)
            for sizes in other_sizes(report, captured):
                pair.compare_at(sizes, captured)
    found.notes = list(dict.fromkeys(found.notes))
    return found


def at_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "its fixed sizes"


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _compare_types(original: nn.Module, report: ReportData, sizes: Sizes, found: Comparison) -> None:
    def empty(tensor: TensorInfo) -> torch.Tensor:
        shape = [evaluate(size, sizes) for size in tensor.shape]
        return torch.empty(shape, dtype=getattr(torch, tensor.dtype), device="meta")

    module = copied(original, lambda tensor: tensor.to("meta")).eval()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"), torch.no_grad():
            outputs = _call_original(module, {each.name: empty(each) for each in report.inputs})
    except Exception as error:
        found.notes.append(f"nor were the outputs' shapes: it does not run on fake tensors ({_summary(error)})")
        return
    ours = {name: differences.type_of(each) for name, each in outputs.items()}
    theirs = {each.name: differences.type_of(empty(each)) for each in report.outputs}
    found.differences += [f"at {at_sizes(sizes)}: {each}" for each in differences.unlike("output", ours, theirs)]


class _Pair:
    def __init__(self, original: nn.Module, compiled: nn.Module, report: ReportData, found: Comparison) -> None:
        self._report, self._found = report, found
        self._weights = examples.perturbed_weights(original)
        self._in_other_mode: set[str] = set()
        """The outputs that the original returns only in the mode that is not being compared."""
        self._original = partial(_attempt, original, _call_original)
        self._compiled = partial(_attempt, compiled, self._call_compiled)

    def compare_at(self, sizes: Sizes, captured: Mapping[str, int]) -> None:
        trial, ours = self._first_run(sizes)
        if isinstance(ours, Exception):
            if isinstance(self._first_run(captured)[1], Run):
                message = f"the spec allows {at_sizes(sizes)}, where the original fails: {_summary(ours)}"
                self._found.differences.append(message)
            else:
                self._found.notes.append(f"values were not compared: it fails on random inputs ({_summary(ours)})")
            return
        self._found.sizes.append(sizes)
        training = replace(trial, training=True)
        results = ours, self._original(training)
        returned = {name for each in results if isinstance(each, Run) for name in each.outputs}
        for mode, each, result in zip(("eval", "train"), (trial, training), results, strict=True):
            where = f"in {mode} mode at {at_sizes(sizes)}"
            if isinstance(result, Exception):
                self._found.notes.append(f"not compared {where}, where the original fails: {_summary(result)}")
            else:
                self._in_other_mode = returned - result.outputs.keys()
                self._found.differences += [f"{where}: {text}" for text in self._differences(each, result)]

    def _first_run(self, sizes: Mapping[str, int]) -> tuple[Trial, Run | Exception]:
        """The original in eval mode, on inputs that it accepts. They give no NaN, if there are such inputs."""
        tried: list[tuple[Trial, Run | Exception]] = []

        def works(inputs: Tensors) -> bool:
            trial = Trial(self._weights, inputs, training=False)
            result = self._original(trial)
            is_good = isinstance(result, Run) and not any(each.isnan().any() for each in result.outputs.values())
            if is_good or not tried or (isinstance(result, Run) and isinstance(tried[0][1], Exception)):
                tried[:] = [(trial, result)]
            return is_good

        examples.example_inputs(self._report.inputs, sizes, works)
        return tried[0]

    def _differences(self, trial: Trial, ours: Run) -> list[str]:
        theirs = self._compiled(trial)
        if isinstance(theirs, Exception):
            return [f"the spec fails, and the original does not: {_summary(theirs)}"]
        if found := list(differences.unlike_types(ours, theirs)):
            return found
        for name, output in ours.outputs.items():
            if output.numel() and output.isnan().all():
                self._found.notes.append(f"output {name} is NaN in the original, which could hide a difference")
        if not ours.gradients:
            self._found.notes.append("gradients were not compared, since the original gives none")
        found = list(differences.unlike_values(ours, theirs, _TOLERANCE))
        # A draw that no output needs is not in the spec, and puts the later ones of its size out of step.
        is_out_of_step = found and trial.counts_draws and ours.draws != theirs.draws
        if is_out_of_step and isinstance(again := self._original(uncounted := replace(trial, counts_draws=False)), Run):
            return self._differences(uncounted, again)
        found = found and self._beyond_rounding(trial, found)
        # Draws of one size by other operators do not line up. A draw that is missing, or of another size, is a fault.
        unpaired = [{count for _, count in each} for each in (theirs.draws - ours.draws, ours.draws - theirs.draws)]
        if found and unpaired[0] and unpaired[0] <= unpaired[1]:
            mode = "train" if trial.training else "eval"
            self._found.notes.append(
                f"values were not compared in {mode} mode: the two draw random numbers differently"
            )
            return []
        return found

    def _beyond_rounding(self, trial: Trial, found: list[str]) -> list[str]:
        """Compares again in the widest dtype that both run in, and allows for how much rounding errors grow."""
        noisy = replace(trial, weights=examples.jittered(trial.weights), inputs=examples.jittered(trial.inputs))
        for dtype, tolerance in ((torch.float64, _TOLERANCE), (torch.float32, _FLOAT32_TOLERANCE)):
            if not isinstance(ours := self._original(replace(trial, dtype=dtype)), Run):
                continue
            theirs, jittered = self._compiled(replace(trial, dtype=dtype)), self._original(replace(noisy, dtype=dtype))
            if isinstance(theirs, Run) and isinstance(jittered, Run):
                return list(differences.unlike_values(ours, theirs, tolerance, jittered))
        return found

    def _call_compiled(self, module: nn.Module, inputs: Tensors) -> Tensors:
        result = module(*inputs.values())
        names = [each.name for each in self._report.outputs]
        outputs = zip(names, result if len(names) > 1 else [result], strict=True)
        return {name: each for name, each in outputs if name not in self._in_other_mode}


def _call_original(module: nn.Module, inputs: Tensors) -> Tensors:
    args, kwargs = Signature.of(module, dict.fromkeys(inputs, ()), {}).bound(inputs)
    return {name: each for name, each in named_leaves(module(*args, **kwargs)) if isinstance(each, torch.Tensor)}


def _attempt(module: nn.Module, forward: Forward, trial: Trial) -> Run | Exception:
    try:
        return run(module, forward, trial)
    except Exception as error:
        return error
