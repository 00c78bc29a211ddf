"""Resolves a type name: to a block in scope, then a library's block, then a component of the registry."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, NoReturn

from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext
from modelkiln_service.analysis.resolve.params import bind_params
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.catalog import LAYERS
from modelkiln_service.catalog.component import Component
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas.functions import FUNCTIONS
from modelkiln_service.spec.model import Block, ModelSpec
from modelkiln_service.spec.respelling import WORDS
from modelkiln_service.spelling import same_names


@dataclass(eq=False)
class Namespace:
    """A block, with the blocks that it defines and the type names that have been resolved within it."""

    block: Block
    globals: Scope
    """The params of the model or library that it is in."""
    model: Namespace | None = None
    """The model's namespace. It is None in that one, so that no reference cycle keeps a large spec alive."""
    parent: Namespace | None = None
    libraries: Sequence[Namespace] = ()
    from_registry: bool = False
    """Whether it is the server's, rather than the request's."""
    is_refused: bool = False
    """Whether it breaks its role's contract, which has been reported."""
    min_nodes: int | None = None
    definitions: dict[tuple[str, str | None], Definition] = field(default_factory=dict)
    loaded: dict[int, Namespace] = field(default_factory=dict)
    """In the model's namespace, each library that has been used, by `id`."""

    @property
    def root(self) -> Namespace:
        return self.model or self

    @cached_property
    def children(self) -> dict[str, Namespace]:
        blocks = self.block.blocks
        return {b.name: Namespace(b, self.globals, self.root, self, from_registry=self.from_registry) for b in blocks}

    def visible(self) -> Iterator[Namespace]:
        yield self
        yield from self.libraries
        if self.parent:
            yield from self.parent.visible()


class Definition(NamedTuple):
    name: str
    role: str | None
    target: type[Component] | Namespace

    @property
    def param_names(self) -> Iterable[str]:
        if isinstance(self.target, Namespace):
            return [param.name for param in self.target.block.params]
        return self.target.param_names()


def model_namespace(context: AnalysisContext, spec: ModelSpec) -> Namespace:
    model = Namespace(spec, Scope(context.limits, context.constraints))
    model.libraries = [_library(context, model, each) for each in spec.libraries]
    return model


def _library(context: AnalysisContext, model: Namespace, block: Block, *, from_registry: bool = False) -> Namespace:
    if id(block) not in model.loaded:
        scope = Scope(context.limits, context.constraints)
        for problem in bind_params(block.params, {}, scope, lambda name, role: None):
            context.report(block.origin.at("params", problem.param), problem.code, problem.message, about="the library")
        model.loaded[id(block)] = Namespace(block, scope, model, from_registry=from_registry)
    return model.loaded[id(block)]


def find(context: AnalysisContext, namespace: Namespace, name: str, role: str | None = None) -> Definition:
    """With a role, the name is a slot's value. The result's name differs from `name` if its letter case was wrong."""
    if (name, role) not in namespace.definitions:
        try:
            definition = _lookup_any_case(context, namespace, name, role) or _unknown(context, namespace, name, role)
        except Problem:
            # Several roles may have a name, such as `identity`, that outside a slot means the torch layer.
            if role or not (namesakes := _torch_namesakes(name)):
                raise
            definition = namesakes[0]
        if role and definition.role != role:
            has = f"the role {definition.role}" if definition.role else "no role"
            hint = suggest(name, _names(context, namespace, role))
            if isinstance(definition.target, Namespace) and not definition.role:
                hint = f"declare `role: {role}` on it"
            message = f"fills a slot of the role {role} with {name}, which has {has}"
            raise Problem(Code.ROLE_MISMATCH, message, hint, expected=role, actual=definition.role or "")
        namespace.definitions[name, role] = definition
    definition = namespace.definitions[name, role]
    if isinstance(definition.target, Namespace) and definition.target.is_refused:
        raise AlreadyReported
    return definition


def best_fit(definition: Definition, params: Collection[str]) -> Definition:
    """`linear` is a role's layer, but with `out_features` it can only be a typo for `Linear`."""
    if set(params) <= set(definition.param_names):
        return definition
    namesakes = _torch_namesakes(definition.name)
    return next((namesake for namesake in namesakes if set(params) <= set(namesake.param_names)), definition)


def _torch_namesakes(name: str) -> list[Definition]:
    return [Definition(each, None, LAYERS[each]) for each in LAYERS if each.casefold() == name.casefold()]


