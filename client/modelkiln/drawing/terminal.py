"""The model as a table for the terminal, with a tree in its first column.

The columns are padded here: rich's own tables measure and wrap each cell, which takes seconds for ten thousand rows.
"""

from __future__ import annotations

from collections.abc import Iterator

import typer
from rich.cells import cell_len

from modelkiln.drawing.labels import clipped, count_text, cut, one_line, shape_text, summary, title
from modelkiln.drawing.outline import Drawable, Item, Outline
from modelkiln.report_data import ReportData
from modelkiln.text import TIMES, format_bytes

_HEADINGS = ["node", "type", "output", "params", "bytes", "MACs", "memory"]
"""The last is shown only for an estimate."""
_NAME, _TYPE, _OUTPUT, _PARAMS, _BYTES, _MACS, _MEMORY = range(len(_HEADINGS))
_GAP = "  "
_MAX_CELLS = {_NAME: 120, _TYPE: 36, _OUTPUT: 80, _MACS: 48}
_MIN_WIDTHS = [(_MACS, 16), (_TYPE, 18), (_OUTPUT, 24), (_MACS, 8), (_TYPE, 9), (_OUTPUT, 16), (_NAME, 16)]
"""In a narrow terminal, columns shrink to these widths, in this order."""
_COLOURS = {"error": "red", "warning": "yellow"}


def tree_lines(report: Drawable, *, width: int | None = None, depth: int | None = None) -> Iterator[str]:
    """With the escape codes of colours, which `typer.echo` drops where they are unwanted."""
    outline = Outline(report)
    items = list(_branches(outline.items, None, depth))
    rows = [_HEADINGS, *(_cells(guide, item) for guide, item in items)]
    if not outline.estimate:
        rows = [row[:_MEMORY] for row in rows]
    widths = _widths(rows, width)
    if items:
        yield typer.style(_line(rows[0], widths), dim=True)
    for (_, item), row in zip(items, rows[1:], strict=True):
        line = _line(row, widths)
        colour = _COLOURS.get(item.state)
        yield typer.style(line, fg=colour, bold=bool(item.children)) if colour or item.children else line
    if items:
        yield ""
    yield typer.style(f"{title(outline.report)}: {summary(outline.report, outline.estimate)}", bold=True)
    if outline.report.valid:
        yield from _signature(outline.report)


def _branches(items: list[Item], stem: str | None, depth: int | None) -> Iterator[tuple[str, Item]]:
    """`stem` is None at the top, which needs no guides."""
    for item in items:
        fork, onward = ("└ ", "  ") if item is items[-1] else ("├ ", "│ ")
        yield ("" if stem is None else stem + fork), item
        if depth != 1:
            yield from _branches(item.children, "" if stem is None else stem + onward, depth and depth - 1)


def _cells(guide: str, item: Item) -> list[str]:
    node = item.node
    copies = f" {TIMES}{item.copies}" if item.copies > 1 else ""
    outputs = ", ".join(shape_text(tensor.shape) for tensor in node.outputs)
    return [
        guide + clipped(item.name, 48) + copies,
        one_line(node.type),
        "failed" if item.state == "error" else one_line(outputs) or "?",
        f"{node.parameter_count:,}" if node.parameter_count else "",
        format_bytes(node.weight_bytes) if node.weight_bytes else "",
        one_line(count_text(node.macs)) if node.macs else "",
        format_bytes(sum(item.memory)) if any(item.memory) else "",
    ]


def _widths(rows: list[list[str]], available: int | None) -> list[int]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for column, most in _MAX_CELLS.items():
        widths[column] = min(widths[column], most)
    for column, least in _MIN_WIDTHS if available else ():
        excess = sum(widths) + len(_GAP) * (len(widths) - 1) - (available or 0)
        widths[column] -= max(0, min(excess, widths[column] - least))
    return widths


def _line(row: list[str], widths: list[int]) -> str:
    cells = []
    for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
        shown = cut(cell, width)
        padding = " " * (width - cell_len(shown))
        cells.append(padding + shown if column in (_PARAMS, _BYTES, _MEMORY) else shown + padding)
    return _GAP.join(cells).rstrip()


def _signature(report: ReportData) -> Iterator[str]:
    rows = [
        *(("input", f"{tensor.name}: {tensor}") for tensor in report.inputs),
        *(("output", f"{tensor.name}: {tensor}") for tensor in report.outputs),
        *(("needs", constraint) for constraint in report.constraints),
    ]
    if isinstance(report.macs, str):
        rows += [("MACs", report.macs), ("hint", "for numbers, give each symbol a value with --size NAME=N")]
    return (f"  {label:6} {one_line(value)}" for label, value in rows)
