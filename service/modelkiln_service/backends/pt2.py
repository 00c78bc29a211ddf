"""model.pt2: the program that torch.export captured, as `torch.export.load` reads it."""

from collections.abc import Sequence

import torch

from modelkiln_service.backends.axes import widen
from modelkiln_service.backends.examples import required_inputs
from modelkiln_service.backends.export import captured
from modelkiln_service.backends.job import BuildJob, Output
from modelkiln_service.backends.substitutes import FOR_PT2
from modelkiln_service.diagnostics import Diagnostic


def build(job: BuildJob, output: Output) -> Sequence[Diagnostic]:
    path = output.scratch / "model.pt2"
    with captured(job, FOR_PT2) as (program, model, warnings):
        caveats = [*widen(program, model, job.plan, path.name), *required_inputs(job.plan, path.name)]
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        if job.plan.plugins:
            program.module()  # As its user will. A plugin's names can make code that torch saves and cannot compile.
        torch.export.save(program, path)
    output.adopt(path)
    return [*warnings, *caveats]
