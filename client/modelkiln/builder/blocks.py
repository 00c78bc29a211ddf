"""Block, Model and Selection: finished graphs, which can be used as layers, edited, and sent to a server."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, cast

from modelkiln.builder import edits
from modelkiln.builder.graph import Graph, Node, free_name, trace, write_nodes
from modelkiln.builder.layers import BlockType, Input, Layer, Tensor, Trainable, write_trainable
from modelkiln.v1 import spec_pb2
from modelkiln.values import Shape, Value, write_contract, write_value, write_values

SPEC_VERSION = 1
_VERSION_WITH = {"trainable": 2, "require": 2, "attribute": 2, "key_rules": 2, "tensor_parallel": 3}
"""A server that lacks one of these fields would skip it in silence, and refuses its version."""


@dataclass(frozen=True)
class Param:
    """With no default, a param is required unless it is optional. With a role, it is a slot."""

    type: Literal["int", "float", "bool", "str", "list", "dict", "any"] | None = None
    default: Value = None
    role: str = ""
    optional: bool = False
    doc: str = ""


@dataclass(frozen=True)
class Output:
    """An output with a contract."""

    value: Tensor
    shape: Shape | None = None
    dtype: str | None = None


Inputs: TypeAlias = Input | Sequence[Input]
Outputs: TypeAlias = Tensor | Mapping[str, Tensor | Output]


class _BlockBase:
    """The base class of Block and Model: a header and a graph."""

    def __init__(self, header: spec_pb2.Block, inputs: Inputs, outputs: Outputs, params: Mapping[str, Value | Param]):
        listed = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        if not all(isinstance(item, Input) for item in listed):
            raise TypeError("inputs must be an Input, or a list of them")
        if isinstance(outputs, list | tuple):
            raise TypeError("several outputs need names: pass a dict")
        named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
        stated = {name: item if isinstance(item, Output) else Output(item) for name, item in named.items()}
        header.params.extend(write_param(name, param) for name, param in params.items())
        header.inputs.extend(item._message for item in listed)
        for name, output in stated.items():
            header.outputs.add(name=name, contract=write_contract(output.shape, output.dtype))
        self._header = header
        """The message without its nodes, the blocks that they use, and its outputs' refs."""
        self._graph = trace(listed, {name: output.value for name, output in stated.items()})

    @classmethod
    def _of(cls, header: spec_pb2.Block, graph: Graph) -> Self:
        made = cls.__new__(cls)
        made._header, made._graph = header, graph
        return made

    @property
    def name(self) -> str:
        return self._header.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} of {len(self._graph.nodes)} nodes>"

    def select(self, path: str = "*", *, type: str | None = None) -> Selection[Self]:
        """The nodes at a path of ids, such as `encoder.*.conv`, and of a type. All copies of a repeat are one node."""

        def matches(found: str, node: Node) -> bool:
            own_type = node.layer._node.component.type or "expr"
            return (found == path or fnmatchcase(found, path)) and type in (None, own_type)

        paths = tuple(found for found, node in self._walk("") if matches(found, node))
        if not paths:
            known = [found for found, _ in self._walk("")]
            listed = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
            raise LookupError(f"no node{f' of type {type}' if type else ''} matches {path!r}; there are {listed}")
        return Selection(self, paths)

    def _walk(self, prefix: str) -> Iterator[tuple[str, Node]]:
        for node in self._graph.nodes:
            yield prefix + node.id, node
            if body := _block_of(node):
                yield from body._walk(f"{prefix}{node.id}.")

    def _edited(self, prefix: str, paths: Collection[str], edit: Callable[[Graph, Collection[str]], Graph]) -> Self:
        """A block that is used in several places is copied, so only the selected uses change."""
        edited_layers: dict[Layer, Layer] = {}
        nodes = self._graph.nodes
        for node in nodes:
            body = _block_of(node)
            if body is not None and (inner := body._edited(f"{prefix}{node.id}.", paths, edit)) is not body:
                edited_layers.setdefault(node.layer, copy.copy(node.layer))._body = inner
        ids = {node.id for node in nodes if prefix + node.id in paths}
        if not ids and not edited_layers:
            return self
        nodes = tuple(node._replace(layer=edited_layers.get(node.layer, node.layer)) for node in nodes)
        edited = copy.copy(self)
        edited._graph = edit(replace(self._graph, nodes=nodes), ids)
        return edited

    def _write(self, library: _BlockTable) -> spec_pb2.Block:
        message = copy.deepcopy(self._header)
        types = {node.layer: library.add(body) for node in self._graph.nodes if (body := _block_of(node))}
        message.nodes.extend(write_nodes(self._graph, types))
        for output in message.outputs:
            output.value = str(self._graph.results[output.name])
        return message


