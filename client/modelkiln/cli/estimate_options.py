"""The options that describe a training step, which `estimate` and `show --color memory` share."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer

from modelkiln.cli.options import MeshOption, parse_bytes, parse_mesh

HalfDtype = StrEnum("HalfDtype", ["BFLOAT16", "FLOAT16"])

_OPTIMIZER_HELP = (
    "adamw (the default), adamw_foreach, adamw_fused, adam, sgd, sgd_momentum, rmsprop, adagrad, adafactor or none."
)


def _option(metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Memory", **more)


@dataclass(frozen=True)
class EstimateOptions:
    mesh: MeshOption = None
    memory: Annotated[
        str | None, _option("SIZE", "What one rank has, as 80GiB: says if it fits, and the largest batch.", "--memory")
    ] = None
    optimizer: Annotated[str | None, _option("NAME", _OPTIMIZER_HELP)] = None
    recompute: Annotated[
        list[str] | None, _option("PATTERN", "Nodes under activation checkpointing: 'model.layers.*', @Attention.")
    ] = None
    mixed_precision: Annotated[
        HalfDtype | None, _option("DTYPE", "Compute in bfloat16 or float16; weights and the optimiser keep --dtype.")
    ] = None
    loss: Annotated[str | None, _option("NAME", "cross_entropy counts that loss too; none by default.")] = None
    optional_inputs: Annotated[
        list[str] | None, _option("NAME", "An optional input that is given, as attention_mask.", "--with-input")
    ] = None
    microbatches: Annotated[
        int | None, _option("N", "How many a step accumulates; one for each pipeline stage by default.", min=1)
    ] = None

    def arguments(self) -> dict[str, Any]:
        """For `Client.estimate`."""
        return asdict(self) | {"mesh": parse_mesh(self.mesh), "memory": parse_bytes("--memory", self.memory)}
