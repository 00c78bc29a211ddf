"""Analyses one use of a component into a Layer: infers its outputs, and counts and initialises its weights."""

import math
from collections.abc import Callable, Mapping
from typing import TypeGuard

from modelkiln_service.analysis.checks.weights_only import check_sizes_given
from modelkiln_service.analysis.context import AnalysisContext, Params
from modelkiln_service.analysis.layer_weights import apply_rules
from modelkiln_service.analysis.resolve.path_rules import PathRules
from modelkiln_service.catalog.component import Component, InferContext
from modelkiln_service.catalog.initialisers import Computed, Values
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.plan.model import Layer, Totals
from modelkiln_service.shapes import TensorType
from modelkiln_service.shapes.checks import FLOATING
from modelkiln_service.shapes.costs import Cost
from modelkiln_service.shapes.domains import LARGEST

# A layer that stands for a whole stack counts as more than one node, or `max_nodes` would not bound the work.
_WEIGHTS_PER_NODE = 16
_VALUES_PER_NODE = 1024
_NO_COST = Totals()
_is_int: Callable[[object], TypeGuard[int]] = int.__instancecheck__  # type: ignore[assignment]
"""Filters a shape with no Python call for each size."""


def configure(context: AnalysisContext, kind: type[Component], params: Params, params_repr: str) -> Component:
    component = context.components.get((kind, params_repr))
    if component is None:
        component = context.components[kind, params_repr] = kind.configure(params)
    return component


def use_layer(
    context: AnalysisContext,
    component: Component,
    types: Mapping[str, TensorType],
    producers: Mapping[str, str],
    wanted: frozenset[str],
    path_rules: PathRules,
) -> tuple[Layer, list[Problem]]:
    """The layer and its warnings, memoised. `component` must come from `configure`, as its `id` is in the key."""
    key = (id(component), wanted, path_rules, *types.items())
    found = context.layers.get(key)
    if found is None:
        if context.constraints.definitions:
            types = {port: context.simplified(tensor) for port, tensor in types.items()}
        infer_context = InferContext(context.constraints, context.dtype, types, producers, wanted)
        found = context.layers[key] = _infer(context, component, infer_context, path_rules), infer_context.warnings
    return found


def check_size(tensor: TensorType) -> None:
    if math.prod(filter(_is_int, tensor.shape)) >= LARGEST or len(tensor.shape) > 64:
        raise Problem(Code.LIMIT_EXCEEDED, f"gives {tensor!s:.200}, which is more than a torch tensor can hold")


def _infer(context: AnalysisContext, component: Component, infer_context: InferContext, path_rules: PathRules) -> Layer:
    if context.weights_only:
        check_sizes_given(component)
    outputs = {} if context.weights_only else component.infer(infer_context)
    if infer_context.filled:
        component = component.model_copy(update=infer_context.filled)
    weights = tuple(component.weights())
    layer = Layer(component, infer_context.inputs, infer_context.wanted, outputs, weights, _NO_COST, {}, {})
    if path_rules:
        apply_rules(context, layer, path_rules)
    if weights or infer_context.macs:
        layer.totals = _totals(context, layer, infer_context.macs)
    # The outputs follow a cast of the module if all its floating inputs do, or with none, if a weight does.
    dtype, follows = context.dtype, None
    for tensor in layer.inputs.values():
        if tensor.counts_to is not None:
            layer.outputs = {port: each._replace(counts_to=None) for port, each in outputs.items()}
        if tensor.dtype in FLOATING and follows is not False:
            follows = tensor.dtype is dtype and not tensor.pinned
    if follows is None:
        follows = any(weight.dtype is None for weight in weights)
    may_repin = not follows
    for tensor in outputs.values():
        check_size(tensor)
        may_repin |= tensor.pinned
    if may_repin:
        layer.outputs = {port: each.pinned_unless(follows, dtype) for port, each in layer.outputs.items()}
    return layer


def _totals(context: AnalysisContext, layer: Layer, macs: Cost) -> Totals:
    parameters = weight_bytes = 0
    has_frozen = False
    for weight in layer.weights:
        count = math.prod(weight.shape)
        parameters += count * weight.trainable
        weight_bytes += count * (weight.dtype or context.dtype).size_bytes
        has_frozen |= weight.frozen
    if weight_bytes > context.limits.max_model_bytes:
        message = f"has {weight_bytes:,} bytes of weights, past the limit max_model_bytes"
        raise Problem(Code.LIMIT_EXCEEDED, f"{message} of {context.limits.max_model_bytes:,}")
    nodes = 1 + len(layer.weights) // _WEIGHTS_PER_NODE
    for weight in layer.weights if layer.schemes else ():
        # Literal values and formulas are written out for each tensor that has them.
        if isinstance(weight.initialiser, Values):
            nodes += len(weight.initialiser.values) // _VALUES_PER_NODE
        elif isinstance(weight.initialiser, Computed):
            nodes += len(weight.initialiser.steps)
    return Totals(nodes, parameters, weight_bytes, macs, layer.component.overwrites_weights, has_frozen)
