"""Analyses one use of a formula into an Expression, by binding its names to the values of the graph around it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from modelkiln.syntax import ALL_COPIES
from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, Inputs, TypedRef
from modelkiln_service.analysis.graph.ports import Values
from modelkiln_service.analysis.graph.wiring import DEFAULT_OUTPUT
from modelkiln_service.analysis.layers import check_size
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import UNDEFINED, ParsedFormula, Pieces, Variable, bind_formula, check_names
from modelkiln_service.formulas.names import BUILT_IN_NAMES
from modelkiln_service.plan.model import ANCHOR, Copies, Expression, Operand, Totals, join
from modelkiln_service.shapes import Symbolic
from modelkiln_service.shapes.checker import Checker

_ATTRIBUTES = {
    "shape": "size({0}) or size({0}, axis)",
    "ndim": "dim({0})",
    "T": "t({0})",
    "mT": "transpose({0}, -2, -1)",
    "dtype": "type_as(..., {0})",
}


@dataclass
class FormulaScope:
    """Resolves a formula's names, and records which values it reads."""

    context: AnalysisContext
    scope: Scope
    values: Values
    local: Inputs
    """The node's own wires, which shadow the block's names."""
    inputs: Iterable[TypedRef]
    chained: Inputs
    """What the copy before feeds, by ref. It replaces that one value, and not the node's other ports or its list."""
    operands: dict[str, Operand] = field(default_factory=dict)
    read: dict[str, TypedRef] = field(default_factory=dict)
    integers: dict[str, int] = field(default_factory=dict)

    def bind(self, parsed: ParsedFormula) -> tuple[Expression | None, dict[str, Operand], list[Problem]]:
        """The expression, unless it is plainly None; its operands; and its warnings."""
        checker = Checker(constraints=self.context.constraints, dtype=self.context.dtype)
        try:
            formula = bind_formula(parsed, self, checker)
        except Problem as problem:
            if problem.code is Code.SHAPE_MISMATCH:
                problem.message += self._values_named_in(problem.subexpression)
            raise
        except AlreadyReported:
            check_names(parsed, self._defines, self)
            raise
        if formula.type is None:
            return None, {}, checker.warnings
        outputs = formula.type.by_port if isinstance(formula.type, Pieces) else {DEFAULT_OUTPUT: formula.type}
        for tensor in outputs.values():
            check_size(tensor)
        operands = {str(key): self.operands[str(key)] for key in formula.operands}
        has_gaps = any(gap for flow in formula.flows for _, gap in flow)
        totals = Totals(macs=checker.macs, has_gaps=has_gaps, has_experts=bool(formula.routed))
        return Expression(formula, outputs, totals), operands, checker.warnings

    def lookup(self, name: str, port: str | None = None) -> object:
        key = f"{name}.{port}" if port else name
        if wired := self.chained.get(key) or self.local.get(key):
            return self._variable(key, wired)
        if name in self.values:
            try:
                return self._variable(key, self.values[name].read(port or ""))
            except Problem as problem:
                if port in _ATTRIBUTES:
                    problem.hint = f"a formula has functions, and no attributes: write {_ATTRIBUTES[port].format(name)}"
                elif port in ("weight", "bias"):
                    problem.hint = f"read it through a Parameter node that has `tie: {{weight: {key}}}`"
                elif port == "device":
                    problem.hint = "leave the device out: new tensors are made on that of the block's tensors"
                raise
        if port is not None:
            hint = f"constants and dtypes have bare names: write {port}" if port in BUILT_IN_NAMES else ""
            raise Problem(Code.INVALID_FORMULA, f"reads {name}.{port}, and {name} is no node", hint, ref=key)
        value = self.scope.find(name)
        if type(value) is int:
            self.integers[name] = value
        if not isinstance(value, Symbolic) or name not in self.scope.size_sources:
            return value
        self.operands[name] = self.scope.size_sources[name]
        return Variable(name, value)

    def copies(self, name: str, port: str | None = None) -> Variable | None:
        results = None if name in self.local else self.values.get(name)
        if results and results.default and not results.default.known:
            raise AlreadyReported
        if results is None or (results.copies is None and results.default):
            return None
        rest = join(ALL_COPIES, port or "")
        wires = results.read_all(rest)
        types = tuple(wired.type for wired in wires if wired.type and not wired.type.optional)
        if len(types) < len(wires):
            raise Problem(Code.WRONG_INPUTS, f"reads {name}{rest}, which may hold None")
        self.operands[name + rest] = Copies(tuple(wired.ref for wired in wires))
        return Variable(name + rest, tuple(map(self.context.substituted, types)))

    def pieces(self, name: str) -> Iterable[str]:
        results = None if name in self.local else self.values.get(name)
        return results.ports if results and results.default is None and results.copies is None else ()

    def siblings(self, name: str) -> str:
        results = None if name in self.local else self.values.get(name)
        if results is None or results.default is None:
            return ""
        if results.copies:
            return f"{name} is the last copy's output: pick a copy with {name}.0 or {name}[:][i]"
        has_several = len(results.ports) > 1
        return f"{name} is already the first output: write {name}, or pick another by its port" if has_several else ""

    def anchor(self) -> Variable | None:
        best = None
        for wired in chain(self.read.values(), self.inputs):
            if wired.type and not wired.type.optional:
                if wired.type.follows(self.context.dtype):
                    best = wired
                    break
                best = best or wired
        if best is None:
            return None
        return self._variable(next((key for key, wired in self.read.items() if wired is best), ANCHOR), best)

    def carrier(self, size: Symbolic) -> Variable | None:
        for wired in self.inputs:
            shape = wired.type.shape if wired.type and not wired.type.optional else ()
            if size in map(self.context.constraints.resolve, shape):
                return self._variable(f"({wired.producer})", wired)
        return None

    def names(self) -> list[str]:
        return [*self.local, *self.values, *self.scope.names()]

    def _defines(self, name: str) -> bool:
        try:
            return name in self.local or name in self.values or self.scope.find(name) is not UNDEFINED
        except AlreadyReported:
            return True

    def _values_named_in(self, subexpression: str) -> str:
        """The params and fixed sizes in the part of the formula that is at fault: they are what a user can set."""
        quoted = re.findall(r"\w+", subexpression)
        values = [f"{name} is {value}" for name, value in self.integers.items() if name in quoted]
        return f", where {' and '.join(values)}" if values else ""

    def _variable(self, key: str, wired: TypedRef) -> Variable | None:
        if not wired.known:
            raise AlreadyReported
        if wired.type is None:
            return None
        self.operands[key], self.read[key] = wired.ref, wired
        return Variable(key, self.context.substituted(wired.type))
