"""Label text: counts, shapes and users' names, sanitised and truncated for display."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from modelkiln.estimate import Estimate
from modelkiln.report_data import ReportData, Size
from modelkiln.text import format_bytes, plural, printable


def one_line(text: str) -> str:
    """Without the control characters that would steer a terminal, or that XML forbids."""
    return printable(" ".join(text.split()))


def clipped(text: str, cells: int) -> str:
    return cut(one_line(text), cells)


def cut(line: str, cells: int) -> str:
    return line if cell_len(line) <= cells else set_cell_size(line, cells - 1).rstrip() + "…"


def count_text(count: Size) -> str:
    if isinstance(count, str):
        return count
    for power, prefix in enumerate(["", *"KMGTPE"]):
        if 2 * count < 1999 * 1000**power:  # From 999.5 on, three digits would round up to four.
            return f"{count / 1000**power:.3g}{prefix}"
    return f"{count:,}"


def shape_text(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def title(report: ReportData) -> str:
    return one_line(report.name) or "model"


def summary(report: ReportData, estimate: Estimate | None) -> str:
    """An invalid spec's totals would leave out whatever failed, so its errors are counted instead."""
    if not report.valid:
        return plural(len(report.errors), "error")
    totals = [plural(report.parameter_count, "parameter"), format_bytes(report.weight_bytes)]
    if report.active_parameter_count < report.parameter_count:
        totals.insert(1, f"{report.active_parameter_count:,} active")
    if isinstance(report.macs, int):
        totals.append(f"{count_text(report.macs)} multiply-accumulates")
    if estimate:
        totals.append(f"a peak of {format_bytes(estimate.peak_bytes)} in training")
    return ", ".join(totals)
