"""The data of a validation report, as immutable values: diagnostics, tensors, nodes, edges and totals."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

if TYPE_CHECKING:
    from modelkiln.v1 import report_pb2, spec_pb2

Record = TypeVar("Record")
Size = int | str
"""An integer, or a Python expression in the symbols of the model's inputs: "(H - 1) // 2 + 1"."""


_SEVERITIES = {2: "warning", 3: "note"}


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """Match on `code`, which is stable, and never on `message`."""

    severity: str
    """One of "error", "warning" and "note"."""
    code: str
    message: str
    node: str = ""
    file: str = ""
    line: int = 0
    field_path: str = ""
    hint: str = ""
    producer: str = ""
    expected: str = ""
    actual: str = ""
    notes: tuple[str, ...] = ()

    @classmethod
    def from_proto(cls, message: report_pb2.Diagnostic) -> Self:
        severity = _SEVERITIES.get(message.severity, "error")
        return from_fields(cls, message, severity=severity, notes=tuple(message.notes))

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    @property
    def place(self) -> str:
        """The file and line, or the field's path for a spec that is not from a file."""
        if self.file and self.line:
            return f"{self.file}:{self.line}"
        return ": ".join(filter(None, [self.file, self.field_path]))

    def lines(self) -> list[str]:
        head = ": ".join(filter(None, [f"{self.severity}[{self.code}]", self.place, self.message]))
        details = [*self.notes, f"hint: {self.hint}"] if self.hint else self.notes
        return [head, *(f"  {detail}" for detail in details)]

    def __str__(self) -> str:
        return "\n".join(self.lines())


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    shape: list[Size]
    dtype: str
    optional: bool = False

    @classmethod
    def from_proto(cls, message: report_pb2.TensorInfo) -> Self:
        return cls(message.name, [_size(size) for size in message.shape], message.dtype, message.optional)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class Edge:
    port: str
    source: str
    """The path of a node with the same parent; empty for an input of the parent, or of the model."""
    source_port: str


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """One node after expansion. Its counts include everything within it."""

    path: str
    parent: str
    kind: str
    """One of "layer", "formula", "block", "repeat" and "unknown"."""
    type: str
    params: dict[str, Any]
    inputs: list[Edge]
    outputs: list[TensorInfo]
    results: list[Edge]
    """Where a block's or a repeat's outputs come from."""
    parameter_count: int
    weight_bytes: int
    macs: Size
    contracts: list[str]
    same_as_previous: bool
    line: int
    doc: str

    @classmethod
    def from_proto(cls, message: report_pb2.NodeInfo) -> Self:
        return from_fields(
            cls,
            message,
            params=_mapping(message.params),
            inputs=_edges(message.inputs),
            outputs=[TensorInfo.from_proto(output) for output in message.outputs],
            results=_edges(message.results),
            macs=_size(message.macs),
            contracts=list(message.contracts),
        )


@dataclass(frozen=True)
class ReportData:
    valid: bool
    diagnostics: list[Diagnostic] = field(default_factory=list)
    name: str = ""
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    parameter_count: int = 0
    weight_bytes: int = 0
    macs: Size = 0
    _get_graph: Callable[[], report_pb2.Report] | None = field(default=None, repr=False, compare=False)
    frozen_parameter_count: int = 0
    """The part of `parameter_count` that is not trained."""
    active_parameter_count: int = 0
    """The part of `parameter_count` that one token is computed with. It is less only where experts are sparse."""

    @classmethod
    def from_proto(cls, message: report_pb2.Report, with_nodes: Callable[[], report_pb2.Report] | None = None) -> Self:
        """If the message was asked for without its nodes, `with_nodes` asks for it again with them."""
        return from_fields(
            cls,
            message,
            diagnostics=[Diagnostic.from_proto(diagnostic) for diagnostic in message.diagnostics],
            inputs=[TensorInfo.from_proto(tensor) for tensor in message.inputs],
            outputs=[TensorInfo.from_proto(tensor) for tensor in message.outputs],
            constraints=list(message.constraints),
            macs=_size(message.macs),
            # A server that does not give it has no sparse experts.
            active_parameter_count=message.active_parameter_count or message.parameter_count,
            _get_graph=with_nodes or (lambda: message),
        )

    @property
    def nodes(self) -> list[NodeInfo]:
        """Every node in running order, each block before its contents. The first access may call the server."""
        return self._graph[0]

    @property
    def results(self) -> list[Edge]:
        """Where the model's outputs come from. They are fetched with the nodes."""
        return self._graph[1]

    @cached_property
    def _graph(self) -> tuple[list[NodeInfo], list[Edge]]:
        if self._get_graph is None:
            return [], []
        message = self._get_graph()
        return [NodeInfo.from_proto(node) for node in message.nodes], _edges(message.results)

    @property
    def errors(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.is_error]

    @property
    def warnings(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "warning"]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, nodes included."""
        names = [each.name for each in dataclasses.fields(self) if not each.name.startswith("_")]
        return {name: _plain(getattr(self, name)) for name in [*names, "nodes", "results"]}

    def __getstate__(self) -> dict[str, Any]:
        # A copy takes the nodes along, since it cannot take the connection that would fetch them.
        return vars(self) | {"_graph": self._graph, "_get_graph": None}


def from_fields(kind: type[Record], message: object, **converted: Any) -> Record:
    """A dataclass from a message. Each field that is not in `converted` is copied from the field of the same name."""
    names = kind.__match_args__  # type: ignore[attr-defined]
    return kind(*[converted[name] if name in converted else getattr(message, name) for name in names])


def _plain(value: Any) -> Any:
    """As `dataclasses.asdict`, without the deep copies that make it slow for thousands of nodes."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Diagnostic | TensorInfo | Edge | NodeInfo):
        return {name: _plain(getattr(value, name)) for name in value.__slots__}
    return value


def _size(message: report_pb2.Size) -> Size:
    if not (expression := message.expression):
        return message.value
    return int(expression) if expression.isdecimal() else expression


def _edges(messages: Iterable[report_pb2.Edge]) -> list[Edge]:
    return [Edge(edge.port, edge.source, edge.source_port) for edge in messages]


def _mapping(entries: Iterable[spec_pb2.NamedValue]) -> dict[str, Any]:
    return {entry.name: _value(entry.value) for entry in entries}


def _value(message: spec_pb2.Value) -> Any:
    match message.WhichOneof("kind"):
        case None:
            return None
        case "list_value":
            return [_value(item) for item in message.list_value.items]
        case "map_value":
            return _mapping(message.map_value.entries)
        case kind:
            return getattr(message, kind)
