"""The capture of the model as one graph by torch.export, which pt2 and ONNX both start from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple, TypeAlias
from unittest.mock import patch

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, constrain_range
from torch.overrides import TorchFunctionMode

from modelkiln.torch_compat import (
    keep_size_ranges,
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
    symbolic_shapes_config,
)
from modelkiln_service.backends.export.axes import Axis, check_not_frozen, dynamic_axes, is_fixed
from modelkiln_service.backends.export.conditionals import keep_both_branches
from modelkiln_service.backends.export.decompositions import Decompositions
from modelkiln_service.backends.export.empty_inputs import EmptyInput, find_empty_inputs
from modelkiln_service.backends.failures import blame, causes, root_cause
from modelkiln_service.backends.job import BuildJob, Unsupported
from modelkiln_service.backends.module import instantiate, make_weights
from modelkiln_service.backends.verification.samples import ordinary_sample
from modelkiln_service.backends.verification.sizes import typical_sizes
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.plan.model import Plan

_EXPORTED_FORMATS = ("pt2", "onnx")
_UNBOUNDED = 2**31

_Ranges: TypeAlias = Mapping[Axis, tuple[int, int | None]]


class Capture(NamedTuple):
    program: ExportedProgram
    model: nn.Module
    warnings: Sequence[Diagnostic]
    empty_inputs: Sequence[EmptyInput]


@contextmanager
def captured(job: BuildJob, decompositions: Decompositions) -> Iterator[Capture]:
    """Whatever traces the program again must do so within the context."""
    weights, checkpoint_warnings = make_weights(job)
    # A recurrent layer's loop is compiled, and checking it against one from an earlier build would fix its axes.
    torch.compiler.reset()
    with (
        instantiate(job.plan, weights, keep_both_branches) as model,
        # Left alone, torch takes every size to be 2 or more, and unrolls a recurrent layer over the example's length.
        symbolic_shapes_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        register_lstm_while_loop_decomposition(),
        register_gru_while_loop_decomposition(),
    ):
        empty_inputs = find_empty_inputs(job.plan, model.train(job.mode == "train"))
        program = _export(model, job.plan, decompositions, {axis for each in empty_inputs for axis in each.axes})
        yield Capture(program, model, checkpoint_warnings, empty_inputs)


def _export(model: nn.Module, plan: Plan, decompositions: Decompositions, may_be_empty: Set[Axis]) -> ExportedProgram:
    shapes: list[dict[int, Any]] = [{} for _ in plan.inputs]
    for axis in dynamic_axes(plan):
        shapes[axis.argument][axis.position] = Dim.AUTO
    try:
        with _in_export_mode(model, _size_ranges(plan, may_be_empty), decompositions):
            inputs = ordinary_sample(plan, typical_sizes(plan)).arguments()
            program = torch.export.export(model, inputs, dynamic_shapes=tuple(shapes), strict=False)
        check_not_frozen(program, plan)
    except Exception as error:
        raise Unsupported(_reason(error), blame(error, model, plan), _EXPORTED_FORMATS) from error
    return program


def _size_ranges(plan: Plan, may_be_empty: Set[Axis]) -> _Ranges:
    bounds = {axis: plan.constraints.bounds(axis.size) for axis in dynamic_axes(plan)}
    lowered = {str(axis.size) for axis in may_be_empty}
    return {
        axis: (max(low, 0) if lowered.isdisjoint(axis.size.symbols) else 0, high if high < _UNBOUNDED else None)
        for axis, (low, high) in bounds.items()
    }


def _reason(error: Exception) -> str:
    for cause in causes(error):
        if isinstance(cause, Unsupported):
            return cause.reason
        if isinstance(cause, GuardOnDataDependentSymNode):
            return "decides by its data what to run, which exports only if it is written with torch.where or torch.cond"
    return f"cannot be exported: {root_cause(error)}"


@contextmanager
def _in_export_mode(model: nn.Module, ranges: _Ranges, decompositions: Decompositions) -> Iterator[None]:
    """Enters the mode within `forward`, since it must see each call before torch's own modes record it."""
    plain_forward = model.forward
    helpers = {name: helper for name, helper in decompositions.items() if isinstance(name, str)}

    @wraps(plain_forward)
    def forward(*arguments: torch.Tensor) -> object:
        with _ExportMode(ranges, arguments, decompositions), patch.dict(plain_forward.__globals__, helpers):
            return plain_forward(*arguments)

    vars(model)["forward"] = forward
    try:
        yield
    finally:
        del vars(model)["forward"]


class _ExportMode(TorchFunctionMode):
    """Applies the decompositions, and raises at a call that fixes an axis, while the traceback still shows its node."""

    def __init__(self, ranges: _Ranges, arguments: Sequence[torch.Tensor], decompositions: Decompositions) -> None:
        self._decompositions = decompositions
        self._sizes: dict[Axis, Any] = {axis: arguments[axis.argument].shape[axis.position] for axis in ranges}
        for axis, size in self._sizes.items():
            # Torch then knows the range that the spec allows, and never takes a narrower one for granted.
            low, high = ranges[axis]
            constrain_range(size, min=low, max=high)
            keep_size_ranges(size.node.shape_env)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._decompositions.get(function, function)(*args, **(kwargs or {}))
        # Within `torch.cond`, this is compiled too, and every size then passes for a plain integer.
        for axis, size in () if torch.compiler.is_dynamo_compiling() else self._sizes.items():
            if is_fixed(size):
                raise axis.frozen()
        return result
