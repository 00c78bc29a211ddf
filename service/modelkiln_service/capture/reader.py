"""Reads a captured trace as a Spec."""

from __future__ import annotations

from collections.abc import Set

from modelkiln_service.capture.binding import Binder
from modelkiln_service.capture.blocks import write_blocks
from modelkiln_service.capture.causal_masks import use_causal_flags
from modelkiln_service.capture.closures import Closures
from modelkiln_service.capture.graphs import GraphMaker
from modelkiln_service.capture.grouping import Groups
from modelkiln_service.capture.held_tensors import HeldTensors
from modelkiln_service.capture.inference import Inference
from modelkiln_service.capture.init_patterns import FirstValues
from modelkiln_service.capture.optional_inputs import mark_absences
from modelkiln_service.capture.ownership import dissolve, misplaced
from modelkiln_service.capture.program import Layer, Tensor
from modelkiln_service.capture.state import State
from modelkiln_service.capture.trace import Trace, read_trace
from modelkiln_service.capture.weights_only import weights_spec
from modelkiln_service.capture.well_formed import check_well_formed
from modelkiln_service.diagnostics import Code, DiagnosticError, Origin, Problem
from modelkiln_service.registry import Registry
from modelkiln_service.shapes import WEIGHT_DTYPES, Constraints, DType
from modelkiln_service.spec.fields import Fields, Mapping
from modelkiln_service.spec.model import Input, ModelSpec

_MOST_PASSES = 12


def captured_spec(data: Mapping, origin: Origin, fields: Fields, registry: Registry | None) -> ModelSpec:
    trace = read_trace(data, origin, fields)
    check_well_formed(trace, origin, fields)
    for place, message in trace.caveats:
        fields.add(trace.origin(place), Code.CAPTURE_CAVEAT, message)
    try:
        if trace.dtype not in WEIGHT_DTYPES:
            raise Problem(Code.NOT_CAPTURABLE, f"has weights in {trace.dtype}, which no model can")
        if trace.inputs is None:
            return weights_spec(trace, origin, fields)
        if not trace.outputs:
            raise Problem(Code.MISSING_KEY, "has no outputs")
        held = HeldTensors(trace, DType(trace.dtype))
        # A pass may find modules that cannot be nodes of their own, or be shared. The next does without.
        dissolved: set[str] = set()
        unshared: set[str] = set()
        for _ in range(_MOST_PASSES):
            binder = Binder(Constraints(trace.sizes), DType(trace.dtype), fields.limits, registry)
            if spec := _attempt(trace, held, dissolved, unshared, binder, origin, fields):
                return spec
        raise Problem(Code.LIMIT_EXCEEDED, f"has modules that reach into each other more than {_MOST_PASSES} deep")
    except Problem as problem:
        raise fields.fatal(origin, problem.code, f"the capture {problem}") from None


def _attempt(
    trace: Trace,
    held: HeldTensors,
    dissolved: set[str],
    unshared: set[str],
    binder: Binder,
    origin: Origin,
    fields: Fields,
) -> ModelSpec | None:
    inference = Inference(trace, held, dissolved, binder, origin)
    outputs, root = inference.run(), inference.root
    if _grew(dissolved, inference.opened):
        return None
    if inference.errors:
        raise DiagnosticError(
            *fields.diagnostics, *sorted(inference.errors.values(), key=lambda each: (each.file, each.line))
        )
    assert trace.inputs is not None
    optional = [
        tensor for tensor, name in root.arguments.items() if isinstance(tensor, Tensor) and trace.inputs[name].optional
    ]
    use_causal_flags(root)
    may_not_run = mark_absences(root, optional) - {""}
    dissolve(root, dissolved)
    while _grew(dissolved, found := misplaced(root, held, outputs.values()) | may_not_run):
        if any(call.layer and call.path in found for call in root.calls()):
            return None
        dissolve(root, found)
    closures = Closures(root, binder.constraints)
    closures.close(outputs.values())
    layers = {
        call.path: call.layer.expr.component
        for call in root.calls()
        if call.layer and isinstance(call.layer.expr, Layer)
    }
    patterns, init_of = FirstValues(trace, held, origin, fields).hoisted(layers)
    state = State(root.calls(), held, unshared, init_of)
    maker, groups = GraphMaker(closures, state), Groups()
    graph, _, _ = maker.graph(root, outputs)
    groups.add(graph)
    unlike = {
        path for path, nodes in maker.nodes_of.items() if len(nodes) > 1 and len(set(map(groups.identity, nodes))) > 1
    }
    if _grew(unshared, unlike & state.shared.keys()) or _grew(dissolved, unlike):
        return None
    for condition, place in inference.requirements.pinned.items():
        fields.add(
            place,
            Code.CAPTURE_CAVEAT,
            f"this line ties the spec to {condition}",
            hint="if the module runs at other sizes, keep this size from becoming a plain Python number",
        )
    inputs = tuple(
        Input(
            name=name,
            shape=tuple(each.shape),
            dtype=None if each.dtype == trace.dtype else each.dtype,
            optional=each.optional,
            origin=origin,
        )
        for name, each in trace.inputs.items()
    )
    model = write_blocks(graph, groups, binder.constraints.domains)
    require = tuple(inference.requirements.conditions())
    return ModelSpec(**{**dict(model), "inputs": inputs, "require": require, "init": patterns or None})


def _grew(paths: set[str], more: Set[str]) -> bool:
    known = len(paths)
    paths |= more
    return len(paths) > known
