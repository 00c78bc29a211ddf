"""Readers for the inputs and outputs of a model, block or node, in the JSON that Convert writes."""

from collections.abc import Mapping
from typing import Any

from modelkiln.syntax import DEFAULT_INPUT

Data = Mapping[str, Any]


def read_wires(inputs: Any) -> list[tuple[str, str]]:
    """The ports and refs in a node's `inputs`."""
    return [wire for each in listed(inputs) for wire in (each.items() if isinstance(each, dict) else [("", each)])]


def input_names(graph: Data) -> tuple[str, ...]:
    return tuple(graph.get("inputs") or [DEFAULT_INPUT])


def output_refs(graph: Data) -> dict[str, str]:
    return {name: each["value"] if isinstance(each, dict) else each for name, each in graph.get("outputs", {}).items()}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
