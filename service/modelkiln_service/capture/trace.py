"""The trace that a client records, as checked data. docs/capture.md specifies the format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError

from modelkiln.syntax import CAPTURE_KEY, CAPTURE_VERSION
from modelkiln_service.diagnostics import Code, DiagnosticError, Origin
from modelkiln_service.spec.fields import INT64_LIMIT, Fields, Mapping, describe
from modelkiln_service.spec.findings import at_line

Index = Annotated[int, Field(ge=0, lt=INT64_LIMIT)]
Positive = Annotated[int, Field(ge=1, lt=INT64_LIMIT)]
Shape = Annotated[list[Index], Field(max_length=64)]
Path = Annotated[str, Field(max_length=1024)]
Name = Annotated[str, Field(min_length=1, max_length=200)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class InputRecord(Record):
    shape: Annotated[list[Positive | Name], Field(max_length=64)]
    dtype: Name
    optional: bool = False


class ModuleRecord(Record):
    paths: Annotated[list[Path], Field(min_length=1)]
    kind: Name
    layer: Name | None = None
    """The torch.nn class that it computes as, if any."""
    attributes: dict[str, Any] = {}


class TensorRecord(Record):
    keys: list[Path]
    kind: Literal["parameter", "buffer", "constant"]
    persistent: bool
    trainable: bool
    shape: Shape
    dtype: Name
    complex: bool = False
    """Whether steps read it as complex. Its shape and dtype are then those of its parts."""
    init: Any = None


class StepRecord(Record):
    """A tensor step has `types`, a number step has `value`, and an assumption has only `assume`."""

    place: Index
    results: list[Annotated[str, Field(pattern=r"^[tn][0-9]{1,9}$")]] = []
    expr: str = ""
    assume: str = ""
    types: list[tuple[Name, Shape]] = []
    value: Annotated[int, Field(gt=-INT64_LIMIT, lt=INT64_LIMIT)] | float | None = None
    variable: Path = ""
    obstacle: Path = ""
    """Why the client could not record it. `expr` then only lists what it reads."""


class CallRecord(Record):
    module: Index
    place: Index
    arguments: dict[str, str] = {}
    returns: dict[str, str] = {}
    steps: list[AnyStep] = []
    fixed_mode: bool = False
    """It is a layer that `train()` or `eval()` does not reach."""


def _kind_of(step: Any) -> str:
    return "call" if isinstance(step, dict) and "module" in step else "step"


AnyStep = Annotated[Annotated[CallRecord, Tag("call")] | Annotated[StepRecord, Tag("step")], Discriminator(_kind_of)]


class Trace(Record):
    dtype: Name
    modules: Annotated[list[ModuleRecord], Field(min_length=1)]
    """The root is first."""
    tensors: list[TensorRecord]
    places: list[tuple[Path, Annotated[int, Field(ge=0, lt=2**31)]]] = []
    inputs: dict[Name, InputRecord] | None = None
    sizes: dict[str, Positive] = {}
    steps: list[AnyStep] = []
    outputs: dict[Name, str] = {}
    caveats: list[tuple[Index, Path]] = []

    def origin(self, place: int) -> Origin:
        """A line of the user's code."""
        return at_line(*self.places[place])


def read_trace(data: Mapping, origin: Origin, fields: Fields) -> Trace:
    version = data[CAPTURE_KEY]
    if type(version) is not int or version != CAPTURE_VERSION:
        message = (
            f"the capture is in version {describe(version)} of its format, and this server reads {CAPTURE_VERSION}"
        )
        raise fields.fatal(origin.at(CAPTURE_KEY), Code.UNKNOWN_VERSION, message)
    if next(iter(data)) != CAPTURE_KEY:
        # Only their order says which input is t0, or which of a layer's results is which.
        raise damaged(origin.at(CAPTURE_KEY), "it is not the first key, so the keys have lost their order", fields)
    count = 0
    for steps, depth in _step_lists(data):
        count += len(steps)
        fields.check_node_count(count, origin.at("steps"))
        if depth > fields.limits.max_nesting:
            raise fields.too_deep(origin.at("steps"), "module calls")
    try:
        trace = Trace.model_validate({key: value for key, value in data.items() if key != CAPTURE_KEY})
    except ValidationError as error:
        detail = error.errors(include_url=False, include_input=False)[0]
        place = origin.at(*(part for part in detail["loc"] if part not in ("call", "step")))
        raise damaged(place, detail["msg"], fields) from None
    fields.check_node_count(sum(len(tensor.keys) for tensor in trace.tensors), origin.at("tensors"))
    fields.check_node_count(sum(len(module.paths) for module in trace.modules), origin.at("modules"))
    for index, module in enumerate(trace.modules):
        fields.value(module.attributes, origin.at("modules", index, "attributes"))
    return trace


def damaged(place: Origin, reason: str, fields: Fields) -> DiagnosticError:
    message = f"the capture is damaged: {place.field_path:.300}: {reason}"
    return fields.fatal(place, Code.INVALID_VALUE, message, hint="capture the module again")


def _step_lists(data: Mapping) -> Iterator[tuple[list[Any], int]]:
    pending = [(data, 0)]
    while pending:
        call, depth = pending.pop()
        if isinstance(steps := call.get("steps"), list):
            yield steps, depth
            pending += [(step, depth + 1) for step in steps if _kind_of(step) == "call"]
