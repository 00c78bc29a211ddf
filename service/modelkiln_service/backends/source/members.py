"""The body of a graph's `__init__`: its submodules, their containers, and what the spec chose for their weights."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from modelkiln_service import code
from modelkiln_service.backends.source.initial_values import initialise
from modelkiln_service.backends.source.names import member
from modelkiln_service.code import Expr
from modelkiln_service.plan.model import Graph, Layer, Operation, Repeat, Step, first_calls
from modelkiln_service.shapes import DType

_CONSTANT_NODES = (ast.Constant, ast.Tuple, ast.List, ast.UnaryOp, ast.USub, ast.Load)


@dataclass(frozen=True, slots=True)
class Construction:
    """A constructor call, with the constants that one class could take as arguments set apart."""

    rest: Expr
    constants: Mapping[str, object]
    defaults: Mapping[str, object]
    """What leaving a keyword out means, where that is known."""
    helpers: tuple[Expr, ...] = ()
    """The helper functions that wrap the new module, innermost first."""

    @classmethod
    def of(cls, call: Expr, defaults: Mapping[str, object]) -> Construction:
        if not isinstance(call, ast.Call):
            return cls(call, {}, {})
        if _is_helper(call.func) and len(call.args) == 1 and not call.keywords:
            inner = cls.of(call.args[0], defaults)
            return replace(inner, helpers=(*inner.helpers, call.func))
        constants, others = {}, []
        for keyword in call.keywords:
            if keyword.arg and all(isinstance(node, _CONSTANT_NODES) for node in ast.walk(keyword.value)):
                constants[keyword.arg] = ast.literal_eval(keyword.value)
            else:
                others.append(keyword)
        return cls(ast.Call(call.func, call.args, others), constants, defaults)

    def structure(self) -> tuple[str, list[str]]:
        """Equal for constructions that differ only in constants."""
        return ast.dump(self.written({})), sorted(self.constants.keys() - self.defaults.keys())

    def written(self, keywords: Mapping[str, object]) -> Expr:
        made = self.rest
        if isinstance(self.rest, ast.Call):
            made = code.call(self.rest.func, self.rest.args, keywords)
            made.keywords += self.rest.keywords
        for helper in self.helpers:
            made = code.call(helper, [made])
        return made


def _is_helper(function: Expr) -> bool:
    return isinstance(function, ast.Name) and function.id.startswith("_")


@dataclass(frozen=True, slots=True)
class Member:
    attribute: str
    runs: list[tuple[Construction, int]]
    """Run-length encoded: each construction, and how many times in a row it is made."""
    is_list: bool


def has_module(operation: Operation | None, dtype: DType) -> bool:
    if isinstance(operation, Repeat):
        return any(has_module(copy.operation, dtype) for copy in operation.copies)
    return isinstance(operation, Graph) or (
        isinstance(operation, Layer) and bool(operation.component.constructor(dtype))
    )


def construct_layer(layer: Layer, dtype: DType) -> Construction | None:
    call = layer.component.constructor(dtype)
    fields = type(layer.component).model_fields.items()
    plain = (type(None), bool, int, float, str, tuple)
    defaults = {name: field.default for name, field in fields if type(field.default) in plain}
    return Construction.of(call, defaults) if call else None


def is_tensor_list(step: Step) -> bool:
    """Whether it repeats a Parameter or Buffer, which a ModuleList cannot hold."""
    layers = (copy.operation for copy in step.contents) if isinstance(step.operation, Repeat) else ()
    return any(isinstance(layer, Layer) and any(not weight.name for weight in layer.weights) for layer in layers)


def copies_of(step: Step) -> Iterator[tuple[Step, Expr]]:
    """Each copy of a repeat, with its module."""
    items, is_unrolled = member(step.attribute), is_tensor_list(step)
    for n, copy in enumerate(step.contents):
        yield copy, member(str(n), items) if is_unrolled else code.expr("items[n]", items=items, n=n)


def _unrolled_if_tensors(step: Step) -> list[Step]:
    if is_tensor_list(step):
        return [copy._replace(attribute=f"{step.attribute}.{copy.attribute}") for copy in step.contents]
    return [step]


def members_of(graph: Graph, construct: Callable[[Operation | None], Construction | None]) -> Iterator[Member]:
    containers: set[str] = set()
    for step in (each for whole in first_calls(graph.steps) for each in _unrolled_if_tensors(whole)):
        is_list = isinstance(step.operation, Repeat)
        made = [construct(each.operation) for each in (step.contents if is_list else [step])]
        if not any(made):
            continue
        parts = step.attribute.split(".")
        for container in (".".join(parts[:end]) for end in range(1, len(parts))):
            if container not in containers:
                containers.add(container)
                yield Member(container, [(Construction(code.expr("nn.Module()"), {}, {}), 1)], is_list=False)
        filled = [each or Construction(code.expr("nn.Identity()"), {}, {}) for each in made]
        runs = [list(run) for _, run in groupby(filled, lambda each: (each.structure(), repr(each.constants)))]
        yield Member(step.attribute, [(run[0], len(run)) for run in runs], is_list)


def write_member(attribute: str, runs: list[tuple[Expr, int]], *, is_list: bool) -> ast.stmt:
    value = runs[0][0]
    if is_list:
        many = [code.expr("(made for _ in range(count))", made=made, count=count) for made, count in runs]
        items = [made if count == 1 else ast.Starred(each) for (made, count), each in zip(runs, many, strict=True)]
        value = code.expr("nn.ModuleList(items)", items=items)
        if len(runs) == 1 < runs[0][1]:
            value = code.expr("nn.ModuleList([made for _ in range(count)])", made=runs[0][0], count=runs[0][1])
    return assign_member(attribute, value)


def assign_member(key: str, value: Expr) -> ast.stmt:
    owner, _, name = key.rpartition(".")
    if code.is_plain_attribute(name):
        return ast.Assign([member(key)], value, lineno=0)
    return ast.Expr(code.expr("setattr(owner, name, value)", owner=member(owner), name=name, value=value))


def write_initialisers(step: Step) -> list[ast.stmt]:
    module = member(step.attribute)
    if not isinstance(step.operation, Repeat):
        return _initialisers(step, module)
    if len({copy.operation for copy in step.contents}) == 1 and not is_tensor_list(step):
        body = _initialisers(step.contents[0], code.name("layer"))
        return [ast.For(code.name("layer"), module, body, [], lineno=0)] if body else []
    return [statement for copy, held in copies_of(step) for statement in _initialisers(copy, held)]


def _initialisers(step: Step, module: Expr) -> list[ast.stmt]:
    statements: list[ast.stmt] = []
    layer = step.operation
    if isinstance(layer, Layer):
        for weight in layer.weights:
            if scheme := layer.schemes.get(weight.name):
                statements += initialise(member(weight.name, module), weight, scheme)
        if layer.trainable:
            statements += _requires_grad(layer, module)
    return statements


def _requires_grad(layer: Layer, module: Expr) -> Iterator[ast.stmt]:
    """One call for the whole layer, where all its parameters change alike."""
    settings = {layer.trainable.get(weight.name) for weight in layer.weights if weight.trainable}
    changes = {"": True in settings} if len(settings) == 1 else layer.trainable
    for name, is_trained in changes.items():
        yield from code.statements("held.requires_grad_(flag)", held=member(name, module), flag=is_trained)
