"""Writes each group of graphs as a block. A setting that differs within the group becomes one of its params."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from modelkiln.syntax import DEFAULT_INPUT
from modelkiln_service.capture.graph import SYMBOL_MARK, Graph, GraphNode, Ref, Setting
from modelkiln_service.capture.grouping import Group, Groups
from modelkiln_service.capture.naming import Names, is_plain
from modelkiln_service.capture.params import BlockParams, escaped
from modelkiln_service.capture.program import literal, renamed
from modelkiln_service.catalog import LAYERS
from modelkiln_service.formulas.functions import OPERATOR_FUNCTIONS
from modelkiln_service.plan.attribute_names import renamed_attributes
from modelkiln_service.spec.model import Block, Input, Node, Output, Value, Wire


@dataclass(slots=True)
class Interface:
    """A written block, as its callers need it."""

    name: str
    inputs: list[str]
    outputs: list[str]
    arguments: dict[Graph, dict[str, Value]]


def write_blocks(root: Graph, groups: Groups, symbols: Iterable[str] = ()) -> Block:
    """The root's block, which defines all the others. Its inputs and outputs keep their names."""
    names = Names(LAYERS)
    interfaces: dict[Group, Interface] = {}
    blocks = []
    *inner, outermost = groups.all()
    for group in inner:
        kind = group.graphs[0].kind
        writer = _BlockWriter(group, groups, interfaces, names.new(f"{kind}Block" if kind in LAYERS else kind, "Block"))
        blocks.append(writer.block())
        interfaces[group] = writer.interface
    model = _BlockWriter(outermost, groups, interfaces, root.kind, [*symbols, *root.inputs], is_root=True).block()
    return model.model_copy(update={"blocks": tuple(blocks)})


