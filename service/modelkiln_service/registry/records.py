"""ComponentRecord: a layer, block or preset that a spec can name, with what a listing shows of it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Literal

from modelkiln_service.catalog.component import Component, Port
from modelkiln_service.spec.model import Block, ModelSpec, Param

BUILT_IN = "built-in"

_JSON_TYPES = {
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "str": "string",
    "list": "array",
    "dict": "object",
}


@dataclass(frozen=True, slots=True, eq=False)
class ComponentRecord:
    name: str
    definition: type[Component] | Block
    role: str | None = None
    version: str = "1"
    origin: str = BUILT_IN
    library: Block | None = None
    """The file that defines a block. Its other blocks and params are in the block's scope."""

    @property
    def kind(self) -> Literal["layer", "block", "preset"]:
        if isinstance(self.definition, Block):
            return "preset" if isinstance(self.definition, ModelSpec) else "block"
        return "layer"

    @property
    def identity(self) -> str:
        return f"{self.role}/{self.name}@{self.version}" if self.role else f"{self.name}@{self.version}"

    @property
    def doc(self) -> str:
        if isinstance(self.definition, Block):
            return self.definition.doc
        return inspect.cleandoc(self.definition.__doc__ or "")

    @property
    def ports(self) -> tuple[Port, ...]:
        if isinstance(self.definition, Block):
            return tuple(Port(each.name, each.optional) for each in self.definition.inputs) or (Port("x"),)
        return self.definition.input_ports

    @property
    def outputs(self) -> tuple[str, ...]:
        if isinstance(self.definition, Block):
            return tuple(output.name for output in self.definition.outputs) or ("output",)
        return self.definition.output_ports

    def schema(self) -> dict[str, Any]:
        """The JSON Schema of its params."""
        if not isinstance(self.definition, Block):
            return self.definition.model_json_schema() | {"title": self.name}
        params = self.definition.params
        return {
            "title": self.name,
            "type": "object",
            "properties": {param.name: _param_schema(param) for param in params},
            "required": [param.name for param in params if param.default is None and not param.optional],
            "additionalProperties": False,
        }


def _param_schema(param: Param) -> dict[str, Any]:
    declared = _JSON_TYPES.get(param.type or type(param.default).__name__)
    types = ["string", "object"] if param.role else [declared] if declared else []
    if types and param.optional:
        types.append("null")
    schema = {
        "type": types[0] if len(types) == 1 else types or None,
        "default": param.default,
        "description": param.doc or None,
        "x-role": param.role,
    }
    return {key: value for key, value in schema.items() if value is not None}
