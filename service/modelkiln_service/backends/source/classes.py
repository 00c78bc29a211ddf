"""The classes of model.py, one for each block.

Uses of a block that differ only in the constants of their constructors, or in params that their formulas read, share
one class, which takes those as arguments: ResNet's sixteen bottlenecks are two classes, with a projection and without.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from modelkiln_service import code
from modelkiln_service.backends.source.forward import write_forward
from modelkiln_service.backends.source.forward_params import param_positions, split_numbers, with_numbers
from modelkiln_service.backends.source.initial_values import keep_unstored
from modelkiln_service.backends.source.input_checks import default_late_inputs, write_input_checks
from modelkiln_service.backends.source.marks import mark_layers
from modelkiln_service.backends.source.members import (
    Construction,
    Member,
    assign_member,
    construct_layer,
    members_of,
    write_initialisers,
    write_member,
)
from modelkiln_service.backends.source.methods import Methods
from modelkiln_service.backends.source.names import Namer, member
from modelkiln_service.backends.source.requirements import write_requirements
from modelkiln_service.backends.source.splits import write_splits
from modelkiln_service.backends.source.torch_styles import watch_shards
from modelkiln_service.catalog.casting import cast
from modelkiln_service.code import Expr
from modelkiln_service.plan.attribute_names import RESERVED
from modelkiln_service.plan.model import Graph, Layer, Operation, Plan, first_calls, join
from modelkiln_service.shapes import DType

MODEL_CLASS = "Model"

_ANNOTATIONS = {bool: "bool", int: "int", float: "float", str: "str"}


@dataclass(frozen=True)
class _Draft:
    graph: Graph
    members: list[Member]
    initialisers: list[ast.stmt]
    forward: ast.FunctionDef
    other_methods: Sequence[ast.FunctionDef] = ()

    @cached_property
    def code_and_numbers(self) -> tuple[str, list[float]]:
        return split_numbers(self.forward)

    def structure(self) -> str:
        members = [(m.attribute, m.is_list, [(made.structure(), n) for made, n in m.runs]) for m in self.members]
        statements = list(map(ast.dump, [*self.initialisers, *self.other_methods]))
        return repr((self.graph.name, members, statements, self.code_and_numbers[0]))


def write_classes(plan: Plan) -> list[ast.ClassDef]:
    """The classes, each after those that it uses, and the model last."""
    writer = _ClassWriter(plan)
    levels = _by_depth(plan.root)
    for graph in () if plan.weights_only else (plan.root, *chain.from_iterable(levels)):
        writer.methods.forward(graph)
    for level in levels:
        families: dict[str, list[_Draft]] = {}
        for draft in map(writer.draft, level):
            families.setdefault(draft.structure(), []).append(draft)
        for family in (part for whole in families.values() for part in _by_numbers(whole)):
            words = re.split(r"_+", code.asciify(family[0].graph.name))
            writer.write(writer.namer.new("".join(word[:1].upper() + word[1:] for word in words), "Block"), family)
    root = writer.draft(plan.root)
    root.initialisers.extend([*_cast_and_share(plan), *keep_unstored(plan), *mark_layers(plan), *writer.splits.marks])
    writer.write(MODEL_CLASS, [root])
    return writer.classes


def _no_forward() -> ast.FunctionDef:
    (forward,) = code.statements(
        """
        def forward(self, *args, **kwargs):
            raise NotImplementedError("this model holds weights only: give them to your own module with `fill`")
        """
    )
    assert isinstance(forward, ast.FunctionDef)
    return forward


def _param_positions(family: Sequence[_Draft]) -> dict[int, str]:
    if len(family) == 1:
        return {}
    return param_positions([each.code_and_numbers[1] for each in family], [each.graph.params for each in family])


def _by_numbers(family: list[_Draft]) -> Iterable[list[_Draft]]:
    """Splits a family by the numbers in `forward` that are no param's."""
    of_params, parts = _param_positions(family), defaultdict(list)
    for draft in family:
        parts[repr([n for at, n in enumerate(draft.code_and_numbers[1]) if at not in of_params])].append(draft)
    return parts.values()


def _by_depth(root: Graph) -> list[list[Graph]]:
    found: dict[Graph, None] = {}

    def visit(graph: Graph) -> None:
        for step in first_calls(graph.steps):
            for each in (step,) if isinstance(step.operation, Graph) else step.contents:
                if isinstance(each.operation, Graph) and each.operation not in found:
                    found[each.operation] = None
                    visit(each.operation)

    visit(root)
    return [[graph for graph in found if graph.totals.depth == depth + 1] for depth in range(root.totals.depth)]


def _cast_and_share(plan: Plan) -> list[ast.stmt]:
    """The cast comes before the sharing, since casting gives each holder of a buffer its own copy."""
    statements: list[ast.stmt] = []
    if plan.dtype is not DType.FLOAT32:
        layers = [(placed.key, placed.operation) for placed in plan.walk() if isinstance(placed.operation, Layer)]
        keep = [join(key, name) for key, layer in layers for name in layer.component.uncast_tensors()]
        statements.append(ast.Expr(cast(code.name("self"), plan.dtype, keep)))
    statements += [assign_member(alias, member(owner)) for alias, owner in plan.shared.items()]
    for alias, owner in plan.aliases.items():
        parts = alias.split(".")
        if not any(".".join(parts[: end + 1]) in plan.shared for end in range(len(parts))):
            statements.append(assign_member(alias, member(owner)))
    return statements