def min_nodes(context: AnalysisContext, namespace: Namespace, depth: int = 0) -> int:
    """A lower bound on a block's expanded node count, whatever its params, found without expanding it."""
    if namespace.min_nodes is None:
        namespace.min_nodes = total = 0  # A block that contains itself is for `max_nesting` to refuse.
        blocks = ChainMap(*(outer.children for outer in _visible(namespace, None)))
        for node in namespace.block.nodes if depth < context.limits.max_nesting else ():
            count = 1 if node.repeat is None else node.repeat
            if node.type and node.type in blocks and node.when is True and type(count) is int:
                total += count * (1 + min_nodes(context, blocks[node.type], depth + 1))
        namespace.min_nodes = total
    return namespace.min_nodes


def find_quietly(context: AnalysisContext, namespace: Namespace, name: str) -> Definition | None:
    """None for a mistake, and for a `$` type, which is not known until the block is used."""
    if (name, None) not in namespace.definitions and not name.startswith("$"):
        with suppress(Problem):
            if definition := _lookup_any_case(context, namespace, name, None):
                namespace.definitions[name, None] = definition
    return namespace.definitions.get((name, None))


def _visible(namespace: Namespace, role: str | None) -> Iterator[Namespace]:
    # A slot's value may come from the model, and name one of its blocks, even where the slot is a library's.
    if role:
        yield from namespace.root.visible()
    yield from namespace.visible()
    if not namespace.from_registry:
        yield from namespace.root.libraries


def _lookup(context: AnalysisContext, namespace: Namespace, name: str, role: str | None) -> Definition | None:
    wrong_role = None
    prefix, _, bare = name.rpartition("/")
    for outer in _visible(namespace, role):
        child = outer.children.get(name)
        if child is None and bare in outer.children and outer.children[bare].block.role == prefix:
            child = outer.children[bare]
        if child and role in (None, child.block.role):
            return Definition(name, child.block.role, child)
        if child:
            wrong_role = wrong_role or Definition(name, child.block.role, child)
    entry = context.registry.find(name, role)
    if entry is None or (wrong_role and entry.role != role):
        return wrong_role
    if not isinstance(entry.definition, Block):
        return Definition(name, entry.role or None, entry.definition)
    if entry.library is None:
        hint = "a preset is a whole model: compile it by name"
        raise Problem(Code.UNKNOWN_TYPE, f"names {name}, which is a preset", hint)
    library = _library(context, namespace.root, entry.library, from_registry=True)
    return Definition(name, entry.role or None, library.children[entry.definition.name])


def _lookup_any_case(context: AnalysisContext, namespace: Namespace, name: str, role: str | None) -> Definition | None:
    if definition := _lookup(context, namespace, name, role):
        return definition
    alike = [known for known in _likely_names(context, namespace, role) if known.casefold() == name.casefold()]
    return _lookup(context, namespace, alike[0], role) if len(alike) == 1 else None


def _likely_names(context: AnalysisContext, namespace: Namespace, role: str | None) -> list[str]:
    """`RELU` and `Lienar` mean the torch layers, though roles have a `relu` and a `linear` too."""
    names = _names(context, namespace, role)
    capitalised = {known.casefold() for known in names if not known.islower()}
    return [known for known in names if known not in capitalised]


def _unknown(context: AnalysisContext, namespace: Namespace, name: str, role: str | None) -> NoReturn:
    names = _likely_names(context, namespace, role)
    what = f"{role} layer" if role else "type"
    bare = name.removeprefix("torch.").removeprefix("nn.")
    hint = f"write {bare}" if bare in names else suggest(name, names)
    if WORDS.get(name.lower()) in ("null", "false"):
        hint = "write null for no layer, in a slot that is optional" if role else "write Identity for no layer"
    elif not role and not same_names(bare, names) and (functions := same_names(bare, FUNCTIONS)):
        hint = f"{functions[0]} is a function: call it in a formula, with `expr` in place of `type`"
    hint = hint or "`modelkiln registry list` shows what the server has; --library adds blocks"
    raise Problem(Code.UNKNOWN_TYPE, f"names the unknown {what} {name:.80}", hint, actual=name[:80])


def _names(context: AnalysisContext, namespace: Namespace, role: str | None) -> list[str]:
    blocks = (child.block for outer in _visible(namespace, role) for child in outer.children.values())
    return list(dict.fromkeys([*(b.name for b in blocks if role in (None, b.role)), *context.registry.names(role)]))
