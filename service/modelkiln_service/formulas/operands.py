"""The run-time values that a formula reads, and which of them gives new tensors their device and dtype."""

import ast
from collections.abc import Hashable, Iterator, Mapping
from fractions import Fraction

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.formulas import terms
from modelkiln_service.formulas.scope import FormulaScope, Variable
from modelkiln_service.shapes import DType, TensorType


class Operands:
    def __init__(self, scope: FormulaScope, model_dtype: DType) -> None:
        self.scope = scope
        self.model_dtype = model_dtype
        self.variables: dict[str, Variable] = {}
        """By the placeholder name that each has in the code. Some may be folded away."""
        self._stand_ins: dict[Hashable, str] = {}

    def stand_in(self, variable: Variable) -> str:
        stand_in = self._stand_ins.setdefault(variable.key, f"_operand{len(self._stand_ins)}")
        self.variables[stand_in] = variable
        return stand_in

    def used_in(self, tree: ast.AST) -> list[str]:
        return [name for name in dict.fromkeys(_names(tree)) if name in self.variables]

    def routed(self, tree: ast.AST, stacks: Mapping[object, Fraction]) -> dict[Hashable, Fraction]:
        """By key, the largest share that is used of each operand that stands only within these parts of the tree."""
        shares: dict[Hashable, Fraction] = {}
        pending = [(tree, Fraction(1))]
        while pending:
            node, share = pending.pop()
            share = stacks.get(node, share)
            pending += [(child, share) for child in ast.iter_child_nodes(node)]
            if isinstance(node, ast.Name) and (variable := self.variables.get(node.id)):
                shares[variable.key] = max(share, shares.get(variable.key, share))
        return {key: share for key, share in shares.items() if share < 1}

    def place(self, written: Expr, used: list[str]) -> tuple[Expr, frozenset[str]]:
        """Says where new tensors get their device and dtype, and which holes are left. It may add an operand."""
        names, model_dtype = set(_names(written)), self.model_dtype
        if names.isdisjoint((terms.DEVICE, terms.WEIGHTS_DTYPE)):
            return written, frozenset()
        holes: dict[str, Expr] = {terms.WEIGHTS_DTYPE: code.name(terms.MODEL_DTYPE)}
        types = {name: self.variables[name].type for name in used}
        follows = {
            name: t.follows(model_dtype) for name, t in types.items() if isinstance(t, TensorType) and not t.optional
        }
        if terms.DEVICE in names and not any(follows.values()) and (anchor := self.scope.anchor()):
            assert isinstance(anchor.type, TensorType)
            if not follows or (anchor.type.follows(model_dtype) and terms.MODEL_DTYPE in names):
                used.append(name := self.stand_in(anchor))
                follows[name] = anchor.type.follows(model_dtype)
        if follows:
            like = max(follows, key=follows.__getitem__)
            holes[terms.DEVICE] = code.attribute(code.name(like), "device")
            if follows[like]:
                holes[terms.MODEL_DTYPE] = code.attribute(code.name(like), "dtype")
        placed: Expr = code.fill(written, holes)
        return placed, frozenset(_names(placed)) & {terms.DEVICE, terms.MODEL_DTYPE}


def _names(tree: ast.AST) -> Iterator[str]:
    if isinstance(tree, ast.Name):
        yield tree.id
    for child in ast.iter_child_nodes(tree):
        yield from _names(child)
