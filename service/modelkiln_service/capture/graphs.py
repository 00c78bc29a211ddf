"""Makes the Graph of each call that is left once a trace is typed, dissolved and closed."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping

from modelkiln_service.capture.closures import Closures
from modelkiln_service.capture.graph import Graph, GraphNode, Ref, Setting
from modelkiln_service.capture.inlining import Formula, inlined
from modelkiln_service.capture.optional_inputs import guarded
from modelkiln_service.capture.program import Call, Layer, Operand, Tensor, is_within, relative, rewritten
from modelkiln_service.capture.state import SHARE, State


class GraphMaker:
    def __init__(self, closures: Closures, state: State) -> None:
        self.closures, self.state = closures, state
        self.nodes_of: dict[str, list[GraphNode]] = {}
        """The calls of each module that holds tensors, by its path, or by the first if it is shared."""

    def graph(
        self, call: Call, outputs: Mapping[str, Tensor] | None = None
    ) -> tuple[Graph, list[Tensor], list[Tensor]]:
        """A call's graph, and the tensors that are its inputs and its outputs."""
        closure = self.closures.of[call]
        inner = (tensor for item in call.items if isinstance(item, Call) for tensor in self.closures.of[item].inputs)
        items = list(inlined(call, [*(outputs.values() if outputs else closure.outputs), *inner]))
        made = [
            (item, *(self._formula(item) if isinstance(item, Formula) else self._call(item, call))) for item in items
        ]
        read = [tensor for _, _, inputs, _ in made for tensor in inputs]
        results = [tensor for _, _, _, results in made for tensor in results]
        inputs = _ordered(closure.inputs, call.arguments, read)
        named = (
            list(outputs.items())
            if outputs
            else [
                (call.returns.get(each, each.name), each) for each in _ordered(closure.outputs, call.returns, results)
            ]
        )
        graph = Graph(
            call.module.kind,
            call.module.attributes,
            [call.arguments.get(each, each.name) for each in inputs],
            origin=call.origin,
        )
        graph.symbols = {
            name: (inputs.index(tensor), axis, tensor.type.rank)
            for name, (tensor, axis) in sorted(closure.symbols.items())
        }
        graph.optional = frozenset(index for index, tensor in enumerate(inputs) if tensor.may_be_none)
        refs = {tensor: Ref(None, index) for index, tensor in enumerate(inputs)}
        refs |= self._add_held(graph, call, _ordered(closure.held, [], read))
        for _, node, reads, gives in made:
            node.inputs = [refs[tensor] for tensor in reads]
            refs |= {tensor: Ref(node, port) for port, tensor in enumerate(gives)}
            graph.nodes.append(node)
        graph.outputs = [(name, refs[tensor]) for name, tensor in named]
        self.state.add_ties(graph, call.path)
        return graph, inputs, [tensor for _, tensor in named]

    def _add_held(self, graph: Graph, call: Call, read: list[Tensor]) -> dict[Tensor, Ref]:
        saved = self.state.held.saved
        nodes = {
            key: self.state.tensor_node(saved[key], key, relative(key, call.path))
            for key in self.state.loose.get(call.path, [])
        }
        graph.nodes += nodes.values()
        refs = {}
        for tensor in read:
            assert tensor.held
            if not tensor.held.persistent:
                graph.nodes.append(
                    self.state.tensor_node(tensor.held, tensor.key, tensor.key.rpartition(".")[2] or "constant")
                )
            refs[tensor] = Ref(nodes[tensor.key] if tensor.held.persistent else graph.nodes[-1], 0)
        return refs

    def _formula(self, formula: Formula) -> tuple[GraphNode, list[Tensor], list[Tensor]]:
        read: dict[Tensor, int] = {}
        settings: dict[Setting, float] = {}

        def numbered(node: ast.expr) -> ast.expr | None:
            match node:
                case ast.Name(name) if name in formula.operands:
                    return ast.Name(f"_{read.setdefault(formula.operands[name], len(read))}")
                case ast.Constant(int() | float() as number) | ast.UnaryOp(
                    ast.USub(), ast.Constant(int() | float() as number)
                ):
                    setting = Setting("expr", f"_c{len(settings)}")
                    settings[setting] = number if isinstance(node, ast.Constant) else -number
                    return ast.Name(setting.name)
            return None

        operation = formula.operation
        node = GraphNode(
            rewritten(guarded(formula.expr, formula.operands, operation.results[0]), numbered),
            formula.name,
            origin=operation.origin,
        )
        node.settings, node.output_ports = settings, operation.ports
        return node, list(read), operation.results

    def _call(self, call: Call, caller: Call) -> tuple[GraphNode, list[Tensor], list[Tensor]]:
        held = self.state.held.under(call.path)
        name = relative(call.path, caller.path) if is_within(call.path, caller.path) else call.path.rpartition(".")[2]
        if (operation := call.layer) and isinstance(layer := operation.expr, Layer):
            node = GraphNode(layer.kind.type_name(), name, bool(held), [], tuple(operation.operands), operation.ports)
            node.settings = {Setting("params", name): value for name, value in layer.params.items()}
            node.defaults = {Setting("params", name): each.default for name, each in layer.kind.model_fields.items()}
            self.state.add_tensors(node, {name: (f"{call.path}.{name}", record) for name, record in held.items()})
            inputs, outputs = (
                [each for each in operation.operands.values() if isinstance(each, Tensor)],
                operation.results,
            )
        else:
            graph, inputs, outputs = self.graph(call)
            node = GraphNode(graph, name, bool(held))
        node.origin = call.origin
        node.settings[SHARE], node.defaults[SHARE] = self.state.shared.get(call.path), None
        if held:
            self.nodes_of.setdefault(self.state.shared.get(call.path, call.path), []).append(node)
        return node, inputs, outputs


def _ordered(tensors: Mapping[Tensor, None], declared: Iterable[Operand], met: Iterable[Tensor]) -> list[Tensor]:
    """As the user's code lists them, and any others as they come up."""
    return [each for each in dict.fromkeys([*declared, *met, *tensors]) if isinstance(each, Tensor) and each in tensors]
