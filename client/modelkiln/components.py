"""Registry and server information: the replies of ListComponents, GetComponent and GetServerInfo."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from modelkiln.v1 import compiler_pb2


@dataclass(frozen=True, slots=True)
class PortInfo:
    name: str
    optional: bool
    variadic: bool


@dataclass(frozen=True, slots=True)
class ComponentInfo:
    name: str
    version: str
    role: str
    kind: str
    """One of "layer", "block" and "preset"."""
    origin: str
    doc: str
    inputs: list[PortInfo]
    outputs: list[str]
    params_schema: dict[str, Any]
    """A JSON Schema. It is empty in a listing."""

    @classmethod
    def from_proto(cls, message: compiler_pb2.ComponentInfo) -> Self:
        return cls(
            name=message.name,
            version=message.version,
            role=message.role,
            kind=message.kind,
            origin=message.origin,
            doc=message.doc,
            inputs=[PortInfo(port.name, port.optional, port.variadic) for port in message.inputs],
            outputs=list(message.outputs),
            params_schema=json.loads(message.params_schema_json or "{}"),
        )


@dataclass(frozen=True, slots=True)
class LibraryInfo:
    name: str
    fingerprint: str
    error: str
    """Why it was disabled; empty if it works."""
    component_count: int


@dataclass(frozen=True, slots=True)
class Registry:
    components: list[ComponentInfo]
    libraries: list[LibraryInfo]

    @classmethod
    def from_proto(cls, message: compiler_pb2.ListComponentsResponse) -> Self:
        return cls(
            [ComponentInfo.from_proto(component) for component in message.components],
            [LibraryInfo(each.name, each.fingerprint, each.error, each.component_count) for each in message.libraries],
        )


@dataclass(frozen=True, slots=True)
class ServerInfo:
    versions: dict[str, str]
    formats: list[str]
    dtypes: list[str]
    limits: dict[str, int]
    unavailable_formats: dict[str, str] = field(default_factory=dict)
    """By name, why the server cannot build each format that `formats` leaves out."""

    @classmethod
    def from_proto(cls, message: compiler_pb2.GetServerInfoResponse) -> Self:
        return cls(
            dict(message.versions),
            list(message.formats),
            list(message.dtypes),
            dict(message.limits),
            dict(message.unavailable_formats),
        )
