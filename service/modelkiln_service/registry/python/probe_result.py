"""What running a module showed, in a form that is true wherever its inputs have the same pattern of sizes.

Each distinct size that varies is renamed `s0`, `s1`, ... before a module is probed, so that one answer serves
`[B, T, 64]` and `[N, (H - 1) // 2, 64]` alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import eq, ge
from typing import Any, Literal, NamedTuple

from modelkiln_service.catalog.component import Layout
from modelkiln_service.catalog.initialisers import Constructed, Weight
from modelkiln_service.shapes import (
    Constraints,
    DType,
    Size,
    Symbolic,
    TensorType,
    evaluate,
    product,
    substitute,
    symbol,
)
from modelkiln_service.shapes.sizes import OPERATIONS, Atom, grouped, terms_of

Types = Mapping[str, TensorType]
Access = Literal["position", "key", "attribute"]
"""How the ports are found in what a module returns: a tensor or a tuple, a mapping, or a dataclass."""

_RELATIONS: Mapping[str, Callable[[int, int], bool]] = {"==": eq, ">=": ge, "%": lambda left, right: left % right == 0}


class SizeConstraint(NamedTuple):
    """Something that a module needs of its inputs' sizes."""

    relation: str
    """`==`, `>=`, or `%` for "is a multiple of"."""
    left: Size
    right: Size

    def given(self, sizes: Mapping[str, Size]) -> SizeConstraint:
        return SizeConstraint(self.relation, substitute(self.left, sizes), substitute(self.right, sizes))

    def impose(self, constraints: Constraints) -> bool:
        demand = {"==": constraints.equal, ">=": constraints.at_least, "%": constraints.divisible}[self.relation]
        return demand(self.left, self.right)

    def holds_at(self, values: Mapping[str, int]) -> bool:
        try:
            left, right = evaluate(self.left, values), evaluate(self.right, values)
            return _RELATIONS[self.relation](left, right)
        except ZeroDivisionError:
            return False

    def __str__(self) -> str:
        if self.relation == "%":
            return f"{grouped(self.left)} % {grouped(self.right)} == 0"
        return f"{self.left} {self.relation} {self.right}"


@dataclass(frozen=True, slots=True)
class Probe:
    outputs: Types
    layout: Layout
    access: Access
    weights: tuple[Weight, ...]
    demands: tuple[SizeConstraint, ...]
    macs: Size
    attends: bool
    """Whether it holds torch's own attention layers."""
    kept: tuple[str, ...]
    """The parameters and buffers that are not cast to the model's dtype."""
    rounded: tuple[str, ...]
    """Those that the module gave a wider dtype on purpose, and that had to be cast all the same."""
    backward_failure: str
    """Why its parameters cannot be trained; empty if nothing showed that they cannot."""


def rename_sizes(inputs: Types, constraints: Constraints) -> tuple[dict[str, TensorType], dict[str, Size]]:
    """The inputs in terms of `s0`, `s1`, ..., and what each of those stands for."""
    names: dict[Symbolic, str] = {}

    def rename(size: Size) -> Size:
        size = constraints.simplify(size)
        return size if isinstance(size, int) else symbol(names.setdefault(size, f"s{len(names)}"))

    renamed = {port: tensor._replace(shape=tuple(map(rename, tensor.shape))) for port, tensor in inputs.items()}
    return renamed, {name: size for size, name in names.items()}


def with_sizes(types: Types, sizes: Mapping[str, Size]) -> dict[str, TensorType]:
    return {port: t._replace(shape=tuple(substitute(size, sizes) for size in t.shape)) for port, t in types.items()}


def write_probe(probe: Probe) -> dict[str, Any]:
    return {
        "outputs": {port: [list(map(_write_size, t.shape)), t.dtype] for port, t in probe.outputs.items()},
        "layout": probe.layout,
        "access": probe.access,
        "weights": [[w.name, w.shape, w.trainable, w.dtype, w.aliases, w.frozen] for w in probe.weights],
        "demands": [[relation, _write_size(left), _write_size(right)] for relation, left, right in probe.demands],
        "macs": _write_size(probe.macs),
        "attends": probe.attends,
        "kept": probe.kept,
        "rounded": probe.rounded,
        "backward_failure": probe.backward_failure,
    }


def read_probe(data: Mapping[str, Any]) -> Probe:
    outputs = {
        port: TensorType(tuple(map(_read_size, shape)), DType(dtype))
        for port, (shape, dtype) in data["outputs"].items()
    }
    weights = tuple(
        Weight(name, tuple(shape), Constructed(), trainable, dtype and DType(dtype), None, tuple(aliases), frozen)
        for name, shape, trainable, dtype, aliases, frozen in data["weights"]
    )
    demands = tuple(
        SizeConstraint(relation, _read_size(left), _read_size(right)) for relation, left, right in data["demands"]
    )
    return Probe(
        outputs,
        _read_layout(data["layout"]),
        data["access"],
        weights,
        demands,
        _read_size(data["macs"]),
        data["attends"],
        tuple(data["kept"]),
        tuple(data["rounded"]),
        data["backward_failure"],
    )


def _read_layout(data: Any) -> Layout:
    return data if isinstance(data, str) else tuple(map(_read_layout, data))


def _write_size(size: Size) -> list[Any]:
    """A sum of terms, each a coefficient and its factors."""
    return [[coefficient, *map(_write_atom, monomial)] for monomial, coefficient in terms_of(size).items()]


def _write_atom(atom: Atom) -> object:
    return atom.text if atom.kind == "symbol" else [atom.kind, *map(_write_size, atom.operands)]


def _read_size(terms: list[Any]) -> Size:
    total: Size = 0
    for coefficient, *atoms in terms:
        total = total + coefficient * product(map(_read_atom, atoms))
    return total


def _read_atom(data: Any) -> Size:
    return symbol(data) if isinstance(data, str) else OPERATIONS[data[0]](_read_size(data[1]), _read_size(data[2]))
