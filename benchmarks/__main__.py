"""Measures modelkiln beside its peers, through a real server and the real client, and prints a Markdown table."""

from __future__ import annotations

import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from itertools import count
from pathlib import Path

from benchmarks import (
    building,
    bystander,
    capturing,
    crowd,
    decoders,
    estimating,
    folders,
    initialising,
    ranks,
    recurrences,
    running,
    scaling,
    validating,
)
from benchmarks.harness import Bench, server
from modelkiln import Client

ROWS = {
    "load": (initialising.whole, 5),
    "rank": (initialising.rank, 7),
    "generator": (initialising.generator, 11),
    "read-tensors": (initialising.read_tensors, 1),
    "folder": (folders.folder, 15),
    "validate-config": (folders.configs, 7),
    "estimate": (estimating.estimate, 5),
    "validate-resnet": (validating.resnet50, 201),
    "validate-chain": (validating.chain, 15),
    "validate-depth": (validating.depth, 31),
    "scaling": (scaling.scaling, 7),
    "command": (validating.command, 11),
    "weights": (building.weights, 15),
    "cached": (building.cached, 15),
    "torchscript": (building.torchscript, 41),
    "training": (running.training, 41),
    "experts": (decoders.experts, 41),
    "window": (decoders.window, 5),
    "decoding": (decoders.decoding, 5),
    "recurrences": (recurrences.recurrences, 5),
    "capture": (capturing.capture, 3),
    "captured-training": (capturing.captured_training, 15),
    "memory": (building.memory, 1),
    "ranks": (ranks.ranks, 1),
    "crowd": (crowd.crowd, 10),
    "bystander": (bystander.bystander, 20),
}
"""Each row's function, and the number of repeats that it needs to settle. For the last two, a repeat is one second."""
_VERDICTS = {True: "yes", False: "**no**", None: ""}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"all by default, of: {', '.join(ROWS)}")
    parser.add_argument("--repeats", type=int, help="timed runs for each median (default: each row's own)")
    parser.add_argument("--small", action="store_true", help="shrink the models, only to see that the rows run")
    parser.add_argument("--scratch", type=Path, help="where to put files; the memory row needs 27 GB there")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    packages = ", ".join(f"{name} {version(name)}" for name in ("modelkiln", "torch", "mlnode"))
    print(f"{_processor()}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}\n")
    print("| Work | modelkiln | Beside | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory(prefix="modelkiln-bench-", dir=arguments.scratch) as scratch,
        server(Path(scratch, "cache")) as (address, _),
        Client(address) as kiln,
    ):
        serials = count()
        for row in arguments.rows or ROWS:
            measure, repeats = ROWS[row]
            bench = Bench(kiln, address, Path(scratch), arguments.repeats or repeats, arguments.small, serials)
            for *cells, met in measure(bench):
                print(f"| {' | '.join([*cells, _VERDICTS[met]])} |", flush=True)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


if __name__ == "__main__":
    main()
