"""The typed spec: the data model that every reader produces and every writer consumes.

It is canonical. Shorthands belong to the readers, and nothing after them knows the notation.
Values may still hold `$name` and `$(...)`, and refs are still text: analysis resolves both.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from modelkiln_service.diagnostics import NOWHERE, Origin

SPEC_VERSION = 1

UNREADABLE_SIZE = ""
"""The placeholder for a size whose error the reader has reported. No file can contain it."""

Value: TypeAlias = Any
"""None, a bool, an int, a float, a str, or a list or str-keyed dict of values. Never mutated."""

ParamType: TypeAlias = Literal["int", "float", "bool", "str", "list", "dict", "any"]


class SpecPart(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    origin: Annotated[Origin, SkipValidation] = Field(default=NOWHERE, exclude=True, repr=False)


class Contract(SpecPart):
    shape: tuple[int | str, ...] | str | None = None
    """Integers, size names, `_`, `...` and `$` values; or one `$` value that gives the whole list."""
    dtype: str | None = None


class Input(Contract):
    name: str
    optional: bool = False


class Output(Contract):
    name: str
    value: str


class Param(SpecPart):
    name: str
    type: ParamType | None = None
    """None means the type of the default."""
    default: Value = None
    """None, in a param that is not optional, makes it required."""
    role: str | None = None
    optional: bool = False
    doc: str = ""


class Wire(NamedTuple):
    ref: str
    """`node`, `node.port` or `node[:]`. A whole id wins over a split at its last dot."""
    port: str | None = None


class Node(NamedTuple):
    """A spec may have 200,000 of these, and a pydantic model takes several times as long to make and to read."""

    id: str | None = None
    type: str | None = None
    expr: str | None = None
    """A node with neither a type nor an expr is the placeholder for one whose error the reader has reported."""
    params: dict[str, Value] = {}  # noqa: RUF012
    inputs: tuple[Wire, ...] | None = None
    """None reads the node before; an empty tuple reads nothing."""
    outputs: tuple[str, ...] = ()
    """Names for the results, by position."""
    repeat: Value = None
    chain: bool = True
    when: Value = True
    expect: Contract | None = None
    share: str | None = None
    """Model-wide, or local to one instance of the enclosing block if it starts with `./`."""
    tie: dict[str, str] | None = None
    init: dict[str, Value] | None = None
    """By parameter name or pattern. The one initialiser of a Parameter or Buffer node is under the empty name."""
    trainable: Value = None
    """A bool, a mapping from paths and patterns to bools, or a `$` value."""
    attribute: str | None = None
    """The exact name of its module in its block's class, in place of its id. Nodes with one attribute share it."""
    doc: str = ""
    origin: Origin = NOWHERE


class Block(SpecPart):
    name: str = ""
    params: tuple[Param, ...] = ()
    inputs: tuple[Input, ...] = ()
    """With none, a block has one input, `x`."""
    require: tuple[str, ...] = ()
    """Conditions on size names and params, in the syntax of formulas."""
    nodes: Annotated[tuple[Node, ...], SkipValidation] = ()
    outputs: tuple[Output, ...] = ()
    """With none, the last node is the output, and is named `output`."""
    blocks: tuple[Block, ...] = ()
    role: str | None = None
    init: dict[str, Value] | None = None
    trainable: Value = None
    tensor_parallel: Value = None
    """A mapping from paths and patterns to styles, or a `$` value."""
    doc: str = ""
    metadata: dict[str, Value] = Field(default_factory=dict)


class Override(SpecPart):
    key: str
    value: Value


class WrittenRule(NamedTuple):
    """A key rule as it is written: analysis resolves its `when` and its `$` values, and then reads it."""

    data: Value
    origin: Origin = NOWHERE


class ModelSpec(Block):
    """A model with everything that it needs from its request, so that it can be stored and built again."""

    weights_only: bool = False
    """Whether it only holds tensors: then neither it nor its blocks have inputs, outputs or a forward."""
    libraries: tuple[Block, ...] = ()
    overrides: tuple[Override, ...] = ()
    key_rules: Annotated[tuple[WrittenRule, ...], SkipValidation] = ()
    huggingface_config: Annotated[dict[str, Value] | None, SkipValidation] = None
    """The config.json that describes this model, if it was read from one."""
    config_origin: Annotated[Origin | None, SkipValidation] = Field(default=None, exclude=True, repr=False)
    """That file, if its family is the server's: then it is the only one that the user can change."""
