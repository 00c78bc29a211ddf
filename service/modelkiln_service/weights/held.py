"""What a checkpoint holds: a table of its tensors from all its headers, and the names that their keys stand for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from modelkiln.weights.expressions import Expression, SourceFile, Stored
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.spec.key_rules import Conversion, KeyRule
from modelkiln_service.weights.checkpoint import Checkpoint, CheckpointFile
from modelkiln_service.weights.folding import counted, shortened
from modelkiln_service.weights.header import Header, parse_header, read_header

# What mlnode, torch.compile, activation checkpointing and FSDP put into keys, wherever they wrap a module.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_layers|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_DATA_PARALLEL = "module."


@dataclass(frozen=True, slots=True)
class Held:
    tensors: Mapping[str, Expression]
    """By the files' own keys, without those that are ignored."""
    aliases: Container[str]
    """The keys that a writer left out, since they are the same tensor as a stored one."""
    warnings: tuple[Diagnostic, ...]


def read_held(checkpoint: Checkpoint) -> Held:
    """Reads only headers. Raises `DiagnosticError` for the first file that is not whole, or for a key in two."""
    stored: dict[str, Expression] = {}
    aliased: dict[str, Expression] = {}
    repeated: dict[str, tuple[str, str]] = {}
    for file in checkpoint.files:
        header = _header(file)
        source = SourceFile(file.name, file.digest, header.file_bytes)
        for key, (dtype, shape, offset_bytes, _) in header.tensors.items():
            if key in stored and isinstance(first := stored[key].source, Stored):
                repeated.setdefault(key, (first.file.name, file.name))
            stored[key] = Expression(dtype, shape, Stored(source, offset_bytes, dtype))
        aliased |= {alias: stored[key] for alias, key in header.aliases.items()}
    tensors = stored | aliased | stored
    ignored = {pattern.text: [key for key, _ in pattern.bindings(tensors)] for pattern in checkpoint.ignore}
    warnings = tuple(_unmatched(text, tensors) for text, keys in ignored.items() if not keys)
    for keys in ignored.values():
        for key in keys:
            tensors.pop(key, None)
            repeated.pop(key, None)
    if repeated:
        raise _in_two_files(repeated)
    return Held(tensors, aliased.keys() - stored.keys(), warnings)


def names_of(
    keys: Iterable[str], checkpoint: Checkpoint, places: Container[str], rules: Sequence[KeyRule]
) -> dict[str, str]:
    """Each key once it is renamed, and rid of what wrappers add, unless a key rule matches it only with that."""
    renamed = {key: checkpoint.renamed(key) for key in keys}
    patterns = [pattern for rule in rules if isinstance(rule, Conversion) for pattern in rule.old]
    # A node may be called `module`. That a key fits once it is renamed says nothing of how the file spells the rest.
    fits = any(name == key and (name in places or _unwrapped(name) in places) for key, name in renamed.items())
    prefix = "" if fits else _DATA_PARALLEL

    def spelled(name: str) -> str:
        spellings = name, (plain := _unwrapped(name)), name.removeprefix(prefix), plain.removeprefix(prefix)
        if placed := next((each for each in spellings if each in places), None):
            return placed
        shortest = spellings[-1]
        is_named = name != shortest and any(each.matches(name) and not each.matches(shortest) for each in patterns)
        return name if is_named else shortest

    return {key: spelled(name) for key, name in renamed.items()}


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).replace("/", ".")


def _header(file: CheckpointFile) -> Header:
    if file.path is None:
        return parse_header(file.header, file.size_bytes, file.name)
    header = read_header(file.path, file.name)
    if file.size_bytes not in (0, header.file_bytes):
        message = f"{file.name} has {file.size_bytes:,} bytes in the request, and its upload has {header.file_bytes:,}"
        raise DiagnosticError(Diagnostic(Code.INVALID_CHECKPOINT, message))
    return header


def _unmatched(pattern: str, keys: Iterable[str]) -> Diagnostic:
    """The likely mistake is a pattern for only a part of the keys that were meant."""
    hint = "a pattern must match the whole of a key, as the files spell it"
    if key := next((key for key in keys if pattern in key), None):
        wider = f"{'' if key.startswith(pattern) else '*'}{pattern}{'' if key.endswith(pattern) else '*'}"
        hint += f": {wider!r} matches {shortened(key)}"
    return Diagnostic(Code.UNUSED_PATTERN, f"no key of the checkpoint matches --ignore {pattern!r}", hint=hint)


def _in_two_files(repeated: Mapping[str, tuple[str, str]]) -> DiagnosticError:
    by_files: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for key, files in repeated.items():
        by_files[files].append(key)
    ((first, second), keys), *others = by_files.items()
    message = f"{first} and {second} both hold {counted(keys)}"
    if others:
        message += f"; other files repeat {len(repeated) - len(keys):,} more"
    hint = "give the files of one checkpoint only"
    return DiagnosticError(Diagnostic(Code.INVALID_CHECKPOINT, message, hint=hint))
