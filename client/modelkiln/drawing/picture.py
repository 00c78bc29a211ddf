"""The static SVG picture: the model's panel at the left, and each kind of block unfolded once to its right."""

from __future__ import annotations

import html
import textwrap
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from rich.cells import cell_len

from modelkiln.drawing import labels
from modelkiln.drawing.layout import Point
from modelkiln.drawing.outline import Drawable, Item, Outline
from modelkiln.drawing.panels import Panels
from modelkiln.drawing.svg import CELL_WIDTH, LINE_HEIGHT, Frame, asset, rectangle, render_legend, render_panel, text

GAP = Point(40, 20)
"""Between columns, and between the panels of one."""

_MAX_PANELS = 16
_MAX_DIAGNOSTICS = 8
_MARGIN = 20


class _Anchor(NamedTuple):
    """An unfolded item, and where its box is in the picture."""

    item: Item | None
    box: Frame


def to_svg(report: Drawable) -> str:
    """A picture that needs no other file, in light or dark colours as its viewer prefers."""
    outline = Outline(report)
    panels, title = Panels(outline), labels.title(outline.report)
    heading = [("heading", labels.clipped(title, 60)), ("type", labels.summary(outline.report, outline.estimate))]
    for diagnostic in sorted(outline.unplaced, key=lambda each: not each.is_error)[:_MAX_DIAGNOSTICS]:
        lines = textwrap.wrap(labels.one_line(diagnostic.lines()[0]), 110, max_lines=3, subsequent_indent="  ")
        heading += [("problem" if diagnostic.is_error else "type", line) for line in lines]
    step = LINE_HEIGHT + 4
    parts = [text(line, style, _MARGIN, _MARGIN + 12 + row * step) for row, (style, line) in enumerate(heading)]
    top = _MARGIN + len(heading) * step + 8
    corner = Point(_MARGIN + max(cell_len(line) for _, line in heading) * CELL_WIDTH, top)
    if outline.estimate:
        legend, size = render_legend()
        parts.append(f'<g class="legend" transform="translate({_MARGIN} {top - 6})">{legend}</g>')
        top += round(size.y) + 8
        corner = Point(max(corner.x, _MARGIN + size.x), top)
    if outline.items:
        columns, end = _columns(panels, Point(_MARGIN, top))
        parts += columns
        corner = Point(max(corner.x, end.x), end.y)
    width, height = round(corner.x + _MARGIN), round(corner.y + _MARGIN)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" class="modelkiln" role="img" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}">',
            f"<title>{html.escape(title)}</title>",
            f"<style>\n{asset('graph.css')}</style>",
            rectangle(Frame(0, 0, width, height), "paper", 12),
            *parts,
            "</svg>\n",
        ]
    )


def initially_unfolded(panels: Panels) -> frozenset[Item]:
    """The blocks around each error or, without errors, the first block of each kind; the outermost first."""
    chosen: dict[Hashable, Item] = {}
    waiting = deque((item, "") for item in panels.top)
    has_errors = any(item.holds_error for item in panels.top)
    while waiting and len(chosen) < _MAX_PANELS:
        item, outer_type = waiting.popleft()
        is_recursive = item.node.kind == "block" and item.node.type == outer_type
        kind = item if has_errors or is_recursive else _kind(item)
        if kind not in chosen and _has_more_to_show(item, has_errors):
            chosen[kind] = item
            waiting += ((child, item.node.type if item.node.kind == "block" else "") for child in item.children)
    return frozenset(chosen.values())


def _has_more_to_show(item: Item, errors_only: bool) -> bool:
    if errors_only:
        return any(child.holds_error for child in item.children)
    return len(item.children) > 1 or any(child.children for child in item.children)


def _kind(item: Item) -> Hashable:
    """Equal for blocks that differ only in their sizes."""
    if item.node.kind == "block":
        return item.node.type, tuple(child.name for child in item.children)
    return item.node.kind, frozenset(_kind(child) if child.children else child.node.type for child in item.children)


def _columns(panels: Panels, origin: Point) -> tuple[list[str], Point]:
    """The markup of the unfolded panels, and their bottom right corner. page.js arranges them by the same rule."""
    unfolded = initially_unfolded(panels)
    cards, beams = [], []
    anchors, left, bottom = [_Anchor(None, Frame(*origin, 0, 0))], origin.x, origin.y
    while anchors:
        following, free, width = [], origin.y, 0.0
        for item, box in sorted(anchors, key=lambda anchor: anchor.box.y):
            rendered = render_panel(panels.of(item), unfolded)
            card = Frame(left, round(max(free, box.y + (box.height - rendered.size.y) / 2)), *rendered.size)
            cards.append(f'<g transform="translate({card.x:.0f} {card.y:.0f})">\n{rendered.markup}\n</g>')
            if item:
                beams.append(_beam(box, card))
            for child, frame in rendered.frames.items():
                if child in unfolded:
                    following.append(_Anchor(child, frame._replace(x=card.x + frame.x, y=card.y + frame.y)))
            free, width = card.y + card.height + GAP.y, max(width, card.width)
        anchors, left, bottom = following, left + width + GAP.x, max(bottom, free - GAP.y)
    return beams + cards, Point(left - GAP.x, bottom)


def _beam(box: Frame, card: Frame) -> str:
    """A band that leaves a box and widens into its panel."""
    bend, middle = card.x - GAP.x, card.x - GAP.x / 2
    top, bottom = box.y + 6, box.y + box.height - 6
    wide_top, wide_bottom = card.y + 10, card.y + card.height - 10
    return (
        f'<path class="beam" d="M{box.x + box.width:.0f},{top:.0f}H{bend:.0f}'
        f"C{middle:.0f},{top:.0f} {middle:.0f},{wide_top:.0f} {card.x:.0f},{wide_top:.0f}V{wide_bottom:.0f}"
        f"C{middle:.0f},{wide_bottom:.0f} {middle:.0f},{bottom:.0f} {bend:.0f},{bottom:.0f}"
        f'H{box.x + box.width:.0f}Z"/>'
    )
