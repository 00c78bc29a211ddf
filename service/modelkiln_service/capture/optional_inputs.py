"""Optional inputs. A trace has the steps with and without one, and chooses by `a if t1 is not None else b`.

What is computed from an input that is absent is then None, so each formula tests the operands that may be.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping

from modelkiln_service.capture.program import Call, Layer, Operand, Operation, Tensor, names_in, rewritten


def tested_name(test: ast.expr) -> str:
    match test:
        case ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)]):
            return name
    return ""


def with_run_time_tests(expr: ast.expr) -> ast.expr:
    """Replaces each test for None by a run-time condition, since type inference has every tensor present."""
    result: ast.expr = rewritten(expr, lambda node: ast.Name("training") if tested_name(node) else None)
    return result


def mark_absences(root: Call, optional: Iterable[Tensor]) -> set[str]:
    """Sets each tensor's `needs`. Returns the paths of the modules that cannot be nodes, since they may not run."""
    for tensor in (optional := list(optional)):
        tensor.needs = frozenset([tensor])
    paths = set()
    operations = (item for call in root.calls() for item in call.items if isinstance(item, Operation) and optional)
    for operation in sorted(operations, key=lambda each: each.order):
        if isinstance(operation.expr, Layer):
            needs = _needs_of(operation.operands.values())
        else:
            needs = _needs(operation.expr, operation.operands)
        for tensor in operation.results:
            tensor.needs = needs
    for call in root.calls():
        results = [
            each for each in call.returns if isinstance(each, Tensor) and each.maker and call in each.maker.call.stack()
        ]
        if results and results[0].may_be_none:
            paths.add(call.path)
    return paths


def guarded(expr: ast.expr, operands: Mapping[str, Tensor], result: Tensor) -> ast.expr:
    def guard(node: ast.expr) -> ast.expr | None:
        if not isinstance(node, ast.IfExp) or not (tested := operands.get(tested_name(node.test))):
            return None
        read = dict.fromkeys(names_in(node.body))
        names = [name for name in read if name in operands and tested in operands[name].needs]
        return ast.IfExp(
            _all_present(names) if names else node.test, rewritten(node.body, guard), rewritten(node.orelse, guard)
        )

    if not any(tensor.needs for tensor in operands.values()):
        return expr
    expr = rewritten(expr, guard)
    read = dict.fromkeys(names_in(expr))
    names = [name for name in read if name in operands and frozenset() < operands[name].needs <= result.needs]
    return ast.IfExp(_all_present(names), expr, ast.Constant(None)) if names else expr


def _needs(node: ast.AST, operands: Mapping[str, Operand]) -> frozenset[Tensor]:
    if isinstance(node, ast.Name):
        return _needs_of([operands.get(node.id)])
    if isinstance(node, ast.IfExp) and (name := tested_name(node.test)):
        return (_needs(node.body, operands) - {operands.get(name)}) | _needs(node.orelse, operands)
    return frozenset().union(*(_needs(child, operands) for child in ast.iter_child_nodes(node)))


def _needs_of(operands: Iterable[Operand | None]) -> frozenset[Tensor]:
    return frozenset().union(*(each.needs for each in operands if isinstance(each, Tensor)))


def _all_present(names: list[str]) -> ast.expr:
    tests: list[ast.expr] = [ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)]) for name in names]
    return ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0]
