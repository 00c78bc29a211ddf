"""The built-in names of formulas, and the errors for a value or a function that is not defined."""

import ast
import math
from collections.abc import Callable

from modelkiln_service import code
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas.evaluator import NUMBER_FUNCTIONS, blaming, unknown_function
from modelkiln_service.formulas.functions import ALIASES, FUNCTIONS
from modelkiln_service.formulas.grammar import ParsedFormula
from modelkiln_service.formulas.scope import FormulaScope
from modelkiln_service.formulas.terms import Number, Term
from modelkiln_service.shapes.dtypes import DTYPE_NAMES

MODEL_DTYPE_MARKER = object()

BUILT_IN_NAMES: dict[str, object] = {
    "training": Term(Number.BOOL, code.expr("self.training"), code.name("training")),
    "inf": math.inf,
    "pi": math.pi,
    "nan": math.nan,
    "model_dtype": MODEL_DTYPE_MARKER,
    **DTYPE_NAMES,
}


def check_names(parsed: ParsedFormula, is_defined: Callable[[str], bool], scope: FormulaScope) -> None:
    """For a formula that reads a failed node, and so cannot be bound: raises for a name that is sure to be wrong."""
    pending: list[ast.AST] = [parsed.tree]
    while pending:
        match node := pending.pop():
            case ast.IfExp(test=first) | ast.BoolOp(values=[first, *_]):
                pending.append(first)
            case ast.Call(ast.Name(name), arguments, keywords):
                with blaming(node):
                    function_named(name)
                pending += [*arguments, *keywords]
            case ast.Name(name):
                if name not in BUILT_IN_NAMES and not is_defined(name):
                    raise unknown_name(name, scope)
            case _:
                pending += ast.iter_child_nodes(node)


def function_named(name: str) -> str:
    name = ALIASES.get(name, name)
    if name not in FUNCTIONS and name not in NUMBER_FUNCTIONS:
        raise unknown_function(name, {**FUNCTIONS, **NUMBER_FUNCTIONS})
    return name


def unknown_name(name: str, scope: FormulaScope) -> Problem:
    hint = f"call it: {name}(...)" if name in FUNCTIONS else suggest(name, scope.names())
    message = f"uses {name}, which is not a node, an input, a param or a size"
    return Problem(Code.UNKNOWN_NAME, message, hint, actual=name)
