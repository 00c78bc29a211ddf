"""A cache of what importing and probing plugins found: an LRU in memory, over JSON files that all processes share.

A key is plain data that includes the fingerprint of the code that it is about, so a value never goes stale. Losing one
costs only time, so a damaged file or a read-only disk is not an error.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

from cachetools import LRUCache

FOLDER_NAME = "registry-v4"
"""Raise the number whenever a value changes in form or meaning, so that older files are never read."""

_MAX_IN_MEMORY = 4096
_MAX_IN_EACH_SHARD = 128


class ProbeCache:
    def __init__(self, cache_dir: Path | None) -> None:
        self._folder = cache_dir / FOLDER_NAME if cache_dir else None
        self._memory: LRUCache[str, Any] = LRUCache(_MAX_IN_MEMORY)
        self._lock = Lock()  # Libraries are indexed on several threads.

    def get(self, key: object) -> Any:
        """The value, or None."""
        name = digest(key)
        with self._lock:
            if name not in self._memory and self._folder:
                with suppress(OSError, ValueError, KeyError, TypeError):
                    stored = json.loads((self._folder / name[:2] / f"{name}.json").read_bytes())
                    if stored["checksum"] == digest(stored["value"]):
                        self._memory[name] = stored["value"]
            return self._memory.get(name)

    def put(self, key: object, value: object) -> Any:
        """Returns the value as `get` will: with lists for tuples."""
        name, value = digest(key), json.loads(json.dumps(value))
        if self._folder:
            with suppress(OSError):
                shard = self._folder / name[:2]
                replace_file(shard / f"{name}.json", json.dumps({"checksum": digest(value), "value": value}))
                for old in sorted(shard.iterdir(), key=os.path.getmtime)[:-_MAX_IN_EACH_SHARD]:
                    old.unlink()
        with self._lock:
            self._memory[name] = value
        return value

    def forget(self, key: object) -> None:
        """Makes the next `get` read the disk, where another process may have put a newer value."""
        with self._lock:
            self._memory.pop(digest(key), None)


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def replace_file(path: Path, text: str) -> None:
    """Writes atomically: a reader sees the whole old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (Path(scratch) / path.name).write_text(text, encoding="utf-8")
        (Path(scratch) / path.name).replace(path)
