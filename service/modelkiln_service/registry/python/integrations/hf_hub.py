"""Hugging Face Hub access: the allowlist of models, and their downloads. Only configs and safetensors are fetched."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.settings import full_path
from modelkiln_service.diagnostics import Code, Problem, closest
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.installed import stamps
from modelkiln_service.registry.plugin_manager import PluginManager
from modelkiln_service.registry.probe_cache import digest
from modelkiln_service.registry.python.integrations.hf_cache import ModelCache, model_cache

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_WHOLE, _SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
_GENERATION_CONFIG = "generation_config.json"
# How long a branch's commit is cached.
_BRANCH_SECONDS = 3600


class Snapshot(NamedTuple):
    """A model at one revision."""

    name: str
    """Its id, or its folder's path."""
    revision: str
    """A commit, or a fingerprint of the folder."""
    is_folder: bool
    config: dict[str, Any]
    has_safetensors: bool
    generation_config: dict[str, Any] | None


def resolve(manager: PluginManager, name: str, param: str) -> Snapshot:
    for allowed in manager.settings.allowed_models:
        folder = full_path(allowed)
        if folder.is_dir():
            if name in (allowed, str(folder)):
                return _folder_snapshot(manager, folder)
            continue
        pattern, _, revision = allowed.partition("@")
        is_owners = pattern.endswith("/*") and name.startswith(pattern[:-1])
        if _HUB_ID.fullmatch(name) and (name == pattern or is_owners):
            return _hub_snapshot(manager, name, revision or "main")
    likely = closest(name, (allowed.partition("@")[0] for allowed in manager.settings.allowed_models))
    guess = f"did you mean {likely}? If not, " if likely and _HUB_ID.fullmatch(likely) else ""
    hint = f"{guess}an operator who trusts it can start the server with --allow-model {name:.200}"
    raise Problem(Code.FACTORY_NOT_ALLOWED, f"names {name:.200}, a model that this server does not allow", hint, param)


@contextmanager
def fetched_weights(manager: PluginManager, snapshot: Snapshot) -> Iterator[Path]:
    """A folder that holds the model's safetensors, and is not evicted meanwhile."""
    if snapshot.is_folder:
        yield Path(snapshot.name)
        return
    name, commit = snapshot.name, snapshot.revision
    with ExitStack() as held:
        with _fetching(name):
            cache = held.enter_context(model_cache(manager.settings, name, commit))
            folder = _download(cache, name, "config.json", commit).parent
            missing = [file for file in _weight_files(cache, name, commit) if not (folder / file).exists()]
            if cache.folder:
                cache.make_room(sum(_size_bytes(name, file, commit) for file in missing))
            for file in missing:
                _download(cache, name, file, commit)
        yield folder


@contextmanager
def offline() -> Iterator[None]:
    """Some configs and models look up a backbone on the hub when they are made. Within this, they fail instead."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _folder_snapshot(manager: PluginManager, folder: Path) -> Snapshot:
    def read() -> Snapshot | None:
        try:
            config = json.loads((folder / "config.json").read_bytes())
            generation = folder / _GENERATION_CONFIG
            generation_config = json.loads(generation.read_bytes()) if generation.exists() else None
        except (OSError, ValueError):
            return None
        # Reading gigabytes of weights would hold up validation, so they are known by their sizes and times.
        weights = [stamp[1:3] for stamp in stamps(map(str, sorted(folder.glob("model*.safetensors*"))))]
        return Snapshot(str(folder), digest([config, weights])[:16], True, config, bool(weights), generation_config)

    snapshot: Snapshot | None = manager.watch(folder, read)
    if snapshot is None:
        raise Problem(Code.PLUGIN_FAILED, f"names a folder whose config.json or {_GENERATION_CONFIG} cannot be read")
    return snapshot


def _hub_snapshot(manager: PluginManager, name: str, revision: str) -> Snapshot:
    def compute() -> Snapshot:
        with _fetching(name), model_cache(manager.settings, name, revision) as cache:
            config = _download(cache, name, "config.json", revision)
            cache.make_room(0)
            commit = config.parent.name
            has_safetensors = any(_exists(cache, name, file, commit) for file in (_WHOLE, _SHARD_INDEX))
            generation_config = None
            if _exists(cache, name, _GENERATION_CONFIG, commit):
                generation_config = json.loads(_download(cache, name, _GENERATION_CONFIG, commit).read_bytes())
            return Snapshot(name, commit, False, json.loads(config.read_bytes()), has_safetensors, generation_config)

    period = 0 if _COMMIT.fullmatch(revision) else manager.watch("period", lambda: time.time() // _BRANCH_SECONDS)
    return Snapshot(*manager.memoise(("snapshot", name, revision, period), compute))


def _weight_files(cache: ModelCache, name: str, commit: str) -> list[str]:
    if _exists(cache, name, _WHOLE, commit):
        return [_WHOLE]
    index = json.loads(_download(cache, name, _SHARD_INDEX, commit).read_bytes())
    shards = sorted(set(index["weight_map"].values()))
    for shard in shards:
        if not shard.endswith(".safetensors"):
            raise ValueError(f"its weights are in {shard}, which is not a safetensors file")
    return shards


def _download(cache: ModelCache, name: str, file: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file, revision=revision, cache_dir=cache.folder))


def _size_bytes(name: str, file: str, commit: str) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    return get_hf_file_metadata(hf_hub_url(name, file, revision=commit)).size or 0


def _exists(cache: ModelCache, name: str, file: str, commit: str) -> bool:
    from huggingface_hub import constants, file_exists, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(try_to_load_from_cache(name, file, cache_dir=cache.folder, revision=commit), str):
        return True
    try:
        return not constants.HF_HUB_OFFLINE and file_exists(name, file, revision=commit)
    except HfHubHTTPError as error:
        # A mirror answers without the header by which the client knows a missing file.
        if error.response.status_code != HTTPStatus.NOT_FOUND:
            raise
        return False


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Problem(Code.PLUGIN_FAILED, f"names {name}, which could not be fetched: {summary(error)}") from None
