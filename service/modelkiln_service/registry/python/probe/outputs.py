"""A module's outputs without their data: port names, shapes, dtypes, and how to unpack them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from modelkiln_service.catalog.component import Layout
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.registry.python.probe_result import Access
from modelkiln_service.shapes import DType
from modelkiln_service.shapes.dtypes import DTYPE_NAMES


class OutputInfo(NamedTuple):
    layout: Layout
    access: Access
    shapes: Mapping[str, tuple[Any, ...]]
    dtypes: Mapping[str, DType]
    macs: Any = None
    """Counted only in a trace."""

    @property
    def structure(self) -> object:
        """The layout, dtypes and ranks: everything but the sizes."""
        return self.layout, self.dtypes, [len(shape) for shape in self.shapes.values()]


def describe(returned: object, names: tuple[str, ...]) -> OutputInfo:
    layout, access, tensors = unpack(returned, names)
    if not tensors:
        hint = "return a tensor, or a tuple, a mapping or a dataclass of tensors"
        raise Problem(Code.PLUGIN_FAILED, f"returns a {type(returned).__name__} with no tensor in it", hint)
    shapes = {port: tuple(map(plain_size, tensor.shape)) for port, tensor in tensors.items()}
    return OutputInfo(layout, access, shapes, {port: dtype_of(tensor, port) for port, tensor in tensors.items()})


def unpack(returned: object, names: tuple[str, ...]) -> tuple[Layout, Access, dict[str, torch.Tensor]]:
    """`names` are for the tensors of a tuple, in order. A named tuple needs none."""
    if isinstance(returned, Mapping):
        tensors = {key: t for key, t in returned.items() if isinstance(key, str) and isinstance(t, torch.Tensor)}
        return tuple(tensors), "key", tensors
    if dataclasses.is_dataclass(returned):
        fields = {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
        tensors = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
        return tuple(tensors), "attribute", tensors
    tensors = {}

    def name_parts(part: object, field: str | None = None) -> Layout:
        if isinstance(part, tuple | list) and part:
            return tuple(map(name_parts, part, getattr(part, "_fields", [None] * len(part))))
        if not isinstance(part, torch.Tensor):
            return "_"
        count = len(tensors)
        choices = [*names[count : count + 1], field, f"output_{count}" if count else "output"]
        port = next(choice for choice in choices if choice and choice not in tensors)
        tensors[port] = part
        return port

    return name_parts(returned), "position", tensors


def plain_size(size: Any) -> Any:
    """An integer, or a sympy expression."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def dtype_of(tensor: torch.Tensor, name: str) -> DType:
    if (dtype := DTYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."))) is None:
        raise Problem(Code.PLUGIN_FAILED, f"has {name} in {tensor.dtype}, which a model cannot hold")
    return dtype
