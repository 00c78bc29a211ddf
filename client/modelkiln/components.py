"""Registry and server information: the replies of ListComponents, GetComponent and GetServerInfo."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from modelkiln.report_data import from_fields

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
        inputs = [from_fields(PortInfo, port) for port in message.inputs]
        schema = json.loads(message.params_schema_json or "{}")
        return from_fields(cls, message, inputs=inputs, outputs=list(message.outputs), params_schema=schema)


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
        components = [ComponentInfo.from_proto(component) for component in message.components]
        return cls(components, [from_fields(LibraryInfo, library) for library in message.libraries])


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
