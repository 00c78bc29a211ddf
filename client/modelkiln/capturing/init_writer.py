"""Writes the steps that give one tensor its first values, as the `init` of its record in a trace."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from modelkiln.capturing import literals
from modelkiln.capturing.init_tracer import EMPTY, LITERAL, InitTracer
from modelkiln.capturing.literals import Data
from modelkiln.capturing.module_tree import HeldTensor, ModuleTree
from modelkiln.capturing.steps import ASSIGN, Step, Value, steps_behind, values_in
from modelkiln.capturing.trace_writer import TraceWriter, short_path
from modelkiln.syntax import MAX_INIT_STEPS

MOST_SAVED_VALUES = 4096
"""A persistent buffer with more is taken for trained state."""
_STATISTICS = ("running_mean", "running_var")
_MOST_COMPUTED = 1 << 24
_MOST_INLINE_VALUES = 200
_MOST_SPARE_VALUES = 4096
_MOST_READABLE_STEPS = 64
_COPIES = frozenset(["Tensor.detach", "Tensor.clone", "Tensor.contiguous", "Tensor.to"])


class UnknownValuesError(Exception):
    """A tensor was never initialised, or has too many values to list. The text continues "its first values ..."."""


class NoFormulaError(Exception):
    """An initialiser has a step that no formula can express. The argument is its Obstacle."""


def written_init(value: Value, tracer: InitTracer) -> Data:
    steps = steps_behind([value])
    if _unset_elements(steps).get(value):
        raise UnknownValuesError("are never set, in whole or in part")
    if obstacle := next((step.obstacle for step in steps if step.obstacle), None):
        raise NoFormulaError(obstacle)
    if steps[0].name.startswith("init.") and all(step.name in _COPIES for step in steps[1:]):
        return _written(steps, value, tracer.literals)
    has_list = any(_listed_count(step) > 1 or step.name == LITERAL for step in steps)
    count = math.prod(value.shape)
    is_computed = not value.from_data and count <= (_MOST_COMPUTED if has_list else literals.MAX_VALUES)
    spare: Data = {}
    if is_computed and literals.is_readable(real := tracer.recording.computed(value)):
        if data := literals.patterned(real) or (literals.listed(real) if has_list else None):
            return data
        if len(steps) > _MOST_READABLE_STEPS and (data := literals.listed(real)):
            return data
        spare = (count <= _MOST_SPARE_VALUES and literals.listed(real)) or {}
    if any(_listed_count(step) > _MOST_INLINE_VALUES for step in steps):
        raise UnknownValuesError("come from outside torch, and are too many to list")
    if len(steps) > MAX_INIT_STEPS:
        raise UnknownValuesError(f"take more than {MAX_INIT_STEPS:,} calls of torch")
    return _written(steps, value, tracer.literals) | spare


def real_init(held: HeldTensor) -> Data:
    """An initialiser read from a tensor's values. A parameter needs a pattern, or it may be random or trained."""
    tensor = torch.view_as_real(held.tensor.resolve_conj()) if held.is_in_parts else held.tensor
    if not literals.is_readable(tensor):
        raise UnknownValuesError("are not known")
    if held.persistent and (held.kind == "parameter" or held.keys[0].endswith(_STATISTICS)):
        data = literals.patterned(tensor)
    else:
        is_small = not held.persistent or tensor.numel() <= MOST_SAVED_VALUES
        data = literals.patterned(tensor) or (literals.listed(tensor) if is_small else None)
    if data is None and held.persistent:
        raise UnknownValuesError("are not known")
    if data is None:
        raise UnknownValuesError(f"are more than {literals.MAX_VALUES:,}, with no pattern")
    return data


def draws_behind(value: Value) -> list[Step]:
    """The steps at which chance enters it."""
    steps = steps_behind([value], lambda operand: operand.from_data)
    return [each for each in steps if each.name != EMPTY and each.results[0].from_data and _is_first_draw(each)]


def _is_first_draw(step: Step) -> bool:
    return not any(operand.from_data for operand in step.operands())


def _listed_count(step: Step) -> int:
    is_listed = step.name in (LITERAL, "torch.tensor", "torch.as_tensor", "torch.asarray", "Tensor.new_tensor")
    return math.prod(step.results[0].shape) if is_listed else 0


def _written(steps: list[Step], value: Value, real: Mapping[Step, torch.Tensor]) -> Data:
    writer, written = TraceWriter(ModuleTree(nn.Module())), []
    for step in steps:
        if step.name == LITERAL:
            step = replace(step, name="torch.tensor", args=[real[step].tolist()], kwargs={"dtype": real[step].dtype})
        data = writer.step(step)
        if step.obstacle:
            raise NoFormulaError(step.obstacle)
        place = [short_path(step.place.file), step.place.line]
        written.append({"expr": data["expr"], "results": data["results"], "types": data["types"], "place": place})
    return {"steps": written, "value": writer.text(value)}


def _unset_elements(steps: list[Step]) -> dict[Value, int]:
    """For each value, about how many of its elements come from memory that was never written."""
    unset: dict[Value, int] = {}
    for step in steps:
        if step.name == ASSIGN and not any(map(unset.get, values_in(step.args[1:]))):
            base, index, _ = step.args
            is_basic = unset.get(base) and not any(values_in(index))
            written = torch.empty(base.shape, device="meta")[index].numel() if is_basic else 0
            unset[step.results[0]] = max(unset.get(base, 0) - written, 0)
        elif step.name in _COPIES:
            unset[step.results[0]] = unset.get(step.args[0], 0)
        elif step.name == EMPTY or any(map(unset.get, step.operands())):
            unset |= {each: math.prod(each.shape) for each in step.results}
    return unset
