"""Diagnostics: error and warning codes, source locations, and the exceptions that carry them.

A check that finds a mistake raises a `Problem`, which has no location. The caller that knows the location turns it into
a `Diagnostic`. Line numbers are looked up only then, so reading a correct file never pays for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from modelkiln_service.spelling import likely_names


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Code(StrEnum):
    """The stable name of a kind of mistake. docs/diagnostics.md is generated from this table."""

    severity: Severity
    meaning: str

    def __new__(cls, value: str, meaning: str = "", severity: Severity = Severity.ERROR) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.meaning = meaning
        member.severity = severity
        return member

    # Reading
    ENCODING = "encoding", "The file is not text in an encoding that can be read."
    SYNTAX = "syntax", "The file is not well-formed YAML or JSON."
    NOT_A_SPEC = "not-a-spec", "The file is empty, or is in no notation that modelkiln reads."
    UNKNOWN_VERSION = "unknown-version", "The file is written in a version of its notation that is not supported."
    DUPLICATE_KEY = "duplicate-key", "A mapping has the same key twice."
    UNKNOWN_KEY = "unknown-key", "A key is not part of the notation."
    MISSING_KEY = "missing-key", "A key that the notation requires is absent."
    INVALID_VALUE = "invalid-value", "A key has a value of the wrong kind."
    LIMIT_EXCEEDED = "limit-exceeded", "The request passes one of the server's limits, which the message names."
    UNKNOWN_FAMILY = "unknown-family", "No family is known for a config's `model_type`."
    UNSUPPORTED_OPTION = "unsupported-option", "A config has a value or an architecture that its family lacks."
    NOT_CAPTURABLE = "not-capturable", "A captured module does something that no spec can say."
    # The graph
    DUPLICATE_ID = "duplicate-id", "Two nodes or inputs of a block have the same name."
    UNKNOWN_REF = "unknown-ref", "A ref names no node or input."
    UNKNOWN_PORT = "unknown-port", "A wire names a port that the node does not have."
    WRONG_INPUTS = "wrong-inputs", "A node has too few or too many inputs, or one that may be None."
    CYCLE = "cycle", "Nodes depend on each other in a circle."
    UNKNOWN_TYPE = "unknown-type", "A type names no layer, block or preset, or more than one."
    UNKNOWN_PARAM = "unknown-param", "A layer or block has no param of this name."
    MISSING_PARAM = "missing-param", "A required param is absent, and does not follow from the input."
    INVALID_PARAM = "invalid-param", "A param's value is of the wrong type, out of range, or at odds with another."
    INVALID_FORMULA = "invalid-formula", "A formula or a `$(...)` is outside the grammar, or cannot be worked out."
    UNKNOWN_NAME = "unknown-name", "A formula or a `$name` uses a name that is not defined."
    SHAPE_MISMATCH = "shape-mismatch", "A tensor's rank or sizes do not fit what reads it."
    DTYPE_MISMATCH = "dtype-mismatch", "A tensor's dtype does not fit what reads it."
    CONTRACT_BROKEN = "contract-broken", "A tensor does not meet a declared contract."
    BLOCK_MISCONFIGURED = "block-misconfigured", "A block's own params contradict its contract, so no input can fit."
    ROLE_MISMATCH = "role-mismatch", "A layer does not meet its role's contract, or fills a slot of another role."
    INVALID_SHARING = "invalid-sharing", "A `share` or `tie` joins things that differ, or names nothing."
    INVALID_INIT = "invalid-init", "An initialiser is unknown, does not suit its tensor, or matches no parameter."
    INVALID_TRAINABLE = "invalid-trainable", "A `trainable` is not true or false, or names no parameter."
    UNMATCHED_OVERRIDE = "unmatched-override", "An override matches no param or node."
    CONSTRAINT_BROKEN = "constraint-broken", "The sizes given do not meet the model's constraints."
    # Tensor parallelism
    INVALID_PLAN = "invalid-plan", "A `tensor_parallel` is missing, names nothing, or has a style that does not fit."
    WRONG_ON_SHARD = "wrong-on-shard", "A node would give a wrong value or gradient under the tensor-parallel plan."
    INDIVISIBLE = "indivisible", "The tensor-parallel degree does not divide a count of heads, experts or features."
    # Plugins
    FACTORY_NOT_ALLOWED = (
        "factory-not-allowed",
        "A spec names Python code or a model that the operator has not allowed.",
    )
    MISSING_EXTRA = "missing-extra", "The server lacks an optional package that this layer or format needs."
    FORMAT_UNAVAILABLE = "format-unavailable", "The server's torch cannot make this format, whatever the model."
    PLUGIN_FAILED = "plugin-failed", "A plugin could not be imported or built, or does not behave as it declares."
    # Building
    FORMAT_UNSUPPORTED = "format-unsupported", "A format or notation cannot hold this model."
    NOT_ESTIMABLE = "not-estimable", "An estimate lacks a size, or the model's shapes depend on its data."
    BUILD_FAILED = "build-failed", "A build of a valid spec failed."
    INVALID_CHECKPOINT = "invalid-checkpoint", "A checkpoint is not a whole safetensors file that can be read."
    CHECKPOINT_MISMATCH = "checkpoint-mismatch", "A checkpoint has missing, extra or misshapen tensors."
    # Legal, and probably wrong
    UNUSED_NODE = "unused-node", "A node reaches no output.", Severity.WARNING
    UNNAMED_WEIGHTS = "unnamed-weights", "A node with weights has no id, so edits can reseed it.", Severity.WARNING
    TYPE_CASE = "type-case", "A type is in the wrong letter case, and only one can be meant.", Severity.WARNING
    BATCH_FIRST = "batch-first", "A sequence layer reads the batch axis as time.", Severity.WARNING
    SUSPICIOUS_PARAM = "suspicious-param", "A param has no effect, or not the likely one.", Severity.WARNING
    SUSPICIOUS_SHAPE = "suspicious-shape", "A shape is legal, and not the likely one.", Severity.WARNING
    SUSPICIOUS_VALUE = "suspicious-value", "A word such as `None` or `off` is read as text.", Severity.WARNING
    SUSPICIOUS_INIT = "suspicious-init", "An initialiser passes over a tensor that it matches.", Severity.WARNING
    IGNORED_TRAINABLE = "ignored-trainable", "A `trainable` decides nothing for any parameter.", Severity.WARNING
    IGNORED_PLAN = "ignored-plan", "An entry of a `tensor_parallel` matches no node.", Severity.WARNING
    NO_DERIVATIVE = "no-derivative", "A trained path has a missing or invalid derivative.", Severity.WARNING
    ROUNDED_TENSOR = "rounded-tensor", "A plugin's float32 tensor is cast to half precision.", Severity.WARNING
    OPERAND_ORDER = "operand-order", "mlnode would reorder these operands, and get another result.", Severity.WARNING
    FORMAT_CAVEAT = "format-caveat", "A file was built, with a limit that its user should know.", Severity.WARNING
    CHECKPOINT_PARTIAL = "checkpoint-partial", "A partial load seeded or ignored some tensors.", Severity.WARNING
    CHECKPOINT_OVERFLOW = "checkpoint-overflow", "Trained values are too large for the dtype.", Severity.WARNING
    UNUSED_PATTERN = "unused-pattern", "An `--ignore` matches no key of the checkpoint.", Severity.WARNING
    GUESSED_SYNTAX = "guessed-syntax", "A file breaks its format's rules, and was read anyway.", Severity.WARNING
    IGNORED_KEY = "ignored-key", "Part of an MLnode file has no effect, or not the one in mlnode.", Severity.WARNING
    UNKNOWN_FIELD = "unknown-field", "A config has a field that its family does not know.", Severity.WARNING
    CAPTURE_CAVEAT = "capture-caveat", "A captured spec differs from its module, in a stated way.", Severity.WARNING
    LEFT_OUT = "left-out", "A part of the file does not describe the network, and was left out.", Severity.NOTE


FieldPath = tuple[str | int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """A document or typed message that a spec was read from."""

    name: str = ""
    line_of: Callable[[FieldPath], int] = lambda path: 0
    """The line of the longest leading part of a path that the document has, or 0."""
    is_quoted: Callable[[FieldPath], bool] = lambda path: False
    """Whether the text at a path is in quotes that could have been left out, as only YAML's can."""


