"""JSON logging: one object a line on stderr, each with the id of the request that caused it.

A thread writes them. If whatever reads stderr stalls, lines are dropped and counted, and calls go on.
"""

from __future__ import annotations

import json
import logging
import os
import queue
import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str] = ContextVar("request_id", default="")

_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message"}
_BACKLOG_LINES = 10_000


def start_logging(level: str) -> None:
    # Other libraries' debug lines can quote headers and URLs, so the level opens up ours only.
    logging.basicConfig(
        level=max(logging.WARNING, logging.getLevelNamesMapping()[level.upper()]), handlers=[_JsonLines()]
    )
    logging.getLogger("modelkiln_service").setLevel(level.upper())
    logging.captureWarnings(True)


class _JsonLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes | None] = queue.Queue(_BACKLOG_LINES)
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="logs", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get() or None,
            **{name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS},
            "traceback": logging.Formatter().formatException(record.exc_info) if record.exc_info else None,
            "dropped_lines": self._dropped or None,
        }
        line = json.dumps({name: value for name, value in fields.items() if value is not None}, default=str)
        try:
            self._lines.put_nowait(line.encode() + b"\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):
                while line:
                    line = line[os.write(sys.stderr.fileno(), line) :]

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(timeout=1)
        super().close()
