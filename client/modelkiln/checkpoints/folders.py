"""The checkpoint at a path: a safetensors file, an index and its shards, or what transformers takes of a folder."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from modelkiln.checkpoints import distributed
from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.checkpoints.header import refuse_pointer
from modelkiln.checkpoints.safetensors_file import SafetensorsFile
from modelkiln.errors import FileError, InvalidRequestError
from modelkiln.files import CONFIG_NAME, INDEX_SUFFIX, WEIGHTS_NAMES, check_regular, file_errors, read_file

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.safetensors")
_PICKLE = re.compile(r"(?!training_args|optimizer|scheduler|rng_state|scaler).*\.(bin|pt|pth|ckpt)")


class Found(NamedTuple):
    files: list[CheckpointFile]
    paths: list[Path]
    """Everything that is read for it, which no output may replace."""


def checkpoint_at(path: Path) -> Found:
    if os.path.isdir(path):  # noqa: PTH112 - Path raises on a name that is too long
        return _in_folder(path)
    if path.suffix == ".json":
        return _from_index(path)
    return Found([SafetensorsFile(path)], [path])


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if it holds something other than an object."""
    check_regular(path)
    refuse_pointer(path, content := read_file(path))
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not JSON: {error}") from None
    return data if isinstance(data, dict) else {}


def _in_folder(folder: Path) -> Found:
    with file_errors("read", folder):
        names = sorted(each.name for each in folder.iterdir() if not each.name.startswith("."))
    if chosen := _named_by_config(folder) or next((name for name in WEIGHTS_NAMES if name in names), None):
        return _from_index(folder / chosen) if chosen.endswith(".json") else _from_shards([folder / chosen])
    if distributed.is_distributed_checkpoint(folder):
        file = distributed.DistributedFile(folder.absolute())
        return Found([file], list(file.parts))
    indexes = [name for name in names if INDEX_SUFFIX.removesuffix("json") in name and name.endswith(".json")]
    if indexes:
        return _from_index(folder / _only(folder, indexes))
    files = [name for name in names if name.endswith(".safetensors")]
    if shards := [found for name in files if (found := _SHARD.fullmatch(name))]:
        _only(folder, list({(each["stem"], each["count"]): each[0] for each in shards}.values()))
        stem, count = shards[0]["stem"], int(shards[0]["count"])
        first = min(int(shards[0]["number"]), 1)  # Some count from 0, and then give the count or the last number.
        numbers = range(first, max(first + count, int(shards[-1]["number"]) + 1))
        return _from_shards([folder / f"{stem}-{number:05}-of-{count:05}.safetensors" for number in numbers])
    # Opening a pickle gives the error that says how to convert it.
    if files := files or [name for name in names if _PICKLE.fullmatch(name)][:1]:
        return _from_shards([folder / _only(folder, files)])
    hint = f"for seeded weights, give {folder / CONFIG_NAME} as the spec, and no weights"
    raise FileError(f"{folder} holds no weights" + (f"\n  hint: {hint}" if CONFIG_NAME in names else ""))


def _named_by_config(folder: Path) -> str | None:
    """transformers lets a config name its weights. Whatever else is wrong with a config, the server reports."""
    try:
        name = _read_json(folder / CONFIG_NAME).get("transformers_weights")
    except (FileError, InvalidRequestError):
        return None
    return _within_folder(name, folder / CONFIG_NAME) if isinstance(name, str) else None


def _only(folder: Path, names: list[str]) -> str:
    if len(names) > 1:
        raise InvalidRequestError(
            f"{folder} holds several checkpoints, such as {names[0]} and {names[1]}\n"
            "  hint: give the file, the files or the index that you mean as the weights"
        )
    return names[0]


def _from_shards(paths: list[Path]) -> Found:
    return Found([*_open_shards(paths, "")], paths)


def _open_shards(paths: list[Path], listed_by: str) -> list[SafetensorsFile]:
    if (len(paths) > 1 or listed_by) and (missing := [path for path in paths if not os.path.exists(path)]):  # noqa: PTH110
        others = f", and so are {len(missing) - 1:,} more of the {len(paths):,}" if len(missing) > 1 else ""
        raise FileError(f"the shard {missing[0]}{listed_by} is missing{others}\n  hint: copy or download it again")
    return list(map(SafetensorsFile, paths))


def _from_index(index: Path) -> Found:
    places = _read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
        raise InvalidRequestError(
            f"{index} is not the index of a checkpoint: it has no weight_map from keys to files\n"
            "  hint: give a safetensors file, an index such as model.safetensors.index.json, or a folder"
        )
    names = sorted(set(places.values()))
    paths = [index.parent / _within_folder(name, index) for name in names]
    shards = dict(zip(names, _open_shards(paths, f", which {index.name} lists,"), strict=True))
    for key, name in places.items():
        if key not in shards[name].spans:
            raise InvalidRequestError(
                f"{index} disagrees with its shards: it puts {key!r:.200} in {name}, which does not hold it\n"
                "  hint: they may be from different saves; copy them again, or give the shards themselves as weights"
            )
    return Found([*shards.values()], [index, *paths])


def _within_folder(name: str, named_by: Path) -> str:
    """Judged by the name alone: in the hub's cache, every file is a link to another folder."""
    forms = PurePosixPath(name), PureWindowsPath(name)
    if not name.isprintable() or not forms[0].parts or any(form.anchor or ".." in form.parts for form in forms):
        raise InvalidRequestError(f"{named_by} names {name!r:.200}, which is outside its folder, and is not read")
    return name
