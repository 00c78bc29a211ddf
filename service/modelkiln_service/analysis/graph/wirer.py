"""Builds a block's Wiring: gives nodes their ids, resolves their refs, and sorts them."""

from __future__ import annotations

import ast
import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress

from modelkiln_service.analysis.checks import yaml_words
from modelkiln_service.analysis.checks.contracts import size_names
from modelkiln_service.analysis.checks.function_hints import qualified_call_hint
from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.analysis.graph.attribute_names import attribute_names
from modelkiln_service.analysis.graph.wiring import DEFAULT_OUTPUT, EVERY_COPY, Link, WiredNode, Wiring, inputs_of
from modelkiln_service.code import asciify
from modelkiln_service.diagnostics import Code, Origin, Problem, suggest
from modelkiln_service.formulas import names_within, parse_formula
from modelkiln_service.plan.model import join
from modelkiln_service.spec.model import Block, Output, Wire
from modelkiln_service.spec.respelling import respelled

_JOINED_NAMES = re.compile(r"\b\w++(?:[-/]\w++)+")


def local_name_hint(name: str) -> str:
    """For a formula that needs a node or input whose name is no identifier."""
    local = asciify(name)
    local = local if local.isidentifier() else f"node_{local}"
    return f"a formula cannot spell {name}: add `inputs: {{{local}: {json.dumps(name)}}}`, and write {local}"


def wire(context: AnalysisContext, block: Block, path: str, takes_no_input: Callable[[str], bool]) -> Wiring:
    if id(block) in context.wirings:
        return context.wirings[id(block)]
    yaml_words.check_declarations(context, block)
    wiring = _Wirer(context, block, path).wire(takes_no_input)
    # A trial's findings are thrown away, so the real run must come upon them again.
    if not context.is_trial:
        context.wirings[id(block)] = wiring
    return wiring


