"""Layers, and the symbolic tensors that pass between them. Calling a layer only records the call."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeAlias, cast

from modelkiln.syntax import ALL_COPIES
from modelkiln.v1 import spec_pb2
from modelkiln.values import Shape, Value, write_contract, write_value, write_values

Trainable: TypeAlias = bool | str | Mapping[str, bool | str | None] | None
"""A string is a `$` value."""

_call_numbers = itertools.count()


class BlockType:
    """What a Layer knows of the Block that is its type. Blocks are built from layers, so Block comes later."""

    _header: spec_pb2.Block


class RegisteredLayer(Protocol):
    """An instance of a `modelkiln.plugins.LayerDefinition`, which cannot be imported without pydantic."""

    def to_component(self) -> tuple[str, Mapping[str, Value]]: ...


class Layer:
    """A node that is not wired yet. As in Keras, one Layer that is called twice in a block has one set of weights.

    `type` is a name that the server knows, a slot such as `"$norm"`, a Block, or a registered layer's definition.
    """

    def __init__(self, type: str | BlockType | RegisteredLayer, id: str | None = None, /, **params: Value) -> None:
        self._body = type if isinstance(type, BlockType) else None
        if isinstance(type, str | BlockType):
            name = type if isinstance(type, str) else type._header.name
        elif hasattr(type, "to_component") and not hasattr(type, "__mro__"):
            name, stated = type.to_component()
            params = {**stated, **params}
        else:
            raise TypeError(f"a layer's type is a name, a Block or a definition; for a class, use nn_module: {type!r}")
        if not isinstance(id, str | None):
            raise TypeError(f"the second argument is the layer's id, and is {id!r}: give params by name")
        self._node = spec_pb2.Node(id=id or "", component=spec_pb2.Component(type=name, params=write_values(params)))

    def __call__(self, *inputs: Tensor, **ports: Tensor) -> Tensor:
        wires = (*(("", tensor) for tensor in inputs), *ports.items())
        for _, tensor in wires:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{self!r} takes an Input or a layer's result, and was given {type(tensor).__name__}")
        if self._node.expr and len(inputs) > 1:
            raise TypeError("a formula takes one tensor by position, as x: give the others by name")
        return Tensor(LayerCall(self, wires))

    def __repr__(self) -> str:
        what = f"formula({self._node.expr!r}" if self._node.expr else f"Layer({self._node.component.type!r}"
        return f"{what}, {self._node.id!r})" if self._node.id else f"{what})"

    def named(self, id: str) -> Self:
        return self._with(spec_pb2.Node(id=id))

    def with_params(self, **params: Value) -> Self:
        if self._node.expr:
            raise TypeError(f"{self!r} has no params")
        kept = [param for param in self._node.component.params if param.name not in params]
        component = spec_pb2.Component(type=self._node.component.type, params=[*kept, *write_values(params)])
        return self._with(spec_pb2.Node(component=component))

    def repeat(self, count: int | str, *, chain: bool = True) -> Self:
        return self._with(spec_pb2.Node(repeat=write_value(count, "repeat"), chain=chain))

    def when(self, condition: bool | str) -> Self:
        return self._with(spec_pb2.Node(when=write_value(condition, "when")))

    def expect(self, shape: Shape | None = None, dtype: str | None = None) -> Self:
        return self._with(spec_pb2.Node(expect=write_contract(shape, dtype)))

    def outputs(self, *names: str) -> Self:
        """Names for the results, by position."""
        return self._with(spec_pb2.Node(outputs=names))

    def share(self, name: str) -> Self:
        return self._with(spec_pb2.Node(share=name))

    def attribute(self, name: str) -> Self:
        """The exact name of its module in state-dict keys. All its calls then have one set of keys."""
        return self._with(spec_pb2.Node(attribute=name))

    def tie(self, **targets: str) -> Self:
        return self._with(spec_pb2.Node(ties=[spec_pb2.Tie(parameter=own, target=to) for own, to in targets.items()]))

    def init(self, only: Value = None, /, **by_parameter: Value) -> Self:
        """A Parameter or Buffer takes its one initialiser by position."""
        return self._with(spec_pb2.Node(init=write_values(by_parameter if only is None else {"": only})))

    def trainable(self, setting: Trainable) -> Self:
        """False freezes its parameters. A mapping picks them by path or pattern."""
        return self._with(spec_pb2.Node(trainable=write_value(setting, "trainable")))

    def _with(self, change: spec_pb2.Node) -> Self:
        changed = copy.copy(self)
        changed._node = copy.deepcopy(self._node)
        for descriptor, _ in change.ListFields():
            changed._node.ClearField(cast(Any, descriptor.name))
        changed._node.MergeFrom(change)
        return changed


def write_trainable(setting: Trainable) -> spec_pb2.Value | None:
    return None if setting is None else write_value(setting, "trainable")


def formula(text: str, id: str | None = None) -> Layer:
    """A formula layer. It is called with its tensors by name, or with one by position, which is then `x`."""
    layer = Layer("")
    layer._node = spec_pb2.Node(id=id or "", expr=text)
    return layer


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One recorded call of a layer, which becomes a node."""

    layer: Layer
    wires: Sequence[tuple[str, Tensor]] = field(repr=False)
    """By port, which is empty for an input that is given by position."""
    number: int = field(default_factory=lambda: next(_call_numbers), repr=False)
    """Nodes are listed in the order that they were called in."""


