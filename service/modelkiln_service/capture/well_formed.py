"""The rules that join a trace's records. They are checked once, and every later pass relies on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from modelkiln_service.capture.program import ancestors
from modelkiln_service.capture.step_text import values_read
from modelkiln_service.capture.trace import CallRecord, StepRecord, Trace, damaged
from modelkiln_service.diagnostics import Code, DiagnosticError, FieldPath, Origin
from modelkiln_service.spec.fields import Fields, describe


def check_well_formed(trace: Trace, origin: Origin, fields: Fields) -> None:
    checker = _Checker(trace, origin, fields)
    checker.check_tree()
    checker.check_inputs()
    checker.check_steps(trace.steps, ("steps",))
    checker.check_reads(trace.outputs.values(), ("outputs",))
    checker.check_names(trace.outputs, ("outputs",))
    for index, (place, _) in enumerate(trace.caveats):
        checker.check_index(place, "places", ("caveats", index))


class _Checker:
    def __init__(self, trace: Trace, origin: Origin, fields: Fields) -> None:
        self.trace, self.origin, self.fields = trace, origin, fields
        self.defined = {f"w{index}" for index in range(len(trace.tensors))}
        self.defined |= {f"t{index}" for index in range(len(trace.inputs or ()))}
        self._most_tensors: list[int] = []
        """By module, under any one of its paths."""
        self._tensors_by_depth: Counter[int] = Counter()

    def fault(self, at: FieldPath, reason: str) -> DiagnosticError:
        return damaged(self.origin.at(*at), reason, self.fields)

    def refusal(self, at: FieldPath, what: str) -> DiagnosticError:
        message = f"the capture has {what}, which no spec can have"
        return self.fields.fatal(self.origin.at(*at), Code.NOT_CAPTURABLE, message)

    def check_tree(self) -> None:
        """Paths and keys name the branches and leaves of one tree."""
        root, *others = self.trace.modules
        if root.paths != [""]:
            raise self.fault(("modules", 0, "paths"), "the first module must be the root, whose one path is empty")
        paths = self._distinct("modules", "paths", [[], *(module.paths for module in others)])
        keys = self._distinct("tensors", "keys", [tensor.keys for tensor in self.trace.tensors])
        for path, at in paths.items():
            if (parent := next(ancestors(path))) and parent not in paths:
                raise self.fault(at, f"no module has the path {describe(parent)}")
        for name, at in [*paths.items(), *keys.items()]:
            if outer := next((each for each in ancestors(name) if each in keys), None):
                raise self.refusal(at, f"both the tensor {describe(outer)} and {describe(name)} within it")
        for index, tensor in enumerate(self.trace.tensors):
            if tensor.persistent and not tensor.keys:
                raise self.fault(("tensors", index, "keys"), "a tensor in the state dict needs a key")
            if self.trace.inputs is not None and (key := next(filter(paths.get, tensor.keys), None)):
                raise self.fault(keys[key], f"{describe(key)} is also a module's path")
        counts = Counter(path for key in keys for path in ancestors(key))
        self._most_tensors = [max(counts[path] for path in module.paths) for module in self.trace.modules]

    def _distinct(self, table: str, field: str, rows: Sequence[Sequence[str]]) -> dict[str, FieldPath]:
        found: dict[str, FieldPath] = {}
        for index, names in enumerate(rows):
            for position, name in enumerate(names):
                at = (table, index, field, position)
                if name.count(".") >= self.fields.limits.max_nesting:
                    raise self.fields.too_deep(self.origin.at(*at), "modules")
                self.check_names([name], at)
                if found.setdefault(name, at) != at:
                    raise self.fault(at, f"{describe(name)} is listed twice")
        return found

    def check_inputs(self) -> None:
        self.check_names(self.trace.inputs or (), ("inputs",))
        for name, record in (self.trace.inputs or {}).items():
            for size in record.shape:
                if isinstance(size, str) and not (size.isidentifier() and size in self.trace.sizes):
                    raise self.fault(("inputs", name, "shape"), f"{describe(size)} is not a name that sizes has")

    def check_steps(self, steps: Sequence[StepRecord | CallRecord], outer: FieldPath) -> None:
        for index, step in enumerate(steps):
            at = (*outer, index)
            self.check_index(step.place, "places", at)
            if isinstance(step, CallRecord):
                self.check_index(step.module, "modules", at)
                self._count_tensors(step, at)
                self.check_reads(step.arguments.values(), (*at, "arguments"))
                self.check_steps(step.steps, (*at, "steps"))
                self.check_reads(step.returns.values(), (*at, "returns"))
            else:
                self.check_reads([step.assume or step.expr], at)
                self._check_results(step, at)

    def _count_tensors(self, call: CallRecord, at: FieldPath) -> None:
        """Each call of a module has a node for each of its tensors, even for those that it does not read."""
        self._tensors_by_depth[len(at)] += self._most_tensors[call.module]
        self.fields.check_node_count(self._tensors_by_depth[len(at)], self.origin.at(*at))

    def _check_results(self, step: StepRecord, at: FieldPath) -> None:
        expected = "t" * len(step.types) + "n" * (step.value is not None)
        if "".join(name[0] for name in step.results) != expected or bool(expected) == bool(step.assume):
            raise self.fault(at, "a step gives a tensor for each of its types, or a number, or else is an assumption")
        for name in step.results:
            if name in self.defined:
                raise self.fault(at, f"{name} is defined twice")
            self.defined.add(name)

    def check_reads(self, texts: Iterable[str], at: FieldPath) -> None:
        for text in texts:
            for name in values_read(text):
                if name not in self.defined:
                    raise self.fault(at, f"{name:.20} is read before it is defined")

    def check_names(self, names: Iterable[str], at: FieldPath) -> None:
        for name in names:
            if not all(map(str.strip, name.split("."))):
                raise self.refusal(at, f"a blank name in {describe(name)}")

    def check_index(self, index: int, table: str, at: FieldPath) -> None:
        if index >= (count := len(getattr(self.trace, table))):
            raise self.fault(at, f"it refers to {table}[{index}], and there are {count}")
