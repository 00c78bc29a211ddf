"""What a caller's `weights` name: folders, files, the hub, a state dict or an earlier build."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from modelkiln.checkpoints import hub
from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.checkpoints.folders import Found, checkpoint_at
from modelkiln.checkpoints.state_dict import StateDictFile
from modelkiln.errors import FileError, InvalidRequestError
from modelkiln.manifest import MANIFEST_NAME, Manifest, is_digest
from modelkiln.settings import StrPath, user_path
from modelkiln.text import as_text, printable

Weights: TypeAlias = StrPath | Iterable[StrPath] | Mapping[str, Any] | Manifest
OpenBuild: TypeAlias = Callable[[Manifest | str | Path], list[CheckpointFile]]


def find_weights(weights: Weights, open_build: OpenBuild) -> Found:
    """A file that is named twice is taken once."""
    if isinstance(weights, Manifest) or is_digest(weights):
        return Found(open_build(weights), [])
    if isinstance(weights, Mapping):
        return Found([StateDictFile(weights)], [])
    if isinstance(weights, str | os.PathLike) and (path := user_path(weights)).name == MANIFEST_NAME:
        files = open_build(path)
        return Found(files, [path, *(file.path for file in files if file.path)])
    found = [checkpoint_at(path) for path in _paths(weights)]
    distinct = {os.path.realpath(file.path or ""): file for each in found for file in each.files}
    return Found(_named_apart(list(distinct.values())), [path for each in found for path in each.paths])


def _paths(weights: Any) -> list[Path]:
    given = list(weights) if isinstance(weights, list | tuple | set | Iterator) else [weights]
    if not given:
        raise InvalidRequestError("the list of weights is empty")
    for each in given:
        if not isinstance(each, str | os.PathLike):
            hint = ": pass its state_dict()" if hasattr(each, "state_dict") else ""
            raise TypeError(f"expected paths, a state dict or a manifest as weights, not {type(each).__name__}{hint}")
        if not os.fspath(each):  # Usually a shell variable that is not set. As a path, it is the current folder.
            raise FileError("cannot read the weights: their name is empty")
    return [hub.fetch(each, weights=True) if hub.is_hub_name(each) else user_path(each) for each in given]


def _named_apart(files: list[CheckpointFile]) -> list[CheckpointFile]:
    """Files from several folders may share a name, and the server needs each to be unique and printable."""
    names: set[str] = set()
    for number, file in enumerate(files, 1):
        file.name = printable(as_text(file.name))
        while file.name in names:
            file.name = f"{number}/{file.name}"
        names.add(file.name)
    return files
