"""The interactive HTML page, one file in which blocks fold and unfold.

Every panel is rendered here and travels as text, and the script only shows those that are unfolded, so a page of ten
thousand nodes opens as fast as a small one. Its content security policy forbids every request and any other script.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections import deque
from collections.abc import Iterable
from string import Template
from typing import Any

from modelkiln.drawing import labels
from modelkiln.drawing.outline import Drawable, Item, Outline, source_name
from modelkiln.drawing.panels import Panels
from modelkiln.drawing.picture import GAP, initially_unfolded
from modelkiln.drawing.svg import asset, render_legend, render_panel
from modelkiln.estimate import PARTS, Estimate
from modelkiln.report_data import Diagnostic, ReportData
from modelkiln.text import format_bytes

_MAX_ITEMS = 25_000
"""Past this many, the blocks that are deepest stay folded."""
_MAX_VALUE_CELLS = 2000


def to_html(report: Drawable) -> str:
    """A whole page, which needs no other file and no network."""
    outline, script = Outline(report), asset("page.js")
    # With no "<" in it, nothing in the data can end its element.
    data = json.dumps({"gap": GAP._asdict(), "items": _items(outline)}, separators=(",", ":")).replace("<", "\\u003c")
    return Template(asset("page.html")).substitute(
        title=html.escape(labels.title(outline.report)),
        summary=labels.summary(outline.report, outline.estimate),
        legend=_legend() if outline.estimate else "",
        style=asset("graph.css") + asset("page.css"),
        data=data,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def to_frame(report: Drawable) -> str:
    """The page in a sandboxed frame, for a notebook: it shares no style, name or script with what is around it."""
    title = labels.title(report.report if isinstance(report, Estimate) else report)
    return (
        f'<iframe title="{html.escape(title)}" sandbox="allow-scripts" '
        f'style="width: 100%; height: 640px; border: 0; resize: vertical" srcdoc="{html.escape(to_html(report))}">'
        "</iframe>"
    )


def _legend() -> str:
    markup, size = render_legend()
    return f'<svg class="modelkiln legend" width="100%" height="{size.y:.0f}">{markup}</svg>'


def _items(outline: Outline) -> list[dict[str, Any]]:
    """The model, and then its items from the outside in. Each gives its parent, and a panel its boxes, by index."""
    panels = Panels(outline)
    unfolded = initially_unfolded(panels)
    records = [_model_record(outline)]
    waiting: deque[tuple[int, Item | None]] = deque([(0, None)] if outline.items else [])
    while waiting:
        index, item = waiting.popleft()
        if item and len(records) > _MAX_ITEMS and not item.holds_error:
            records[index]["doc"] = f"Its contents are left out: a page holds {_MAX_ITEMS:,} nodes."
            continue
        rendered = render_panel(panels.of(item))
        boxes = list(range(len(records), len(records) + len(rendered.frames)))
        records[index]["panel"] = {"markup": rendered.markup, "size": rendered.size._asdict(), "boxes": boxes}
        records[index]["unfolded"] = item is None or item in unfolded
        for child, frame in rendered.frames.items():
            if child.children:
                waiting.append((len(records), child))
            records.append(_record(child, outline) | {"parent": index, "frame": frame})
    return records


def _model_record(outline: Outline) -> dict[str, Any]:
    report = outline.report
    tables = {
        "Inputs": [(tensor.name, tensor) for tensor in report.inputs],
        "Outputs": [(tensor.name, tensor) for tensor in report.outputs],
        "Constraints": [(constraint,) for constraint in report.constraints],
        "Size": [*_figures(report.parameter_count, report.weight_bytes, report.macs), *_active(report)]
        if report.valid
        else [],
        "Memory of one rank in training": _rank_memory(outline.estimate) if outline.estimate else [],
    }
    return {"name": labels.title(report), "tables": _tables(tables), "diagnostics": _diagnostics(outline.unplaced)}


def _record(item: Item, outline: Outline) -> dict[str, Any]:
    node = item.node
    inputs = [
        (edge.port, f"{outline.tensor(node.parent, edge) or 'unknown'} from {source_name(edge, node.parent)}")
        for edge in (node.inputs if node.kind != "section" else ())
    ]
    tables = {
        "Params": [(name, json.dumps(value, ensure_ascii=False)) for name, value in node.params.items()],
        "Contracts": [(contract,) for contract in node.contracts],
        "Inputs": inputs,
        "Outputs": [(tensor.name, tensor) for tensor in node.outputs],
        "Size": _figures(node.parameter_count, node.weight_bytes, node.macs),
        "Memory in training": _memory(zip(PARTS.values(), item.memory, strict=False)),
    }
    about = [node.type, f"{item.copies} copies" * (item.copies > 1), f"line {node.line}" * bool(node.line)]
    record = {
        "name": labels.one_line(".".join(filter(None, [node.parent, item.name]))),
        "about": labels.one_line(", ".join(filter(None, about))),
        "doc": node.doc,
        "tables": _tables(tables),
        "diagnostics": _diagnostics(item.diagnostics),
    }
    return {name: value for name, value in record.items() if value}


def _figures(parameter_count: int, weight_bytes: int, macs: int | str) -> list[tuple[str, str]]:
    rows = [
        ("parameters", parameter_count, f"{parameter_count:,}"),
        ("weights", weight_bytes, format_bytes(weight_bytes)),
        ("MACs", macs, macs if isinstance(macs, str) else f"{macs:,}"),
    ]
    return [(name, shown) for name, value, shown in rows if value]


def _memory(parts: Iterable[tuple[str, int]]) -> list[tuple[str, str]]:
    return [(label, f"{format_bytes(count)} ({count:,} bytes)") for label, count in parts if count]


def _rank_memory(estimate: Estimate) -> list[tuple[str, str]]:
    return _memory((label, getattr(estimate, name)) for name, label in (PARTS | {"peak_bytes": "peak"}).items())


def _active(report: ReportData) -> list[tuple[str, str]]:
    is_sparse = report.active_parameter_count < report.parameter_count
    return [("active parameters", f"{report.active_parameter_count:,}")] if is_sparse else []


def _tables(tables: dict[str, Any]) -> dict[str, list[list[str]]]:
    return {
        heading: [[labels.clipped(str(cell), _MAX_VALUE_CELLS) for cell in row] for row in rows]
        for heading, rows in tables.items()
        if rows
    }


def _diagnostics(diagnostics: list[Diagnostic]) -> list[dict[str, str]]:
    return [{"severity": each.severity, "text": "\n".join(map(labels.one_line, each.lines()))} for each in diagnostics]
