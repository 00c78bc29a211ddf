"""Runs both passes over a Plan, and checks what concerns the whole model: its outputs, its sharing and the degree."""

import math
from collections.abc import Iterable, Iterator, Sequence

from modelkiln_service.analysis.tensor_parallel.experts import EXPERTS
from modelkiln_service.analysis.tensor_parallel.gradients import COMPLETE, Backward, Treatment
from modelkiln_service.analysis.tensor_parallel.placement import Value, wrong
from modelkiln_service.analysis.tensor_parallel.propagation import PlacedGraph, Propagation
from modelkiln_service.analysis.tensor_parallel.rules import HEADS
from modelkiln_service.analysis.tensor_parallel.sites import Findings, Site
from modelkiln_service.diagnostics import Code, Diagnostic, Origin, Problem, either
from modelkiln_service.plan.model import Graph, Layer, Plan, Step, join
from modelkiln_service.plan.tensor_parallel import Count, ParallelPlan
from modelkiln_service.spec.model import ModelSpec

_PLAIN_NOUNS = (*HEADS, EXPERTS)
_MOST_SUGGESTED = 64
_ONE_HEAD_HINT = ", or let every rank hold that head: give the key and value projections `whole` in tensor_parallel"


def parallel_plan(plan: Plan, config: Origin | None = None) -> ParallelPlan:
    """What the `tensor_parallel` entries of a valid model come to. It holds for any degree that divides its counts.

    What is found at a node is reported at `config`, if that is given.
    """
    if not plan.has_tensor_parallel or plan.weights_only:
        return ParallelPlan()
    findings, site = Findings(), Site(origin=config, is_pinned=True) if config else Site()
    root = _forward(plan, findings, site)
    backward = Backward(findings)
    if not findings.errors:
        backward.through_graph(root, dict.fromkeys(plan.root.results, COMPLETE), "", site)
    modules = _by_module(plan, reversed(backward.calls), findings)
    if findings.errors:
        return ParallelPlan(errors=tuple(findings.errors.values()))
    return ParallelPlan(
        splits={key: each.split for key, each in modules.items() if each.split},
        summed_inputs={key: each.summed_inputs for key, each in modules.items() if each.summed_inputs},
        summed_parameters=tuple(join(key, name) for key, each in modules.items() for name in each.summed_weights),
        expert_blocks=tuple(key for key, each in modules.items() if each.has_experts),
        counts=_distinct(findings.counts),
    )


def check_plan(plan: Plan, degree: int, spec: ModelSpec) -> Sequence[Diagnostic]:
    """Why a valid model cannot be split among so many ranks. For one, only warnings of entries that match nothing."""
    if degree == 1:
        propagation = Propagation(plan.constraints, plan.dtype, Findings())
        propagation.match_entries(plan.root, ())
        return list(propagation.entries.unused(Code.IGNORED_PLAN, is_complete=True))
    parallel = parallel_plan(plan, spec.config_origin)
    if not (parallel.splits or parallel.errors):
        message = f"the model has no tensor-parallel plan, so it cannot be split among {degree} ranks"
        hint = "give a block one, such as tensor_parallel: {up_proj: columns, down_proj: rows}"
        return [Diagnostic.at(spec.config_origin or spec.origin, Code.INVALID_PLAN, message, hint=hint)]
    common = math.gcd(*(count.value for count in parallel.counts))
    usable = [each for each in range(2, min(common, _MOST_SUGGESTED) + 1) if common % each == 0]
    hint = f"this model splits among {either(usable)} ranks" if usable else f"make it a multiple of {degree}"
    return parallel.errors or [
        Diagnostic.at(
            origin,
            Code.INDIVISIBLE,
            f"{value} {noun} do not divide among {degree} ranks, in node {node}",
            node=node,
            hint=hint + _ONE_HEAD_HINT * ((value, noun) == (1, HEADS[1])),
            expected=f"a multiple of {degree}",
            actual=str(value),
        )
        for value, noun, node, origin in parallel.counts
        if value % degree
    ]


def _forward(plan: Plan, findings: Findings, site: Site) -> PlacedGraph:
    propagation = Propagation(plan.constraints.copy(), plan.dtype, findings)
    inputs = {name: Value(name, each, None, each.dtype.is_floating) for name, each in plan.root.inputs.items()}
    root = propagation.place_graph(plan.root, inputs, (), site)
    makers = {ref: each for each in root.steps for ref in each.results.values()}
    for name, ref in plan.root.results.items():
        if (value := root.values.get(ref)) and value.shard:
            hint = "end with a `rows` projection, or make the last one `gathered_columns`"
            problem = wrong(f"gives the model's output {name}, and a rank has only a shard of it", hint)
            findings.report(site.at(plan.root, makers[ref].path, makers[ref].step), problem, [str(value)])
    for error in propagation.entries.unused(Code.INVALID_PLAN, is_complete=not findings.errors):
        findings.errors[error] = error
    return root


def _by_module(plan: Plan, calls: Iterable[tuple[str, Treatment, Site]], findings: Findings) -> dict[str, Treatment]:
    """A module that several nodes call, and a tensor that several modules hold, can be split in only one way."""
    modules: dict[str, tuple[Treatment, Site]] = {}
    tensors: dict[str, tuple[object, Site]] = {}
    for key, treatment, site in calls:
        operation = site.step and site.step.operation
        first, first_site = modules.setdefault(plan.owner_of(key), (treatment, site))
        if first != treatment or (any(treatment) and _may_be_two_methods(site.step, first_site.step)):
            _refuse_sharing(findings, site, f"is the same module as {first_site.path}")
        for name, axis in _tensor_axes(operation, treatment):
            owner = plan.aliases.get(join(key, name), join(key, name))
            first_axis, first_site = tensors.setdefault(owner, (axis, site))
            if first_axis != axis:
                _refuse_sharing(findings, site, f"has the same {name or 'tensor'} as {first_site.path}")
    return {key: treatment for key, (treatment, _) in modules.items()}


def _may_be_two_methods(one: Step | None, other: Step | None) -> bool:
    """As different graphs with one attribute are. A style takes over only `forward`."""
    if not (one and other and (one.node.attribute or other.node.attribute)):
        return False
    return isinstance(one.operation, Graph) and one.operation is not other.operation


def _tensor_axes(operation: object, treatment: Treatment) -> Iterator[tuple[str, int | None]]:
    axes = dict(treatment.split.axes) if treatment.split else {}
    if isinstance(operation, Layer):
        yield from ((weight.name, axes.get(weight.name)) for weight in operation.weights)
    elif axes:
        yield from ((name, axes.get(name)) for name in ("weight", "bias"))


def _refuse_sharing(findings: Findings, site: Site, relation: str) -> None:
    hint = "split both alike, or neither; an Embedding's `rows` matches a head's `gathered_columns`"
    findings.report(site, Problem(Code.INVALID_PLAN, f"{relation}, and the plan treats them differently", hint))


def _distinct(counts: Sequence[Count]) -> tuple[Count, ...]:
    """Heads and experts come first, and stand for the counts of features that are their multiples."""
    first: dict[tuple[int, str | None], Count] = {}
    for count in counts:
        first.setdefault((count.value, count.noun if count.noun in _PLAIN_NOUNS else None), count)
    plain = [count for count in first.values() if count.noun in _PLAIN_NOUNS]
    return (*plain, *(count for count in first.values() if all(count.value % each.value for each in plain)))
