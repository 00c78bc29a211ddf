"""Propagates placements through a formula, from its operands to its results."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from modelkiln_service.analysis.tensor_parallel import experts, reshaping, rules
from modelkiln_service.analysis.tensor_parallel.placement import Call, Counts, Flow, Shard, Value, wrong
from modelkiln_service.diagnostics import Problem
from modelkiln_service.formulas import Formula
from modelkiln_service.formulas.functions import FUNCTIONS
from modelkiln_service.formulas.functions.declaration import resolve
from modelkiln_service.formulas.grammar import quote
from modelkiln_service.formulas.rebinding import bind_subexpressions
from modelkiln_service.formulas.terms import type_of
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.shapes.checker import Checker

_PLACEHOLDER = re.compile(r"\b_(\d+)\b")
_NO_TENSOR = TensorType((), DType.INT64)


class _Result(NamedTuple):
    """Of a subexpression."""

    seen: Any
    """A `Value`, a list that may hold some, or else what a shape rule sees."""
    flow: Flow


def place_formula(
    formula: Formula, operands: Mapping[str, Any], checker: Checker, counts: Counts, *, has_experts: bool
) -> tuple[list[Shard | None], Flow]:
    """The placement of each result. An operand is a `Value`, a list of them, or a size."""
    keys = {f"_{position}": str(key) for position, key in enumerate(formula.operands)}
    tree = ast.parse(formula.text, mode="eval").body
    bound = bind_subexpressions(tree, {name: _type_of(operands[key]) for name, key in keys.items()}, checker)
    seen, flow = _Walker(keys, operands, bound, checker, counts, has_experts).visit(tree)
    return [value.shard for value in _values_in(seen)], flow


def whole_flow(formula: Formula) -> Flow:
    """For a formula that is given no shard."""
    # `flows` leaves out a branch that runs only in evaluation, where there may be gradients too.
    keys = formula.operands if "training" in formula.text else (key for flow in formula.flows for key, _ in flow)
    return Flow(frozenset(map(str, keys)))


class _Walker(NamedTuple):
    keys: Mapping[str, str]
    operands: Mapping[str, Any]
    bound: Mapping[ast.AST, Any]
    checker: Checker
    counts: Counts
    has_experts: bool

    def visit(self, node: ast.AST) -> _Result:
        if isinstance(node, ast.Name) and (key := self.keys.get(node.id)):
            operand = self.operands[key]
            return _Result(operand, Flow(frozenset([key] if any(not v.shard for v in _values_in(operand)) else [])))
        parts = {child: self.visit(child) for child in self._children(node)}
        try:
            return self._combine(node, parts)
        except Problem as problem:
            problem.message = f"{quote(self._text(node))} {problem.message}"
            raise

    def _children(self, node: ast.AST) -> list[ast.AST]:
        """The nearest subexpressions that were bound. A branch that is never taken is not."""
        nested = ([child] if child in self.bound else self._children(child) for child in ast.iter_child_nodes(node))
        return [child for children in nested for child in children]

    def _combine(self, node: ast.AST, parts: Mapping[ast.AST, _Result]) -> _Result:
        values = [value for part in parts.values() for value in _values_in(part.seen)]
        flow = Flow.union(part.flow for part in parts.values())
        match node:
            case ast.List() | ast.Tuple():
                return _Result([parts[item].seen for item in node.elts], flow)
            case ast.Call(ast.Name("sum"), [listed], []) if isinstance(parts[listed].seen, list):
                return self._call(node, "add", {"terms": (parts[listed], True)})
            case ast.Call(ast.Name(name)) if name in FUNCTIONS and name != "assign" and values:
                return self._call(node, name, self._arguments(node, name, parts))
            case ast.Subscript(whole, key) if isinstance(items := parts[whole].seen, list):
                return _Result(items[self.bound[key]], flow)
            case _ if not any(value.shard for value in values):
                return self._result(node, None, flow)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return self._result(node, None, Flow())
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                name = "matmul" if isinstance(getattr(node, "op", None), ast.MatMult) else "add"
                return self._call(node, name, {str(n): (part, True) for n, part in enumerate(parts.values())})
            case ast.IfExp() if len({value.shard for value in values}) == 1:
                return self._result(node, values[0].shard, flow)
            case ast.IfExp():
                raise wrong("chooses between tensors that are not split alike", "split both alike")
            case ast.Subscript(whole, key) if parts[whole].seen.shard and not parts[whole].seen.shard.is_opaque:
                keys = [parts[each].seen for each in (key.elts if isinstance(key, ast.Tuple) else [key])]
                return self._result(node, reshaping.index(parts[whole].seen, keys), flow)
        raise wrong("is not known to be right on a shard")

    def _arguments(
        self, node: ast.Call, name: str, parts: Mapping[ast.AST, _Result]
    ) -> dict[str, tuple[_Result, bool]]:
        """By name, in the order of the signature, each with whether the gradient goes back to it."""
        keywords = {str(keyword.arg): keyword.value for keyword in node.keywords}
        given = [self.bound[each] for each in node.args], {key: self.bound[each] for key, each in keywords.items()}
        function = resolve(FUNCTIONS[name], *given, self.checker).function
        nodes = function.signature.bind(*node.args, **keywords).arguments
        return {
            key: (
                parts[nodes[key]] if key in nodes else _Result(parameter.declared.default, Flow()),
                parameter.kind.differentiable and name != "detach",
            )
            for key, parameter in function.parameters.items()
        }

    def _call(self, node: ast.AST, name: str, arguments: Mapping[str, tuple[_Result, bool]]) -> _Result:
        result = next((each for each in _listed(type_of(self.bound[node])) if isinstance(each, TensorType)), _NO_TENSOR)
        call = Call(name, {key: part.seen for key, (part, _) in arguments.items()}, result)
        flow = Flow.union(part.flow for part, is_differentiable in arguments.values() if is_differentiable)
        summed = Flow(partial=flow.partial, complete=flow.complete | flow.inherited, is_reduced=name == "combine")
        shards: Shard | list[Shard | None] | None = None
        if self.has_experts and name == "dispatch":
            shards, flow = experts.dispatch(call, node), summed
        elif self.has_experts and name == "combine":
            experts.combine(call)
            flow = summed
        elif any(value.shard for value in call.tensors()):
            shards = experts.grouped_mm(call) if name == "grouped_mm" else rules.place(call)
        self.counts.extend(call.counts)
        return self._result(node, shards, flow)

    def _result(self, node: ast.AST, shards: Shard | list[Shard | None] | None, flow: Flow) -> _Result:
        seen = type_of(self.bound[node])
        types = [each for each in _listed(seen) if isinstance(each, TensorType)]
        if not any(each.dtype.is_floating for each in types):
            flow = Flow()
        if shards and flow.is_reduced:
            raise wrong("mixes the result of combine with a shard", "pass that result through an Identity node first")
        if shards:
            flow = Flow(partial=flow.partial | flow.inherited, complete=flow.complete)
        if not types:
            return _Result(seen, flow)
        placements, name = shards if isinstance(shards, list) else [shards] * len(types), quote(self._text(node))
        values = [Value(name, *pair) for pair in zip(types, placements, strict=True)]
        return _Result(values if isinstance(seen, list) else values[0], flow)

    def _text(self, node: ast.AST) -> str:
        return _PLACEHOLDER.sub(lambda match: self.keys.get(match[0], match[0]), ast.unparse(node))


def _listed(seen: Any) -> list[Any]:
    return seen if isinstance(seen, list) else [seen]


def _values_in(seen: Any) -> list[Value]:
    if isinstance(seen, list):
        return [value for item in seen for value in _values_in(item)]
    return [seen] if isinstance(seen, Value) else []


def _type_of(operand: Any) -> Any:
    if isinstance(operand, list):
        return tuple(value.type for value in operand)
    return operand.type if isinstance(operand, Value) else operand