class Origin(NamedTuple):
    """A place in a source, in the terms of the notation that it is written in."""

    source: Source = Source()
    path: FieldPath = ()

    def at(self, *more: str | int) -> Origin:
        return Origin(self.source, self.path + more)

    @property
    def line(self) -> int:
        return self.source.line_of(self.path)

    @property
    def is_quoted(self) -> bool:
        return self.source.is_quoted(self.path)

    @property
    def field_path(self) -> str:
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path).removeprefix(".")


NOWHERE = Origin()


@dataclass(frozen=True, slots=True)
class Diagnostic:
    code: Code
    message: str
    node: str = ""
    file: str = ""
    line: int = 0
    field_path: str = ""
    hint: str = ""
    producer: str = ""
    expected: str = ""
    actual: str = ""
    notes: tuple[str, ...] = ()

    @classmethod
    def at(cls, origin: Origin, code: Code, message: str, **details: Any) -> Diagnostic:
        return cls(code, message, file=origin.source.name, line=origin.line, field_path=origin.field_path, **details)

    @property
    def severity(self) -> Severity:
        return self.code.severity

    @property
    def is_error(self) -> bool:
        return self.code.severity is Severity.ERROR


class DiagnosticError(Exception):
    """Ends a stage that cannot go on, with all that it found."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "; ".join(diagnostic.message for diagnostic in self.diagnostics)


@dataclass(eq=False)
class Problem(Exception):
    """A mistake in one node. Raise several at once as `Problems`."""

    code: Code
    message: str
    """Continues the sentence "node fc (Linear) ...": "wants 8 input features, and pool gives 4"."""
    hint: str = ""
    param: str = ""
    """The param at fault, whose line is then reported."""
    port: str = ""
    """The input at fault, whose producer is then reported."""
    expected: str = ""
    actual: str = ""
    subexpression: str = ""
    """In a formula, the part at fault."""
    ref: str = ""
    """In a formula, the `name.port` whose name is no node."""

    def __str__(self) -> str:
        return self.message

    def __iter__(self) -> Iterator[Problem]:
        yield self

    def in_build_of(self, node: str, origin: Origin = NOWHERE) -> DiagnosticError:
        """The error that ends a build, for a node that passed its checks."""
        return DiagnosticError(Diagnostic.at(origin, self.code, f"node {node} {self}", node=node, hint=self.hint))


class Problems(Problem):
    """Several mistakes in one node. Catch `Problem` and iterate over it, to handle one and many alike."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems[0].code, "; ".join(problem.message for problem in self.problems))

    def __iter__(self) -> Iterator[Problem]:
        return iter(self.problems)


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` stands for, if there is just one."""
    likely = likely_names(name, known)
    return likely[0] if len(likely) == 1 else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for a name that is not known: the likely ones, or all of them if they are few."""
    choices = list(dict.fromkeys(known))
    if 0 < len(likely := likely_names(name, choices)) <= 4:
        return f"did you mean {either(likely)}?"
    return f"choose from {', '.join(choices)}" if 0 < len(choices) <= 16 else ""


def either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
