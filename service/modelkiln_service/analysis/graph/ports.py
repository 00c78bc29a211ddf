"""Matching a node's wires to the ports of what it computes, and its results to the refs that read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from modelkiln_service.analysis.graph.wiring import EVERY_COPY
from modelkiln_service.catalog.component import Port
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.plan.model import Expression, Graph, Layer, Ref, Step
from modelkiln_service.shapes import TensorType


class Wired(NamedTuple):
    """A value on its way into a node."""

    ref: Ref
    type: TensorType | None
    """None where the value is None, or is not known."""
    producer: str
    """The path of the node that made it, seen through the inputs of blocks."""
    known: bool = True


Wires = Sequence[tuple[str | None, Wired]]


def bind_ports(ports: Sequence[Port], wires: Wires) -> dict[str, Wired]:
    """The wires by port, in port order. An optional port that is given None counts as unwired."""
    if len(ports) == 1 == len(wires) and wires[0][0] is None and not ports[0].variadic:
        bound = {ports[0].name: wires[0][1]}
    elif ports and ports[0].variadic:
        ports = [Port(str(index)) for index in range(max(len(wires), 1))]
        bound = {port.name: wired for port, (_, wired) in zip(ports, wires, strict=False)}
    else:
        if usual := {other: port.name for port in ports for other in port.also}:
            wires = [(port and usual.get(port, port), wired) for port, wired in wires]
        bound = _by_name_then_position([port.name for port in ports], wires)
    result: dict[str, Wired] = {}
    for port in ports:
        wired = bound.get(port.name)
        is_absent = wired is None or (wired.known and wired.type is None)
        if not port.optional:
            if wired is None:
                hint = f"its inputs are {', '.join(each.name for each in ports)}" if len(ports) > 1 else ""
                raise Problem(Code.WRONG_INPUTS, f"needs the input {port.name}", hint, expected=port.name)
            if is_absent or (wired.type and wired.type.optional):
                message = f"needs a tensor for {port.name}, and {wired.producer} {'is' if is_absent else 'may be'} None"
                raise Problem(Code.WRONG_INPUTS, message, "choose in a formula: `a if mask is None else b`")
        if wired is not None and not is_absent:
            result[port.name] = wired
    return result


def _by_name_then_position(names: Sequence[str], wires: Wires) -> dict[str, Wired]:
    bound: dict[str, Wired] = {}
    for port, wired in wires:
        if port is not None:
            if port not in names:
                raise Problem(Code.UNKNOWN_PORT, f"has no input {port}", suggest(port, names), actual=port)
            if port in bound:
                raise Problem(Code.WRONG_INPUTS, f"has two wires into {port}")
            bound[port] = wired
    unnamed = [wired for port, wired in wires if port is None]
    free = [name for name in names if name not in bound]
    if len(unnamed) > len(free):
        hint = "join them first, with Add or Concat" if len(names) == 1 else ""
        message = f"takes {len(names) or 'no'} input{'' if len(names) == 1 else 's'}, and is given {len(wires)}"
        raise Problem(Code.WRONG_INPUTS, message, hint, expected=str(len(names)), actual=str(len(wires)))
    return bound | dict(zip(free, unnamed, strict=False))


@dataclass(slots=True)
class Results:
    """What can be read from one node or input."""

    name: str
    ports: Mapping[str, Wired]
    """Empty if it failed."""
    default: Wired | None
    """None where a ref must pick a port."""
    copies: Sequence[Results] | None = None
    answers_any_port: bool = False
    """True of a node that failed or was skipped."""
    other_names: Mapping[str, Wired] = field(default_factory=dict)

    @classmethod
    def failed(cls, name: str, path: str) -> Results:
        return cls(name, {}, Wired(Ref(name), None, path, known=False), answers_any_port=True)

    @classmethod
    def of(cls, step: Step, name: str, path: str, copy: int | None = None) -> Results:
        operation = step.operation
        assert operation is not None
        outputs = operation.outputs
        if isinstance(operation, Layer):
            has_default = operation.component.has_default_output or len(outputs) == 1
        else:
            has_default = not (isinstance(operation, Expression) and operation.has_pieces)
        ports: dict[str, Wired] = {}
        for port in operation.ports if isinstance(operation, Graph) else outputs:
            producer = f"{path}.{port}" if ports or not has_default else path
            ports[port] = Wired(Ref(name, port, copy), outputs.get(port), producer)
        default = next(iter(ports.values())) if has_default else None
        results = cls(name, ports, default)
        if names := step.node.outputs:
            if len(names) > len(ports):
                message = f"names {len(names)} outputs, and has {len(ports)}"
                raise Problem(Code.UNKNOWN_PORT, message, expected=str(len(names)), actual=str(len(ports)))
            pairs = zip(names, ports.values(), strict=False)
            results.other_names = {other: wired._replace(producer=f"{path}.{other}") for other, wired in pairs}
        return results

    @property
    def by_name(self) -> dict[str, Wired]:
        return {**self.ports, **self.other_names}

    def read(self, rest: str) -> Wired:
        if not rest and self.default:
            return self.default
        if wired := self.other_names.get(rest) or self.ports.get(rest):
            return wired
        number, _, port = rest.partition(".")
        if self.copies and number.isdecimal() and len(number) < 10 and int(number) < len(self.copies):
            return self.copies[int(number)].read(port)
        if self.answers_any_port and self.default:
            return self.default
        names = list(self.other_names or self.ports)
        if not rest:
            message = f"reads {self.name}, which has {len(self.ports)} results"
            raise Problem(Code.UNKNOWN_PORT, message, f"pick one, such as {self.name}.{names[0]}")
        message = f"reads {self.name}.{rest}, and {self.name} has no such output"
        raise Problem(Code.UNKNOWN_PORT, message, suggest(rest, names), actual=rest)

    def read_all(self, rest: str) -> list[Wired]:
        """Like `read`, and `[:]` or `[:].port` gives every copy of a repeat, and `[:]` every piece of a split."""
        if not rest.startswith(EVERY_COPY):
            return [self.read(rest)]
        port = rest.partition(".")[2]
        if self.copies is not None:
            return [copy.read(port) for copy in self.copies]
        if self.default is None and not port:
            return list(self.ports.values())
        if self.default and self.answers_any_port:
            return [self.default]
        raise Problem(Code.UNKNOWN_PORT, f"reads {self.name}{rest}, and {self.name} is not repeated")
