"""Recipe: the source of each of a build's tensors, and its file format, which recipe.proto specifies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, fields
from typing import NamedTuple, TypeAlias

import numpy as np

from modelkiln.errors import LoadError
from modelkiln.manifest import Manifest
from modelkiln.v1 import recipe_pb2 as pb
from modelkiln.weights.boxes import Box, Runs
from modelkiln.weights.derived import expression_filler
from modelkiln.weights.elements import STORAGE, Array, Filler
from modelkiln.weights.expression_messages import read_expression, read_stored, write_expression, write_stored
from modelkiln.weights.expressions import Expression, leaves, source_files
from modelkiln.weights.expressions import SourceFile as SourceFile
from modelkiln.weights.expressions import Stored as Stored
from modelkiln.weights.initialisers import Constant, Distribution, Eye, Normal, TruncatedNormal, Uniform, Values
from modelkiln.weights.seeded import KnownAnswer, known_answer, seeded_filler, with_zero_row
from modelkiln.weights.stored import Read, stored_filler

_VERSION = 1
_KINDS = {"uniform": Uniform, "normal": Normal, "truncated_normal": TruncatedNormal, "eye": Eye, "values": Values}
"""The initialisers whose messages have the same fields, by their names in the proto."""


class Seeded(NamedTuple):
    initialiser: Distribution
    seed: int
    zero_row: int | None = None
    known_answer: KnownAnswer | None = None
    """What the writer of a recipe file made of this initialiser."""


class Copy(NamedTuple):
    """A second source of a tensor, such as a tied head that was saved too. It must give the same bytes."""

    key: str
    expression: Expression


class RecipeTensor(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    source: Seeded | Stored | Expression
    copies: tuple[Copy, ...] = ()

    @property
    def files(self) -> tuple[SourceFile, ...]:
        """The files that this tensor's filler reads."""
        return source_files(*self._expressions())

    @property
    def is_local(self) -> bool:
        """Whether it needs a file that was not uploaded, so that only a rank can make it."""
        return any(not file.digest for file in self.files)

    @property
    def stored(self) -> list[Expression]:
        """The stored tensors that its filler reads."""
        return [leaf for expression in self._expressions() for leaf in leaves(expression)]

    def filler(self, reader: Callable[[SourceFile], Read] | None = None, box: Box | None = None) -> Filler:
        """Any but a seeded tensor needs `reader`. The filler raises `LoadError` where a copy differs.

        Given the `box` that it will be asked for, it reads a transposed tensor in bands of tens of megabytes.
        """
        if isinstance(source := self.source, Seeded):
            filler = seeded_filler(source.initialiser, self.dtype, source.seed, self.name)
            return filler if source.zero_row is None else with_zero_row(filler, source.zero_row, self.shape)
        assert reader is not None
        reads = {file: reader(file) for file in self.files}

        def leaf(stored: Stored, dtype: str) -> Filler:
            return stored_filler(reads[stored.file], stored.offset_bytes, stored.dtype, dtype)

        filler, *others = (expression_filler(each, self.dtype, leaf, box) for each in self._expressions())
        for copy, other in zip(self.copies, others, strict=True):
            filler = _compared(filler, other, self.name, copy.key)
        return filler

    def _expressions(self) -> list[Expression]:
        if isinstance(source := self.source, Seeded):
            return []
        own = Expression(source.dtype, self.shape, source) if isinstance(source, Stored) else source
        return [own, *(copy.expression for copy in self.copies)]


Recipe: TypeAlias = Mapping[str, RecipeTensor]
"""By state-dict key, aliases included."""


def recipe_source(expression: Expression) -> Stored | Expression:
    """A plain `Stored` where that says the same, since every release can read one."""
    return expression.source if isinstance(expression.source, Stored) else expression


def safetensors_recipe(manifest: Manifest) -> Recipe | None:
    """The recipe that takes every tensor from a build's model.safetensors, if it has one."""
    if (found := manifest.file("safetensors")) is None:
        return None
    file = SourceFile(found.name, found.digest, found.size_bytes)
    return _by_key(
        RecipeTensor(t.name, tuple(t.aliases), t.dtype, tuple(t.shape), Stored(file, t.offset_bytes, t.dtype))
        for t in manifest.tensors
    )


def gives_known_answers(tensors: Iterable[RecipeTensor]) -> bool:
    """Whether this machine's arithmetic agrees with that of the recipe's writer, for these tensors' initialisers."""
    sources = {(t.source._replace(zero_row=None), t.dtype) for t in tensors if isinstance(t.source, Seeded)}
    return all(known_answer(each.initialiser, dtype, each.seed) == each.known_answer for each, dtype in sources)


