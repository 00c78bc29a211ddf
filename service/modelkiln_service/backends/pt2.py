"""The `pt2` format, model.pt2: the program that torch.export captured, as `torch.export.load` reads it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from modelkiln.torch_compat import assert_scalar, forget_input_guards
from modelkiln_service.backends.export.assumptions import Assumption, find_assumptions
from modelkiln_service.backends.export.axes import Axis, input_nodes
from modelkiln_service.backends.export.capture import captured
from modelkiln_service.backends.export.decompositions import DECOMPOSITIONS
from modelkiln_service.backends.export.empty_inputs import input_caveats
from modelkiln_service.backends.export.guards import emit_guards
from modelkiln_service.backends.export.verifier import ExportVerifier
from modelkiln_service.backends.job import BuildJob, BuildOutput, Unsupported
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes.conditions import LOGIC, Operation, Tree

_MOST_CLAUSES = 256


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    plan, path = job.plan, output.scratch / "model.pt2"
    if any(_clauses(condition) > _MOST_CLAUSES for condition in plan.requirements):
        raise Unsupported("requires an `or` of so many `and`s that torch would take too long to load the file")
    with captured(job, DECOMPOSITIONS) as (program, model, warnings, empty_inputs):
        assumptions = [*find_assumptions(program, plan), *(each.assumption for each in empty_inputs)]
        forget_input_guards(program)
        verifier = ExportVerifier(program.module(), model, plan, path.name, is_lenient=job.mode == "train")
        needed = verifier.verify(assumptions)
        _insert_guards(program, plan, needed)
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        torch.export.save(program, path)
    output.adopt(path)
    return [*warnings, *input_caveats(empty_inputs, needed, plan, path.name), *verifier.warnings]


def _clauses(condition: Tree) -> int:
    """How many it has in conjunctive normal form, to which `torch.export.load` expands every assertion."""
    if not isinstance(condition, Operation) or condition.operator not in LOGIC:
        return 1
    counts = map(_clauses, condition.operands)
    return sum(counts) if condition.operator is operator.and_ else math.prod(counts)


def _insert_guards(program: ExportedProgram, plan: Plan, needed: Sequence[Assumption]) -> None:
    """Assertions in the graph itself, so that they also hold for whatever compiles it."""
    graph, inputs = program.graph, input_nodes(program)

    def record(function: Any, *operands: Any) -> fx.Node:
        node: fx.Node = graph.call_function(function, operands)
        node.meta["val"] = function(*fx.map_arg(operands, lambda operand: operand.meta["val"]))
        return node

    def size_of(axis: Axis) -> fx.Node:
        return record(torch.ops.aten.sym_size.int, inputs[axis.argument], axis.position)

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for check in emit_guards(plan, needed, size_of, record):
            graph.call_function(assert_scalar, check).meta["val"] = None
    program.graph_module.recompile()