class Block(_BlockBase, BlockType):
    """A graph to use as a layer's type: `Layer(block, "id", **params)`."""

    def __init__(
        self,
        name: str,
        inputs: Inputs,
        outputs: Outputs,
        *,
        params: Mapping[str, Value | Param] | None = None,
        role: str = "",
        init: Mapping[str, Value] | None = None,
        trainable: Trainable = None,
        tensor_parallel: Mapping[str, Value] | str | None = None,
        require: Sequence[str] = (),
        doc: str = "",
    ) -> None:
        header = spec_pb2.Block(name=name, role=role, doc=doc, **write_settings(init, trainable, tensor_parallel))
        header.require.extend([require] if isinstance(require, str) else require)
        super().__init__(header, inputs, outputs, params or {})


class Model(_BlockBase):
    """A whole spec, which a Client takes wherever it takes a file.

    Blocks that are layers' types are included already. `blocks` is for those that are only named, as slot values.
    """

    def __init__(
        self,
        inputs: Inputs,
        outputs: Outputs,
        *,
        name: str = "",
        params: Mapping[str, Value | Param] | None = None,
        blocks: Sequence[Block] = (),
        init: Mapping[str, Value] | None = None,
        trainable: Trainable = None,
        tensor_parallel: Mapping[str, Value] | str | None = None,
        require: Sequence[str] = (),
        doc: str = "",
    ) -> None:
        header = spec_pb2.Block(name=name, doc=doc, **write_settings(init, trainable, tensor_parallel))
        header.require.extend([require] if isinstance(require, str) else require)
        super().__init__(header, inputs, outputs, params or {})
        self._named_blocks = tuple(blocks)
        self._request = spec_pb2.ModelSpec(version=SPEC_VERSION)
        """The message without its model. An opened spec keeps its libraries, overrides and key rules here."""

    def to_proto(self) -> spec_pb2.ModelSpec:
        library = _BlockTable()
        for block in self._named_blocks:
            library.add(block)
        model = self._write(library)
        model.blocks.extend(library.messages.values())
        request = copy.deepcopy(self._request)
        request.model.CopyFrom(model)
        owners = (request, *(owner for block in (model, *request.libraries) for owner in _owners(block)))
        fields = (field.name for owner in owners for field, _ in owner.ListFields())
        request.version = max(_VERSION_WITH.get(name, SPEC_VERSION) for name in fields)
        if library.renamed:
            _warn_of_missed_patterns(request, library.renamed)
        return request


def _block_of(node: Node) -> Block | None:
    return cast("Block | None", node.layer._body)


def _owners(block: spec_pb2.Block) -> Iterator[spec_pb2.Block | spec_pb2.Node]:
    """All within a block that can have an `init` or a `trainable`."""
    yield block
    yield from block.nodes
    for inner in block.blocks:
        yield from _owners(inner)


