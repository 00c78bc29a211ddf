"""Builds a block's Wiring: gives nodes their default ids and inputs, and resolves their refs."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import cache
from operator import attrgetter

from modelkiln.syntax import ALL_COPIES, DEFAULT_INPUT
from modelkiln_service.analysis.checks import text_values
from modelkiln_service.analysis.checks.formula_hints import local_name_hint, qualified_call_hint, unspellable_in
from modelkiln_service.analysis.checks.weights_only import check_no_forward
from modelkiln_service.analysis.context import AnalysisContext, TypedRef
from modelkiln_service.analysis.graph.ports import bind_ports
from modelkiln_service.analysis.graph.scheduling import schedule
from modelkiln_service.analysis.graph.wiring import DEFAULT_OUTPUT, Link, PlainLayer, WiredNode, Wiring
from modelkiln_service.analysis.resolve.contracts import inputs_of
from modelkiln_service.analysis.resolve.definitions import Namespace, find_quietly
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.code import asciify
from modelkiln_service.diagnostics import Code, Origin, Problem, suggest
from modelkiln_service.formulas import parse_formula
from modelkiln_service.plan.attribute_names import attribute_fault, containers_of, renamed_attributes
from modelkiln_service.plan.model import Ref, join
from modelkiln_service.spec.model import Block, Node, Output, Wire
from modelkiln_service.spec.respelling import respelled

_settings = attrgetter("repeat", "when", "init", "trainable", "expect", "outputs", "share")
_NO_SETTINGS = _settings(Node())
_ANY_WIRE = None, TypedRef(Ref(""), None, "", known=False)
_JOINED_NAMES = re.compile(r"\b\w++(?:[-/]\w++)+")


def wire(context: AnalysisContext, namespace: Namespace, path: str) -> Wiring:
    text_values.check_declarations(context, namespace.block)
    wirer = _Wirer(context, namespace.block, path)
    return wirer.leave_unwired() if context.weights_only else wirer.wire(namespace)


def _classify_types(context: AnalysisContext, namespace: Namespace) -> tuple[set[str], dict[str, type[Builtin]]]:
    """Of the types as written: those that take no input, and the exact names of catalog layers with fixed ports."""
    sources, layers = set(), {}
    for name in filter(None, {node.type for node in namespace.block.nodes}):
        found = find_quietly(context, namespace, name)
        if found and not isinstance(kind := found.target, Namespace):
            if not kind.input_ports:
                sources.add(name)
            elif found.name == name and not found.role and issubclass(kind, Builtin) and kind.ports is Builtin.ports:
                layers[name] = kind
    return sources, layers


def _plain_layer(kind: type[Builtin], wires: int) -> PlainLayer | None:
    """None unless so many positional wires fit the layer's ports."""
    with suppress(Problem):
        return PlainLayer(kind, tuple(bind_ports(kind.input_ports, [_ANY_WIRE] * wires)))
    return None