class _ClassWriter:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.namer = Namer([MODEL_CLASS, *(plugin.module.partition(".")[0] for plugin in plan.plugins)])
        self.constructions: dict[Operation | None, Construction | None] = {}
        self.classes: list[ast.ClassDef] = []
        self.methods = Methods(self._write_forward)
        self.splits = write_splits(plan)

    def _construct(self, operation: Operation | None) -> Construction | None:
        if isinstance(operation, Layer) and operation not in self.constructions:
            self.constructions[operation] = construct_layer(operation, self.plan.dtype)
        return self.constructions.get(operation)

    def _checks(self, arguments: Mapping[str, str], namer: Namer) -> list[ast.stmt]:
        of_inputs = write_input_checks(self.plan, arguments, namer) if self.plan.check_inputs else []
        return [*of_inputs, *write_requirements(self.plan, arguments)]

    def draft(self, graph: Graph) -> _Draft:
        initialisers = [statement for step in first_calls(graph.steps) for statement in write_initialisers(step)]
        members = list(members_of(graph, self._construct))
        if self.plan.weights_only:
            return _Draft(graph, members, initialisers, _no_forward())
        others = list(self.methods.others[graph].values())
        forward = self.methods.forward(graph)
        if graph in self.splits.watched:
            forward = copy(forward)
            forward.body = [*watch_shards(), *forward.body]
        return _Draft(graph, members, initialisers, forward, others)

    def _write_forward(self, graph: Graph) -> ast.FunctionDef:
        forward = write_forward(graph, self.plan.dtype, self._checks if graph.is_root else None)
        if graph.is_root:
            default_late_inputs(forward, graph.inputs)
        return forward

    def write(self, name: str, family: Sequence[_Draft]) -> None:
        arguments = _Arguments([draft.graph for draft in family], self.namer)
        body: list[ast.stmt] = []
        for versions in zip(*(draft.members for draft in family), strict=True):
            first = versions[0]
            runs = [
                (arguments.construct([version.runs[index][0] for version in versions], first.attribute), count)
                for index, (_, count) in enumerate(first.runs)
            ]
            body.append(write_member(first.attribute, runs, is_list=first.is_list))
        forward, positions = family[0].forward, _param_positions(family)
        if positions:
            namer = Namer([*RESERVED, *(each.attribute.partition(".")[0] for each in family[0].members)])
            attributes = {param: namer.new(param) for param in dict.fromkeys(positions.values())}
            for param, attribute in attributes.items():
                argument = arguments.name_for([draft.graph.params[param] for draft in family], param, "")
                body.append(assign_member(attribute, code.name(argument)))
            forward = with_numbers(forward, {at: member(attributes[param]) for at, param in positions.items()})
        (definition,) = code.statements(
            """
            class Block(nn.Module):
                def __init__(self) -> None:
                    super().__init__()
            """
        )
        assert isinstance(definition, ast.ClassDef)
        (constructor,) = definition.body
        assert isinstance(constructor, ast.FunctionDef)
        constructor.body += [*body, *family[0].initialisers]
        constructor.args.args += arguments.declarations()
        definition.name = code.identifier(name)
        definition.body = [constructor, forward] if len(constructor.body) > 1 else [forward]
        definition.body += family[0].other_methods
        self.classes.append(definition)
        for index, draft in enumerate(family):
            constants = {argument: values[index] for argument, values in arguments.values.items()}
            self.constructions[draft.graph] = Construction(code.call(code.name(name)), constants, {})


class _Arguments:
    """A class's arguments: the constants that differ between its uses. Those that differ together are one."""

    def __init__(self, graphs: Sequence[Graph], classes: Namer) -> None:
        self.values: dict[str, list[object]] = {}
        self._classes = classes
        self._namer = Namer(["layer"])
        self._by_values: dict[str, str] = {}
        self._params = {repr([graph.params.get(name) for graph in graphs]): name for name in graphs[0].params}

    def construct(self, versions: Sequence[Construction], attribute: str) -> Expr:
        keywords: dict[str, object] = {}
        for keyword in dict.fromkeys(keyword for version in versions for keyword in version.constants):
            values = [version.constants.get(keyword, version.defaults.get(keyword)) for version in versions]
            varies = len(set(map(repr, values))) > 1
            keywords[keyword] = code.name(self.name_for(values, keyword, attribute)) if varies else values[0]
        return versions[0].written(keywords)

    def name_for(self, values: list[object], keyword: str, attribute: str) -> str:
        text = repr(values)
        if text not in self._by_values:
            preferred = self._params.get(text, keyword)
            is_taken = preferred in self._namer or code.asciify(preferred) in self._classes
            name = self._namer.new(f"{attribute}_{preferred}" if is_taken else preferred, "size")
            self._by_values[text], self.values[name] = name, values
        return self._by_values[text]

    def declarations(self) -> list[ast.arg]:
        kinds = {name: {_ANNOTATIONS.get(type(value)) for value in values} for name, values in self.values.items()}
        only = {name: kind.pop() if len(kind) == 1 else None for name, kind in kinds.items()}
        return [ast.arg(name, code.name(kind) if kind else None) for name, kind in only.items()]
