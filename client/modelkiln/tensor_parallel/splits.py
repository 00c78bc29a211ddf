"""The tensor-parallel plan that a generated model, or a part of one, carries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from torch import nn

from modelkiln.errors import InvalidRequestError
from modelkiln.loading.adapters import is_peft
from modelkiln.split_marks import FORMAT_VERSION, SPLIT_ATTRIBUTE


@dataclass(frozen=True)
class Split:
    """How one module runs on shards. Its tensors are named from the module."""

    style: str = "whole"
    """Or columns, gathered_columns, rows, gathered or experts."""
    axes: Mapping[str, int] = field(default_factory=dict)
    """The tensors that are split, and on which axis."""
    parts: int = 1
    """How many equal parts a fused projection has. A rank computes its share of each."""
    tensor_parts: Mapping[str, int] = field(default_factory=dict)
    """The same, for tensors that formulas read."""
    whole_input: bool = False
    """Whether `rows` must first take its own columns of the input."""
    summed_weights: Sequence[str] = ()
    """Whole parameters that meet shards, so that each rank has only a part of their gradients."""
    summed_inputs: Sequence[int] = ()
    """The same for inputs, by position."""


@dataclass(frozen=True)
class Splits:
    modules: Mapping[str, Split]
    """By name. The others are whole."""
    counts: Sequence[tuple[int, str, str]]
    """What the degree must divide: each number, its noun and its node."""
    random: bool

    def check_degree(self, degree: int) -> None:
        if degree < 1:
            raise InvalidRequestError(f"the degree of tensor parallelism must be at least 1, and is {degree}")
        for count, noun, node in self.counts:
            if count % degree:
                raise InvalidRequestError(f"{count} {noun} do not divide among {degree} ranks, in node {node}")


def read_splits(model: nn.Module) -> Splits:
    modules = dict(model.named_modules())
    marks = {name: vars(module)[SPLIT_ATTRIBUTE] for name, module in modules.items() if SPLIT_ATTRIBUTE in vars(module)}
    plans = list({id(mark.plan): mark.plan for mark in marks.values()}.values())
    if not plans:
        raise InvalidRequestError(
            f"this {type(model).__name__} has no tensor-parallel plan\n"
            "  hint: give its spec a `tensor_parallel`, and load it from the format python"
        )
    for plan in plans:
        if plan["version"] > FORMAT_VERSION:
            raise InvalidRequestError(
                f"the model's tensor-parallel plan has version {plan['version']}, and this client reads up to "
                f"{FORMAT_VERSION}\n  hint: upgrade modelkiln"
            )
        if "refused" in plan:
            raise InvalidRequestError(f"the tensor-parallel plan does not hold for this model: {plan['refused']}")
    if any(map(is_peft, modules.values())):
        raise InvalidRequestError("the tensor-parallel plan does not cover peft's adapters\n  hint: merge them first")
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in modules.values())
    splits = {}
    for name, mark in marks.items():
        fields = dict(mark.split)
        for path in fields.pop("summing_modules", ()):
            _check_not_replaced(modules[name], name, path)
        if fields:
            splits[name] = Split(**fields)
            _check_not_altered(modules[name], name, splits[name])
    return Splits(
        splits,
        [tuple(count) for plan in plans for count in plan["counts"]],
        has_dropout or any(plan["random"] for plan in plans),
    )


def _check_not_replaced(block: nn.Module, name: str, path: str) -> None:
    """A stranger among split layers would run, and each rank would train it on a part of its gradient."""
    try:
        module = block.get_submodule(path)
    except AttributeError:  # Another pipeline stage has it.
        return
    if not any(SPLIT_ATTRIBUTE in vars(each) for each in module.modules()):
        raise _altered(f"{name}.{path}".lstrip("."), "is among split layers, and has been replaced")


def _check_not_altered(module: nn.Module, name: str, split: Split) -> None:
    held = {*module.parameters(), *module.buffers(), None}
    for key in (*split.axes, *split.summed_weights):
        if attrgetter(key)(module) not in held:
            raise _altered(name, f"computes its {key}, as after pruning or a parametrization")
    is_rewritten = split.style == "experts" or (split.style == "rows" and isinstance(module, nn.Embedding))
    # A style's own `forward` has ranks. Applying a second one is refused elsewhere.
    if is_rewritten and "forward" in vars(module) and not hasattr(module.forward, "ranks"):
        raise _altered(name, "has a patched forward, which its style would not run")


def _altered(name: str, what: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the tensor-parallel plan does not hold for this model: {name or 'the module'} {what}\n"
        "  hint: make the change in the spec, or give that block `whole` in its tensor_parallel"
    )
