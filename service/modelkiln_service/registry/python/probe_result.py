"""The result of probing a module, and its JSON form. The front process reads it from the probe cache.

Each distinct symbolic size is renamed `s0`, `s1`, ... before a module is probed, so that one result serves
`[B, T, 64]` and `[N, (H - 1) // 2, 64]` alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import eq, ge
from typing import Any, Literal, NamedTuple

from modelkiln_service.catalog.component import Layout
from modelkiln_service.catalog.initialisers import Constructed, Weight
from modelkiln_service.shapes import Constraints, DType, Size, Symbolic, TensorType
from modelkiln_service.shapes.sizes import OPERATIONS, Atom, evaluate, grouped, product, substitute, symbol, terms_of

Types = Mapping[str, TensorType]
Access = Literal["position", "key", "attribute"]
"""How the ports are found in what a module returns: a tensor or a tuple, a mapping, or a dataclass."""

_RELATIONS: Mapping[str, Callable[[int, int], bool]] = {"==": eq, ">=": ge, "%": lambda left, right: left % right == 0}


class SizeConstraint(NamedTuple):
    """A constraint that a module puts on its inputs' sizes."""

    relation: str
    """`==`, `>=`, or `%` for "is a multiple of"."""
    left: Size
    right: Size

    def given(self, sizes: Mapping[str, Size]) -> SizeConstraint:
        return SizeConstraint(self.relation, substitute(self.left, sizes), substitute(self.right, sizes))

    def impose(self, constraints: Constraints) -> bool:
        require = {"==": constraints.equal, ">=": constraints.at_least, "%": constraints.divisible}[self.relation]
        return require(self.left, self.right)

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


class ProbeResult(NamedTuple):
    outputs: Types
    layout: Layout
    access: Access
    weights: tuple[Weight, ...]
    constraints: Sequence[SizeConstraint]
    macs: Size
    attends: bool
    """Whether the module contains torch's own attention layers."""
    kept: Sequence[str]
    """The parameters and buffers that are not cast to the model's dtype."""
    rounded: Sequence[str]
    """The tensors that the module gave a wider dtype on purpose, and that had to be cast anyway."""
    backward_failure: str
    """Why the backward pass failed; empty if it worked or was not run."""


def rename_sizes(inputs: Types, constraints: Constraints) -> tuple[dict[str, TensorType], dict[str, Size]]:
    """The inputs in terms of `s0`, `s1`, ..., and what each of those stands for."""
    names: dict[Symbolic, str] = {}

    def rename(size: Size) -> Size:
        size = constraints.simplify(size)
        return size if isinstance(size, int) else symbol(names.setdefault(size, f"s{len(names)}"))

    renamed = {port: tensor.map_sizes(rename) for port, tensor in inputs.items()}
    return renamed, {name: size for size, name in names.items()}


def with_sizes(types: Types, sizes: Mapping[str, Size]) -> dict[str, TensorType]:
    return {port: tensor.map_sizes(lambda size: substitute(size, sizes)) for port, tensor in types.items()}


def write_probe(probe: ProbeResult) -> dict[str, Any]:
    return probe._asdict() | {
        "outputs": {port: [list(map(_write_size, t.shape)), t.dtype] for port, t in probe.outputs.items()},
        "weights": [[w.name, w.shape, w.trainable, w.dtype, w.aliases, w.frozen] for w in probe.weights],
        "constraints": [[relation, *map(_write_size, sides)] for relation, *sides in probe.constraints],
        "macs": _write_size(probe.macs),
    }


def read_probe(data: Mapping[str, Any]) -> ProbeResult:
    outputs = data["outputs"].items()
    return ProbeResult(**data)._replace(
        outputs={port: TensorType(tuple(map(_read_size, shape)), DType(dtype)) for port, (shape, dtype) in outputs},
        layout=_read_layout(data["layout"]),
        weights=tuple(
            Weight(name, tuple(shape), Constructed(), trainable, dtype and DType(dtype), None, tuple(aliases), frozen)
            for name, shape, trainable, dtype, aliases, frozen in data["weights"]
        ),
        constraints=[SizeConstraint(relation, *map(_read_size, sides)) for relation, *sides in data["constraints"]],
        macs=_read_size(data["macs"]),
    )


def _read_layout(data: Any) -> Layout:
    return data if isinstance(data, str) else tuple(map(_read_layout, data))


def _write_size(size: Size) -> list[Any]:
    """A list of terms to add, each a coefficient and its factors."""
    return [[coefficient, *map(_write_atom, monomial)] for monomial, coefficient in terms_of(size).items()]


def _write_atom(atom: Atom) -> object:
    return atom.text if atom.kind == "symbol" else [atom.kind, *map(_write_size, atom.operands)]


def _read_size(terms: list[Any]) -> Size:
    return sum(coefficient * product(map(_read_atom, atoms)) for coefficient, *atoms in terms)


def _read_atom(data: Any) -> Size:
    return symbol(data) if isinstance(data, str) else OPERATIONS[data[0]](_read_size(data[1]), _read_size(data[2]))
