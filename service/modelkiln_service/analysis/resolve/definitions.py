"""What a type's name means: a block in reach, then a library's block, then whatever the registry has."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterator
from typing import NoReturn

from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.analysis.errors import AlreadyReported
from modelkiln_service.analysis.resolve.namespaces import Definition, Namespace
from modelkiln_service.analysis.resolve.params import bind_params
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.catalog import LAYERS
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas.functions import FUNCTIONS
from modelkiln_service.spec.model import Block
from modelkiln_service.spec.respelling import WORDS
from modelkiln_service.spelling import same_names


def library_namespace(context: AnalysisContext, library: Block, *, is_borrowed: bool = False) -> Namespace:
    if id(library) not in context.libraries:
        scope = Scope(context.limits, context.constraints)
        for problem in bind_params(library.params, {}, scope, lambda name, role: None):
            context.report(
                library.origin.at("params", problem.param), problem.code, problem.message, about="the library"
            )
        context.libraries[id(library)] = Namespace(library, scope, is_borrowed=is_borrowed)
    return context.libraries[id(library)]


def find(context: AnalysisContext, namespace: Namespace, name: str, role: str | None = None) -> Definition:
    """With a role, the name is a slot's value. The answer's name differs from `name` if its letter case was wrong."""
    if (name, role) not in namespace._meanings:
        try:
            definition = _lookup_in_any_case(context, namespace, name, role) or _unknown(context, namespace, name, role)
        except Problem:
            # Several roles may have a name, such as `identity`, that outside a slot means the torch layer.
            if role or not (twins := _torch_twins(context, name)):
                raise
            definition = twins[0]
        if role and definition.role != role:
            has = f"the role {definition.role}" if definition.role else "no role"
            hint = suggest(name, _names(context, namespace, role))
            if isinstance(definition.target, Namespace) and not definition.role:
                hint = f"declare `role: {role}` on it"
            message = f"fills a slot of the role {role} with {name}, which has {has}"
            raise Problem(Code.ROLE_MISMATCH, message, hint, expected=role, actual=definition.role or "")
        namespace._meanings[name, role] = definition
    definition = namespace._meanings[name, role]
    if isinstance(definition.target, Namespace) and definition.target.is_refused:
        raise AlreadyReported
    return definition


def built_in(context: AnalysisContext, name: str) -> Definition:
    """A catalog layer, whatever blocks the spec has by that name."""
    entry = context.registry.find(name)
    assert entry is not None and not isinstance(entry.definition, Block)
    return Definition(name, None, entry.definition)


def best_fit(context: AnalysisContext, definition: Definition, params: Collection[str]) -> Definition:
    """`linear` is a role's layer, but with `out_features` it can only be a slip for `Linear`."""
    if set(params) <= set(definition.param_names):
        return definition
    twins = _torch_twins(context, definition.name)
    return next((twin for twin in twins if set(params) <= set(twin.param_names)), definition)


def _torch_twins(context: AnalysisContext, name: str) -> list[Definition]:
    return [built_in(context, twin) for twin in LAYERS if twin.casefold() == name.casefold()]


def least_nodes(context: AnalysisContext, namespace: Namespace, depth: int = 0) -> int:
    """A number of nodes that a block has whatever its params, counted without expanding anything."""
    if namespace.least_nodes is None:
        namespace.least_nodes = total = 0  # A block that contains itself is for `max_nesting` to refuse.
        blocks = ChainMap(*(outer.children for outer in _in_reach(context, namespace, None)))
        for node in namespace.block.nodes if depth < context.limits.max_nesting else ():
            count = 1 if node.repeat is None else node.repeat
            if node.type and node.type in blocks and node.when is True and type(count) is int:
                total += count * (1 + least_nodes(context, blocks[node.type], depth + 1))
        namespace.least_nodes = total
    return namespace.least_nodes


def takes_no_input(context: AnalysisContext, namespace: Namespace, name: str) -> bool:
    """False of a `$` type, which is not known until the block is used."""
    if name.startswith("$"):
        return False
    try:
        definition = namespace._meanings.get((name, None)) or _lookup_in_any_case(context, namespace, name, None)
    except Problem:
        return False
    if definition is None:
        return False
    namespace._meanings[name, None] = definition
    return not isinstance(definition.target, Namespace) and not definition.target.input_ports


def _in_reach(context: AnalysisContext, namespace: Namespace, role: str | None) -> Iterator[Namespace]:
    assert context.model
    # A slot's value may come from the model, and name one of its blocks, even where the slot is a library's.
    if role:
        yield from context.model.reach()
    yield from namespace.reach()
    if not namespace.is_borrowed:
        yield from context.model.libraries


def _lookup(context: AnalysisContext, namespace: Namespace, name: str, role: str | None) -> Definition | None:
    wrong_role = None
    prefix, _, bare = name.rpartition("/")
    for outer in _in_reach(context, namespace, role):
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
        raise Problem(
            Code.UNKNOWN_TYPE, f"names {name}, which is a preset", "a preset is a whole model: compile it by name"
        )
    library = library_namespace(context, entry.library, is_borrowed=True)
    return Definition(name, entry.role or None, library.children[entry.definition.name])


def _lookup_in_any_case(
    context: AnalysisContext, namespace: Namespace, name: str, role: str | None
) -> Definition | None:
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
    blocks = (child.block for outer in _in_reach(context, namespace, role) for child in outer.children.values())
    return list(dict.fromkeys([*(b.name for b in blocks if role in (None, b.role)), *context.registry.names(role)]))