def _warn_of_missed_patterns(request: spec_pb2.ModelSpec, renamed: Mapping[str, str]) -> None:
    """`@Name` in a pattern does not match a second block of that name, which is numbered."""
    owners = list(_owners(request.model))
    rules = [rule for owner in owners for rule in (*owner.init, *owner.trainable.map_value.entries)]
    plans = (owner.tensor_parallel.map_value.entries for owner in owners if isinstance(owner, spec_pb2.Block))
    for rule in chain(request.overrides, rules, *plans):
        for new, old in renamed.items():
            if f"@{old}" in re.split(r"[./]", rule.name):
                message = f"the pattern {rule.name} does not reach the changed {old}, which is now {new}"
                warnings.warn(f"{message}: name the nodes by their paths", stacklevel=3)


Edited = TypeVar("Edited", bound=_BlockBase)


@dataclass(frozen=True)
class Selection(Generic[Edited]):
    """Some nodes of a model or block. Each edit returns a new one, in which every other node keeps its id."""

    _owner: Edited
    paths: tuple[str, ...]

    def replace(self, layer: Layer, *, inherit: bool = True) -> Edited:
        """Each node keeps its id and its inputs, and gets weights of its own.

        It inherits the `repeat`, `when`, `expect` and `outputs` that the layer does not set. An `attribute`, `share`,
        `tie`, `init` or `trainable` is dropped, with a warning. With `inherit=False` it has only the layer's settings,
        in silence.
        """
        selected = frozenset(self.paths)
        for path, node in self._owner._walk("") if inherit else ():
            if path in selected and (lost := edits.lost_settings(node.layer, layer)):
                advice = "set that on the new layer, or pass inherit=False"
                warnings.warn(f"replacing {path} drops its {' and '.join(lost)}: {advice}", stacklevel=2)
        return self._edit(lambda graph, ids: edits.replace_layers(graph, ids, layer, inherit))

    def with_params(self, **params: Value) -> Edited:
        return self._edit(lambda graph, ids: edits.change_layers(graph, ids, lambda old: old.with_params(**params)))

    def trainable(self, setting: Trainable) -> Edited:
        """False freezes the parameters of each node."""
        return self._edit(lambda graph, ids: edits.change_layers(graph, ids, lambda old: old.trainable(setting)))

    def remove(self) -> Edited:
        """Each node's readers then read its first input."""
        return self._edit(edits.remove)

    def insert_after(self, layer: Layer) -> Edited:
        """The readers of each node's first output then read the new layer."""
        return self._edit(lambda graph, ids: edits.insert_after(graph, ids, layer))

    def _edit(self, edit: Callable[[Graph, Collection[str]], Graph]) -> Edited:
        return self._owner._edited("", frozenset(self.paths), edit)


class _BlockTable:
    """A model's blocks by name. Equal ones are written once, and different ones with one name are numbered."""

    def __init__(self) -> None:
        self.messages: dict[str, spec_pb2.Block] = {}
        self.renamed: dict[str, str] = {}
        """The name that each numbered block had."""
        self._names: dict[Block | bytes, str] = {}

    def add(self, block: Block) -> str:
        if block not in self._names:
            message = block._write(self)
            content = message.SerializeToString(deterministic=True)
            if content not in self._names:
                if message.name in self.messages:
                    message.name = free_name(message.name, self.messages, 2)
                    self.renamed[message.name] = block.name
                self._names[content] = message.name
                self.messages[message.name] = message
            self._names[block] = self._names[content]
        return self._names[block]


def write_settings(init: Mapping[str, Value] | None, trainable: Trainable, tensor_parallel: Value) -> dict[str, Any]:
    """The fields of a block that find its nodes by pattern."""
    plan = None if tensor_parallel is None else write_value(tensor_parallel, "tensor_parallel")
    return {"init": write_values(init or {}), "trainable": write_trainable(trainable), "tensor_parallel": plan}


def write_param(name: str, given: Value | Param) -> spec_pb2.Param:
    param = given if isinstance(given, Param) else Param(default=given, optional=given is None)
    default = None if param.default is None else write_value(param.default, name)
    return spec_pb2.Param(
        name=name, type=param.type or "", default=default, role=param.role, optional=param.optional, doc=param.doc
    )
