"""The generator of a graph's `forward` method.

A value that only passes from one line to the next reuses `x`, which reads as usual and frees its memory early. Others
are named after their nodes. A repeat whose copies are all called alike becomes a loop. Dead nodes are left out.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from modelkiln_service import code
from modelkiln_service.backends.source.members import copies_of, has_module, is_tensor_list
from modelkiln_service.backends.source.names import Namer, member
from modelkiln_service.backends.source.placement import fill_holes, holes_passed_to
from modelkiln_service.catalog.component import Call, Layout
from modelkiln_service.code import Expr
from modelkiln_service.plan.model import Copies, Expression, Graph, Layer, Operand, Ref, Repeat, SizeOf, Step, refs_in
from modelkiln_service.shapes import DType, TensorType

_InputChecks = Callable[[Mapping[str, str], Namer], list[ast.stmt]]


class _Line(NamedTuple):
    """One step, one copy of an unrolled repeat, or a whole loop."""

    step: Step
    node: str
    copy: int | None
    module: Expr
    carried: Mapping[str, str] | None = None
    """In a loop: the output port that feeds each chained input port."""

    def ref(self, port: str) -> Ref:
        return Ref(self.node, port, self.copy)


def write_forward(graph: Graph, dtype: DType, checks: _InputChecks | None = None) -> ast.FunctionDef:
    writer = _ForwardWriter(graph, dtype)
    function = writer.write(checks)
    fill_holes(function, graph, dtype, writer.namer)
    return function


def statement_owners(graph: Graph, dtype: DType) -> list[str]:
    """For each statement of `forward` after its input checks, the path within the graph of the node that it runs."""
    writer = _ForwardWriter(graph, dtype)
    statements = writer.write(None).body
    return writer.owners + [""] * (len(statements) - len(writer.owners))


def _refs(operands: Iterable[Operand]) -> Iterator[Ref]:
    return (ref for operand in operands for ref in refs_in(operand))


def _layout(step: Step) -> Layout:
    assert step.operation
    ports = tuple(step.operation.outputs)
    if isinstance(step.operation, Layer):
        return step.operation.component.layout(ports)
    if isinstance(step.operation, Expression) and step.operation.has_pieces:
        return ports
    return ports[0] if len(ports) == 1 else ports


def _call(step: Step, module: Expr, inputs: Mapping[str, Expr]) -> Expr:
    operation = step.operation
    if isinstance(operation, Layer):
        return operation.component.call(Call(module, inputs, operation.inputs, operation.wanted))
    if isinstance(operation, Expression):
        holes = {f"_{index}": inputs[str(key)] for index, key in enumerate(operation.formula.operands)}
        filled: Expr = code.fill(operation.formula.code, holes)
        return filled
    assert isinstance(operation, Graph)
    module = module if operation.method == "forward" else code.attribute(module, operation.method)
    return code.call(
        module, [*(inputs[name] for name in operation.inputs), *map(code.name, holes_passed_to(operation))]
    )


def annotation(tensor: TensorType) -> Expr:
    return code.expr("Tensor | None" if tensor.optional else "Tensor")


def _assign(target: Expr, value: Expr) -> ast.stmt:
    return ast.Assign([target], value, lineno=0)


class _ForwardWriter:
    def __init__(self, graph: Graph, dtype: DType) -> None:
        self.graph, self.dtype = graph, dtype
        self.namer = Namer()
        self.arguments = {name: self.namer.new(name, "input") for name in graph.inputs}
        self.variables: dict[Operand, str] = {Ref(name): variable for name, variable in self.arguments.items()}
        self.scratch: dict[str, Ref] = {}
        """The variables that get reused, and what each holds."""
        if "x" in graph.inputs and not graph.inputs["x"].optional:
            self.scratch[self.arguments["x"]] = Ref("x")
        self.read: set[Ref] = set(graph.results.values())
        self.listed: dict[Copies, None] = {}
        self.sizes: dict[Ref, dict[SizeOf, None]] = {}
        self.lines = self._live_lines()
        self.last_use = {ref: at for at, line in enumerate(self.lines) for ref in _refs(line.step.inputs.values())}
        self.last_use |= dict.fromkeys(graph.results.values(), len(self.lines))
        self.body: list[ast.stmt] = []
        self.owners: list[str] = []

    def write(self, checks: _InputChecks | None) -> ast.FunctionDef:
        if checks:
            self.body += checks(self.arguments, self.namer)
        self._read_sizes(Ref(name) for name in self.arguments)
        for position, line in enumerate(self.lines):
            (self._write_step if line.carried is None else self._write_loop)(line, position)
            owner = line.node if line.copy is None else f"{line.node}.{line.copy}"
            self.owners += [owner] * (len(self.body) - len(self.owners))
        results = [self._value(ref) for ref in self.graph.results.values()]
        returned = results[0] if len(results) == 1 else code.literal(tuple(results))
        last = self.body[-1] if self.body else None
        if isinstance(last, ast.Assign) and ast.dump(last.targets[0]) == ast.dump(returned) and len(results) == 1:
            returned = last.value
            self.body.pop()
        (function,) = code.statements("def forward(self): pass")
        assert isinstance(function, ast.FunctionDef)
        function.body = [*self.body, ast.Return(returned)]
        for name, tensor in self.graph.inputs.items():
            function.args.args.append(ast.arg(self.arguments[name], annotation(tensor)))
            function.args.defaults = [*function.args.defaults, code.literal(None)] if tensor.optional else []
        outputs = tuple(map(annotation, self.graph.outputs.values()))
        function.returns = outputs[0] if len(outputs) == 1 else code.expr("tuple[outputs]", outputs=outputs)
        return function

    def _live_lines(self) -> list[_Line]:
        """Dead-code elimination. It goes from the results backwards, so that each step knows what is read of it."""
        lines: list[_Line] = []
        copies_read: dict[str, set[int | None]] = {}

        def note(operands: Iterable[Operand]) -> None:
            for operand in operands:
                if isinstance(operand, SizeOf):
                    self.sizes.setdefault(operand.ref, {})[operand] = None
                    operand = operand.ref
                self.read.update(refs_in(operand))
                if isinstance(operand, Copies):
                    self.listed[operand] = None
                    copies_read.setdefault(operand.refs[0].node, set())
                else:
                    copies_read.setdefault(operand.node, set()).add(operand.copy)

        note(self.graph.results.values())
        for step in reversed(self.graph.steps):
            if step.id not in copies_read:
                continue
            module, last = member(step.attribute), len(step.contents) - 1
            if not isinstance(step.operation, Repeat):
                candidates = [_Line(step, step.id, None, module)]
            elif copies_read[step.id] <= {last} and (carried := self._loop_wiring(step)) is not None:
                candidates = [_Line(step, step.id, last, module, carried)]
            else:
                candidates = [_Line(copy, step.id, n, held) for n, (copy, held) in enumerate(copies_of(step))]
            for line in reversed(candidates):
                assert line.step.operation
                if any(line.ref(port) in self.read for port in line.step.operation.outputs):
                    lines.append(line)
                    note(line.step.inputs.values())
        return lines[::-1]

    def _loop_wiring(self, step: Step) -> dict[str, str] | None:
        """The chained ports of a repeat, if one loop body serves all its copies."""
        copies = step.contents
        if (
            len(copies) < 2
            or is_tensor_list(step)
            or not all(has_module(copy.operation, self.dtype) for copy in copies)
        ):
            return None
        second = copies[1].inputs.items()
        carried = {port: ref.port for port, ref in second if isinstance(ref, Ref) and ref.node == step.id}
        if len(set(carried.values())) < len(carried):
            return None
        for before, copy in enumerate(copies[1:]):
            if copy.inputs != {
                **copies[0].inputs,
                **{port: Ref(step.id, out, before) for port, out in carried.items()},
            }:
                return None
        bodies = set()
        for copy in {copy.operation: copy for copy in copies}.values():
            assert isinstance(copy.operation, Layer | Graph)
            call = _call(copy, code.name("layer"), {port: code.literal(port) for port in copy.inputs})
            tensors = [*copy.operation.inputs.values(), *copy.operation.outputs.values()]
            if any(tensor.optional for tensor in copy.operation.outputs.values()):
                return None
            bodies.add((ast.dump(call), _layout(copy), tuple(copy.inputs), tuple(t.optional for t in tensors)))
        return carried if len(bodies) == 1 else None

    def _value(self, operand: Operand) -> Expr:
        if operand not in self.variables:
            assert isinstance(operand, Copies)
            return code.literal([self._value(ref) for ref in operand.refs])
        return code.name(self.variables[operand])

    def _write_step(self, line: _Line, position: int) -> None:
        call = _call(line.step, line.module, {port: self._value(each) for port, each in line.step.inputs.items()})
        layout = _layout(line.step)
        assert line.step.operation
        outputs = line.step.operation.outputs
        for index, (port, tensor) in enumerate(outputs.items()):
            ref = line.ref(port)
            if ref not in self.read:
                continue
            if index == 0 and not tensor.optional and self._only_passes_on(line, ref, position):
                self.variables[ref] = self._scratch_for(ref, position)
            else:
                self.variables[ref] = self._name_for(line, port, is_first=index == 0)
        self.body.append(_assign(self._target(layout, line), call))
        self._read_sizes(map(line.ref, outputs))

    def _write_loop(self, line: _Line, position: int) -> None:
        assert line.carried is not None
        first = line.step.contents[0]
        assert first.operation
        inputs = {port: self._value(operand) for port, operand in first.inputs.items()}
        constant = {operand for port, operand in first.inputs.items() if port not in line.carried}
        lists = [each for each in self.listed if each.refs[0].node == line.node]
        for index, port in enumerate(first.operation.outputs):
            ref = line.ref(port)
            if index == 0:
                self.variables[ref] = self._scratch_for(ref, position, sparing=constant)
            elif ref in self.read or port in line.carried.values():
                self.variables[ref] = self._name_for(line, port, is_first=False)
        # The reused variable may hold another port's first value, so it is written last.
        for port, output in sorted(
            line.carried.items(), key=lambda pair: self.variables[line.ref(pair[1])] in self.scratch
        ):
            variable = self._value(line.ref(output))
            if ast.dump(variable) != ast.dump(inputs[port]):
                self.body.append(_assign(variable, inputs[port]))
            inputs[port] = variable
        layer = code.name(self._loop_variable)
        body = [_assign(self._target(_layout(first), line), _call(first, layer, inputs))]
        for copies in lists:
            port = copies.refs[0].port
            is_first = port == next(iter(first.operation.outputs))
            self.variables[copies] = self.namer.new(line.node if is_first else f"{line.node}_{port}_list")
            self.body += code.statements("items: list[Tensor] = []", items=self._value(copies))
            body += code.statements("items.append(last)", items=self._value(copies), last=self._value(copies.refs[-1]))
        self.body.append(ast.For(layer, line.module, body, [], lineno=0))
        self._read_sizes(map(line.ref, first.operation.outputs))

    @cached_property
    def _loop_variable(self) -> str:
        return self.namer.new("layer")

    def _only_passes_on(self, line: _Line, ref: Ref, position: int) -> bool:
        if self.last_use.get(ref) != position + 1:
            return False
        readers: Sequence[_Line] = self.lines[position + 1 : position + 2]
        is_anonymous = line.step.node.id is None or line.copy is not None
        return is_anonymous or all(len(set(_refs(reader.step.inputs.values()))) == 1 for reader in readers)

    def _scratch_for(self, ref: Ref, position: int, sparing: Iterable[Operand] = ()) -> str:
        free = (
            name
            for name, held in self.scratch.items()
            if self.last_use.get(held, -1) <= position and held not in sparing
        )
        name = next(free, None) or self.namer.new(next((each for each in "xyz" if each not in self.namer), "x"))
        self.scratch[name] = ref
        return name

    def _name_for(self, line: _Line, port: str, *, is_first: bool) -> str:
        assert line.step.operation
        given = dict(zip(line.step.operation.outputs, line.step.node.outputs, strict=False))
        stem = line.node if line.copy is None or line.carried is not None else f"{line.node}_{line.copy}"
        return self.namer.new(given.get(port) or (stem if is_first and port != "0" else f"{stem}_{port}"))

    def _target(self, layout: Layout, line: _Line) -> Expr:
        if isinstance(layout, str):
            return code.name(self.variables.get(line.ref(layout), "_"))
        return code.literal(tuple(self._target(part, line) for part in layout))

    def _read_sizes(self, refs: Iterable[Ref]) -> None:
        for ref in refs:
            for size in sorted(self.sizes.get(ref, ())):
                self.variables[size] = self.namer.new(size.name, "size")
                value = code.expr("tensor.size(axis)", tensor=self._value(ref), axis=size.axis)
                self.body.append(_assign(self._value(size), value))
