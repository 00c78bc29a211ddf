"""nexuml-library's dense stacks, as blocks.

Each is a Sequential whose keys count the layers that are present, which a block with `repeat` cannot imitate.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from modelkiln_service.diagnostics import Origin
from modelkiln_service.spec.literals import escape
from modelkiln_service.spec.model import Block, Node, Value

Step = tuple[str, dict[str, Value]]
Width = Annotated[int, Field(gt=0)]
Depth = Annotated[int, Field(ge=1, le=1000)]
Widths = Annotated[list[Width], Field(max_length=1000)]


class BlockComponent(BaseModel):
    """The params of a component whose block depends on them in ways that the spec language cannot say."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def conflicts(self) -> dict[str, str]:
        """By param: why its value does not go with the others."""
        return {}

    @abstractmethod
    def block(self, name: str, origin: Origin) -> Block: ...


class DenseStack(BlockComponent):
    attribute: ClassVar[str] = "model"
    before: ClassVar[tuple[Step, ...]] = ()
    after: ClassVar[tuple[Step, ...]] = ()

    @abstractmethod
    def steps(self) -> Iterator[Step]:
        """The members of the Sequential."""

    def block(self, name: str, origin: Origin) -> Block:
        members = [(f"{self.attribute}/{index}", step) for index, step in enumerate(self.steps())]
        listed = [*((None, step) for step in self.before), *members, *((None, step) for step in self.after)]
        nodes = tuple(Node(id=id, type=kind, params=params, origin=origin) for id, (kind, params) in listed)
        return Block(name=name, nodes=nodes, origin=origin)


def _linear(width: int, bias: bool = True) -> Step:
    return "Linear", {"out_features": width, "bias": bias}


def _by_path(path: str | None, *args: Value) -> Iterator[Step]:
    """NexuML imports a dotted path. Here it is a factory, so the server's allow-list decides."""
    if path is not None:
        module, _, name = path.rpartition(".")
        yield "NnModule", {"factory": escape(f"{module or 'torch.nn'}:{name}"), "args": list(args)}


class LinearEncoder(DenseStack):
    before = (("Flatten", {}),)

    hidden_dims: Widths = []
    output_dim: Width = 8
    activation: str = "torch.nn.ReLU"
    last_activation: bool = False
    bias: bool = True

    def steps(self) -> Iterator[Step]:
        for index, width in enumerate([*self.hidden_dims, self.output_dim]):
            yield _linear(width, self.bias)
            if index < len(self.hidden_dims) or self.last_activation:
                yield "BatchNorm1d", {}
                yield from _by_path(self.activation)


class Head(DenseStack):
    attribute = "head"
    before = (("Flatten", {}),)

    num_outputs: Width = 1
    hidden_dims: Widths = []

    def steps(self) -> Iterator[Step]:
        for width in self.hidden_dims:
            yield from (_linear(width), ("ReLU", {}))
        yield _linear(self.num_outputs)


class LinearStack(DenseStack):
    target_dim: Width
    hidden_dim: Width = 256
    hidden_dims: Widths | None = None
    n_layers: Annotated[int, Field(ge=0, le=1000)] = 1
    linear_bias: bool = True
    activation: str | None = None
    normalization: str | None = None
    skip_last_activation: bool = False
    flatten_dims: tuple[int, int] | None = None

    def steps(self) -> Iterator[Step]:
        if self.flatten_dims:
            yield "Flatten", dict(zip(("start_dim", "end_dim"), self.flatten_dims, strict=True))
        hidden = [self.hidden_dim] * (self.n_layers - 1) if self.hidden_dims is None else self.hidden_dims
        for index, width in enumerate([*hidden, self.target_dim]):
            yield _linear(width, self.linear_bias)
            yield from _by_path(self.normalization, width)
            if index < len(hidden) or not self.skip_last_activation:
                yield from _by_path(self.activation)


class Conv1dProjector(DenseStack):
    before = after = (("Transpose", {"dim0": -1, "dim1": -2}),)

    target_dim: Width
    hidden_dim: Width = 256
    n_layers: Depth = 1
    bias: bool = True
    activation: str | None = None
    normalization: str | None = None

    def steps(self) -> Iterator[Step]:
        for width in [*[self.hidden_dim] * (self.n_layers - 1), self.target_dim]:
            yield "Conv1d", {"out_channels": width, "kernel_size": 1, "bias": self.bias}
            yield from _by_path(self.normalization, width)
            yield from _by_path(self.activation)


class LowRankProjector(DenseStack):
    target_dim: Width
    rank: Width = 64
    bias: bool = True
    activation: str | None = None

    def steps(self) -> Iterator[Step]:
        yield _linear(self.rank, bias=False)
        yield from _by_path(self.activation)
        yield _linear(self.target_dim, self.bias)
