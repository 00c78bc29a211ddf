"""Runs of a module on real example inputs, which find the mistakes that a trace on fake tensors cannot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.example_inputs import Recipe, recipes
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.python.probe.outputs import OutputInfo
from modelkiln_service.registry.python.probe.runner import ProbedModule, Sample, Values, seeded
from modelkiln_service.shapes import evaluate

FIX_SIZES = "give its inputs fixed sizes"

_BACKWARD_INPUT_ELEMENTS = 1 << 18
_PLUGIN_BUGS = (AttributeError, NameError, ImportError, OSError, SystemExit)


def runs(module: ProbedModule, values: Values) -> Iterator[tuple[Recipe, OutputInfo]]:
    """A run for each recipe of example inputs that the module accepts. Raises if it accepts none."""
    errors: list[BaseException] = []
    has_run = False
    for recipe in recipes(module.inputs):
        try:
            result = module.run_for_real(values, recipe)
        except Problem:
            raise
        except (Exception, SystemExit) as error:
            # The second recipe suits the most modules, so its error is the least likely to be the example's fault.
            errors = [*errors, error][:2]
        else:
            has_run = True
            yield recipe, result
    if not has_run:
        raise failure(module, values, errors[-1]) from errors[-1]


def failure(module: ProbedModule, values: Values, error: BaseException) -> Problem:
    message = f"fails on {module.describe_inputs(values)}: {summary(error, module.packages)}"
    if isinstance(error, _PLUGIN_BUGS):
        return Problem(Code.PLUGIN_FAILED, message)
    hint = f"if it needs particular sizes, {FIX_SIZES}" if values else ""
    return Problem(Code.SHAPE_MISMATCH, message, hint, port=next(iter(module.inputs), ""))


def check_consistency(module: ProbedModule, run: Sample, recipe: Recipe) -> None:
    """Checks training against evaluation, and one copy against another. A check that cannot run is skipped."""
    problems = []
    with suppress(Exception, SystemExit):
        in_training = module.run_in_training(run.values, recipe)[0]
        # More keys in training, such as a loss, do no harm: ports are picked by name.
        if run.result.access == "position" and in_training != run.result.layout:
            message = "returns other results in training than in evaluation, so a model could not unpack them"
            problems.append(Problem(Code.PLUGIN_FAILED, message, "return the same tensors in both modes"))
    with suppress(Exception, SystemExit):
        if not module.is_restored_by_state_dict(run.values, recipe):
            message = "keeps random values outside its state dict, so no two copies of the model would agree"
            hint = "keep them in a persistent buffer (register_buffer), and make any view of a weight in forward"
            problems.append(Problem(Code.PLUGIN_FAILED, message, hint))
    if problems:
        raise Problems(problems)


def check_other_data(module: ProbedModule, run: Sample, ports: Sequence[str]) -> None:
    """Random bits nearly always hold a 1, so `x[:, :lengths.max()]` would otherwise seem to have a fixed size."""
    for _, result in runs(module, run.values):
        if changed := [port for port in ports if result.shapes.get(port) != run.result.shapes[port]]:
            hint = "take the size from an input's shape or from a param, as pad_packed_sequence's total_length does"
            raise Problem(Code.PLUGIN_FAILED, f"gives {changed[0]} a size that depends on the data", hint)


def backward_failure(module: ProbedModule, values: Values, recipe: Recipe) -> str:
    """Why the backward pass fails, or nothing. Gradients cost memory, so it is tried only on small inputs."""
    elements = sum(evaluate(tensor.numel, values) for tensor in module.inputs.values())
    results: list[torch.Tensor] = []
    if elements <= _BACKWARD_INPUT_ELEMENTS:
        with suppress(Exception, SystemExit):
            results = module.run_in_training(values, recipe, gradients=True)[1]
    try:
        torch.autograd.backward([tensor.sum() for tensor in results if tensor.requires_grad])
    except (Exception, SystemExit) as error:
        return f"backward fails with {summary(error, module.packages)}"
    return ""


def structures(module: ProbedModule, values: Values) -> list[object]:
    """The outputs' structure in evaluation and their dtypes in training, as far as the module runs."""
    structures: list[object] = []
    with suppress(Exception, SystemExit), seeded(0):
        if not module.can_run_for_real(values):
            return [module.trace(values, symbolic=False).result.structure]
        recipe, result = next(runs(module, values))
        structures.append(result.structure)
        structures.append([tensor.dtype for tensor in module.run_in_training(values, recipe)[1]])
    return structures
