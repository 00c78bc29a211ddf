"""What a format's `build` receives, writes to, and raises for an unsupported model. It never sees the store."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from modelkiln_service.diagnostics import NOWHERE, Code, Diagnostic
from modelkiln_service.limits import Limits
from modelkiln_service.plan.model import Layer, Placed, Plan
from modelkiln_service.weights.checkpoint import Checkpoint as Checkpoint


@dataclass(frozen=True, slots=True)
class BuildJob:
    plan: Plan
    limits: Limits
    seed: int = 0
    mode: Literal["train", "eval"] | None = None
    """None is each format's default."""
    checkpoint: Checkpoint | None = None
    threads: int = 1
    """How many generate the weights, whose values do not depend on it."""
    omit_constructed: bool = False
    """Leaves out of the recipe what only torch can make."""
    max_shard_bytes: int = 0
    """Zero is the default."""


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> object:
        """Takes the next bytes. It may hold on to them after it returns, so the caller must not change them."""


class BuildOutput(Protocol):
    """Where a format writes its files. They are kept only if the build returns."""

    @property
    def scratch(self) -> Path:
        """An empty folder beside the store, removed after the build."""

    def stream(self, name: str, size_bytes: int) -> AbstractContextManager[Sink]:
        """A file of known size, written in order. Clients receive it as it grows."""

    def adopt(self, path: Path) -> None:
        """Takes over a finished file in `scratch`, under its own name."""

    def digest(self, name: str) -> str:
        """The SHA-256 digest of a finished file."""


@dataclass(eq=False)
class Unsupported(Exception):
    """A format cannot hold the model."""

    reason: str
    """Continues "node rnn (RNN) ...", or, of the whole model, "it ..."."""
    node: Placed | None = None
    formats: tuple[str, ...] = ()
    """Other formats that would fail in the same way."""
    code: Code = Code.FORMAT_UNSUPPORTED

    def __str__(self) -> str:
        if self.node is None:
            return f"it {self.reason}"
        operation = self.node.operation
        kind = operation.component.type_name() if isinstance(operation, Layer) else "formula"
        return f"node {self.node.path} ({kind}) {self.reason}"

    def diagnostic(self, format_name: str) -> Diagnostic:
        origin, path = (self.node.step.node.origin, self.node.path) if self.node else (NOWHERE, "")
        return Diagnostic.at(origin, self.code, f"{format_name} cannot hold this model: {self}", node=path)


def distinct_layers(plan: Plan) -> dict[Layer, Placed]:
    """Each distinct layer, with its first use. Equal nodes share one `Layer`."""
    layers: dict[Layer, Placed] = {}
    for placed in plan.walk():
        if isinstance(placed.operation, Layer):
            layers.setdefault(placed.operation, placed)
    return layers


def optional_input_warnings(plan: Plan, file_name: str, taken_empty: Collection[str] = ()) -> Iterator[Diagnostic]:
    """A traced or exported graph has one signature. It takes every input, so that it can do all that the model can."""
    hint = "remove the input from the spec for a file without it"
    if plan.huggingface_config is not None:
        hint = "pass it in every call: without padding, a mask is ones, positions count from 0 and token types are 0"
    for name, tensor in plan.inputs.items():
        if tensor.optional and name not in taken_empty:
            message = f"the optional input {name} is required by {file_name}, which holds one path through the model"
            yield Diagnostic(Code.FORMAT_CAVEAT, message, hint=hint)
