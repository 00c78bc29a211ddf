"""Validation benchmarks. Both sides start from a file."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mlnode import MLnodeModel

from benchmarks import graphs
from benchmarks.harness import COMMAND, ENVIRONMENT, EXAMPLES, Bench, Line, Trial, compared, require

_PEER_COMMAND = "import sys, mlnode; sys.exit(not mlnode.MLnodeModel.load(sys.argv[1]).validate().valid)"


def resnet50(bench: Bench) -> Iterator[Line]:
    seen = graphs.resnet50(bench.scratch, next(bench.serials)).rename(bench.scratch / "seen.mlnode.json")
    cold, repeated, peer = bench.medians(
        bench.on_new_file(graphs.resnet50, partial(_ours, bench)),
        lambda: partial(_ours, bench, seen),
        bench.on_new_file(graphs.resnet50, _peer),
        brief=True,
    )
    yield compared("Validate ResNet-50 as a flat MLnode file, cold", cold, peer, "mlnode", 2.5)
    yield compared("The same, repeated", repeated, peer, "mlnode", 1)


def chain(bench: Bench) -> Iterator[Line]:
    layers = 100 if bench.small else 8_000
    ours, peer, longer = bench.medians(
        bench.on_new_file(partial(graphs.varied_chain, layers=layers), partial(_ours, bench)),
        bench.on_new_file(partial(graphs.varied_chain, layers=layers), _peer),
        bench.on_new_file(partial(graphs.varied_chain, layers=10 * layers), partial(_ours, bench)),
    )
    yield compared(f"Validate a chain of {layers:,} layers of varied widths, cold", ours, peer, "mlnode", 1)
    yield compared(f"The same, with {10 * layers:,} layers", longer, ours, f"{layers:,} layers", 12)


def depth(bench: Bench) -> Iterator[Line]:
    def llama(depth: int) -> Trial:
        return lambda: partial(_ours, bench, EXAMPLES / "llama.yaml", depth=depth, hidden=1536 + next(bench.serials))

    deep, shallow = bench.medians(llama(120), llama(30), brief=True)
    yield compared("Validate llama.yaml at depth 120, cold", deep, shallow, "depth 30", 2)


def command(bench: Bench) -> Iterator[Line]:
    def process(*command: str) -> Trial:
        environment = ENVIRONMENT | {"MODELKILN_CACHE_DIR": str(bench.scratch / "private")}
        run = partial(subprocess.run, env=environment, check=True, capture_output=True)
        return bench.on_new_file(graphs.resnet50, lambda path: run([*command, path]))

    ours, peer = bench.medians(process(*COMMAND, "validate"), process(sys.executable, "-c", _PEER_COMMAND))
    yield compared("`modelkiln validate`, whole process, private server", ours, peer, "mlnode with its imports", 0.4)


def _ours(bench: Bench, path: Path, **overrides: int) -> None:
    report = bench.kiln.validate(path, overrides=overrides)
    require(report.valid, report.diagnostics)


def _peer(path: Path) -> None:
    result = MLnodeModel.load(path).validate()
    require(result.valid, result.errors)
