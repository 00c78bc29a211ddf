"""One use of a component: its params checked, its results inferred, and its weights given their initialisers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.analysis.errors import AlreadyReported
from modelkiln_service.analysis.graph.ports import Wired
from modelkiln_service.analysis.resolve.path_rules import PathRules, Rule, arrived, descend
from modelkiln_service.catalog.component import Component, InferContext
from modelkiln_service.catalog.initialisers import Constant, Initialiser, Uniform, Weight
from modelkiln_service.catalog.schemes import Scheme
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.plan.model import Layer, Outputs, Totals
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.shapes.domains import LARGEST
from modelkiln_service.shapes.dtypes import RANGES
from modelkiln_service.spec.model import Value

# A layer that stands for a whole stack counts as more than one node, or `max_nodes` would not bound the work.
_WEIGHTS_PER_NODE = 16


def configure(context: AnalysisContext, kind: type[Component], params: Mapping[str, Value]) -> Component:
    key = (kind, repr(params))
    if key not in context.memory:
        context.memory[key] = kind.configure(params)
    component: Component = context.memory[key]
    return component


def use_layer(
    context: AnalysisContext,
    component: Component,
    inputs: Mapping[str, Wired],
    wanted: frozenset[str],
    path_rules: PathRules,
) -> tuple[Layer, list[Problem]]:
    """The layer, and its warnings. `component` comes from `configure`, so that equal ones are one object."""
    types = {port: wired.type for port, wired in inputs.items() if wired.type}
    if len(types) < len(inputs):
        raise AlreadyReported
    key = (id(component), tuple(types.items()), wanted, path_rules)
    if key not in context.memory:
        producers = {port: wired.producer for port, wired in inputs.items()}
        if context.constraints.definitions:
            types = {port: context.plain(tensor) for port, tensor in types.items()}
        infer_context = InferContext(
            constraints=context.constraints, dtype=context.dtype, inputs=types, producers=producers, wanted=wanted
        )
        context.memory[key] = _infer(context, component, infer_context, path_rules), infer_context.warnings
    found: tuple[Layer, list[Problem]] = context.memory[key]
    return found


def check_sizes(outputs: Outputs) -> None:
    for tensor in outputs.values():
        if _is_too_large(tensor):
            raise Problem(Code.LIMIT_EXCEEDED, f"gives {tensor!s:.200}, which is more than a torch tensor can hold")


def _is_too_large(tensor: TensorType) -> bool:
    return tensor.rank > 64 or math.prod(size for size in tensor.shape if isinstance(size, int)) >= LARGEST


def _infer(context: AnalysisContext, component: Component, infer_context: InferContext, path_rules: PathRules) -> Layer:
    outputs = component.infer(infer_context)
    if any(tensor.counts_to is not None for tensor in infer_context.inputs.values()):
        outputs = {port: tensor._replace(counts_to=None) for port, tensor in outputs.items()}
    if infer_context.filled:
        component = component.model_copy(update=infer_context.filled)
    weights = list(component.weights())
    parameters = weight_bytes = 0
    rules: dict[str, Rule] = {}
    for index, weight in enumerate(weights):
        count = math.prod(weight.shape)
        parameters += count * weight.trainable
        weight_bytes += count * (weight.dtype or context.dtype).size_bytes
        if path_rules and (rule := _rule_for(context, weight, path_rules)):
            rules[weight.name] = rule
            weights[index] = replace(weight, initialiser=rule.value.initialiser(weight.shape))
    if weight_bytes > context.limits.max_artifact_bytes:
        message = f"has {weight_bytes:,} bytes of weights, past the limit max_artifact_bytes"
        raise Problem(Code.LIMIT_EXCEEDED, f"{message} of {context.limits.max_artifact_bytes:,}")
    check_sizes(outputs)
    floats = [tensor.follows(context.dtype) for tensor in infer_context.inputs.values() if tensor.dtype.is_floating]
    follows = all(floats) if floats else any(weight.dtype is None for weight in weights)
    outputs = {port: tensor.pinned_unless(follows, context.dtype) for port, tensor in outputs.items()}
    nodes = 1 + len(weights) // _WEIGHTS_PER_NODE
    has_gaps, has_frozen = component.overwrites_weights, any(weight.frozen for weight in weights)
    totals = Totals(nodes, parameters, weight_bytes, infer_context.macs, has_gaps=has_gaps, has_frozen=has_frozen)
    schemes = {name: rule.value for name, rule in rules.items()}
    layer = Layer(component, infer_context.inputs, infer_context.wanted, outputs, tuple(weights), totals, schemes)
    if rules:
        context.init_rules[layer] = rules
    return layer


def _rule_for(context: AnalysisContext, weight: Weight, path_rules: PathRules) -> Rule | None:
    """An exact name beats a pattern. Of exact names the outermost wins, and of patterns the nearest and last."""
    rules = arrived(descend(path_rules, weight.name), "init")
    for rule in rules:
        context.rules[rule] = True
    for rule in [*(rule for rule in rules if not rule.is_pattern), *(r for r in reversed(rules) if r.is_pattern)]:
        scheme: Scheme = rule.value
        if not scheme.suits(weight.shape):
            reason = f"{scheme.name} needs two or more axes"
        elif weight.dtype and not weight.dtype.is_floating and not isinstance(scheme.initialiser((1, 1)), Constant):
            reason = f"only a constant suits {weight.dtype}"
        elif weight.trainable or not rule.is_pattern:
            _check_range(scheme.initialiser(weight.shape), weight.dtype or context.dtype, weight.name)
            return rule
        if not rule.is_pattern:
            raise Problem(Code.INVALID_INIT, f"cannot initialise {weight.name or 'its tensor'}: {reason}")
    return None


def _check_range(initialiser: Initialiser, dtype: DType, name: str) -> None:
    """torch.nn.init refuses a number that the dtype cannot hold, so model.py could not make its module."""
    values = [initialiser.value] if isinstance(initialiser, Constant) else []
    if isinstance(initialiser, Uniform):
        values = [initialiser.low, initialiser.high, initialiser.high - initialiser.low]
    low, high = RANGES.get(dtype, (-math.inf, math.inf))
    for value in values:
        if not low <= value <= high:
            message = f"cannot initialise {name or 'its tensor'}: {dtype} cannot hold {value:g}"
            raise Problem(Code.INVALID_INIT, message, f"use a value from {low:g} to {high:g}")