def _operator(symbol: str, reflected: bool = False) -> Callable[[Tensor, Tensor | float], Tensor]:
    return lambda self, other: _combine(other, symbol, self) if reflected else _combine(self, symbol, other)


class Tensor:
    """A symbolic tensor: a layer's result, or an Input. Arithmetic on it makes a formula node."""

    def __init__(self, call: LayerCall | None, selector: str = "") -> None:
        self._call = call
        self._selector = selector

    def port(self, name: str | int) -> Tensor:
        """Another result of the same node, such as an LSTM's `h_n`, or a piece of a Split. After `copies`, of each."""
        return self._select(f"{ALL_COPIES if self._selector == ALL_COPIES else ''}.{name}")

    def copies(self) -> Tensor:
        """The outputs of every copy of a repeated node, as a list."""
        return self._select(ALL_COPIES)

    def _select(self, selector: str) -> Tensor:
        if self._call is None:
            raise TypeError("an Input is one tensor, with no ports or copies")
        return Tensor(self._call, selector)

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __matmul__ = _operator("@")

    def __pow__(self, exponent: float) -> Tensor:
        return _combine(self, "**", exponent)

    def __neg__(self) -> Tensor:
        return formula("-x")(self)


class Input(Tensor):
    """A model's inputs need a shape. Their dtype defaults to the one that the model is compiled in."""

    def __init__(self, name: str, shape: Shape | None = None, dtype: str | None = None, optional: bool = False) -> None:
        if not isinstance(name, str):
            raise TypeError(f"an Input takes its name first, and then its shape: Input('x', {name!r})")
        super().__init__(None)
        self._message = spec_pb2.Input(name=name, contract=write_contract(shape, dtype), optional=optional)

    @property
    def name(self) -> str:
        return self._message.name

    def __repr__(self) -> str:
        return f"Input({self.name!r})"


def _combine(left: Tensor | float, operator: str, right: Tensor | float) -> Tensor:
    tensors, terms = {}, []
    for name, operand in (("left", left), ("right", right)):
        if isinstance(operand, Tensor):
            tensors[name] = operand
            terms.append(name)
            continue
        number = write_value(operand, f"the {name} side of {operator}", finite=True)
        if (kind := number.WhichOneof("kind")) not in ("int_value", "float_value"):
            raise TypeError(f"the {name} side of {operator} is {operand!r}, and must be a tensor or a number")
        terms.append(f"({getattr(number, kind)!r})")
    return formula(f" {operator} ".join(terms))(**tensors)
