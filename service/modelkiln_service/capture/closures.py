"""Closure conversion: the operations that the outputs need, and each call's inputs and outputs among their values.

So it does not matter how the user's code passed a value on: as an argument, in a cache, or through an attribute.
A block takes only tensors, so a size from outside it is read from an input that has it, or from a small tensor that is
made to carry it.
"""

from __future__ import annotations

import ast
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from modelkiln_service.capture.program import (
    Call,
    Layer,
    Number,
    Operand,
    Operation,
    Tensor,
    ancestors,
    literal,
    renamed,
)
from modelkiln_service.capture.tidying import tidied
from modelkiln_service.shapes import Constraints, DType, Symbolic, TensorType, symbol


@dataclass(slots=True)
class Closure:
    inputs: dict[Tensor, None] = field(default_factory=dict)
    outputs: dict[Tensor, None] = field(default_factory=dict)
    held: dict[Tensor, None] = field(default_factory=dict)
    """The parameters and buffers that are nodes of this call, and are read."""
    symbols: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    """The model's symbols that its formulas name, each with the input's axis that binds it."""


class Closures:
    def __init__(self, root: Call, constraints: Constraints) -> None:
        self.of: defaultdict[Call, Closure] = defaultdict(Closure)
        self.live: set[Operation] = set()
        self._root, self._constraints = root, constraints
        self._calls = set(root.calls())
        self._pending: deque[tuple[Tensor, Call]] = deque()
        self._with_sizes: list[Operation] = []
        self._carriers: dict[Number, Tensor] = {}
        self._passing: defaultdict[Operand, list[Call]] = defaultdict(list)
        """The calls that take or return each value."""
        for call in self._calls:
            for each in {*call.arguments, *call.returns}:
                self._passing[each].append(call)

    def close(self, outputs: Iterable[Tensor]) -> None:
        """Afterwards, every operand of a live operation is a tensor, and the calls hold nothing dead."""
        self.of[self._root].inputs = {tensor: None for tensor in self._root.arguments if isinstance(tensor, Tensor)}
        self._pending += [(tensor, self._root) for tensor in outputs]
        while self._pending or self._with_sizes:
            while self._pending:
                self._need(*self._pending.popleft())
            operations, self._with_sizes = sorted(self._with_sizes, key=lambda each: each.order), []
            for operation in operations:
                self._spell_sizes(operation)
        for call in reversed(list(self._root.calls())):
            items = [item for item in call.items if (item.items if isinstance(item, Call) else item in self.live)]
            call.items = sorted(items, key=lambda item: item.order)
        for call in self._root.calls():
            if call.caller and not self.of[call].inputs:
                self._lend_an_input(call)

    def _need(self, tensor: Tensor, user: Call) -> None:
        home = tensor.maker.call if tensor.maker else self._holder(tensor, user)
        if tensor.held:
            self.of[home].held[tensor] = None
        around_user, around_home = list(user.stack()), list(home.stack())
        for call in (call for call in around_user if call not in around_home):
            self.of[call].inputs[tensor] = None
        for call in (call for call in around_home if call not in around_user):
            self.of[call].outputs[tensor] = None
        if (operation := tensor.maker) and operation not in self.live:
            self.live.add(operation)
            self._pending += [
                (each, operation.call) for each in operation.operands.values() if isinstance(each, Tensor)
            ]
            if any(isinstance(each, Number) for each in operation.operands.values()):
                self._with_sizes.append(operation)

    def _holder(self, tensor: Tensor, user: Call) -> Call:
        """A tensor that is in no state dict has no key to keep, so each call that reads it has its own."""
        if tensor.held is None:
            return self._root
        if not tensor.held.persistent:
            return user.caller if user.layer and user.caller else user
        paths = set(ancestors(tensor.key))
        return next((call for call in user.stack() if call.path in paths and not call.layer), self._root)

    def _lend_an_input(self, call: Call) -> None:
        """A block needs one, though it may read none."""
        assert call.caller
        if tensor := next(iter(self._inputs(call.caller)), None):
            self.of[call].inputs[tensor] = None

    def _spell_sizes(self, operation: Operation) -> None:
        assert not isinstance(operation.expr, Layer)
        tensors: dict[str, Operand] = {
            name: each for name, each in operation.operands.items() if isinstance(each, Tensor)
        }
        call, own = operation.call, [each for each in tensors.values() if isinstance(each, Tensor)]

        def named(tensor: Tensor) -> ast.expr:
            tensors[name := f"_{len(tensors)}"] = tensor
            self._pending.append((tensor, call))
            return ast.Name(name)

        def axis_of(tensor: Tensor, axis: int) -> ast.expr:
            return ast.Call(ast.Name("size"), [named(tensor), ast.Constant(axis)], [])

        def spelled(number: Operand | None) -> ast.expr | None:
            if not isinstance(number, Number):
                return named(number) if number else None
            assert number.size
            size = self._constraints.simplify(number.size)
            if isinstance(size, int):
                return literal(size)
            if found := self._axis(size, self._inputs(call)):
                name = str(found[0].type.shape[found[1]])
                if not name.isidentifier() or found[0].type.shape[found[1]] != symbol(name):
                    return axis_of(*found)
                self.of[call].symbols.setdefault(name, found)
                return ast.Name(f"${name}")
            is_here = self._home(number) is call
            source = next((each for each in number.operands.values() if isinstance(each, Tensor)), None)
            nearby = [source] if is_here and source and source.maker in self.live else []
            if (source or not is_here) and (found := self._axis(size, [*nearby, *own])):
                return axis_of(*found)
            if is_here or not (source or self._constraints.always_at_least(size, 0)):
                return renamed(number.expr, lambda name: spelled(number.operands.get(name)))
            return axis_of(self._carrier(number), 0)

        operands, operation.operands = operation.operands, tensors
        operation.expr = tidied(
            renamed(operation.expr, lambda name: None if name in tensors else spelled(operands.get(name)))
        )

    def _inputs(self, call: Call) -> list[Tensor]:
        """In the order of forward's arguments, so that every copy of a layer picks the same."""
        inputs = self.of[call].inputs
        return [*(each for each in call.arguments if isinstance(each, Tensor) and each in inputs), *inputs]

    def _axis(self, size: Symbolic, tensors: Iterable[Tensor]) -> tuple[Tensor, int] | None:
        axes = ((each, axis) for each in tensors if not each.may_be_none for axis in range(each.type.rank))
        return next(
            ((each, axis) for each, axis in axes if self._constraints.simplify(each.type.shape[axis]) == size), None
        )

    def _home(self, number: Number) -> Call:
        return next(call for call in number.call.stack() if call in self._calls)

    def _carrier(self, number: Number) -> Tensor:
        if number not in self._carriers:
            assert number.size
            home, expr = self._home(number), ast.parse("zeros([n], dtype=bool)", mode="eval").body
            maker = Operation(expr, {"n": number}, home, number.order, home.origin)
            maker.results.append(Tensor(TensorType((number.size,), DType.BOOL), maker, name="extent"))
            home.items.append(maker)
            self._carriers[number] = maker.results[0]
            for call in self._passing[number]:
                for named in (call.arguments, call.returns):
                    if number in named:
                        named[maker.results[0]] = named[number]
        return self._carriers[number]
