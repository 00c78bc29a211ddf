"""Graph layout: places boxes and routes wires with Graphviz's `dot`, which pygraphviz's wheels include.

Graphviz is told sizes and numbers only. So it needs no fonts, never meets a user's text, and equal shapes of graph
are laid out once.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from modelkiln.errors import LoadError

_POINTS_PER_INCH = 72
LABEL_HEIGHT = 12

_SETTINGS = """
graph [nodesep=0.25, ranksep=0.2];
node [shape=box, fixedsize=true, label=""];
edge [dir=none];
"""

# dot's time grows steeply with the ranks that all wires together pass by: 48 boxes, each wired to each, take minutes.
# So a tangled panel gets a rougher layout, and past that it loses its longest wires.
_ROUGH_SETTINGS = "graph [nslimit=1, mclimit=0.1, splines=line];"
_MAX_SMOOTH_RANKS = 120
_MAX_RANKS = 1000


class Point(NamedTuple):
    x: float
    y: float


class LayoutEdge(NamedTuple):
    source: int
    target: int
    label_width: int


class Route(NamedTuple):
    points: list[Point]
    """A start, and three more for each cubic curve."""
    label: Point | None
    """The label's centre."""


class GraphLayout(NamedTuple):
    size: Point
    centres: dict[int, Point]
    routes: dict[tuple[int, int], Route]
    """By source and target. A link that is left out has none."""


@lru_cache(maxsize=256)
def lay_out(sizes: tuple[Point, ...], links: tuple[LayoutEdge, ...]) -> GraphLayout:
    """In pixels from the top left. Links come in their targets' running order, and no two join the same boxes."""
    passed = _edges_to_draw(links)
    settings = _SETTINGS + _ROUGH_SETTINGS * (sum(passed.values()) > _MAX_SMOOTH_RANKS)
    nodes = (
        f"{index} [width={size.x / _POINTS_PER_INCH:.4f}, height={size.y / _POINTS_PER_INCH:.4f}];"
        for index, size in enumerate(sizes)
    )
    # Short wires weigh more, so that the main path runs straight and skips go around it.
    edges = (
        f"{link.source} -> {link.target} [weight={1 if ranks else 8} {_room_for_label(link.label_width)}];"
        for link, ranks in passed.items()
    )
    return _read_plain(_run_dot("\n".join(["digraph {", settings, *nodes, *edges, "}"])))


def _edges_to_draw(links: tuple[LayoutEdge, ...]) -> dict[LayoutEdge, int]:
    """The links to draw, among them the first from each box, and how many ranks each passes by."""
    ranks: dict[int, int] = defaultdict(int)
    first_links: dict[int, LayoutEdge] = {}
    for link in links:
        ranks[link.target] = max(ranks[link.target], ranks[link.source] + 1)
        first_links.setdefault(link.source, link)
    passed = {link: abs(ranks[link.target] - ranks[link.source] - 1) for link in links}
    total = sum(passed.values())
    for link in sorted(links, key=passed.__getitem__, reverse=True):
        if total > _MAX_RANKS and link != first_links[link.source]:
            total -= passed.pop(link)
    return passed


def _room_for_label(width: int) -> str:
    if not width:
        return ""
    table = f'<table fixedsize="true" width="{width}" height="{LABEL_HEIGHT}" border="0"><tr><td></td></tr></table>'
    return f"label=<{table}>"


def _run_dot(source: str) -> str:
    try:
        import pygraphviz  # type: ignore[import-untyped]
    except ImportError:
        raise LoadError("drawing a graph needs pygraphviz: install modelkiln with the extra [draw]") from None
    return str(pygraphviz.AGraph(string=source).draw(format="plain", prog="dot").decode())


def _read_plain(text: str) -> GraphLayout:
    """Reads https://graphviz.org/docs/outputs/plain/, whose unit is the inch and whose origin is at the bottom."""
    head, *rows = (line.split() for line in text.splitlines())
    size = Point(float(head[2]) * _POINTS_PER_INCH, float(head[3]) * _POINTS_PER_INCH)

    def point(x: str, y: str) -> Point:
        return Point(float(x) * _POINTS_PER_INCH, size.y - float(y) * _POINTS_PER_INCH)

    layout = GraphLayout(size, {}, {})
    for row in rows:
        match row:
            case ["node", index, x, y, *_]:
                layout.centres[int(index)] = point(x, y)
            case ["edge", source, target, count, *rest, _style, _colour]:
                numbers, label = rest[: 2 * int(count)], rest[2 * int(count) :]
                points = list(map(point, numbers[::2], numbers[1::2]))
                layout.routes[int(source), int(target)] = Route(points, point(*label[-2:]) if label else None)
    return layout
