"""Types a trace, step by step, with the language's shape rules, and checks each type against the recorded one."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence, Set
from functools import partial
from itertools import count

from modelkiln.syntax import CAPTURE_WAYS_OUT, PLUGIN_LAYER
from modelkiln_service.capture.binding import Binder
from modelkiln_service.capture.call_paths import CallPaths
from modelkiln_service.capture.functional_layers import functional_layer
from modelkiln_service.capture.held_tensors import HeldTensors
from modelkiln_service.capture.layer_calls import inner_steps
from modelkiln_service.capture.layers import layer_of
from modelkiln_service.capture.numbers import Numbers
from modelkiln_service.capture.program import Call, Number, Operand, Operation, Tensor, names_in
from modelkiln_service.capture.requirements import Requirements
from modelkiln_service.capture.rewrites import assumptions, spellings
from modelkiln_service.capture.rewrites.complex_numbers import ComplexValues
from modelkiln_service.capture.step_text import parse_step
from modelkiln_service.capture.tidying import unchanged_operand
from modelkiln_service.capture.trace import CallRecord, ModuleRecord, StepRecord, Trace
from modelkiln_service.diagnostics import Code, Diagnostic, Origin, Problem
from modelkiln_service.formulas import Pieces
from modelkiln_service.shapes import DType, Symbolic, TensorType, evaluate
from modelkiln_service.shapes.dtypes import DTYPE_NAMES

_SHAPE_CODES = (Code.SHAPE_MISMATCH, Code.DTYPE_MISMATCH, Code.INVALID_PARAM)


class Inference:
    """`dissolved` has the paths of the modules that are to be no nodes of their own."""

    def __init__(self, trace: Trace, held: HeldTensors, dissolved: Set[str], binder: Binder, origin: Origin) -> None:
        self.trace, self.held, self.dissolved, self.binder = trace, held, dissolved, binder
        self.requirements = Requirements(binder)
        self.root = Call(trace.modules[0], "", None, 0, origin)
        self.errors: dict[object, Diagnostic] = {}
        self.opened: set[str] = set()
        """The layers that something reads the inside of, so that they must be dissolved."""
        self._values: dict[str, Operand | float] = {}
        self._inside: dict[str, str] = {}
        """The values within layers, each with its layer's path."""
        self._complex = ComplexValues({f"w{index}" for index, record in enumerate(trace.tensors) if record.complex})
        self._paths = CallPaths(trace.modules)
        self._order = count(1)
        self._numbers = Numbers(self.requirements, self._order)

    def run(self) -> dict[str, Tensor]:
        """The model's outputs."""
        for index, (name, record) in enumerate((self.trace.inputs or {}).items()):
            shape = tuple(
                self.binder.constraints.declare(size) if isinstance(size, str) else size for size in record.shape
            )
            tensor = self._values[f"t{index}"] = Tensor(TensorType(shape, _dtype(record.dtype)), name=name)
            self.root.arguments[tensor] = name
        self._steps(self.trace.steps, self.root)
        outputs = {}
        for name, text in self.trace.outputs.items():
            if text in self._complex.names:
                message = f"gives a complex tensor as its output {name}"
                raise Problem(Code.NOT_CAPTURABLE, message, hint="return torch.view_as_real of it")
            if isinstance(output := self._find(text, self.root), Tensor):
                outputs[name] = output
            else:
                raise Problem(Code.INVALID_VALUE, f"gives {text:.80} as its output {name}, which is no tensor")
        return outputs

    def _steps(self, steps: Sequence[StepRecord | CallRecord], call: Call) -> None:
        for step in steps:
            origin = self.trace.origin(step.place)
            if isinstance(step, CallRecord):
                self._call(step, call, origin)
                continue
            operands: dict[str, Operand] = {}
            try:
                if step.obstacle:
                    raise Problem(Code.NOT_CAPTURABLE, step.obstacle)
                expr = self._numbers.folded(
                    parse_step(step.assume or step.expr, self.binder.limits), partial(self._find, call=call), operands
                )
                if step.assume:
                    self.requirements.assume(expr, operands, origin)
                elif step.value is not None and len(step.results) == 1:
                    self._values[step.results[0]] = self._numbers.evaluated(expr, operands, step.value, call, origin)
                else:
                    self._operation(step, expr, operands, call, origin)
            except Problem as problem:
                if not (problem.code in _SHAPE_CODES and _any_guessed(operands.values())):
                    self._report(problem, call, origin)
                guesses: list[Operand | float] = [
                    Tensor(TensorType(tuple(shape), _dtype(dtype)), is_guessed=True) for dtype, shape in step.types
                ]
                self._values.update(zip(step.results, guesses or [step.value or 0], strict=False))

    def _report(self, problem: Problem, call: Call, origin: Origin) -> None:
        who = f"module {call.path} ({call.module.kind})" if call.path else call.module.kind
        message = (
            problem.message if problem.code is Code.NOT_CAPTURABLE else f"does what a formula cannot: it {problem}"
        )
        diagnostic = Diagnostic.at(
            origin, Code.NOT_CAPTURABLE, f"{who} {message}", node=call.path, hint=CAPTURE_WAYS_OUT
        )
        self.errors.setdefault((diagnostic.file, diagnostic.line, problem.code), diagnostic)

    def _find(self, name: str, call: Call) -> Operand | float | None:
        if name in self._inside and name not in self._values:
            self.opened.add(self._inside[name])
            return Tensor(TensorType((), DType.BOOL), is_guessed=True)
        return self._values[name] if name in self._values else self.held.read(name, call)

    def _operation(
        self, step: StepRecord, expr: ast.expr, operands: dict[str, Operand], call: Call, origin: Origin
    ) -> None:
        def type_of(node: ast.expr) -> TensorType | None:
            operand = operands.get(node.id) if isinstance(node, ast.Name) else None
            return operand.type if isinstance(operand, Tensor) else None

        expr, recorded = self._complex.lowered(expr, step.results, step.types, type_of)
        step = step if recorded is step.types else step.model_copy(update={"types": recorded})
        candidates, first_problem = [expr], None
        if isinstance(expr, ast.Call) and isinstance(expr.func, ast.Attribute):
            candidates = list(spellings(expr, type_of))
            first_problem = None if candidates else Problem(Code.NOT_CAPTURABLE, _no_formula(expr))
            for condition in assumptions(expr, type_of):
                self.requirements.assume(condition, operands, origin)
        for candidate in candidates:
            same = operands.get(unchanged_operand(candidate))
            if isinstance(same, Tensor) and len(step.results) == 1 and self._are_as_recorded([same.type], step.types):
                self._values[step.results[0]] = same
                return
            try:
                result = self.binder.tensor(candidate, operands)
                types = list(result.types) if isinstance(result, Pieces) else [result] if result else []
                if len(types) != len(step.results) or not self._are_as_recorded(types, step.types):
                    found = ", ".join(f"{dtype}{shape}" for dtype, shape in step.types)
                    raise Problem(
                        Code.SHAPE_MISMATCH, f"gives {', '.join(map(str, types)):.200}, where torch gave {found:.200}"
                    )
            except Problem as problem:
                first_problem = first_problem or problem
                continue
            used = set(names_in(candidate))
            operation = Operation(
                candidate,
                {name: each for name, each in operands.items() if name in used},
                call,
                next(self._order),
                origin,
            )
            operation.ports = tuple(result.by_port) if isinstance(result, Pieces) else ()
            self._add(operation, step.results, types, step.variable, _any_guessed(operands.values()))
            return
        assert first_problem
        try:
            self._functional_layer(step, expr, operands, call, origin)
        except Problem:
            raise first_problem from None

    def _functional_layer(
        self, step: StepRecord, expr: ast.expr, operands: dict[str, Operand], caller: Call, origin: Origin
    ) -> None:
        layer, inputs, outputs = functional_layer(expr, operands, self.binder)
        name, types = layer.kind.type_name(), list(outputs.values())
        path = f"{caller.path}..{name.lower()}"  # No module's path has an empty part.
        if path in self.dissolved or not self._are_as_recorded(types, step.types):
            raise Problem(Code.NOT_CAPTURABLE, "is not that layer")
        call = Call(ModuleRecord(paths=[path], kind=name, layer=name), path, caller, next(self._order), origin)
        caller.items.append(call)
        operation = Operation(layer, dict(inputs), call, next(self._order), origin, ports=tuple(outputs))
        self._add(operation, step.results, types, step.variable, _any_guessed(inputs.values()))

    def _add(
        self, operation: Operation, names: Iterable[str], types: list[TensorType], variable: str, is_guessed: bool
    ) -> None:
        operation.results = [Tensor(each, operation, name=variable, is_guessed=is_guessed) for each in types]
        operation.call.items.append(operation)
        self._values.update(zip(names, operation.results, strict=True))

    def _are_as_recorded(self, types: list[TensorType], recorded: list[tuple[str, list[int]]]) -> bool:
        known = self.trace.sizes
        try:
            return len(types) == len(recorded) and all(
                tensor.dtype == dtype
                and tensor.rank == len(shape)
                and all(
                    (isinstance(size, Symbolic) and not size.symbols <= known.keys()) or evaluate(size, known) == actual
                    for size, actual in zip(tensor.shape, shape, strict=True)
                )
                for tensor, (dtype, shape) in zip(types, recorded, strict=True)
            )
        except ZeroDivisionError:
            return False

    def _call(self, record: CallRecord, caller: Call, origin: Origin) -> None:
        module = self.trace.modules[record.module]
        call = Call(module, self._paths.next(record.module, caller), caller, next(self._order), origin)
        caller.items.append(call)
        given = {name: self._find(text, caller) for name, text in record.arguments.items()}
        call.arguments = _by_operand(given)
        is_layer = module.layer and call.path not in self.dissolved
        if not (is_layer and self._layer(record, call, given)):
            self._steps(record.steps, call)
        call.returns = _by_operand({name: self._values.get(text) for name, text in record.returns.items()})

    def _layer(self, record: CallRecord, call: Call, given: dict[str, Operand | float | None]) -> bool:
        inner = {name: step for step in inner_steps(record) for name in step.results}
        tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
        try:
            layer, inputs, outputs = layer_of(record, call, given, self.held, self.binder)
            results, types = list(record.returns.values()), list(outputs.values())
            recorded = [
                dict(zip(inner[name].results, inner[name].types, strict=False)).get(name, ("", [])) for name in results
            ]
            if not self._are_as_recorded(types, recorded):
                raise Problem(Code.NOT_CAPTURABLE, f"gives {', '.join(map(str, types)):.200}, unlike the module")
        except Problem as problem:
            # Any other layer has its inner steps to fall back on.
            if call.module.layer == PLUGIN_LAYER and inner and not _any_guessed(tensors.values()):
                message = f"the plugin {call.path} ({call.module.kind}) {problem}"
                error = Diagnostic.at(call.origin, problem.code, message, node=call.path, hint=problem.hint)
                self.errors.setdefault((error.file, error.line, Code.NOT_CAPTURABLE), error)
            return False
        if layer.default_port not in outputs:  # A node's first result is its default one, even if nothing reads it.
            results, types, outputs = ["", *results], [types[0], *types], {layer.default_port: types[0], **outputs}
        operation = Operation(layer, dict(inputs), call, next(self._order), call.origin, ports=tuple(outputs))
        self._add(operation, results, types, inner[results[-len(recorded)]].variable, _any_guessed(tensors.values()))
        self._inside |= dict.fromkeys(inner, call.path)
        return True


def _by_operand(named: dict[str, Operand | float | None]) -> dict[Operand, str]:
    """An operand that has several names keeps the first."""
    found: dict[Operand, str] = {}
    for name, each in named.items():
        if isinstance(each, Tensor | Number):
            found.setdefault(each, name)
    return found


def _any_guessed(operands: Iterable[Operand]) -> bool:
    return any(isinstance(each, Tensor) and each.is_guessed for each in operands)


def _dtype(name: str) -> DType:
    """One that the language lacks fails the comparison with the record."""
    return DTYPE_NAMES.get(name, DType.FLOAT32)


def _no_formula(call: ast.Call) -> str:
    return f"calls {ast.unparse(call.func):.80}, for which there is no formula with these arguments"
