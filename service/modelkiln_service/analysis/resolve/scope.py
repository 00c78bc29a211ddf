"""Name lookup in a block: `index`, then the block's params, then its size names, then the model's params."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from modelkiln_service.analysis.context import AlreadyReported
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas import UNDEFINED, names_within, resolve_value
from modelkiln_service.limits import Limits
from modelkiln_service.plan.model import SizeOf
from modelkiln_service.shapes import Constraints, Size, Symbolic
from modelkiln_service.spec.model import Param, Value

FAILED = object()
"""The value of a name whose mistake has been reported."""


@dataclass(slots=True)
class Scope:
    limits: Limits
    constraints: Constraints
    outer: Scope | None = None
    declared: Mapping[str, Param] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, Size] = field(default_factory=dict)
    size_sources: dict[str, SizeOf] = field(default_factory=dict)
    unknown_sizes: set[str] = field(default_factory=set)
    """Size names that a failed value would have bound."""
    index: int | None = None

    def at(self, index: int) -> Scope:
        return replace(self, index=index)

    def find(self, name: str) -> object:
        value: object = UNDEFINED
        if name == "index" and self.index is not None:
            value = self.index
        elif name in self.params:
            value = self.params[name]
        elif name in self.sizes:
            value = self.constraints.resolve(self.sizes[name])
        elif name in self.unknown_sizes:
            value = FAILED
        elif self.outer:
            value = self.outer.params.get(name, UNDEFINED)
        if value is FAILED:
            raise AlreadyReported
        return value

    def names(self) -> list[str]:
        return [*self.params, *self.sizes, *(self.outer.params if self.outer else ())]

    def role_of(self, written: str) -> str | None:
        """The role of the slot that a `type` is, or of all the slots that it chooses among."""
        outer = self.outer.declared if self.outer else {}
        params = (self.declared.get(name) or outer.get(name) for name in names_within(written, self.limits))
        roles = {param.role for param in params if param and param.role}
        return roles.pop() if len(roles) == 1 else None

    def resolve(self, value: Value) -> Any:
        """The value with its `$name` and `$(...)` substituted. Sizes in it may be symbolic."""
        return resolve_value(value, self.require, self.limits) if "$" in repr(value) else value

    def resolve_fixed(self, value: Value, param: str) -> Value:
        try:
            resolved = self.resolve(value)
        except Problem as problem:
            problem.param = param
            raise
        if resolved is not value and (size := _symbolic_within(resolved)):
            hint = "fix that size in the model's inputs, or compute with it in a formula (`expr`)"
            raise Problem(Code.INVALID_PARAM, f"has {param} depend on {size}, which is not fixed", hint, param)
        return resolved

    def require(self, name: str) -> object:
        value = self.find(name)
        if value is UNDEFINED:
            message = f"uses the name {name}, which is no param or size here"
            raise Problem(Code.UNKNOWN_NAME, message, suggest(name, self.names()), actual=name)
        return value


def _symbolic_within(value: object) -> Symbolic | None:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        is_plain = {int, float, bool, str}.issuperset(map(type, items))
        return None if is_plain else next(filter(None, map(_symbolic_within, items)), None)
    return value if isinstance(value, Symbolic) else None