def write_recipe(tensors: Iterable[RecipeTensor], seed: int) -> bytes:
    message = pb.Recipe(recipe_version=_VERSION, seed=seed)
    initialisers: dict[tuple[str, str], int] = {}
    files: dict[SourceFile, int] = {}
    for tensor in tensors:
        entry = message.tensors.add(name=tensor.name, aliases=tensor.aliases, dtype=tensor.dtype, shape=tensor.shape)
        match tensor.source:
            case Seeded(initialiser=initialiser, zero_row=zero_row):
                # By repr, since 0.0 and -0.0 are equal.
                index = initialisers.setdefault((repr(initialiser), tensor.dtype), len(initialisers))
                if index == len(message.initialisers):
                    message.initialisers.append(_write_initialiser(initialiser, tensor.dtype, seed))
                entry.seeded.CopyFrom(pb.SeededSource(initialiser=index, zero_row=zero_row))
            case Stored():
                write_stored(tensor.source, entry.stored, files)
            case Expression():
                write_expression(tensor.source, entry.expression, files)
        for key, expression in tensor.copies:
            write_expression(expression, entry.copies.add(key=key).expression, files)
    message.files.extend(pb.SourceFile(**file._asdict()) for file in files)
    return message.SerializeToString(deterministic=True)


def read_recipe(content: bytes) -> Recipe:
    """Leaves out the tensors that only a newer release knows how to make: all of them, if the version is newer."""
    message = pb.Recipe.FromString(content)
    if message.recipe_version != _VERSION:
        return {}
    initialisers = list(map(_read_initialiser, message.initialisers))
    answers = [KnownAnswer(each.known_values, each.known_checksum) for each in message.initialisers]
    files = [SourceFile(file.name, file.digest, file.size_bytes) for file in message.files]

    def source(tensor: pb.RecipeTensor) -> Seeded | Stored | Expression | None:
        seeded, stored = tensor.seeded, tensor.stored
        if tensor.HasField("seeded") and (initialiser := initialisers[seeded.initialiser]):
            zero_row = seeded.zero_row if seeded.HasField("zero_row") else None
            return Seeded(initialiser, message.seed, zero_row, answers[seeded.initialiser])
        if tensor.HasField("stored") and {stored.dtype, tensor.dtype} <= STORAGE.keys():
            return read_stored(stored, files)
        if tensor.HasField("expression") and tensor.dtype in STORAGE:
            return read_expression(tensor.expression, files)
        return None

    def copies(tensor: pb.RecipeTensor) -> tuple[Copy, ...]:
        return tuple(
            Copy(each.key, made) for each in tensor.copies if (made := read_expression(each.expression, files))
        )

    return _by_key(
        RecipeTensor(each.name, tuple(each.aliases), each.dtype, tuple(each.shape), known, known_copies)
        for each in message.tensors
        if (known := source(each)) and len(known_copies := copies(each)) == len(each.copies)
    )


def tie_conflict(key: str, other: str) -> tuple[str, str]:
    """The message and the hint for two copies that differ, whether the server or a rank compared them."""
    return (
        f"{key} and {other} are one tensor in the model, and differ in the checkpoint",
        "to load both, remove the tie (for a config.json, --set tie_word_embeddings=false) or the rename that joins "
        "them; ignore one only if the trained model did not use it",
    )


def _compared(filler: Filler, copy: Filler, name: str, key: str) -> Filler:
    def fill(runs: Runs, out: Array) -> None:
        filler(runs, out)
        copy(runs, other := np.empty_like(out))
        if not np.array_equal(out.view(np.uint8), other.view(np.uint8)):
            raise LoadError("\n  hint: ".join(tie_conflict(name, key)))

    return fill


def _by_key(tensors: Iterable[RecipeTensor]) -> Recipe:
    return {key: tensor for tensor in tensors for key in (tensor.name, *tensor.aliases)}


def _write_initialiser(initialiser: Distribution, dtype: str, seed: int) -> pb.Initialiser:
    values, checksum = known_answer(initialiser, dtype, seed)
    message = pb.Initialiser(dtype=dtype, known_values=values, known_checksum=checksum)
    if isinstance(initialiser, Constant):
        message.constant = initialiser.value
    else:
        (name,) = (name for name, kind in _KINDS.items() if isinstance(initialiser, kind))
        getattr(message, name).CopyFrom(type(getattr(message, name))(**asdict(initialiser)))
    return message


def _read_initialiser(message: pb.Initialiser) -> Distribution | None:
    if (name := message.WhichOneof("kind")) is None or message.dtype not in STORAGE:
        return None
    if name == "constant":
        return Constant(message.constant)
    if name == "values":
        return Values(tuple(message.values.values))
    kind, numbers = _KINDS[name], getattr(message, name)
    initialiser: Distribution = kind(*(getattr(numbers, field.name) for field in fields(kind)))
    return initialiser
