"""The two small languages inside a spec: `$(...)` values, and formulas over tensors.

Both are written in Python's syntax, and neither is ever run as Python. A value is evaluated at once. A formula is
bound: constants are folded, shapes are inferred, and what is left becomes code built from our own templates.
"""

from modelkiln_service.formulas.binding import Formula, bind_formula
from modelkiln_service.formulas.grammar import ParsedFormula, parse_formula
from modelkiln_service.formulas.names import check_names
from modelkiln_service.formulas.scope import UNDEFINED, Variable
from modelkiln_service.formulas.substitution import names_within, resolve_value
from modelkiln_service.formulas.terms import Pieces

__all__ = [
    "UNDEFINED",
    "Formula",
    "ParsedFormula",
    "Pieces",
    "Variable",
    "bind_formula",
    "check_names",
    "names_within",
    "parse_formula",
    "resolve_value",
]
