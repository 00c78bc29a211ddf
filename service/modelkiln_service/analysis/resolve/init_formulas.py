"""Binds an initialiser's formula to one tensor. It is the language of `expr`, over params and fixed sizes only."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from modelkiln_service import code
from modelkiln_service.catalog.initialisers import Computed
from modelkiln_service.catalog.schemes import Scheme
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas import UNDEFINED, Formula, Variable, bind_formula, parse_formula
from modelkiln_service.formulas.names import BUILT_IN_NAMES
from modelkiln_service.formulas.scope import FlatScope
from modelkiln_service.formulas.terms import DEVICE, MODEL_DTYPE, describe
from modelkiln_service.limits import Limits
from modelkiln_service.plan.effects import may_draw
from modelkiln_service.plan.model import Expression, Totals, join
from modelkiln_service.shapes import Constraints, DType, Symbolic, TensorType
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.spec.model import Value

_OF_A_RUNNING_MODEL = ("training", "model_dtype")


def formula_names(value: Value, limits: Limits) -> Iterator[str]:
    """The names that the formula initialisers within a value may read. What cannot be parsed has none."""
    if isinstance(value, dict) and "expr" in value and "name" in value:
        local = value.get("let")
        for text in (value["expr"], *(local.values() if isinstance(local, dict) else ())):
            with suppress(Problem):
                yield from parse_formula(text, limits).names if isinstance(text, str) else ()
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict):
                yield from formula_names(item, limits)


def bind_init_formula(
    scheme: Scheme, tensor: TensorType, find: Callable[[str], object], in_scope: Sequence[str], limits: Limits
) -> Scheme:
    """The result's arguments have all that is known folded in, and bind to the same again in any block."""
    written: dict[str, str] = scheme.arguments.get("let", {})
    if len(written) > limits.max_nesting:
        raise Problem(Code.LIMIT_EXCEEDED, f"has more than {limits.max_nesting} names in its let (max_nesting)")
    working = DType.FLOAT64 if tensor.dtype is DType.FLOAT64 else DType.FLOAT32
    scope = InitScope(find, in_scope)
    holes = {DEVICE: code.literal("cpu"), MODEL_DTYPE: code.literal(working)}
    # The digest has numbers for the names of `let`. In model.py an underscore keeps them apart from Python's own.
    numbered = {name: f"step{number}" for number, name in enumerate(written)}
    variables = {
        name: f"{name}_" if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else numbered[name] for name in written
    }
    texts, steps, is_random = [], [], False
    for name, text in (*written.items(), ("", scheme.arguments["expr"])):
        formula = bind_formula(parse_formula(text, limits), scope, Checker(constraints=Constraints(), dtype=working))
        result = _one_tensor(formula)
        scope.local[name] = Variable(name, result)
        texts.append(ast.unparse(_with_operands(ast.parse(formula.text), formula, numbered)))
        steps.append(code.fill(_with_operands(formula.code, formula, variables), holes))
        is_random |= may_draw(Expression(formula, {}, Totals()))
    _check_fits(result, tensor)
    arguments = {"expr": texts[-1], **({"let": dict(zip(numbered.values(), texts, strict=False))} if written else {})}
    assigned = tuple(zip(variables.values(), steps, strict=False))
    return replace(scheme, arguments=arguments, computed=Computed("; ".join(texts), steps[-1], is_random, assigned))


@dataclass
class InitScope(FlatScope):
    """A `FormulaScope` whose only tensors are those of `let`."""

    find: Callable[[str], object]
    in_scope: Sequence[str]
    local: dict[str, Variable] = field(default_factory=dict)

    def lookup(self, name: str, port: str | None = None) -> object:
        value = UNDEFINED if port else self.local.get(name) or self.find(name)
        if value is UNDEFINED and (port or name in _OF_A_RUNNING_MODEL or name not in BUILT_IN_NAMES):
            known = "params, fixed sizes, its let, and the tensor's shape, fan_in and fan_out"
            message = f"uses {join(name, port or '')}, and an init has only {known}"
            raise Problem(Code.UNKNOWN_NAME, message, suggest(name, self.names()))
        return value

    def carrier(self, size: Symbolic) -> None:
        return None

    def names(self) -> Iterable[str]:
        return [*self.local, *self.in_scope]


def _one_tensor(formula: Formula) -> TensorType:
    if not isinstance(formula.type, TensorType):
        raise Problem(Code.INVALID_INIT, f"gives {'several tensors' if formula.type else None}, where one is needed")
    if not all(isinstance(size, int) for size in formula.type.shape):
        raise Problem(Code.INVALID_INIT, f"gives {describe(formula.type)}, whose shape depends on its data")
    if any(isinstance(node, ast.Name) and node.id == "self" for node in ast.walk(formula.code)):
        raise Problem(
            Code.INVALID_INIT, "depends on the module's mode, which an init does not have", "pass training=True"
        )
    return formula.type


def _check_fits(result: TensorType, tensor: TensorType) -> None:
    pairs = zip(reversed(result.shape), reversed(tensor.shape), strict=False)
    if result.rank > tensor.rank or any(size not in (1, wanted) for size, wanted in pairs):
        hint = "reshape(..., shape) gives it the tensor's shape" if result.numel == tensor.numel else ""
        raise Problem(Code.INVALID_INIT, f"gives {result}, which does not broadcast to {tensor}", hint)
    if result.dtype.category > tensor.dtype.category:
        message = f"gives {result.dtype}, which {tensor.dtype} cannot hold"
        raise Problem(Code.INVALID_INIT, message, f"convert it: to(..., {tensor.dtype})")


def _with_operands(tree: ast.AST, formula: Formula, names: Mapping[str, str]) -> Expr:
    named: Expr = code.fill(tree, {f"_{n}": code.name(names[str(key)]) for n, key in enumerate(formula.operands)})
    return named