class _Wirer:
    def __init__(self, context: AnalysisContext, block: Block, path: str) -> None:
        self.context, self.block, self.path = context, block, path
        self.wiring = Wiring(inputs_of(block))
        self.nodes = self.wiring.nodes
        self.origins: dict[str, Origin] = {}
        """Of every node and input, by name."""

    def wire(self, namespace: Namespace) -> Wiring:
        self._name_nodes()
        previous, origins = self.wiring.inputs[0].name, self.origins
        sources, layers = _classify_types(self.context, namespace)
        plain_layer = cache(_plain_layer)
        stored = {name for name, wired in self.nodes.items() if wired.node.type in sources} if sources else set()
        for name, wired in self.nodes.items():
            node = wired.node
            wires = node.inputs
            if wires is None:
                wires = (Wire(previous),) if node.expr is None and name not in stored else ()
            names_a_port = False
            for ref, port in wires:
                link = tuple.__new__(Link, (ref, "", port)) if ref in origins else self._link(ref, port, wired)
                wired.links.append(link)
                wired.needs.append(link.name)
                if port is not None or link.rest:
                    names_a_port = True
            if node.expr is not None:
                self._wire_formula(wired, node.expr, previous, stored)
            elif node.type is None:  # The reader has reported why it has neither.
                wired.broken = self.wiring.broken = True
            elif wires and not names_a_port and node.type in layers and _settings(node) == _NO_SETTINGS:
                wired.plain = plain_layer(layers[node.type], len(wires))
            if name not in stored:
                previous = name
        self._wire_outputs()
        schedule(self.context, self.block, self.wiring, self.path)
        return self.wiring

    def leave_unwired(self) -> Wiring:
        """For a model of weights only, whose nodes are named, and built in written order."""
        reports = self.context.report_count
        check_no_forward(self.context, self.block, self.path)
        self.wiring.inputs, self.wiring.broken = (), self.context.report_count > reports
        self._name_nodes()
        self.wiring.order = list(self.nodes.values())
        for wired in self.wiring.order:
            wired.broken |= wired.node.type is None or bool(wired.node.expect or wired.node.outputs)
        return self.wiring

    def _fail(self, origin: Origin, code: Code, message: str, hint: str) -> None:
        self.wiring.broken = True
        self.context.report(origin, code, message, node=self.path, hint=hint)

    def _report_duplicate(self, name: str, origin: Origin) -> None:
        line = self.origins[name].line
        kind = "an input" if any(name == each.name for each in self.wiring.inputs) else "a node"
        message = f"the name {name} is already that of {kind}{f', on line {line}' if line else ''}"
        self._fail(origin.at("id"), Code.DUPLICATE_ID, message, hint="rename one of them")
        if name in self.nodes:  # A ref to the name may mean either.
            self.nodes[name].broken = True

    def _name_nodes(self) -> None:
        origins, nodes = self.origins, self.nodes
        for each in self.wiring.inputs:
            if each.name in origins:
                self._report_duplicate(each.name, each.origin)
            origins.setdefault(each.name, each.origin)
        written = [node.id for node in self.block.nodes if node.id is not None]
        ids = written if len(written) == len(self.block.nodes) else self._with_default_ids({*written, *origins})
        for name, node in zip(ids, self.block.nodes, strict=True):
            if name in origins:
                self._report_duplicate(name, node.origin)
            else:
                origins[name], nodes[name] = node.origin, WiredNode(name, name, node, [], [])
        exact = self._exact_attributes() if any(map(attrgetter("attribute"), self.block.nodes)) else {}
        others = [name for name in nodes if name not in exact]
        for name, attribute in (renamed_attributes(others, set(exact.values())) | exact).items():
            nodes[name].attribute = attribute

    def _exact_attributes(self) -> dict[str, str]:
        """By id, of the nodes that have an `attribute`, or whose id is another's."""
        written = {wired.node.attribute for wired in self.nodes.values() if wired.node.attribute}
        valid = {attribute.replace("/", ".") for attribute in written if not attribute_fault(attribute)}
        containers = {outer: attribute for attribute in sorted(valid) for outer in containers_of(attribute)}
        exact = {}
        for name, wired in self.nodes.items():
            node = wired.node
            attribute = node.attribute or (name if node.expr is None and "." not in name else "")
            key, fault = attribute.replace("/", "."), attribute_fault(node.attribute) if node.attribute else ""
            if node.attribute and node.expr is not None:
                fault = "names nothing, since a formula has no module"
            elif key in containers:
                fault = f"is also the container of {containers[key].replace('.', '/')}"
            if fault:
                message, origin = f"has the attribute {attribute!r:.80}, which {fault}", node.origin.at("attribute")
                self.context.report_at(origin, join(self.path, name), Code.INVALID_VALUE, message, "")
                wired.broken = self.wiring.broken = True
            elif key in valid:
                exact[name] = key
        return exact

    def _with_default_ids(self, taken: set[str]) -> Iterator[str]:
        """A node without an id is named for its type, and numbered among the nodes of that type."""
        counts: defaultdict[str | None, int] = defaultdict(int)
        for node in self.block.nodes:
            name = node.id
            if name is None:
                name = f"{asciify(node.type or '') or 'expr'}_{counts[node.type]}"
                while name in taken:
                    name += "_"
                taken.add(name)
            counts[node.type] += 1
            yield name

    def _split(self, ref: str, port: str | None = None) -> Link | None:
        if ref in self.origins:
            return Link(ref, "", port)
        name, every, rest = ref.rpartition(ALL_COPIES)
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
        origin = wired.node.origin.at("inputs")
        self.context.report_at(origin, join(self.path, wired.id), Code.UNKNOWN_REF, message, self._suggest(ref))
        wired.broken = self.wiring.broken = True
        return Link(ref, "", port)

    def _suggest(self, ref: str) -> str:
        if (picked := re.fullmatch(r"(.+)\[([0-9]+)\]", ref)) and picked[1] in self.nodes:
            return f"write {picked[1]}.{picked[2]}"
        if spelling := respelled(ref):
            return "leave it out" if spelling == "null" else f"write {spelling}"
        if re.search(r"[(\[]| [-+*/@] ", ref.replace(ALL_COPIES, "")):
            return "a ref only names a value: compute this in a node of its own, with `expr`"
        return suggest(ref, self.origins) if self.context.can_search(len(self.origins)) else ""

    def _wire_formula(self, wired: WiredNode, text: str, previous: str, stored: Container[str]) -> None:
        try:
            wired.formula = parse_formula(text, self.context.limits)
        except Problem as problem:
            called = problem.actual.removesuffix("()")
            problem.hint = (
                qualified_call_hint(called) if called else self._unspellable_name_hint(text)
            ) or problem.hint
            self.context.report_node(problem, wired.node, join(self.path, wired.id), "formula", {}, {})
            wired.broken = self.wiring.broken = True
            return
        local = {link.port or DEFAULT_INPUT for link in wired.links}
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

    def _unspellable_name_hint(self, text: str) -> str:
        """For a formula that cannot be parsed, if the cause is a name such as `1st` or `my node`."""
        names = self.origins if self.context.can_search(len(self.origins)) else ()
        odd = unspellable_in(text, names)
        with suppress(Problem):
            if odd and parse_formula(text.replace(odd[0], "x"), self.context.limits):
                return local_name_hint(odd[0])
        return ""

    def _warn_of_split_ids(self, wired: WiredNode, text: str, read: Container[str]) -> None:
        """`a/b` is a division, even where a node has that id."""
        for written in _JOINED_NAMES.findall(text):
            if written in self.origins and all(part in read for part in re.split("[-/]", written)):
                path, origin = join(self.path, wired.id), wired.node.origin.at("expr")
                message = f"has {written}, which is read as arithmetic, and not as the node of that id"
                hint = f"{local_name_hint(written)}; for arithmetic, put spaces around the sign"
                self.context.report_at(origin, path, Code.SUSPICIOUS_VALUE, message, hint)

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
