"""Where hub downloads go: an LRU cache within the server's cache folder, or the user's own Hugging Face cache.

Each revision of a model has a folder of its own, and is evicted whole. The user's cache is never pruned.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from modelkiln_service.locks import in_use, unused
from modelkiln_service.registry.probe_cache import digest
from modelkiln_service.registry.settings import RegistrySettings

_FOLDER_NAME = "hub-v1"
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


class ModelCache(NamedTuple):
    folder: Path | None = None
    """The `cache_dir` for huggingface_hub. None is the user's own."""
    capacity_bytes: int = 0

    def make_room(self, incoming_bytes: int) -> None:
        """Evicts other models, except those in use. A model that is larger than the cache is still downloaded."""
        if self.folder is None:
            return
        found = sorted(_scan(self.folder.parent))
        sizes = {folder: size_bytes for _, size_bytes, folder in found}
        for folder in unused(list(sizes)):
            if sum(sizes.values()) + incoming_bytes > self.capacity_bytes:
                shutil.rmtree(folder, ignore_errors=True)
                del sizes[folder]


@contextmanager
def model_cache(settings: RegistrySettings, name: str, revision: str) -> Iterator[ModelCache]:
    """The cache for one model, which is not evicted meanwhile."""
    if settings.cache_dir is None or _belongs_in_users_cache(name):
        yield ModelCache()
        return
    root = settings.cache_dir / _FOLDER_NAME
    for folder in unused(root.glob("*")):
        for abandoned in folder.rglob("*.incomplete"):  # A killed worker's download, which is never resumed.
            abandoned.unlink()
    with in_use(folder := root / digest([name, revision])[:32]):
        os.utime(folder)
        yield ModelCache(folder, settings.max_hub_cache_bytes)


def _belongs_in_users_cache(name: str) -> bool:
    """If the user has chosen a place for downloads, or has this model already."""
    from huggingface_hub import constants

    theirs = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    return any(map(os.environ.get, _CACHE_VARIABLES)) or os.access(theirs, os.F_OK)


def _scan(root: Path) -> Iterator[tuple[int, int, Path]]:
    """When each model was last used, its size, and its folder."""
    for folder in root.iterdir():
        size_bytes = 0
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):
                    size_bytes += Path(parent, name).lstat().st_size
        with suppress(FileNotFoundError):
            yield folder.stat().st_mtime_ns, size_bytes, folder
