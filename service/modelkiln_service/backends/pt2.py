"""model.pt2: the program that torch.export captured, as `torch.export.load` reads it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from modelkiln.torch_compat import assert_scalar, forget_input_guards
from modelkiln_service.backends.assumptions import Assumption, failure_message, find_assumptions, size_caveat, symbol_of
from modelkiln_service.backends.axes import dynamic_axes, input_nodes
from modelkiln_service.backends.conditions import compute
from modelkiln_service.backends.examples import required_inputs
from modelkiln_service.backends.export import captured
from modelkiln_service.backends.failures import first_cause
from modelkiln_service.backends.job import BuildJob, Output
from modelkiln_service.backends.substitutes import FOR_PT2
from modelkiln_service.backends.trial import Trial
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.plan.model import Plan


def build(job: BuildJob, output: Output) -> Sequence[Diagnostic]:
    plan, path = job.plan, output.scratch / "model.pt2"
    with captured(job, FOR_PT2) as (program, model, warnings):
        assumptions = find_assumptions(program, plan)
        forget_input_guards(program)
        trial = Trial(program.module(), model, plan, path.name, "torch", first_cause, is_lenient=job.mode == "train")
        trial.try_data()
        needed = trial.needed(assumptions)
        _insert_assertions(program, plan, needed)
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        torch.export.save(program, path)
    output.adopt(path)
    return [*warnings, *size_caveat(needed, path.name), *required_inputs(plan, path.name), *trial.warnings]


def _insert_assertions(program: ExportedProgram, plan: Plan, needed: Sequence[Assumption]) -> None:
    """In the graph itself, so that they also hold for whatever compiles it."""
    graph, inputs = program.graph, input_nodes(program)
    axes = {symbol_of(axis): axis for axis in dynamic_axes(plan)}

    def record(function: Any, *operands: Any) -> fx.Node:
        node: fx.Node = graph.call_function(function, operands)
        node.meta["val"] = function(*fx.map_arg(operands, lambda operand: operand.meta["val"]))
        return node

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for assumption in needed:
            sizes = {
                each: record(torch.ops.aten.sym_size.int, inputs[axes[each].argument], axes[each].position)
                for each in sorted(assumption.condition.free_symbols, key=str)
            }
            check = (compute(assumption.condition, sizes, record), failure_message(assumption))
            graph.call_function(assert_scalar, check).meta["val"] = None
    program.graph_module.recompile()
