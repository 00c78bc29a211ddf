"""The training job that an estimate is for, and its checks against the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from modelkiln_service.analysis.context import AnalysisContext, PathRule
from modelkiln_service.analysis.resolve.path_rules import PathRules, descend, matched, start
from modelkiln_service.diagnostics import NOWHERE, Code, Diagnostic, suggest
from modelkiln_service.plan.model import Graph, Layer, Plan, Repeat, Step, join
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.shapes.sizes import symbols_in


class Optimizer(NamedTuple):
    class_name: str
    """In `torch.optim`."""
    options: tuple[tuple[str, object], ...] = ()


OPTIMIZERS: Mapping[str, Optimizer | None] = {
    "adamw": Optimizer("AdamW"),
    "adamw_foreach": Optimizer("AdamW", (("foreach", True),)),
    "adamw_fused": Optimizer("AdamW", (("fused", True),)),
    "adam": Optimizer("Adam"),
    "sgd": Optimizer("SGD"),
    "sgd_momentum": Optimizer("SGD", (("momentum", 0.9),)),
    "rmsprop": Optimizer("RMSprop"),
    "adagrad": Optimizer("Adagrad"),
    "adafactor": Optimizer("Adafactor"),
    "none": None,
}
LOSSES = ("none", "cross_entropy")


@dataclass(frozen=True, slots=True)
class TrainingJob:
    """The fields of EstimateRequest, checked."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    microbatches: int = 1
    optimizer: Optimizer | None = None
    loss: str = "none"
    mixed_precision: DType | None = None
    recomputed: frozenset[str] = frozenset()
    """The keys of the modules that run under activation checkpointing."""
    optional_inputs: frozenset[str] = frozenset()
    memory_bytes: int = 0

    @property
    def keeps_gradients(self) -> bool:
        """Whether backward adds to gradients that exist. FSDP2 frees each as it reduces it, except in a pipeline."""
        return self.microbatches > 1 and (self.dp == 1 or self.pp > 1)

    def inputs(self, plan: Plan) -> dict[str, TensorType]:
        """Those that are given, with their symbols."""
        return {n: each for n, each in plan.root.inputs.items() if not each.optional or n in self.optional_inputs}


def check_job(plan: Plan, job: TrainingJob) -> Iterator[Diagnostic]:
    if plan.weights_only:
        yield Diagnostic(Code.NOT_ESTIMABLE, "the model holds weights only, and has no forward pass to follow")
    optional = [name for name, each in plan.inputs.items() if each.optional]
    for name in sorted(job.optional_inputs - set(plan.inputs)):
        yield Diagnostic(Code.UNKNOWN_NAME, f"the model has no input {name!r:.80}", hint=suggest(name, optional))
    shapes = [plan.inputs[name].shape for name in job.inputs(plan)]
    if missing := list(
        dict.fromkeys(name for shape in shapes for size in shape for name in sorted(symbols_in([size])))
    ):
        hint = "give " + " ".join(f"--size {name}=N" for name in missing)
        yield Diagnostic(Code.NOT_ESTIMABLE, f"an estimate needs a size for {', '.join(missing)}", hint=hint)
    first = next(iter(plan.outputs.values()), None)
    if job.loss == "cross_entropy" and not (first and first.shape and first.dtype.is_floating):
        yield Diagnostic(Code.NOT_ESTIMABLE, "cross_entropy needs a first output of floats, with an axis of classes")


def find_recomputed(
    plan: Plan, patterns: list[str], context: AnalysisContext
) -> tuple[frozenset[str], list[Diagnostic]]:
    """The keys of the outermost modules that the patterns name, and an error for each pattern that names none."""
    rules = [PathRule("init", pattern, NOWHERE, None) for pattern in dict.fromkeys(patterns)]
    keys: set[str] = set()
    used: set[PathRule] = set()

    def visit(step: Step, outer: PathRules, key: str, inherited: list[PathRule], is_covered: bool) -> None:
        operation, key = step.operation, join(key, step.attribute)
        name = operation.component.type_name() if isinstance(operation, Layer) else getattr(operation, "name", "")
        left = descend(outer, step.id, name)
        found = [*inherited, *matched(left, "init")]
        is_called = isinstance(operation, Graph) or (
            isinstance(operation, Layer) and bool(operation.component.constructor(plan.dtype))
        )
        if found and is_called and all(weight.name for weight in getattr(operation, "weights", ())):
            used.update(found)
            keys.update(() if is_covered else [key])
            is_covered = True
        passed_on = found if isinstance(operation, Repeat) else []
        for inner in step.contents if left else ():
            visit(inner, left, key, passed_on, is_covered)

    for step in plan.root.steps if rules else ():
        visit(step, start(context, rules), "", [], False)
    hint = f"try {example}" if (example := _example_pattern(plan.root.steps, "")) else ""
    message = "the pattern {!r:.200} names no block or layer to recompute"
    unused = [Diagnostic(Code.UNKNOWN_NAME, message.format(r.key), hint=hint) for r in rules if r not in used]
    return frozenset(keys), unused


def _example_pattern(steps: tuple[Step, ...], path: str) -> str:
    for step in steps:
        if isinstance(step.operation, Repeat):
            return f"'{join(path, step.id)}.*'"
        if found := _example_pattern(step.contents, join(path, step.id)):
            return found
    return ""
