"""What importing a plugin has taught us, kept so that no process need import it to ask again.

A question is plain data that includes the fingerprint of the code it is about, so an answer never goes stale; it only
stops being asked for. Losing one costs time and nothing else, so a damaged file or a read-only disk is not an error.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

FOLDER_NAME = "registry-v4"
"""Its number rises whenever an answer changes in form or meaning, so that older ones are never read."""

_KEPT_IN_MEMORY = 4096
_KEPT_IN_EACH_SHARD = 128


class ProbeCache:
    def __init__(self, cache_dir: Path | None) -> None:
        self._folder = cache_dir / FOLDER_NAME if cache_dir else None
        self._remembered: dict[str, Any] = {}

    def get(self, question: object) -> Any:
        """The answer, or None."""
        key = digest(question)
        answer = self._remembered.get(key)
        if answer is None and self._folder:
            with suppress(OSError, ValueError, KeyError, TypeError):
                record = json.loads((self._folder / key[:2] / f"{key}.json").read_bytes())
                if record["checksum"] == digest(record["answer"]):
                    answer = self._remember(key, record["answer"])
        return answer

    def put(self, question: object, answer: object) -> Any:
        """Returns the answer as `get` will: with lists for tuples."""
        key, answer = digest(question), json.loads(json.dumps(answer))
        if self._folder:
            with suppress(OSError):
                shard = self._folder / key[:2]
                replace_file(shard / f"{key}.json", json.dumps({"checksum": digest(answer), "answer": answer}))
                for old in sorted(shard.iterdir(), key=os.path.getmtime)[:-_KEPT_IN_EACH_SHARD]:
                    old.unlink()
        return self._remember(key, answer)

    def forget(self, question: object) -> None:
        """Makes the next `get` look on disk, where another process may have put a newer answer."""
        self._remembered.pop(digest(question), None)

    def _remember(self, key: str, answer: Any) -> Any:
        if len(self._remembered) >= _KEPT_IN_MEMORY:
            self._remembered = {}
        self._remembered[key] = answer
        return answer


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def replace_file(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (Path(scratch) / path.name).write_text(text, encoding="utf-8")
        (Path(scratch) / path.name).replace(path)
