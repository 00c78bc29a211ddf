"""The names of partial files. Each says which process writes it, so that a dead writer's file can be removed.

Locks cannot tell, since those of a shared file system often hold within one host only. A process id can, on the host
and in the container that gave it out. From anywhere else, only a file's age is known.
"""

from __future__ import annotations

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

_NAME = re.compile(r"\..+\.(?P<host>[0-9a-f]{12})(_(?P<pid>\d{1,9})_[0-9a-f]{8})?\.partial", re.DOTALL)
"""Older clients write twelve random digits alone."""
_WEEK_SECONDS = 7 * 24 * 3600
_STEM_CHARS = 64  # A whole digest, and short enough to leave room for the rest.


def partial_path(path: Path) -> Path:
    return path.parent / f".{path.name[:_STEM_CHARS]}.{_host()}_{os.getpid()}_{os.urandom(4).hex()}.partial"


def is_abandoned(path: Path, idle_seconds: float = _WEEK_SECONDS) -> bool:
    """Whether it is a partial file whose writer is dead, or is elsewhere and has not written for `idle_seconds`."""
    if not (name := _NAME.fullmatch(path.name)):
        return False
    if name["pid"] and name["host"] == _host():
        import psutil

        return not psutil.pid_exists(int(name["pid"]))
    return time.time() - path.lstat().st_mtime > idle_seconds


def remove_abandoned(folder: Path) -> None:
    with suppress(OSError):
        for path in folder.glob(".*.partial"):
            with suppress(OSError):  # It may be gone, or another user's.
                if is_abandoned(path):
                    path.unlink()


def _host() -> str:
    """Names the processes whose ids this one can look up."""
    try:
        identity = f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        import platform
        import uuid

        identity = f"{platform.node()} {uuid.getnode()}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]
