"""Binding of a formula in its block: constant folding, type inference and code generation, in one pass."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial, reduce
from itertools import islice
from typing import Any

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import assignment, conditions, numbers, subscripts, sums, terms
from modelkiln_service.formulas.evaluator import NUMBER_FUNCTIONS, Evaluator, blaming
from modelkiln_service.formulas.functions import OPERATOR_FUNCTIONS, apply
from modelkiln_service.formulas.grammar import ParsedFormula, listed_name, quote, too_long
from modelkiln_service.formulas.names import BUILT_IN_NAMES, MODEL_DTYPE_MARKER, function_named, unknown_name
from modelkiln_service.formulas.operands import Operands
from modelkiln_service.formulas.scope import UNDEFINED, FormulaScope, Variable
from modelkiln_service.formulas.terms import Flow, Pieces, Term, describe, is_known, is_tensor, number_kind, type_of
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import DType, Size, Symbolic, TensorType, costs
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.sizes import is_batch, symbols_in

_CHARS_PER_COPY = len("_10[100000], ")


@dataclass(frozen=True, slots=True, eq=False)
class Formula:
    type: TensorType | Pieces | None
    """None if the result is always None."""
    operands: tuple[Hashable, ...]
    """The keys of the variables that it reads, in order of first use."""
    code: Expr
    """Python, in which operand `i` is the name `_i`."""
    text: str
    """The formula with all that is known folded in, and operands named as in `code`. It binds to the same again."""
    holes: frozenset[str] = frozenset()
    """`DEVICE` and `MODEL_DTYPE`, if `code` still has them because no operand can tell."""
    flows: tuple[Flow, ...] = ()
    """For each tensor of the result, by the operands' keys."""
    routed: Mapping[Hashable, Fraction] = field(default_factory=dict)
    """The operands that are read only as stacks of experts' weights, each with the share that one token uses."""


def bind_formula(parsed: ParsedFormula, scope: FormulaScope, checker: Checker) -> Formula:
    binder = Binder(scope, checker, parsed.limits)
    result = binder.visit(parsed.tree)
    if result is None:
        return Formula(None, (), code.literal(None), "None")
    items = result if isinstance(result, list) else None
    if items is not None and all(is_tensor(item) and not item.type.optional for item in items):
        result = Term(Pieces(tuple(type_of(result))), terms.code_of(result), terms.source_of(result))
    if not (isinstance(result, Term) and isinstance(result.type, TensorType | Pieces) and type_of(result)):
        hint = "write a number in the formula that needs it, or make a tensor of it with full([], ...)"
        hint = hint if number_kind(result) else ""
        raise Problem(Code.INVALID_FORMULA, f"gives {describe(result)}, and a formula must give a tensor", hint)
    if isinstance(result.type, TensorType):
        return binder.finish(result, [result.flow])
    flows = [item.flow for item in items] if items else [result.flow] * len(result.type.types)
    pairs = zip(flows, result.type.types, strict=True)
    return binder.finish(result, [flow if tensor.dtype.is_floating else frozenset() for flow, tensor in pairs])


def bind_value(parsed: ParsedFormula, scope: FormulaScope, checker: Checker) -> Any:
    """What a formula gives, which need not be a tensor: plain data, or a Term."""
    return Binder(scope, checker, parsed.limits).visit(parsed.tree)


