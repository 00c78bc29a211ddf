"""Inference of an MLnode model's inputs. The file gives one shape and no dtype, so the rest comes from their use."""

import keyword
import re
from collections.abc import Mapping as Table
from collections.abc import Sequence

from modelkiln_service.diagnostics import Code, Origin
from modelkiln_service.spec.fields import Fields, Mapping
from modelkiln_service.spec.literals import unique_name
from modelkiln_service.spec.mlnode.graph import Vertex
from modelkiln_service.spec.mlnode.vocabulary import ANY_SIZE, EXTENSION_KEY, OPS
from modelkiln_service.spec.model import Block, Input, Node
from modelkiln_service.spec.native import read_input

_BATCH = "B"
_LOOKUPS = frozenset({"Embedding", "EmbeddingBag"})
_KEEP_INTEGERS = OPS.keys() - {"Divide"} | {"Identity"}


def read_inputs(
    data: Mapping, origin: Origin, fields: Fields, vertices: list[Vertex], model: Block, blocks: Table[str, Block]
) -> tuple[Input, ...]:
    shape = _read_shape(data, origin.at("input_shape"), fields)
    # A Hugging Face model reads token ids if it is given [batch, length], and pixels or spectra otherwise.
    lookups = _LOOKUPS | {"hf_model", "hf_config"} if len(shape) == 2 else _LOOKUPS
    integers = _IntegerInputs(blocks, lookups, fields.limits.max_nesting).of(model)
    noted = [read_input(v.id, v.data.get(EXTENSION_KEY), v.origin.at(EXTENSION_KEY), fields) for v in vertices]
    # What our writer stated no longer holds if input_shape has been edited since.
    is_unedited = _fixed_sizes(common_shape([item for item in noted if item.shape is not None])) == _fixed_sizes(shape)
    inputs = []
    for position, (vertex, stated) in enumerate(zip(vertices, noted, strict=True)):
        if stated.shape is not None and is_unedited:
            inputs.append(stated)
            continue
        own_shape = tuple(_own_size(size, position, shape) for size in shape)
        dtype = "int64" if vertex.id in integers else stated.dtype
        inputs.append(Input(name=vertex.id, shape=own_shape, dtype=dtype, origin=origin.at("input_shape")))
    return tuple(inputs)


def common_shape(inputs: Sequence[Input]) -> list[int | str]:
    """The one `input_shape` that all these inputs fit."""
    axes = zip(*(item.shape or () for item in inputs), strict=False)
    return [sizes[0] if len(set(_fixed_sizes(sizes))) == 1 else ANY_SIZE for sizes in axes]


def _fixed_sizes(shape: Sequence[int | str]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


def _own_size(size: int | str, position: int, shape: list[int | str]) -> int | str:
    """mlnode never compares one input with another, so only the batch is taken to be the same in all."""
    if position == 0 or isinstance(size, int) or size == _BATCH:
        return size
    return unique_name(f"{size}_{position + 1}", shape)


def _read_shape(data: Mapping, origin: Origin, fields: Fields) -> list[int | str]:
    written = fields.sequence(data, "input_shape", Origin(origin.source))
    if len(written) > (most := 64):
        message = f"input_shape has {len(written):,} axes, and torch allows {most}"
        raise fields.fatal(origin, Code.INVALID_VALUE, message)
    shape: list[int | str] = []
    for axis, value in enumerate(written):
        size = (ANY_SIZE if axis else _BATCH) if value == -1 else fields.size(value, origin.at(axis))
        if isinstance(size, str) and re.fullmatch(r"[0-9]{1,18}", size):
            message = f'"{size}" is read as the size {size}; mlnode takes it for a symbol'
            fields.add(origin.at(axis), Code.GUESSED_SYNTAX, message, hint="remove the quotes")
            size = int(size)
        elif isinstance(size, str) and (not size.isidentifier() or keyword.iskeyword(size) or size == "_"):
            name = re.sub(r"[^A-Za-z0-9]+", "_", size).strip("_")
            usable = name.isidentifier() and not keyword.iskeyword(name)
            size = unique_name(name if usable else f"D{axis}", [*written, *shape])
        shape.append(size)
    return shape


class _IntegerInputs:
    """Which inputs of a block reach an embedding through ops that keep their dtype."""

    def __init__(self, blocks: Table[str, Block], lookups: frozenset[str], max_nesting: int) -> None:
        self._blocks = blocks
        self._readers = {*lookups, *blocks, "NnModule"}
        """The node types that may read integers."""
        self._levels_left = max_nesting
        self._found: dict[int, set[str]] = {}

    def of(self, block: Block) -> set[str]:
        if id(block) not in self._found:
            self._found[id(block)] = set()  # A library's block may contain itself.
            self._levels_left -= 1
            self._found[id(block)] = self._trace(block) if self._levels_left >= -1 else set()
            self._levels_left += 1
        return self._found[id(block)]

    def _trace(self, block: Block) -> set[str]:
        pending = [item.name for item in block.inputs if item.dtype in ("int64", "integer")]
        for position, node in enumerate(block.nodes):
            if node.type in self._readers:
                first_input = _input_names(block)[:1] if position == 0 and node.inputs is None else []
                pending += self._read_as_integers(node, first_input)
        nodes = {node.id: node for node in block.nodes} if pending else {}
        reached = set()
        while pending:
            ref = pending.pop()
            if ref not in reached:
                reached.add(ref)
                producer = nodes.get(ref) or nodes.get(ref.rpartition(".")[0])
                if producer and producer.type in _KEEP_INTEGERS:
                    pending += [wire.ref for wire in producer.inputs or ()]
        return reached

    def _read_as_integers(self, node: Node, default_refs: list[str]) -> list[str]:
        wires = node.inputs or ()
        refs = [wire.ref for wire in wires] or default_refs
        if body := self._blocks.get(node.type or ""):
            ports = [wire.port for wire in wires] if wires and wires[0].port else _input_names(body)
            return [ref for ref, port in zip(refs, ports, strict=False) if port in self.of(body)]
        factory = str(node.params.get("factory")).rpartition(":")[2]
        return refs[:1] if node.type != "NnModule" or factory in _LOOKUPS else []


def _input_names(block: Block) -> list[str]:
    return [item.name for item in block.inputs] or ["x"]
