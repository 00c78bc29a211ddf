"""SVG rendering of one panel. All text is monospaced, so its width is known without the reader's fonts.

`text` is the only way that a user's words enter the markup.
"""

from __future__ import annotations

import html
import math
from importlib import resources
from typing import NamedTuple

from rich.cells import cell_len

from modelkiln.drawing import heat
from modelkiln.drawing.layout import LayoutEdge, Point, Route, lay_out
from modelkiln.drawing.outline import Item
from modelkiln.drawing.panels import Box, Panel
from modelkiln.text import plural

# These follow the font sizes in graph.css.
CELL_WIDTH = 7.25
LINE_HEIGHT = 15
_LABEL_CELL_WIDTH = 6.35

_BOX_PADDING = Point(10, 5)
_TOGGLE_WIDTH = 22
_LABEL_GAP = 6
_PANEL_PADDING = 16
_TITLE_HEIGHT = 24
_ARROW_LENGTH = 6
_SWATCH_SIZE = 14


class Frame(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class RenderedPanel(NamedTuple):
    markup: str
    """Its groups of the class "node" come in the order of `frames`."""
    size: Point
    frames: dict[Item, Frame]


def asset(name: str) -> str:
    return resources.files("modelkiln.drawing").joinpath(name).read_text(encoding="utf-8")


def text(content: str, style: str, x: float, y: float) -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y:.0f}">{html.escape(content, quote=False)}</text>'


def rectangle(frame: Frame, style: str, radius: float) -> str:
    x, y, width, height = (round(each) for each in frame)
    return f'<rect class="{style}" x="{x}" y="{y}" width="{width}" height="{height}" rx="{radius:.0f}"/>'


def render_panel(panel: Panel, unfolded: frozenset[Item] = frozenset()) -> RenderedPanel:
    sizes = tuple(map(_size, panel.boxes))
    links = tuple(LayoutEdge(wire.source, wire.target, _label_width(wire.label)) for wire in panel.wires)
    layout = lay_out(sizes, links)
    wires = [wire for wire in panel.wires if (wire.source, wire.target) in layout.routes]
    left_out = len(panel.wires) - len(wires)
    title = f"{panel.title} ({plural(left_out, 'long wire')} left out)".lstrip() if left_out else panel.title
    inner_width = max(layout.size.x, cell_len(title) * CELL_WIDTH)
    origin = Point(_PANEL_PADDING + (inner_width - layout.size.x) / 2, _PANEL_PADDING + _TITLE_HEIGHT * bool(title))
    size = Point(round(inner_width) + 2 * _PANEL_PADDING, round(origin.y + layout.size.y) + _PANEL_PADDING)

    parts = [rectangle(Frame(0, 0, *size), "panel", 10)]
    if title:
        parts.append(text(title, "title", _PANEL_PADDING, _PANEL_PADDING + 8))
    parts += [_wire(layout.routes[wire.source, wire.target], wire.label, origin) for wire in wires]
    frames = {}
    for index, (box, (width, height)) in enumerate(zip(panel.boxes, sizes, strict=True)):
        centre = layout.centres[index]
        frame = Frame(round(origin.x + centre.x - width / 2), round(origin.y + centre.y - height / 2), width, height)
        parts.append(_box(box, frame, box.item in unfolded))
        if box.item:
            frames[box.item] = frame
    return RenderedPanel("\n".join(parts), size, frames)


def render_legend() -> tuple[str, Point]:
    """The heat scale on one line, and its size."""
    parts, left = [text(heat.CAPTION, "type", 0, 12)], (len(heat.CAPTION) + 2) * CELL_WIDTH
    for style, label in heat.STEPS:
        swatch = rectangle(Frame(left, 1, _SWATCH_SIZE, _SWATCH_SIZE), "face", 3)
        parts.append(f'<g class="{style}">{swatch}</g>{text(label, "type", left + _SWATCH_SIZE + _LABEL_GAP, 12)}')
        left += _SWATCH_SIZE + _LABEL_GAP + (len(label) + 2) * CELL_WIDTH
    return "".join(parts), Point(round(left), _SWATCH_SIZE + 2)


def _size(box: Box) -> Point:
    cells = [cell_len(line) for _, line in box.lines]
    cells[0] += len(box.figure) + 2 * bool(box.figure)
    toggle = _TOGGLE_WIDTH if box.item and box.item.children else 0
    width = math.ceil(max(cells) * CELL_WIDTH) + 2 * _BOX_PADDING.x + toggle
    return Point(width, len(cells) * LINE_HEIGHT + 2 * _BOX_PADDING.y)


def _label_width(label: str) -> int:
    return math.ceil(cell_len(label) * _LABEL_CELL_WIDTH) + _LABEL_GAP if label else 0


def _box(box: Box, frame: Frame, is_unfolded: bool) -> str:
    item, right, top = box.item, frame.width - _BOX_PADDING.x, _BOX_PADDING.y + 11
    outline = Frame(0, 0, frame.width, frame.height)
    parts = [rectangle(outline._replace(x=4, y=4), "face", 6)] if item and item.copies > 1 else []
    parts.append(rectangle(outline, "face", 6 if item else frame.height / 2))
    parts += [text(line, style, _BOX_PADDING.x, top + row * LINE_HEIGHT) for row, (style, line) in enumerate(box.lines)]
    if item and item.children:
        parts.append(_toggle(Point(right - 6, frame.height / 2)))
        right -= _TOGGLE_WIDTH
    if box.figure:
        parts.append(text(box.figure, "figure", right, top))
    style = " ".join(["node"] * bool(item) + [box.style] + ["unfolded"] * is_unfolded)
    return f'<g class="{style}" transform="translate({frame.x} {frame.y})">{"".join(parts)}</g>'


def _toggle(centre: Point) -> str:
    return (
        f'<g class="toggle" transform="translate({centre.x:.0f} {centre.y:.0f})">'
        '<circle r="8"/><path d="M-4 0H4"/><path class="upright" d="M0 -4V4"/></g>'
    )


def _wire(route: Route, label: str, origin: Point) -> str:
    start, *rest = (Point(origin.x + point.x, origin.y + point.y) for point in route.points)
    tip = rest[-1]
    behind = next((point for point in reversed(rest) if math.dist(point, tip) > 1), start)
    angle = math.atan2(behind.y - tip.y, behind.x - tip.x)
    barbs = [
        Point(tip.x + _ARROW_LENGTH * math.cos(angle + turn), tip.y + _ARROW_LENGTH * math.sin(angle + turn))
        for turn in (-0.45, 0.45)
    ]
    markup = f'<path class="wire" d="M{_pairs([start])}C{_pairs(rest)}"/>'
    markup += f'<path class="arrow" d="M{_pairs([tip, *barbs])}Z"/>'
    if route.label:
        left = origin.x + route.label.x - _label_width(label) / 2 + _LABEL_GAP
        markup += text(label, "shape", left, origin.y + route.label.y + 3)
    return markup


def _pairs(points: list[Point]) -> str:
    return " ".join(f"{point.x:.1f},{point.y:.1f}" for point in points)
