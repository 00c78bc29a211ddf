"""The node tree: a report's flat list, nested, with equal copies folded and each diagnostic at its node."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from modelkiln.errors import InvalidRequestError
from modelkiln.estimate import Estimate
from modelkiln.report_data import Diagnostic, Edge, NodeInfo, ReportData, Size, TensorInfo

Drawable = ReportData | Estimate


@dataclass(eq=False)
class Item:
    """A node, or several that are shown as one. Its figures are their sums, and its children are those of one copy."""

    name: str
    node: NodeInfo
    paths: list[str]
    """The paths of the nodes that it shows."""
    scope: str
    """The parent of its children."""
    children: list[Item] = field(default_factory=list)
    copies: int = 1
    diagnostics: list[Diagnostic] = field(default_factory=list)
    memory: tuple[int, ...] = ()
    """Its bytes in training, in the order of `estimate.PARTS`. Empty without an estimate."""

    @cached_property
    def holds_error(self) -> bool:
        return self.state == "error" or any(child.holds_error for child in self.children)

    @property
    def state(self) -> str:
        """One of "error", "warning", "unchecked" (it follows a node that failed) and "fine"."""
        severities = {diagnostic.severity for diagnostic in self.diagnostics}
        if worst := next((each for each in ("error", "warning") if each in severities), None):
            return worst
        return "fine" if self.node.outputs or self.children else "unchecked"

    def walk(self) -> Iterator[Item]:
        yield self
        for child in self.children:
            yield from child.walk()


class Outline:
    def __init__(self, subject: Drawable) -> None:
        self.report = report = subject.report if isinstance(subject, Estimate) else subject
        self.estimate = subject if isinstance(subject, Estimate) else None
        if self.estimate and not self.estimate.has_nodes:
            raise InvalidRequestError("only an estimate that was made with nodes=True can be drawn")
        self._memory = {block.path: block.parts for block in self.estimate.blocks} if self.estimate else {}
        self._nodes = {node.path: node for node in report.nodes}
        self._within: dict[str, list[NodeInfo]] = defaultdict(list)
        for node in report.nodes:
            self._within[node.parent].append(node)
        self._shown: dict[str, Item] = {}
        self.items = self._items("")
        self.unplaced = [diagnostic for diagnostic in report.diagnostics if not self._place(diagnostic)]

    def tensor(self, scope: str, edge: Edge) -> TensorInfo | None:
        """What flows along an edge among the children of `scope`, if that could be worked out."""
        if edge.source or not scope:
            source = self._nodes.get(edge.source)
            tensors = source.outputs if source else self.report.inputs
            return next((tensor for tensor in tensors if tensor.name == edge.source_port), None)
        parent = self._nodes[scope]
        outer = next((each for each in parent.inputs if each.port == edge.source_port), None)
        return self.tensor(parent.parent, outer) if outer else None

    def _items(self, scope: str) -> list[Item]:
        runs: list[list[NodeInfo]] = []
        for node in self._within.get(scope, ()):
            if node.same_as_previous and runs and self._has_same_memory(node, runs[-1][0]):
                runs[-1].append(node)
            else:
                runs.append([node])
        return [self._item(run) for run in runs]

    def _has_same_memory(self, one: NodeInfo, other: NodeInfo) -> bool:
        """Equal copies may differ in it: one is recomputed, or is the first to save a tensor that they share."""
        return self._memory.get(one.path) == self._memory.get(other.path)

    def _item(self, run: list[NodeInfo]) -> Item:
        first, last = run[0], run[-1]
        children = self._items(first.path) if first.path else []
        item = Item(_own_name(first), first, [node.path for node in run], first.path, children, len(run))
        item.memory = summed_memory(self._memory.get(path, ()) for path in item.paths)
        if len(run) > 1:
            item.name += f"..{_own_name(last)}"
            inputs = first.inputs + [edge for edge in run[1].inputs if edge.source != first.path]
            item.node = replace(summed(run), inputs=list(dict.fromkeys(inputs)))
        if first.kind == "repeat":
            item.copies = sum(child.copies for child in children)
            if len(children) == 1:
                self._merge(item, children[0])
        self._shown |= dict.fromkeys(item.paths, item)
        return item

    def _merge(self, repeat: Item, run: Item) -> None:
        """Where all copies are equal, the repeat opens straight onto what one of them holds."""
        copy = run.node
        repeat.node = replace(
            repeat.node, kind=copy.kind, params=copy.params, results=copy.results, contracts=copy.contracts
        )
        repeat.scope, repeat.children = run.scope, run.children
        self._shown |= dict.fromkeys(run.paths, repeat)

    def _place(self, diagnostic: Diagnostic) -> bool:
        path = diagnostic.node
        while path and path not in self._shown:
            path = path.rpartition(".")[0]
        if path:
            self._shown[path].diagnostics.append(diagnostic)
        return bool(path)


def _own_name(node: NodeInfo) -> str:
    return node.path.removeprefix(f"{node.parent}.") if node.parent else node.path


def source_name(edge: Edge, scope: str) -> str:
    return edge.source.removeprefix(f"{scope}.") or edge.source_port


def summed(nodes: Sequence[NodeInfo]) -> NodeInfo:
    """The first of these, with the figures of them all and the outputs of the last."""
    return replace(
        nodes[0],
        outputs=nodes[-1].outputs,
        parameter_count=sum(node.parameter_count for node in nodes),
        weight_bytes=sum(node.weight_bytes for node in nodes),
        macs=_sum([node.macs for node in nodes]),
    )


def summed_memory(memories: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(sum, zip(*filter(None, memories), strict=True)))


def _sum(sizes: Sequence[Size]) -> Size:
    number = sum(size for size in sizes if isinstance(size, int))
    expressions = Counter(size for size in sizes if isinstance(size, str))
    terms = [each if times == 1 else f"{times} * ({each})" for each, times in expressions.items()]
    return " + ".join(terms + [str(number)] * bool(number)) if terms else number