class _BlockWriter:
    def __init__(
        self,
        group: Group,
        groups: Groups,
        interfaces: dict[Group, Interface],
        name: str,
        taken: Iterable[str] = (),
        *,
        is_root: bool = False,
    ) -> None:
        self.group, self.graph, self.groups, self.interfaces = group, group.graphs[0], groups, interfaces
        self.names = Names([*self.graph.symbols, *taken])
        self.ids = self._keyed_ids()
        # A block's one input need not be declared, if it has the default name.
        wanted = [DEFAULT_INPUT] if len(self.graph.inputs) == 1 and not self.graph.symbols else self.graph.inputs
        inputs = self.graph.inputs if is_root else [self.names.new(each, DEFAULT_INPUT) for each in wanted]
        results = {ref.node: "output" if _is_numbered(name) else name for name, ref in reversed(self.graph.outputs)}
        for node in self.graph.nodes:
            self.ids[node] = self.ids.get(node) or self.names.new(
                node.name or results.get(node, ""), _fallback_id(node)
            )
        self.heads = {copy: (node, index) for node in self.graph.nodes for index, copy in enumerate(node.copies)}
        outputs, carried = Names(inputs), group.carried or {}
        self.params = BlockParams(group.graphs, self.names)
        self.interface = Interface(name, inputs, [], self.params.arguments)
        for port, (output, ref) in enumerate(self.graph.outputs):
            output = self.ids[ref.node] if ref.node in self.ids and _is_numbered(output) and not is_root else output
            self.interface.outputs.append(
                output if is_root else inputs[carried[port]] if port in carried else outputs.new(output, "output")
            )
        self.is_root = is_root
        self.local_names: dict[str, str] = {}

    def _keyed_ids(self) -> dict[GraphNode, str]:
        """Those that can be their modules' own paths."""
        ids: dict[GraphNode, str] = {}
        outside, seen = set(self.names.taken), set()
        for node in self.graph.nodes:
            wanted, first = node.name.replace(".", "/"), node.name.partition(".")[0]
            if node.has_tensors:
                is_exact = renamed_attributes([wanted]).get(wanted, node.name) == node.name and "/" not in node.name
                if (
                    is_exact
                    and wanted not in seen
                    and first not in outside
                    and (is_plain(wanted) or not wanted.isidentifier())
                ):
                    ids[node] = wanted
                seen.add(wanted)
                self.names.taken.add(first)
        return ids

    def block(self) -> Block:
        graph, interface = self.graph, self.interface
        nodes, previous = [], self._ref(Ref(None, 0)) if graph.inputs else ""
        for index, node in enumerate(graph.nodes):
            nodes.append(self._node(node, [each.nodes[index] for each in self.group.graphs], previous))
            previous = previous if node.is_tensor else self.ids[node]
        shapes: dict[int, list[str]] = {}
        for symbol, (index, axis, rank) in graph.symbols.items():
            shapes.setdefault(index, ["_"] * rank)[axis] = symbol
        inputs = [
            Input(name=name, shape=tuple(shapes[index]) if index in shapes else None, optional=index in graph.optional)
            for index, name in enumerate(interface.inputs)
        ]
        outputs = [
            Output(name=name, value=self._ref(ref))
            for name, (_, ref) in zip(interface.outputs, graph.outputs, strict=True)
        ]
        is_default = len(outputs) == 1 and outputs[0].value == previous == nodes[-1].id if nodes else False
        return Block(
            name=interface.name,
            params=tuple(self.params.declared.values()),
            inputs=() if interface.inputs == [DEFAULT_INPUT] and not shapes and not graph.optional else tuple(inputs),
            nodes=tuple(nodes),
            outputs=() if is_default and (not self.is_root or interface.outputs == ["output"]) else tuple(outputs),
            origin=graph.origin,
        )

    def _node(self, node: GraphNode, alike: list[GraphNode], previous: str) -> Node:
        """`alike` is this node in each graph of the group."""
        name = self.ids[node]
        settings = [[self._settings(copy) for copy in each.copies or [each]] for each in alike]
        sections: dict[str, dict[str, Any]] = {
            section: {} for section in ("params", "init", "expr", "share", "trainable")
        }
        for setting in settings[0][0]:
            rows = [[each[setting] for each in row] for row in settings]
            if not (setting in node.defaults and all(value == node.defaults[setting] for row in rows for value in row)):
                sections[setting.section][setting.name] = self.params.value(rows, _suggestion(setting, name))
        written = Node(
            name,
            params=sections["params"],
            init=sections["init"] or None,
            share=sections["share"].get(""),
            trainable=sections["trainable"].get(""),
            tie={path: escaped(target) for path, target in node.tie.items()} or None,
            repeat=self.params.value([[len(each.copies)] for each in alike], "depth") if node.copies else None,
            chain=node.is_chained,
            origin=node.origin,
        )
        if node.has_tensors and name != node.name.replace(".", "/"):
            written = written._replace(attribute=node.name.replace(".", "/"))
        refs = list(map(self._ref, node.inputs))
        if isinstance(node.operation, ast.expr):
            return self._formula(written, node.operation, refs, sections["expr"])
        called = self._called(node)
        ports = called.inputs if called else node.input_ports
        is_in_order = called is not None or ports == ("input",)
        wires = tuple(Wire(ref, None if is_in_order else port) for ref, port in zip(refs, ports, strict=True))
        is_default = not refs or (refs == [previous] and is_in_order)
        return written._replace(
            type=called.name if called else str(node.operation), inputs=None if is_default else wires
        )

    def _formula(self, written: Node, expr: ast.expr, refs: list[str], constants: dict[str, Value]) -> Node:
        local: dict[str, str] = {}
        parts: dict[str, ast.expr] = {}
        for index, ref in enumerate(refs):
            is_readable = is_plain(ref.partition(".")[0])
            parts[f"_{index}"] = ast.Name(ref if is_readable else local.setdefault(ref, self._local_name(ref)))
        for name, value in constants.items():
            parts[name] = ast.Name(value[1:]) if isinstance(value, str) else literal(value)
        text = ast.unparse(renamed(expr, lambda name: parts.get(name) or ast.Name(name.removeprefix(SYMBOL_MARK))))
        return written._replace(expr=text, inputs=tuple(Wire(ref, name) for ref, name in local.items()) or None)

    def _local_name(self, ref: str) -> str:
        if ref not in self.local_names:
            self.local_names[ref] = self.names.new(ref.replace("/", "_"), "layer")
        return self.local_names[ref]

    def _called(self, node: GraphNode) -> Interface | None:
        return self.interfaces[self.groups.of[node.operation]] if isinstance(node.operation, Graph) else None

    def _settings(self, node: GraphNode) -> dict[Setting, Value]:
        if not isinstance(node.operation, Graph):
            return node.settings
        arguments = self.interfaces[self.groups.of[node.operation]].arguments[node.operation]
        return node.settings | {Setting("params", name): value for name, value in arguments.items()}

    def _ref(self, ref: Ref) -> str:
        if ref.node is None:
            return self.interface.inputs[ref.port]
        node, index = self.heads.get(ref.node, (ref.node, None))
        name = self.ids[node] if index is None or index == len(node.copies) - 1 else f"{self.ids[node]}.{index}"
        ports = called.outputs if (called := self._called(node)) else node.output_ports
        has_default = ref.port == 0 and not (isinstance(node.operation, ast.expr) and ports)
        return name if has_default else f"{name}.{ports[ref.port]}"


def _suggestion(setting: Setting, node_id: str) -> str:
    if setting.section == "params":
        return f"{node_id.replace('/', '_')}_shape" if setting.name == "shape" else setting.name
    return f"{node_id.replace('/', '_')}_{'value' if setting.section == 'expr' else setting.section}"


def _is_numbered(output: str) -> bool:
    """Whether it was returned by position, and so has no name of the user's."""
    return output.startswith("output_")


def _fallback_id(node: GraphNode) -> str:
    match node.operation:
        case ast.Call(ast.Name(function)):
            return function
        case ast.BinOp(op=op):
            return OPERATOR_FUNCTIONS.get(type(op), "value")
        case ast.expr():
            return "value"
    return "layer"
