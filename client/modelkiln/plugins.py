"""The plugin API, for layers written in Python. It imports pydantic, and nothing of the service.

    @layer("scaled_relu", version="1", role="activation")
    class ScaledRelu(LayerDefinition):
        scale: float = 1.0

        def build(self, context: BuildContext) -> nn.Module:
            return ScaledReluModule(self.scale)

A server finds the layer once its package names the entry-point group `modelkiln.libraries`, or its folder is given
to `modelkiln library add`. docs/extending.md is the guide.

A layer is built several times, in several processes, and first on the meta device. What it builds must depend only on
its params and its context, and it must draw its first weights from torch's, NumPy's or Python's global generator.
"""

from __future__ import annotations

import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    import torch

__all__ = ["BuildContext", "Contract", "LayerDefinition", "layer"]

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,127}")
_VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}")
_SIZE = re.compile(r"\.\.\.|\$?[A-Za-z_][A-Za-z0-9_]*")
_DECLARED = "__modelkiln_layers__"

Class = TypeVar("Class", bound=type)
Shape: TypeAlias = Sequence[int | str]
"""Integers, size names such as `"B"`, `"$param"`, `"_"` for any size and `"..."` for any axes."""


@dataclass(frozen=True, slots=True)
class Contract:
    """What a port takes or gives. A size name binds once, across all of a layer's ports."""

    shape: Shape | None = None
    dtype: str | None = None
    """A dtype's name, `"floating"` or `"integer"`."""
    optional: bool = False
    """An optional input is passed by keyword, and only if it is wired."""

    def __post_init__(self) -> None:
        if self.shape is None:
            return
        if isinstance(self.shape, str) or list(self.shape).count("...") > 1:
            raise ValueError(f"{self.shape!r} is not a shape: write a list, with at most one '...'")
        for size in self.shape:
            if not (_SIZE.fullmatch(size) if isinstance(size, str) else type(size) is int and size > 0):
                raise ValueError(f"{size!r} is not a size: write a positive integer, a name, '$param', '_' or '...'")


Ports: TypeAlias = Sequence[str] | Mapping[str, Contract | Shape | None]
OutputShape: TypeAlias = Literal["unchanged"] | Shape | Callable[..., Sequence[Any]]


@dataclass(frozen=True, slots=True)
class BuildContext:
    """The inputs that a layer is built for. The mappings are by port, in order, and hold the wired ports only."""

    input_shapes: Mapping[str, tuple[int | None, ...]]
    """The batch axis is included. A size that varies from call to call is None."""
    input_dtypes: Mapping[str, torch.dtype]
    output_ports: tuple[str, ...] = ("output",)

    @property
    def input_ports(self) -> tuple[str, ...]:
        return tuple(self.input_shapes)

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        """That of the first input."""
        return self.input_shapes[self.input_ports[0]]

    @property
    def input_width(self) -> int:
        """The last size of the first input, which must be fixed."""
        if not self.input_shape or (width := self.input_shape[-1]) is None:
            raise ValueError(f"the last axis of {self.input_ports[0]} must have a fixed size")
        return width


class LayerDefinition(BaseModel):
    """A layer's params, as fields, and how to make its module. An instance can stand as a node in the builder."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @abstractmethod
    def build(self, context: BuildContext) -> torch.nn.Module:
        """A new module, in float32. It is then cast to the model's dtype, except tensors that need their own."""

    def to_component(self) -> tuple[str, dict[str, Any]]:
        """The type and the params of a node that is this layer."""
        if not (declared := declarations(type(self))):
            raise TypeError(f"{type(self).__name__} has no name in specs: decorate it with @layer")
        first = declared[0]
        role = f"{first.role}/" if first.role else ""
        return f"{role}{first.name}@{first.version}", self.model_dump(mode="json", by_alias=True, exclude_unset=True)


@dataclass(frozen=True, slots=True)
class Declaration:
    """The arguments of `@layer`, for the server to read."""

    name: str
    version: str
    role: str | None
    inputs: Mapping[str, Contract] | None
    outputs: Mapping[str, Contract] | None
    output_shape: OutputShape | None


def layer(
    name: str,
    *,
    version: str = "1",
    role: str | None = None,
    inputs: Ports | None = None,
    outputs: Ports | None = None,
    output_shape: OutputShape | None = None,
) -> Callable[[Class], Class]:
    """Registers a `LayerDefinition`, or a plain `nn.Module` class whose constructor takes the params.

    `inputs` and `outputs` name the ports, and may give each a contract. `output_shape` is that of the first output:
    `"unchanged"`, a shape, or a function `(params, *input_shapes)` that uses `+`, `-`, `*`, `//` and `%`. The server
    checks whatever is declared against the real module, and finds the rest by running it.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f'{name!r} cannot name a layer: write @layer("name"), with letters, digits, "_", "." and "-"')
    if not isinstance(version, str) or not _VERSION.fullmatch(version):
        raise ValueError(f'{version!r} is not a version: write a string such as "1" or "2.1"')
    if not (output_shape is None or output_shape == "unchanged" or callable(output_shape)):
        Contract(output_shape)
    declaration = Declaration(name, version, role, _contracts(inputs), _contracts(outputs), output_shape)

    def register(target: Class) -> Class:
        _check_class(target)
        setattr(target, _DECLARED, (declaration, *declarations(target)))
        return target

    return register


def declarations(target: type) -> tuple[Declaration, ...]:
    """A subclass does not inherit them."""
    declared: tuple[Declaration, ...] = vars(target).get(_DECLARED, ())
    return declared


def _contracts(ports: Ports | None) -> Mapping[str, Contract] | None:
    if ports is None:
        return None
    if isinstance(ports, str) or not ports or not all(port.isidentifier() and port.isascii() for port in ports):
        raise ValueError(f"{ports!r} does not name ports: write a list or a mapping of one or more identifiers")
    written = ports if isinstance(ports, Mapping) else dict.fromkeys(ports)
    return {port: each if isinstance(each, Contract) else Contract(each) for port, each in written.items()}


def _check_class(target: object) -> None:
    if not isinstance(target, type):
        raise TypeError(f"@layer goes on a class, and {target!r} is not one")
    if target.__qualname__ != target.__name__:
        raise TypeError(f"{target.__qualname__} must be at the top level of its module, where a model can import it")
    if issubclass(target, LayerDefinition):
        if inspect.isabstract(target):
            raise TypeError(f"{target.__name__} must define build(self, context)")
        return
    from torch import nn

    if not issubclass(target, nn.Module):
        raise TypeError(f"{target.__name__} must be a subclass of LayerDefinition or of torch.nn.Module")
    if target.__module__.startswith("torch."):
        raise TypeError(f"{target.__name__} is torch's own class: register a subclass of it")
