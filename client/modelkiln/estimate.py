"""Estimate: what `Client.estimate` returns. The memory that one rank needs, in total and by block."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self

from modelkiln.report_data import from_fields

if TYPE_CHECKING:
    from modelkiln.report_data import ReportData
    from modelkiln.v1 import estimate_pb2

PARTS = {
    "parameter_bytes": "parameters",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer",
    "activation_bytes": "activations",
}
"""The fields that a rank's memory and a block's are both divided into, and their labels."""


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """One rank's memory in a training step, or in inference. Of a pipeline, it is the stage with the highest peak."""

    parameter_bytes: int
    """Buffers count too."""
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    """What autograd saves, other than weights, for all the microbatches in flight."""
    peak_bytes: int
    """The most that is held at once. It is not the sum of the others: gradients come as activations go."""
    peak_phase: str
    """One of "forward", "backward" and "optimizer"."""
    stage: int
    fits: bool | None
    """None without `memory`."""
    largest_batch: int | None
    """Zero if no batch fits. None without `memory`, or if the first axis of the first input is not a symbol."""

    @classmethod
    def from_proto(cls, message: estimate_pb2.MemoryUse) -> Self:
        return from_fields(
            cls,
            message,
            fits=message.fits if message.HasField("fits") else None,
            largest_batch=message.largest_batch if message.HasField("largest_batch") else None,
        )


@dataclass(frozen=True, slots=True)
class BlockMemory:
    """One node's share in training, with all that is within it, for one microbatch on the rank that holds it."""

    path: str
    parent: str
    type: str
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int

    @property
    def parts(self) -> tuple[int, ...]:
        """In the order of `PARTS`."""
        return tuple(getattr(self, name) for name in PARTS)


@dataclass(frozen=True)
class Estimate:
    """The figures at its top level are those of `training`."""

    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    peak_bytes: int
    fits: bool | None
    largest_batch: int | None
    batch_symbol: str
    """The symbol that `largest_batch` is a value of."""
    device: str
    """The device type whose kernels were followed."""
    training: MemoryUse = field(repr=False)
    inference: MemoryUse = field(repr=False)
    blocks: list[BlockMemory] = field(repr=False)
    """In running order, each block before its contents: the top level, each copy of a repeat, and all around those."""
    assumptions: list[str] = field(repr=False)
    report: ReportData = field(repr=False)
    has_nodes: bool = field(repr=False)
    """Whether it was made with `nodes=True`, so that `blocks` lists every node."""

    @classmethod
    def from_proto(cls, message: estimate_pb2.MemoryEstimate, report: ReportData, has_nodes: bool) -> Self:
        training = MemoryUse.from_proto(message.training)
        return from_fields(
            cls,
            training,
            batch_symbol=message.batch_symbol,
            device=message.device,
            training=training,
            inference=MemoryUse.from_proto(message.inference),
            blocks=[from_fields(BlockMemory, block) for block in message.blocks],
            assumptions=list(message.assumptions),
            report=report,
            has_nodes=has_nodes,
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. Of the report it has only the model's name and the diagnostics."""
        return {
            "name": self.report.name,
            **{name: value for name, value in vars(self).items() if name not in ("report", "has_nodes")},
            "training": asdict(self.training),
            "inference": asdict(self.inference),
            "blocks": list(map(asdict, self.blocks)),
            "diagnostics": list(map(asdict, self.report.diagnostics)),
        }