class Binder(Evaluator):
    def __init__(self, scope: FormulaScope, checker: Checker, limits: Limits) -> None:
        super().__init__(self._lookup, limits)
        self.scope = scope
        self.checker = checker
        self.operands = Operands(scope, checker.dtype)
        self.present: frozenset[str] = frozenset()
        """The optional operands that are not None in the branch being bound."""
        self.most_chars = limits.max_formula_chars
        """Of the folded text. It grows where a repeat's copies are spelled out, since `max_nodes` bounds those."""

    def finish(self, result: Term, flows: list[Flow]) -> Formula:
        # Folding can repeat a subtree, so a short formula may stand for a vast one.
        most_nodes = 4 * self.most_chars
        if next(islice(ast.walk(result.source), most_nodes, None), None):
            raise too_long(self.limits)
        used = self.operands.used_in(result.source)
        written, holes = self.operands.place(result.code, used)
        numbered = {name: code.name(f"_{position}") for position, name in enumerate(used)}
        text = ast.unparse(code.fill(result.source, numbered))
        if len(text) > self.most_chars:
            raise too_long(self.limits)
        assert isinstance(result.type, TensorType | Pieces)
        operands = tuple(self.operands.variables[name].key for name in used)
        routed = self.operands.routed(result.source, dict(self.checker.routed)) if self.checker.routed else {}
        return Formula(result.type, operands, code.fill(written, numbered), text, holes, tuple(flows), routed)

    def _lookup(self, name: str, port: str | None = None) -> Any:
        found = self.scope.lookup(name, port)
        if found is UNDEFINED and port is None:
            found = BUILT_IN_NAMES.get(name, UNDEFINED)
        if found is UNDEFINED:
            raise unknown_name(name, self.scope)
        if found is MODEL_DTYPE_MARKER:
            # It keeps its name in the text, so that an expanded spec can still be compiled in another dtype.
            return Term(self.checker.dtype, code.name(terms.WEIGHTS_DTYPE), code.name(name))
        return self._adopt(found)

    def _adopt(self, found: object) -> Any:
        if isinstance(found, Variable):
            if found.type == ():
                return []
            stand_in = self.operands.stand_in(found)
            seen = found.type if isinstance(found.type, TensorType | Symbolic) else Pieces(found.type)
            if isinstance(seen, TensorType) and stand_in in self.present:
                seen = seen._replace(optional=False)
            is_exact = isinstance(seen, Symbolic) or (isinstance(seen, TensorType) and not seen.dtype.is_floating)
            flow = frozenset([] if is_exact else [(found.key, None)])
            return Term(seen, code.name(stand_in), code.name(stand_in), flow=flow)
        if isinstance(found, Symbolic):
            return self._measure(found)
        return [self._adopt(item) for item in found] if isinstance(found, list | tuple) else found

    def _measure(self, size: Size) -> Any:
        """A size that the scope has no variable for, read from a tensor that is sure to be there."""
        resolve = self.checker.constraints.resolve
        size = resolve(size)
        if not isinstance(size, Symbolic):
            return size
        seen = (self._adopt(variable) for variable in list(self.operands.variables.values()))
        present = (term for term in seen if is_tensor(term) and not term.type.optional)
        tensor = next((term for term in present if size in map(resolve, term.type.shape)), None)
        if tensor := tensor or self._adopt(self.scope.carrier(size)):
            return apply("size", [tensor, list(map(resolve, tensor.type.shape)).index(size)], {}, self.checker)
        message = f"needs the size {size}, and no tensor that is sure to be there has it"
        hint = "name it in the shape of a required input, or use it where `is None` shows its input to be there"
        raise Problem(Code.INVALID_FORMULA, message, hint)

    @contextmanager
    def _knowing(self, present: frozenset[str]) -> Iterator[None]:
        outer, self.present = self.present, self.present | present
        yield
        self.present = outer

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(node.value, ast.Name):
            return self._lookup(node.value.id, node.attr)
        name = listed_name(node.value)
        if name and (copies := self.scope.copies(name, node.attr)):
            return self._adopt(copies)
        raise Problem(Code.INVALID_FORMULA, f"reads {quote(node)}, and {name} is not a repeated node")

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if (name := listed_name(node)) and (copies := self.scope.copies(name)):
            return self._adopt(copies)
        if isinstance(node.value, ast.Name) and (ports := self.scope.pieces(node.value.id)):
            return self.subscript(self.bounded([self._lookup(node.value.id, port) for port in ports]), node)
        whole = self.visit(node.value)
        part = self.subscript(whole, node)
        if isinstance(node.value, ast.Name) and not isinstance(node.slice, ast.Tuple) and _is_one_sample(part, whole):
            self._warn_if_a_list_was_meant(node.value.id, node, whole.type)
        return part

    def _warn_if_a_list_was_meant(self, name: str, node: ast.Subscript, whole: TensorType) -> None:
        """`attn[0]` and `layers[i]` are habits from torch. Here they give one sample, which then broadcasts."""
        if hint := self.scope.siblings(name):
            message = f"has {quote(node)}, which takes one sample from the batch of {whole}"
            self.checker.warnings.append(Problem(Code.SUSPICIOUS_SHAPE, message, hint))

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Name("assign"), [ast.Subscript() as part, given], []):
                whole, keys, value = self.visit(part.value), self.keys_of(part), self.visit(given)
                with blaming(node):
                    return assignment.assign(whole, keys, value, self.checker)
        return super().visit_Call(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self._condition(node.test)
        if isinstance(condition, bool):
            return self.visit(node.body if condition else node.orelse)
        macs, sides, spent = self.checker.macs, [], []
        for side, present in ((node.body, condition.present_if_true), (node.orelse, condition.present_if_false)):
            self.checker.macs = 0
            with self._knowing(present):
                sides.append(self.visit(side))
            spent.append(self.checker.macs)
        self.checker.macs = costs.add(macs, costs.maximum(spent[0], spent[1], self.checker.constraints))
        with blaming(node):
            return conditions.choose(condition, sides[0], sides[1], self.checker, self._measure, self._lost(condition))

    def _lost(self, condition: Term) -> frozenset[str]:
        """For a test of one optional input, the symbols that count as 0 where it is None."""
        tested = condition.present_if_true | condition.present_if_false
        types = [self.operands.variables[name].type for name in tested if isinstance(condition.code, ast.Compare)]
        sizes = (size for each in types if isinstance(each, TensorType) for size in each.shape)
        return symbols_in(sizes) & self.checker.constraints.optional

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        is_or = isinstance(node.op, ast.Or)
        result = self.visit(node.values[0])
        for operand in node.values[1:]:
            with blaming(node):
                condition = conditions.as_condition(result)
            if condition is is_or:
                break
            if isinstance(condition, bool):
                result = self.visit(operand)
                continue
            with self._knowing(condition.present_if_false if is_or else condition.present_if_true):
                result = conditions.combine(node.op, condition, self._condition(operand))
        return result

    def _condition(self, node: ast.expr) -> bool | Term:
        value = self.visit(node)
        with blaming(node):
            return conditions.as_condition(value)

    def conjoin(self, comparisons: list[Any]) -> Any:
        def both(left: bool | Term, right: bool | Term) -> bool | Term:
            return (left and right) if isinstance(left, bool) else conditions.combine(ast.And(), left, right)

        return comparisons[0] if len(comparisons) == 1 else reduce(both, map(conditions.as_condition, comparisons))

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        if isinstance(op, ast.cmpop):
            operands = tuple(map(_with_plain_dtypes, operands))
        running = [operand for operand in operands if isinstance(operand, Term)]
        if not running:
            if isinstance(op, ast.cmpop) and None not in operands and not is_known(list(operands)):
                raise Problem(Code.INVALID_FORMULA, "compares lists that are not fixed", hint="compare their items")
            return super().operate(op, *operands)
        if isinstance(op, ast.Not):
            return conditions.negate(operands[0])
        if isinstance(op, ast.Is | ast.IsNot) and None in operands:
            return conditions.compare_with_none(op, running[0])
        if isinstance(op, ast.UAdd):
            return operands[0]
        if any(map(is_tensor, running)) and type(op) in OPERATOR_FUNCTIONS:
            result = apply(OPERATOR_FUNCTIONS[type(op)], list(operands), {}, self.checker)
            return replace(result, source=numbers.write_operation(op)(*map(terms.source_of, operands)))
        if isinstance(op, ast.Add) and all(isinstance(type_of(operand), list) for operand in operands):
            return self.bounded([item for part in operands for item in self._items(part)])
        return numbers.operate(op, list(operands), self.checker.constraints)

    def _items(self, listed: Any) -> list[Any]:
        return listed if isinstance(listed, list) else [self.index(listed, [n]) for n in range(len(type_of(listed)))]

    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        name = function_named(name)
        if name == "len" and len(arguments) == 1 and isinstance(items := type_of(arguments[0]), list):
            return len(items)
        if name == "pow" and len(arguments) == 2 and not keywords and all(map(number_kind, arguments)):
            return self.operate(ast.Pow(), *arguments)
        if name == "sum" and len(arguments) == 1 and not keywords and _are_tensors(type_of(arguments[0])):
            return self._add_up(arguments[0])
        if name in ("sum", "min", "max") and len(arguments) == 1 and not keywords and _are_running(arguments[0]):
            self.spend(len(arguments[0]))
            return terms.in_pairs(
                lambda *pair: self.operate(ast.Add(), *pair) if name == "sum" else self.call(name, list(pair), {}),
                arguments[0],
            )
        if name in NUMBER_FUNCTIONS and is_known([*arguments, *keywords.values()]):
            return super().call(name, arguments, keywords)
        if name in NUMBER_FUNCTIONS and not keywords and all(map(number_kind, arguments)):
            if (result := numbers.call(name, arguments, self.checker.constraints)) is not None:
                return result
            arguments = [apply("full", [[], arguments[0]], {"dtype": DType.FLOAT32}, self.checker), *arguments[1:]]
        return apply(name, arguments, keywords, self.checker)

    def _add_up(self, tensors: Any) -> Any:
        add, count = partial(self.operate, ast.Add()), len(type_of(tensors))
        self.spend(count)
        if count > sums.MOST_WRITTEN_OUT:
            return sums.long_sum(tensors, add)
        return terms.in_pairs(add, self._items(tensors))

    def index(self, value: Any, keys: list[Any]) -> Any:
        if isinstance(value, Term) and isinstance(value.type, TensorType):
            return subscripts.index_tensor(value, value.type, keys, self.checker)
        if isinstance(value, Term) and isinstance(value.type, Pieces):
            picked = subscripts.index_pieces(value, value.type, keys)
            if isinstance(value.code, ast.Name):
                self.spend(count := len(picked) if isinstance(picked, list) else 1)
                self.most_chars += count * _CHARS_PER_COPY
            return picked
        return super().index(value, keys)


def _with_plain_dtypes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_plain_dtypes(item) for item in value]
    return value.type if isinstance(value, Term) and isinstance(value.type, DType) else value


def _is_one_sample(part: Any, whole: Any) -> bool:
    return is_tensor(whole) and part.type.rank < whole.type.rank and is_batch(whole.type.shape[0])


def _are_running(items: Any) -> bool:
    """Whether it is a list of numbers, some of which only the running model knows."""
    return isinstance(items, list) and all(map(number_kind, items)) and not is_known(items)


def _are_tensors(types: Any) -> bool:
    return isinstance(types, list) and bool(types) and all(isinstance(each, TensorType) for each in types)
