"""Port binding: from a node's wires to its input ports, and from refs to its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from modelkiln.syntax import ALL_COPIES
from modelkiln_service.analysis.context import TypedRef
from modelkiln_service.catalog.component import Port
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.plan.model import Expression, Graph, Layer, Ref, Step

Wires = Sequence[tuple[str | None, TypedRef]]


def bind_ports(ports: Sequence[Port], wires: Wires) -> dict[str, TypedRef]:
    """The wires by port, in port order. An optional port that is given None counts as unwired."""
    if len(ports) == 1 == len(wires) and wires[0][0] is None and not ports[0].variadic:
        bound = {ports[0].name: wires[0][1]}
    elif ports and ports[0].variadic:
        bound = {str(index): wired for index, (_, wired) in enumerate(wires)}
        ports = list(map(Port, bound or "0"))
    else:
        if usual := {other: port.name for port in ports for other in port.also}:
            wires = [(port and usual.get(port, port), wired) for port, wired in wires]
        bound = _by_name_then_position([port.name for port in ports], wires)
    result: dict[str, TypedRef] = {}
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


def _by_name_then_position(names: Sequence[str], wires: Wires) -> dict[str, TypedRef]:
    bound: dict[str, TypedRef] = {}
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
class NodeOutputs:
    """The values that refs can read from one node or input."""

    name: str
    ports: Mapping[str, TypedRef]
    """Empty if it failed, or is part of a model of weights only."""
    default: TypedRef | None
    """None where a ref must pick a port."""
    copies: Sequence[NodeOutputs] | None = None
    answers_any_port: bool = False
    """True of a node that failed or was skipped."""
    other_names: Mapping[str, TypedRef] = field(default_factory=dict)

    @classmethod
    def failed(cls, name: str, path: str) -> NodeOutputs:
        return cls(name, {}, TypedRef(Ref(name), None, path, known=False), answers_any_port=True)

    @classmethod
    def of(cls, step: Step, name: str, path: str, copy: int | None = None) -> NodeOutputs:
        operation = step.operation
        assert operation is not None
        outputs = operation.outputs
        if isinstance(operation, Layer):
            has_default = len(outputs) == 1 or operation.component.has_default_output
        elif isinstance(operation, Graph) and operation.failed:
            return cls.failed(name, path)
        else:
            has_default = not (isinstance(operation, Expression) and operation.has_pieces)
        ports: dict[str, TypedRef] = {}
        for port in operation.ports if isinstance(operation, Graph) else outputs:
            producer = f"{path}.{port}" if ports or not has_default else path
            ports[port] = TypedRef(Ref(name, port, copy), outputs.get(port), producer)
        default = next(iter(ports.values()), None) if has_default else None
        results = cls(name, ports, default)
        if names := step.node.outputs:
            if len(names) > len(ports):
                message = f"names {len(names)} outputs, and has {len(ports)}"
                raise Problem(Code.UNKNOWN_PORT, message, expected=str(len(names)), actual=str(len(ports)))
            pairs = zip(names, ports.values(), strict=False)
            results.other_names = {other: replace(wired, producer=f"{path}.{other}") for other, wired in pairs}
        return results

    @property
    def by_name(self) -> dict[str, TypedRef]:
        return {**self.ports, **self.other_names}

    def read(self, rest: str) -> TypedRef:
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

    def read_all(self, rest: str) -> list[TypedRef]:
        """Like `read`, and `[:]` or `[:].port` gives every copy of a repeat, and `[:]` every piece of a split."""
        if not rest.startswith(ALL_COPIES):
            return [self.read(rest)]
        port = rest.partition(".")[2]
        if self.copies is not None:
            return [copy.read(port) for copy in self.copies]
        if self.default is None and not port:
            return list(self.ports.values())
        if self.default and self.answers_any_port:
            return [self.default]
        raise Problem(Code.UNKNOWN_PORT, f"reads {self.name}{rest}, and {self.name} is not repeated")


Values = Mapping[str, NodeOutputs]
"""Those of a graph so far, by node id or input name."""
