"""The parameters, buffers and constants of a trace, by key and by the modules that hold them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from modelkiln_service.capture.precision import read_in_float32
from modelkiln_service.capture.program import Call, Tensor, ancestors, relative
from modelkiln_service.capture.trace import TensorRecord, Trace
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.shapes.dtypes import DTYPE_NAMES


class HeldTensors:
    def __init__(self, trace: Trace, dtype: DType) -> None:
        self._by_name = {f"w{index}": record for index, record in enumerate(trace.tensors)}
        self._dtype = dtype
        self._precise = {id(self._by_name[name]) for name in read_in_float32(trace)} if trace.steps else set()
        self.saved = {key: record for record in trace.tensors if record.persistent for key in record.keys}
        """The state dict."""
        self._under: defaultdict[str, dict[str, TensorRecord]] = defaultdict(dict)
        for key, record in self.saved.items():
            for path in ancestors(key):
                self._under[path][relative(key, path)] = record
        self._first_keys: dict[str, dict[str, str]] = {}
        """By a tensor's name, its first key within each module."""
        self._tensors: dict[tuple[str, str], Tensor] = {}

    def under(self, path: str) -> Mapping[str, TensorRecord]:
        """The state dict of one module."""
        return self._under.get(path, {})

    def record(self, name: str) -> TensorRecord | None:
        """A tensor's record, by its name in a step."""
        return self._by_name.get(name)

    def read(self, name: str, call: Call) -> Tensor | None:
        """A tensor with several keys is read by one that is in the nearest module."""
        record = self._by_name.get(name)
        if record is None:
            return None
        if name not in self._first_keys:
            self._first_keys[name] = {path: key for key in reversed(record.keys) for path in ancestors(key)}
        key = next(filter(None, (self._first_keys[name].get(outer.path) for outer in call.stack())), "")
        if (name, key) not in self._tensors:
            self._tensors[name, key] = Tensor(self.type_of(record, key), held=record, key=key)
        return self._tensors[name, key]

    def type_of(self, record: TensorRecord, key: str) -> TensorType:
        if record.dtype not in DTYPE_NAMES:
            raise Problem(Code.NOT_CAPTURABLE, f"holds {key or 'a tensor'} in {record.dtype}, which no spec can")
        return TensorType(
            tuple(record.shape),
            DTYPE_NAMES[record.dtype],
            pinned=self.keeps_dtype(record) and record.dtype == self._dtype,
        )

    def keeps_dtype(self, record: TensorRecord) -> bool:
        """Whether a cast of the module leaves it alone."""
        return record.dtype != self._dtype or record.kind == "constant" or id(record) in self._precise
