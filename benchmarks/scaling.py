"""Scaling benchmarks: validation of ten times the overrides, init keys or constraints."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import graphs
from benchmarks.harness import Bench, Line, Trial, compared, require

_KINDS = (
    ("overrides", graphs.overridden, 300),
    ("init keys", graphs.initialised, 300),
    ("constraints on two symbols", graphs.constrained, 200),
)


def scaling(bench: Bench) -> Iterator[Line]:
    for name, make, full_count in _KINDS:
        count = 10 if bench.small else full_count
        few, many = bench.medians(_trial(bench, make, count), _trial(bench, make, 10 * count))
        yield compared(f"Validate a spec with {10 * count:,} {name}, cold", many, few, f"{count:,} of them", 15)


def _trial(bench: Bench, make: Callable[[int, int], graphs.Spec], count: int) -> Trial:
    def validate(path: Path) -> None:
        report = bench.kiln.validate(path)
        require(report.valid, report.diagnostics)

    return lambda: partial(validate, graphs.save(make(next(bench.serials), count), bench.scratch))
