"""Panels: one block's contents as boxes and wires, before layout.

No panel is large. A long list of nodes is cut into sections, which unfold as blocks do, and surplus inputs or
outputs share one box. That bounds the time of a layout, and how much a reader sees at once.
"""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from modelkiln.drawing.heat import heat_style
from modelkiln.drawing.labels import clipped, count_text, one_line, shape_text
from modelkiln.drawing.outline import Item, Outline, source_name, summed, summed_memory
from modelkiln.report_data import Edge, TensorInfo
from modelkiln.text import TIMES, format_bytes

_MAX_BOXES = 48
_SECTION_BOXES = 25
_MAX_TERMINALS = 8
_LINE_CELLS = 38
_FORMULA_CELLS = 24
_LABEL_CELLS = 56


@dataclass(eq=False)
class Box:
    style: str
    """Its CSS classes."""
    lines: list[tuple[str, str]]
    """Each with its CSS class."""
    figure: str = ""
    """Stands at the right of the first line."""
    item: Item | None = None
    """None for an input or an output."""


@dataclass(frozen=True)
class Arrow:
    source: int
    target: int
    label: str


@dataclass
class Panel:
    title: str
    boxes: list[Box] = field(default_factory=list)
    wires: list[Arrow] = field(default_factory=list)


class Panels:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        report = outline.report
        self.top = _sectioned(outline.items, "", report.results)
        for item in [item for top in outline.items for item in top.walk()]:
            item.children = _sectioned(item.children, item.scope, item.node.results)

    def of(self, item: Item | None) -> Panel:
        """The panel that an item unfolds into, or the model's own."""
        if item is None:
            return self._panel("", "", self.top, self._outline.report.results)
        # A copy's number means little without its repeat's name.
        repeat = item.node.parent.rpartition(".")[2] if item.name[:1].isdigit() else ""
        title = f"{repeat}{'.' * bool(repeat)}{item.name}: {item.node.type}"
        if item.copies > 1:
            title += f", one of {item.copies}" if item.node.kind == "block" else f" {TIMES}{item.copies}"
        return self._panel(clipped(title, _LABEL_CELLS), item.scope, item.children, item.node.results)

    def _panel(self, title: str, scope: str, items: list[Item], results: list[Edge]) -> Panel:
        panel = Panel(title, [_box(item) for item in items])
        if self._outline.estimate:
            _show_memory(panel.boxes, [sum(item.memory) for item in items])
        owners = {path: index for index, item in enumerate(items) for path in item.paths}
        uses = [(edge, index) for index, item in enumerate(items) for edge in item.node.inputs]
        outputs = _add_terminals(panel, [edge.port for edge in results])
        uses += [(edge, outputs[edge.port]) for edge in results]
        inputs = _add_terminals(panel, [source_name(edge, scope) for edge, _ in uses if edge.source not in owners])

        bundles: dict[tuple[int, int], list[Edge]] = defaultdict(list)
        for edge, target in uses:
            source = owners[edge.source] if edge.source in owners else inputs[source_name(edge, scope)]
            if source != target:
                bundles[source, target].append(edge)
        labelled: set[tuple[int, str]] = set()
        for (source, target), edges in bundles.items():
            label = _label(self._outline.tensor(scope, edges[0]), panel.boxes[source])
            if label and (others := len({(edge.source, edge.source_port) for edge in edges}) - 1):
                label += f" and {others} more"
            # A value that goes to several places says its shape once.
            panel.wires.append(Arrow(source, target, "" if (source, label) in labelled else label))
            labelled.add((source, label))
        return panel


def _sectioned(items: list[Item], scope: str, results: list[Edge]) -> list[Item]:
    while len(items) > _MAX_BOXES:
        groups = [items[start : start + _SECTION_BOXES] for start in range(0, len(items), _SECTION_BOXES)]
        sections = [_section(group, scope) for group in groups]
        owners = {path: section for section in sections for path in section.paths}
        leaving: dict[Item, list[Edge]] = defaultdict(list)
        for edge in [*(edge for section in sections for edge in section.node.inputs), *results]:
            if edge.source in owners:
                leaving[owners[edge.source]].append(replace(edge, port=source_name(edge, scope)))
        for section, edges in leaving.items():
            section.node = replace(section.node, results=list(dict.fromkeys(edges)))
        items = sections
    return items


def _section(items: list[Item], scope: str) -> Item:
    paths = [path for item in items for path in item.paths]
    inside = set(paths)
    node = replace(
        summed([item.node for item in items]),
        kind="section",
        type=f"{len(paths):,} nodes",
        inputs=[edge for item in items for edge in item.node.inputs if edge.source not in inside],
        params={},
        results=[],
        contracts=[],
        doc="",
    )
    first, last = (clipped(path.removeprefix(f"{scope}."), _LINE_CELLS // 2 - 2) for path in (paths[0], paths[-1]))
    return Item(f"{first} .. {last}", node, paths, scope, items, memory=summed_memory(item.memory for item in items))


def _add_terminals(panel: Panel, names: Iterable[str]) -> dict[str, int]:
    """Adds boxes for inputs or outputs, and gives the index of each one's box."""
    distinct = list(dict.fromkeys(names))
    captions = distinct
    if len(distinct) > _MAX_TERMINALS:
        captions = [*distinct[: _MAX_TERMINALS - 1], f"{len(distinct) - _MAX_TERMINALS + 1:,} more"]
    start = len(panel.boxes)
    panel.boxes += [Box("terminal", [("name", clipped(caption, _LINE_CELLS))]) for caption in captions]
    return {name: start + min(index, _MAX_TERMINALS - 1) for index, name in enumerate(distinct)}


def _box(item: Item) -> Box:
    node = item.node
    kind = "block" if item.children else "weighted" if node.weight_bytes else node.kind
    state = "holds-error" if item.holds_error and item.state != "error" else item.state
    # Formulas often stand side by side, so they are kept as narrow as their longest word allows.
    words = one_line(node.type).split()
    type_lines = _wrapped(node.type, min(max([_FORMULA_CELLS, *map(len, words)]), _LINE_CELLS), 4)
    if item.copies > 1:
        type_lines[-1] += f" {TIMES}{item.copies}"
    lines = [("type", line) for line in type_lines]
    # An id such as Linear_0 only repeats the type.
    if item.diagnostics or not re.fullmatch(rf"(expr|{re.escape(node.type)})_\d+", item.name):
        lines.insert(0, ("name", clipped(item.name, _LINE_CELLS)))
    for diagnostic in item.diagnostics[:2]:
        if diagnostic.is_error:
            lines += [("problem", line) for line in _wrapped(diagnostic.message, _LINE_CELLS, 6)]
    figure = count_text(node.parameter_count) if node.parameter_count and not item.holds_error else ""
    return Box(f"{kind} {state}", lines, figure, item)


def _show_memory(boxes: list[Box], held_bytes: list[int]) -> None:
    total = sum(held_bytes)
    for box, held in zip(boxes, held_bytes, strict=True):
        box.style += f" {heat_style(held, total)}"
        box.figure = format_bytes(held) if held else ""


def _wrapped(text: str, cells: int, max_lines: int) -> list[str]:
    return textwrap.wrap(one_line(text), cells, max_lines=max_lines, placeholder=" …") or [""]


def _label(tensor: TensorInfo | None, source: Box) -> str:
    if tensor is None:
        return ""
    outputs = source.item.node.outputs if source.item else []
    port = f"{tensor.name}: " if len(outputs) > 1 else ""
    dtype = "" if "float" in tensor.dtype else tensor.dtype
    return clipped(port + dtype + shape_text(tensor.shape), _LABEL_CELLS)
