"""Traces a forward with and without each optional input, and merges the runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from modelkiln.capturing.forward import trace_forward
from modelkiln.capturing.merging import can_merge, merge_absent
from modelkiln.capturing.module_tree import ModuleTree
from modelkiln.capturing.runs import Run
from modelkiln.capturing.signature import Signature
from modelkiln.capturing.steps import Obstacle

MAX_OPTIONAL_INPUTS = 3
"""Each doubles the runs."""


class _RequiredError(Exception):
    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason


def trace_with_optional_inputs(
    tree: ModuleTree, signature: Signature, given: Mapping[str, int]
) -> tuple[Run, Mapping[str, int], Signature]:
    """An input that cannot stay optional is required in the signature that this returns, and the run says why."""
    reasons: dict[str, str] = {}
    while True:
        try:
            run, sizes = _traced(tree, signature, given, _optional(signature))
        except _RequiredError as error:
            reasons[error.name] = error.reason
            inputs = {**signature.inputs, error.name: signature.inputs[error.name]._replace(optional=False)}
            signature = replace(signature, inputs=inputs)
            continue
        run.caveats += [
            Obstacle(run.call.place, f"{reason}, so the spec requires {name}") for name, reason in reasons.items()
        ]
        return run, sizes, signature


def _optional(signature: Signature) -> list[str]:
    names = [name for name, each in signature.inputs.items() if each.optional]
    known = {size for each in signature.inputs.values() if not each.optional for size in each.shape}
    for index, name in enumerate(names):
        if any(isinstance(size, str) and size not in known for size in signature.inputs[name].shape):
            raise _RequiredError(name, f"has a size that only {name} gives")
        if index == MAX_OPTIONAL_INPUTS:
            raise _RequiredError(name, f"has more than {MAX_OPTIONAL_INPUTS} optional inputs")
    return names


def _traced(
    tree: ModuleTree, signature: Signature, sizes: Mapping[str, int], optional: list[str]
) -> tuple[Run, Mapping[str, int]]:
    if not optional:
        return trace_forward(tree, signature, sizes)
    name, *others = optional
    run, sizes = _traced(tree, signature, sizes, others)
    if run.error:
        return run, sizes
    absent, _ = _traced(tree, signature.without(name), sizes, others)
    if absent.error:
        raise _RequiredError(name, f"raises without {name}")
    if not can_merge(run.call, absent.call):
        raise _RequiredError(name, f"has other outputs or batch norms without {name}")
    merge_absent(run.call, absent.call, name)
    run.obstacles += absent.obstacles
    run.caveats += absent.caveats
    return run, sizes
