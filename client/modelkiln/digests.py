"""SHA-256 digests, which name every file and manifest."""

from __future__ import annotations

import hashlib
import re
from queue import Queue
from threading import Thread

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

_CHUNKS_IN_FLIGHT = 8
_SMALL_BYTES = 256 << 10


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Hasher:
    """Hashes a stream on a thread of its own, since that costs as much as receiving and writing it together.

    Only a few chunks wait for the thread, whatever the size of the stream. It uses no executor, which refuses
    work after the main thread has ended, while a download may still be running.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._chunks: Queue[bytes | None] = Queue(_CHUNKS_IN_FLIGHT)
        self._thread: Thread | None = None

    def update(self, data: bytes) -> None:
        if self._thread is None and len(data) <= _SMALL_BYTES:
            self._hash.update(data)
            return
        if self._thread is None:
            self._thread = Thread(target=self._run, daemon=True)
            self._thread.start()
        self._chunks.put(data)

    def digest(self) -> str:
        """The digest of the bytes so far. More may follow."""
        self.close()
        return f"sha256:{self._hash.hexdigest()}"

    def close(self) -> None:
        if self._thread is not None:
            self._chunks.put(None)
            self._thread.join()
            self._thread = None

    def _run(self) -> None:
        while (data := self._chunks.get()) is not None:
            self._hash.update(data)
