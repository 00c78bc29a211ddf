"""The generated code that checks `require`: one function of the inputs, which `forward` calls first."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from modelkiln_service import code
from modelkiln_service.backends.source.forward import annotation
from modelkiln_service.backends.source.input_checks import raise_if
from modelkiln_service.backends.source.names import Namer
from modelkiln_service.code import Expr
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import symbol
from modelkiln_service.shapes.condition_solver import where_passed
from modelkiln_service.shapes.conditions import symbols_of, written

CHECK_SIZES = "_check_sizes"


def write_requirements(plan: Plan, arguments: Mapping[str, str]) -> list[ast.stmt]:
    if not plan.requirements:
        return []
    namer = Namer(arguments.values())
    names = {name: code.name(namer.new(name, "size")) for name in symbols_of(*plan.requirements)}
    (function,) = code.statements("def check() -> None: pass")
    assert isinstance(function, ast.FunctionDef)
    function.name = CHECK_SIZES
    function.body = [ast.Assign([names[name]], _measure(plan, name, arguments), lineno=0) for name in names]
    read = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    inputs = {arguments[port]: tensor for port, tensor in plan.root.inputs.items() if arguments[port] in read}
    function.args.args = [ast.arg(name, annotation(tensor)) for name, tensor in inputs.items()]
    for condition in plan.requirements:
        sizes = [part for name in symbols_of(condition) for part in (f", and {name} is ", names[name])]
        is_broken = code.expr("not holds", holds=written(where_passed(condition, plan.constraints), names.__getitem__))
        function.body.append(raise_if(is_broken, f"the model requires {condition}", *sizes))
    return [ast.Expr(code.call(code.defined(function), list(map(code.name, inputs))))]


def _measure(plan: Plan, name: str, arguments: Mapping[str, str]) -> Expr:
    """From the first input that is passed and has the size, or one that is equal to it. With none, it is 0."""
    resolve = plan.constraints.resolve
    axes = [
        (size != symbol(name), tensor.optional, arguments[port], axis)
        for port, tensor in plan.root.inputs.items()
        for axis, size in enumerate(tensor.shape)
        if size == symbol(name) or (not tensor.optional and resolve(size) == symbol(name))
    ]
    measured = code.literal(0)
    for _, is_optional, argument, axis in sorted(axes, key=lambda each: each[:2])[::-1]:
        size = code.expr("tensor.size(axis)", tensor=code.name(argument), axis=axis)
        template = code.expr("other if tensor is None else size", other=measured, tensor=code.name(argument), size=size)
        measured = template if is_optional else size
    return measured
