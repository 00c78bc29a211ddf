"""Checker: what a shape rule works with, for layers and formula functions alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import zip_longest
from typing import ClassVar

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import costs
from modelkiln_service.shapes.constraints import Constraints
from modelkiln_service.shapes.dtypes import DType
from modelkiln_service.shapes.identities import over_one_basis
from modelkiln_service.shapes.sizes import Size, cancel, divide_exactly, product
from modelkiln_service.shapes.tensors import Shape, TensorType, format_shape


@dataclass
class Checker:
    """One node's inputs, with the model's constraints. Its methods raise `Problem`."""

    rank_hint: ClassVar[str] = "add axes with Unsqueeze or Unflatten, or remove them with Flatten or Squeeze"

    constraints: Constraints
    dtype: DType
    """The dtype that the model is compiled in, and so that of every parameter."""
    inputs: Mapping[str, TensorType] = field(default_factory=dict)
    """By port, for wired ports only. The wires of a variadic port are named "0", "1", ..."""
    producers: Mapping[str, str] = field(default_factory=dict)
    """By port, the name of what feeds it. For messages only."""
    warnings: list[Problem] = field(default_factory=list, kw_only=True)
    macs: costs.Cost = field(default=0, kw_only=True)
    """The multiply-accumulates of the node's matrix and convolution work."""
    routed: Sequence[tuple[object, Fraction]] = field(default=(), kw_only=True)
    """The parts of a formula that are stacks of experts' weights, each with the share of it that one token uses."""

    def producer(self, port: str) -> str:
        return self.producers.get(port, port)

    def mismatch(
        self, port: str, wants: str, *, hint: str, expected: object = None, actual: object = None, param: str = ""
    ) -> Problem:
        """The error for an input that is not what the op wants. `actual` is by default the input's shape."""
        actual = format_shape(self.inputs[port].shape) if actual is None else actual
        code = Code.DTYPE_MISMATCH if isinstance(actual, DType) else Code.SHAPE_MISMATCH
        role = f" as its {port}" if port != "input" and not port.isdigit() else ""
        message = f"wants {wants}{role}, and {self.producer(port)} gives {actual}"
        return Problem(code, message, hint, param, port, str(wants if expected is None else expected), str(actual))

    @staticmethod
    def refuse(param: str, value: object, reason: str, hint: str = "") -> Problem:
        """The error for a param whose value the op cannot take."""
        actual = repr(list(value) if isinstance(value, tuple) else value)
        return Problem(Code.INVALID_PARAM, f"has {param} {actual}, {reason}", hint, param, actual=actual)

    def count_macs(self, *factors: Size) -> None:
        """Adds the product of these. Give sizes one by one: multiplied out, they may pass the limit on a size."""
        macs = costs.product(factors)
        self.macs = costs.add(self.macs, macs) if self.macs else macs

    def check_causal(self, queries: Size, keys: Size, param: str = "is_causal") -> None:
        """Warns where torch's causal mask, which starts at the first key, is not the one that a cache needs."""
        queries, keys = self.constraints.simplify(queries), self.constraints.simplify(keys)
        if queries != keys:
            message = (
                f"has {param}, with a query length of {queries} and a key length of {keys}: "
                "the mask starts at the first key, so the first query sees only that one"
            )
            hint = "for queries that come after cached keys, a formula's attention(...) ends its mask at the last key"
            self.warnings.append(Problem(Code.SUSPICIOUS_PARAM, message, hint, param))

    def axis(self, dim: int, rank: int, *, param: str = "dim") -> int:
        """A possibly negative axis as an index. As in torch, a tensor without axes takes 0 and -1."""
        span = max(rank, 1)
        if not -span <= dim < span:
            message = f"has {param} {dim}, and there {'is 1 axis' if rank == 1 else f'are {rank} axes'}"
            raise Problem(Code.SHAPE_MISMATCH, message, hint=f"use an axis from {-span} to {span - 1}", param=param)
        return dim % span

    def broadcast(self, *shapes: Shape) -> Shape:
        """As torch does it, but a symbol is never taken to be 1."""
        result: list[Size] = []
        for offset, sizes in enumerate(zip_longest(*map(reversed, shapes), fillvalue=1), 1):
            first, *others = [size for size in map(self.constraints.resolve, sizes) if size != 1] or [1]
            for other in others:
                advice = _alignment_advice(shapes) if first != other else ""
                if not self.constraints.equal(first, other):
                    raise Problem(
                        Code.SHAPE_MISMATCH,
                        f"cannot broadcast {' with '.join(map(format_shape, shapes))}: "
                        f"on axis {-offset}, {first} and {other} differ",
                        hint=advice or "make the sizes equal, or one of them 1",
                        expected=str(first),
                        actual=str(other),
                    )
                if advice and not self.warnings:
                    message = f"broadcasts {' with '.join(map(format_shape, shapes))}, which needs {first} == {other}"
                    self.warnings.append(Problem(Code.SUSPICIOUS_SHAPE, message, advice))
            result.append(self.constraints.resolve(first))
        return tuple(reversed(result))

    def reshape(self, shape: Shape, target: Shape, *, param: str = "shape") -> Shape:
        """`target`, with its -1 worked out, holding as many elements as `shape`."""
        if target.count(-1) > 1 or not all(size == -1 or self.constraints.at_least(size, 1) for size in target):
            message = f"has {param} {format_shape(target)}, where sizes must be positive, and one may be -1"
            raise Problem(Code.INVALID_PARAM, message, param=param)
        total, known = product(shape), product(size for size in target if size != -1)
        if -1 not in target:
            if self.constraints.equal_products(shape, target):
                return target
        elif (quotient := self._quotient(total, known)) is not None:
            return tuple(quotient if size == -1 else size for size in target)
        wanted = f"a multiple of {known}" if -1 in target else str(known)
        raise Problem(
            Code.SHAPE_MISMATCH,
            f"cannot reshape {format_shape(shape)} to {format_shape(target)}: it has {total} elements, not {wanted}",
            hint="the target is the whole shape, batch axis included",
            param=param,
            expected=wanted,
            actual=str(total),
        )

    def _quotient(self, total: Size, part: Size) -> Size | None:
        total, part = self.constraints.resolve(total), self.constraints.resolve(part)
        if (exact := divide_exactly(total, part)) is not None:
            return exact
        plain_total, plain_part = over_one_basis([total, part], self.constraints.domains)
        if plain_part != 0 and (exact := divide_exactly(plain_total, plain_part)) is not None:
            return self.constraints.simplify(exact)
        total, part = cancel(total, part)
        return total // part if self.constraints.divisible(total, part) else None


def _alignment_advice(shapes: tuple[Shape, ...]) -> str:
    """For `[B, T]` with `[B, T, D]`, whose author expects the first axes to be lined up."""
    short, long = min(shapes, key=len), max(shapes, key=len)
    if len(short) == len(long) or short != long[: len(short)]:
        return ""
    added = ", None" * (len(long) - len(short))
    return f"broadcasting lines up the last axes: index the {format_shape(short)} with [...{added}]"