class _Wirer:
    def __init__(self, context: AnalysisContext, block: Block, path: str) -> None:
        self.context, self.block, self.path = context, block, path
        self.wiring = Wiring(inputs_of(block))
        self.nodes: dict[str, WiredNode] = {}
        self.origins: dict[str, Origin] = {}
        """Of every node and input, by name."""
        self.binders: defaultdict[str, list[str]] = defaultdict(list)
        """For a node, those whose `expect` binds a size that it uses."""

    def wire(self, takes_no_input: Callable[[str], bool]) -> Wiring:
        self._name_nodes()
        previous = self.wiring.inputs[0].name
        sources = {name for name in {node.type for node in self.block.nodes} if name and takes_no_input(name)}
        stored = {name for name, wired in self.nodes.items() if wired.node.type in sources} if sources else set()
        for wired in self.nodes.values():
            node = wired.node
            is_source = wired.id in stored
            wires = node.inputs
            if wires is None:
                wires = (Wire(previous),) if node.expr is None and not is_source else ()
            for ref, port in wires:
                link = Link(ref, "", port) if ref in self.origins else self._link(ref, port, wired)
                wired.links.append(link)
                wired.needs.append(link.name)
            if node.expr is not None:
                self._wire_formula(wired, node.expr, previous, stored)
            elif node.type is None:  # The reader has reported why it has neither.
                wired.broken = self.wiring.broken = True
            elif node.repeat is None and node.when is True:
                wired.is_plain = not (node.expect or node.init or node.outputs or node.share)
            if not is_source:
                previous = wired.id
        self._wire_outputs()
        self.wiring.written = list(self.nodes.values())
        self.wiring.nodes = self._in_running_order()
        if not self.wiring.broken:
            self._warn_of_dead_nodes()
        return self.wiring

    def _fail(self, origin: Origin, code: Code, message: str, wired: WiredNode | None = None, hint: str = "") -> None:
        self.wiring.broken = True
        if wired:
            wired.broken = True
        path = join(self.path, wired.id) if wired else self.path
        self.context.report(origin, code, message, about=f"node {path}" if wired else "", node=path, hint=hint)

    def _claim(self, name: str, origin: Origin) -> bool:
        if name not in self.origins:
            self.origins[name] = origin
            return True
        line = self.origins[name].line
        kind = "an input" if any(name == each.name for each in self.wiring.inputs) else "a node"
        message = f"the name {name} is already that of {kind}{f', on line {line}' if line else ''}"
        self._fail(origin.at("id"), Code.DUPLICATE_ID, message, hint="rename one of them")
        if name in self.nodes:  # A ref to the name may mean either.
            self.nodes[name].broken = True
        return False

    def _name_nodes(self) -> None:
        for each in self.wiring.inputs:
            self._claim(each.name, each.origin)
        written = {node.id for node in self.block.nodes}
        counts: defaultdict[str | None, int] = defaultdict(int)
        for node in self.block.nodes:
            name = node.id
            if name is None:
                name = f"{asciify(node.type or '') or 'expr'}_{counts[node.type]}"
                while name in written or name in self.origins:
                    name += "_"
            counts[node.type] += 1
            if self._claim(name, node.origin):
                self.nodes[name] = WiredNode(name, node, [], [])
        for wired, attribute in zip(self.nodes.values(), attribute_names(list(self.nodes)), strict=True):
            wired.attribute = attribute

    def _split(self, ref: str, port: str | None = None) -> Link | None:
        if ref in self.origins:
            return Link(ref, "", port)
        name, every, rest = ref.rpartition(EVERY_COPY)
        if every and name in self.nodes and rest[:1] in ("", "."):
            self.nodes[name].wanted |= {rest[1:]} - {""}
            return Link(name, every + rest, port)
        for parts in (ref.rsplit(".", 1), ref.rsplit(".", 2)):
            if parts[0] in self.nodes:
                self.nodes[parts[0]].wanted |= {parts[-1]}
                return Link(parts[0], ".".join(parts[1:]), port)
        return None

    def _link(self, ref: str, port: str | None, wired: WiredNode) -> Link:
        if link := self._split(ref, port):
            return link
        message = f"reads {ref}, which is no node or input here"
        self._fail(wired.node.origin.at("inputs"), Code.UNKNOWN_REF, message, wired, self._suggest(ref))
        return Link(ref, "", port)

    def _suggest(self, ref: str) -> str:
        if (picked := re.fullmatch(r"(.+)\[([0-9]+)\]", ref)) and picked[1] in self.nodes:
            return f"write {picked[1]}.{picked[2]}"
        if spelling := respelled(ref):
            return "leave it out" if spelling == "null" else f"write {spelling}"
        if re.search(r"[(\[]| [-+*/@] ", ref.replace(EVERY_COPY, "")):
            return "a ref only names a value: compute this in a node of its own, with `expr`"
        return suggest(ref, self.origins) if self.context.can_search(len(self.origins)) else ""

    def _wire_formula(self, wired: WiredNode, text: str, previous: str, stored: Container[str]) -> None:
        try:
            wired.formula = parse_formula(text, self.context.limits)
        except Problem as problem:
            called = problem.actual.removesuffix("()")
            problem.hint = (qualified_call_hint(called) if called else self._hint_for_odd_name(text)) or problem.hint
            self.context.report_node(problem, wired.node, join(self.path, wired.id), "formula", {}, {})
            wired.broken = self.wiring.broken = True
            return
        local = {link.port or "x" for link in wired.links}
        read = [name for name in wired.formula.names if name in self.origins and name not in local]
        wired.needs += read
        self._warn_of_split_ids(wired, text, read)
        for name in read:
            if name in self.nodes:
                self.nodes[name].wanted |= {port.rpartition(".")[2] for port in wired.formula.ports.get(name, ())}
        # What flows through `gamma * x` is x, as a Parameter is never a default input.
        ports = wired.formula.first_ports
        flowing = (name for name in ports if name in read and name not in stored)
        wired.first_operand = next(flowing, read[0] if read else "")
        wired.first_port = ports.get(wired.first_operand, "")
        if not wired.needs and wired.node.when is not True:
            wired.first_operand = previous
            wired.needs = [previous]

    def _hint_for_odd_name(self, text: str) -> str:
        """For a formula that cannot be read, if the cause is a name such as `1st` or `my node`."""
        names = self.origins if self.context.can_search(len(self.origins)) else ()
        odd = max((name for name in names if not name.isidentifier() and name in text), key=len, default="")
        with suppress(Problem):
            if odd and parse_formula(text.replace(odd, "x"), self.context.limits):
                return local_name_hint(odd)
        return ""

    def _warn_of_split_ids(self, wired: WiredNode, text: str, read: Container[str]) -> None:
        """`a/b` is a division, even where a node has that id."""
        for written in _JOINED_NAMES.findall(text):
            if written in self.origins and all(part in read for part in re.split("[-/]", written)):
                path, origin = join(self.path, wired.id), wired.node.origin.at("expr")
                message = f"has {written}, which is read as arithmetic, and not as the node of that id"
                hint = f"{local_name_hint(written)}; for arithmetic, put spaces around the sign"
                self.context.report(origin, Code.SUSPICIOUS_VALUE, message, about=f"node {path}", node=path, hint=hint)

    def _wire_outputs(self) -> None:
        outputs = self.block.outputs
        if not outputs:
            last = next(reversed(self.nodes), self.wiring.inputs[0].name)
            outputs = (Output(name=DEFAULT_OUTPUT, value=last, origin=self.origins[last]),)
        for output in outputs:
            if link := self._split(output.value):
                self.wiring.outputs.append((output, link))
            else:
                message = f"the output {output.name} is {output.value}, which is no node or input here"
                self._fail(output.origin, Code.UNKNOWN_REF, message, hint=self._suggest(output.value))

    def _in_running_order(self) -> list[WiredNode]:
        """The written order, as far as the edges allow."""
        position = {name: index for index, name in enumerate(self.nodes)}
        sizes = list(self._size_edges())
        for binder, user in sizes:
            self.binders[user].append(binder)
        in_order = (position.get(need, -1) < at for at, wired in enumerate(self.nodes.values()) for need in wired.needs)
        if all(in_order) and all(position[binder] < position[user] for binder, user in sizes):
            return list(self.nodes.values())

        import networkx

        graph: networkx.DiGraph[str] = networkx.DiGraph()
        graph.add_nodes_from(self.nodes)
        graph.add_edges_from((n, name) for name, wired in self.nodes.items() for n in wired.needs if n in self.nodes)
        for knot in list(networkx.strongly_connected_components(graph)):
            first = min(knot, key=position.__getitem__)
            if len(knot) > 1 or graph.has_edge(first, first):
                self._report_cycle([source for source, _ in networkx.find_cycle(graph.subgraph(knot), first)], position)
                graph.remove_edges_from(list(graph.in_edges(knot)))
                for name in knot:
                    self.nodes[name].broken = True
        if sizes := [edge for edge in sizes if not graph.has_edge(*edge)]:
            # A node cannot wait for a size that is bound by what it feeds. It may mean a param of the model.
            graph.add_edges_from(sizes)
            knots = {name: n for n, knot in enumerate(networkx.strongly_connected_components(graph)) for name in knot}
            graph.remove_edges_from([(binder, user) for binder, user in sizes if knots[binder] == knots[user]])
        return [self.nodes[name] for name in networkx.lexicographical_topological_sort(graph, position.__getitem__)]

    def _size_edges(self) -> Iterator[tuple[str, str]]:
        """From the first node whose `expect` binds a size name, to each node that uses the name."""
        expecting = [(name, wired.node.expect) for name, wired in self.nodes.items() if wired.node.expect]
        binders = {size: name for name, contract in reversed(expecting) for size in size_names(contract)}
        known = {size for each in self.wiring.inputs for size in size_names(each)}
        for size in known.union(param.name for param in self.block.params):
            binders.pop(size, None)
        for name, wired in self.nodes.items() if binders else ():
            node = wired.node
            values = [node.type, node.params, node.repeat, node.when, node.init, node.expect and node.expect.shape]
            used = list(names_within(values, self.context.limits))
            used += [each for each in wired.formula.names if each not in self.origins] if wired.formula else []
            yield from ((binders[size], name) for size in used if binders.get(size, name) != name)

    def _report_cycle(self, cycle: list[str], position: Mapping[str, int]) -> None:
        start = cycle.index(min(cycle, key=position.__getitem__))
        cycle = cycle[start:] + cycle[: start + 1]
        shown = cycle if len(cycle) <= 24 else [*cycle[:12], "...", *cycle[-12:]]
        wired = self.nodes[cycle[0]]
        hint = "remove one of these edges; a node with no inputs reads the node written before it"
        if len(cycle) == 2 and wired.formula:
            hint = "in a formula, a node's id hides a param or size of the same name: give this node another id"
        self._fail(wired.node.origin, Code.CYCLE, f"is on a cycle: {' -> '.join(shown)}", wired, hint)

    def _paths_in(self, target: str) -> list[str]:
        """What a tie's target may come out as, so far as its text tells."""
        if not target.startswith("$("):
            return [target]
        try:
            nodes = ast.walk(parse_formula(target[1:], self.context.limits).tree)
        except Problem:
            return []
        return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]

    def _warn_of_dead_nodes(self) -> None:
        live = {link.name for _, link in self.wiring.outputs}
        read_by_dead: set[str] = set()
        targets = (target for node in self.block.nodes if node.tie for target in node.tie.values())
        paths = [path.split(".") for target in targets for path in self._paths_in(target)]
        tied_to = {".".join(parts[:end]) for parts in paths for end in range(1, min(len(parts), 32) + 1)}
        for wired in reversed(self.wiring.nodes):
            if wired.id in live:
                live.update(wired.needs + self.binders[wired.id] if self.binders else wired.needs)
                continue
            read_by_dead.update(wired.needs)
            if wired.id not in read_by_dead and wired.id not in tied_to:
                path = join(self.path, wired.id)
                hint = "wire it into another node or an output, or remove it; it is built, and never run"
                message = "reaches no output"
                self.context.report(
                    wired.node.origin, Code.UNUSED_NODE, message, about=f"node {path}", node=path, hint=hint
                )
