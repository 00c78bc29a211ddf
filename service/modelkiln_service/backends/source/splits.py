"""The generated code that gives modules their tensor-parallel plan, in the format of `modelkiln.split_marks`."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from modelkiln.split_marks import FORMAT_VERSION, SPLIT_ATTRIBUTE
from modelkiln_service import code
from modelkiln_service.analysis.tensor_parallel import parallel_plan
from modelkiln_service.backends.source.torch_styles import watched_blocks
from modelkiln_service.plan.effects import may_draw
from modelkiln_service.plan.model import Graph, Layer, Plan, Step, first_calls, join, prefixes
from modelkiln_service.plan.tensor_parallel import ParallelPlan, Style

_Entry = dict[str, Any]

_MARK_SPLITS = code.helper(
    "_mark_splits",
    '''
    def _mark_splits(model: nn.Module, attribute: str, plan: dict, splits: dict) -> None:
        """For `modelkiln.tensor_parallel_plan`, of the model or of any part. A `*` stands for any number."""
        from types import SimpleNamespace

        for key, module in model.named_modules():
            pattern = ".".join("*" if part.isdecimal() else part for part in key.split("."))
            if key in splits or pattern in splits:
                setattr(module, attribute, SimpleNamespace(plan=plan, split=splits.get(key, splits.get(pattern))))
    ''',
)


class SplitCode(NamedTuple):
    marks: list[ast.stmt]
    """For the end of `Model.__init__`."""
    watched: Set[Graph] = frozenset()
    """The blocks whose `forward` starts with `watch_shards`."""


def write_splits(plan: Plan) -> SplitCode:
    parallel = parallel_plan(plan)
    if parallel.errors:
        error = parallel.errors[0]
        return SplitCode(_marks({"refused": error.message + (f"\n  hint: {error.hint}" if error.hint else "")}, {}))
    if not parallel.splits:
        return SplitCode([])
    whole = {
        "counts": [[count.value, count.noun, count.node] for count in parallel.counts],
        "random": any(map(may_draw, {placed.operation for placed in plan.walk()})),
    }
    modules = {"": plan.root, **dict(_modules(plan.root.steps))}
    entries = _entries(parallel, modules)
    return SplitCode(_marks(whole, _by_pattern(entries, modules)), watched_blocks(entries, modules))


def _marks(whole: Mapping[str, object], splits: Mapping[str, _Entry]) -> list[ast.stmt]:
    arguments = [code.name("self"), SPLIT_ATTRIBUTE, {"version": FORMAT_VERSION, **whole}, {"": {}, **splits}]
    return [ast.Expr(code.call(_MARK_SPLITS, arguments))]


def _modules(steps: Iterable[Step], outer: str = "") -> Iterator[tuple[str, Graph | Layer]]:
    for step in first_calls(list(steps)):
        key = join(outer, step.attribute)
        if isinstance(step.operation, Graph | Layer):
            yield key, step.operation
        yield from _modules(step.contents, key)


def _entries(parallel: ParallelPlan, modules: Mapping[str, Graph | Layer]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = defaultdict(dict)

    def reader(tensor: str) -> tuple[_Entry, str]:
        """The entry of the module whose `forward` reads a tensor, and the tensor's name there."""
        key = tensor.rpartition(".")[0]
        while key not in modules:
            key = key.rpartition(".")[0]
        return entries[key], tensor[len(key) :].removeprefix(".")

    for key in parallel.expert_blocks:
        entries[key]["style"] = Style.EXPERTS.value
    for key, split in parallel.splits.items():
        if "" in (axes := dict(split.axes)):
            entry, name = reader(key)
            entry.setdefault("axes", {})[name] = axes[""]
            if split.parts > 1:
                entry.setdefault("tensor_parts", {})[name] = split.parts
            continue
        options = {
            "axes": axes,
            "parts": split.parts > 1 and split.parts,
            "whole_input": split.style is Style.ROWS and split.whole_input,
        }
        entries[key] |= {"style": split.style.value} | {name: value for name, value in options.items() if value}
    for entry, name in map(reader, parallel.summed_parameters):
        entry.setdefault("summed_weights", []).append(name)
    for key, ports in parallel.summed_inputs.items():
        entries[key]["summed_inputs"] = [list(modules[key].inputs).index(port) for port in ports]
    for block, path in list(_summing_modules(entries, modules)):
        entries[block].setdefault("summing_modules", []).append(path)
    return entries


def _summing_modules(entries: Mapping[str, _Entry], modules: Container[str]) -> Iterator[tuple[str, str]]:
    """For each module that sums a gradient and splits nothing: the nearest block that does, and the path from there."""
    splitting = {"", *(outer for key, entry in entries.items() if "axes" in entry for outer in prefixes(key))}
    for key in sorted(entries.keys() - splitting):
        if not entries[key].keys().isdisjoint(["summed_weights", "summed_inputs"]):
            block = max((each for each in ("", *prefixes(key)) if each in splitting and each in modules), key=len)
            yield block, key[len(block) :].removeprefix(".")


def _by_pattern(entries: Mapping[str, _Entry], keys: Iterable[str]) -> dict[str, _Entry]:
    """Keys that differ only in their numbers become one pattern, if they are all split alike."""
    groups = defaultdict(list)
    for key in keys:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", key)].append(key)
    result = {}
    for pattern, group in groups.items():
        if group[0] in entries and all(entries.get(key) == entries[group[0]] for key in group):
            result[pattern] = entries[group[0]]
        else:
            result |= {key: entries[key] for key in group if key in entries}
    return result
