"""Runs a module for real on example inputs, to find the mistakes that a trace on fake tensors cannot show."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress

import torch

from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.python.probe.examples import Recipe, recipes
from modelkiln_service.registry.python.probe.outputs import Result
from modelkiln_service.registry.python.probe.runner import ProbedModule, Run, Values, seeded
from modelkiln_service.registry.python.probe_result import with_sizes
from modelkiln_service.shapes import evaluate

FIX_SIZES = "give its inputs fixed sizes"

_BACKWARD_INPUT_ELEMENTS = 1 << 18
_NO_FAULT_OF_THE_INPUT = (AttributeError, NameError, ImportError, OSError, SystemExit)


class Trials:
    def __init__(self, subject: ProbedModule, packages: Container[str]) -> None:
        """An error is placed at its last line within `packages`."""
        self._subject = subject
        self._packages = packages

    def real_runs(self, values: Values) -> Iterator[tuple[Recipe, Result]]:
        """One for each recipe for example inputs that the module accepts. Raises if it accepts none."""
        tried, failures = recipes(self._subject.inputs), []
        for recipe in tried:
            try:
                result = self._subject.run_for_real(values, recipe)
            except Problem:
                raise
            except (Exception, SystemExit) as error:
                failures.append(self.failure(values, error))
            else:
                yield recipe, result
        if len(failures) == len(tried):
            # The second recipe suits the most modules, so its failure is the least likely to be the example's fault.
            raise failures[:2][-1]

    def failure(self, values: Values, error: BaseException) -> Problem:
        message = f"fails on {self.inputs(values)}: {summary(error, self._packages)}"
        if isinstance(error, _NO_FAULT_OF_THE_INPUT):
            return Problem(Code.PLUGIN_FAILED, message)
        hint = f"if it needs particular sizes, {FIX_SIZES}" if values else ""
        return Problem(Code.SHAPE_MISMATCH, message, hint, port=next(iter(self._subject.inputs), ""))

    def inputs(self, values: Values) -> str:
        return " and ".join(map(str, with_sizes(self._subject.inputs, values).values())) or "no input"

    def check_conduct(self, run: Run, recipe: Recipe) -> None:
        """Two ways to pass every run so far, and still give a broken model. A check that cannot run shows nothing."""
        problems = []
        with suppress(Exception, SystemExit):
            in_training = self._subject.run_in_training(run.values, recipe)[0]
            # More keys in training, such as a loss, do no harm: ports are picked by name.
            if run.result.access == "position" and in_training != run.result.layout:
                message = "returns other results in training than in evaluation, so a model could not unpack them"
                problems.append(Problem(Code.PLUGIN_FAILED, message, "return the same tensors in both modes"))
        with suppress(Exception, SystemExit):
            if not self._subject.is_held_by_its_state_dict(run.values, recipe):
                message = "keeps random values outside its state dict, so no two copies of the model would agree"
                hint = "keep them in a persistent buffer (register_buffer), and make any view of a weight in forward"
                problems.append(Problem(Code.PLUGIN_FAILED, message, hint))
        if problems:
            raise Problems(problems)

    def check_other_data(self, run: Run, ports: Sequence[str]) -> None:
        """Random bits nearly always hold a 1, so `x[:, :lengths.max()]` would otherwise seem to have a fixed size."""
        for _, result in self.real_runs(run.values):
            if changed := [port for port in ports if result.shapes.get(port) != run.result.shapes[port]]:
                hint = "take the size from an input's shape or from a param, as pad_packed_sequence's total_length does"
                raise Problem(Code.PLUGIN_FAILED, f"gives {changed[0]} a size that depends on the data", hint)

    def backward_failure(self, values: Values, recipe: Recipe) -> str:
        """Why its own parameters cannot be trained, if that shows. Gradients cost memory, so inputs must be small."""
        elements = sum(evaluate(tensor.numel, values) for tensor in self._subject.inputs.values())
        results: list[torch.Tensor] = []
        if elements <= _BACKWARD_INPUT_ELEMENTS:
            with suppress(Exception, SystemExit):
                results = self._subject.run_in_training(values, recipe, gradients=True)[1]
        try:
            torch.autograd.backward([tensor.sum() for tensor in results if tensor.requires_grad])
        except (Exception, SystemExit) as error:
            return f"backward fails with {summary(error, self._packages)}"
        return ""

    def forms(self, values: Values) -> list[object]:
        """The results less their sizes, in evaluation and then in training, as far as the module runs."""
        forms: list[object] = []
        with suppress(Exception, SystemExit), seeded(0):
            if not self._subject.can_run_for_real(values):
                return [self._subject.trace(values, symbolic=False).result.form]
            recipe, result = next(self.real_runs(values))
            forms.append(result.form)
            forms.append([tensor.dtype for tensor in self._subject.run_in_training(values, recipe)[1]])
        return forms
