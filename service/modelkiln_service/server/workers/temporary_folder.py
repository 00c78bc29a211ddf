"""A worker's own TMPDIR, which goes when the worker does.

Libraries leave temporary files, such as PyTorch Geometric's generated modules and torch's compiler caches, and a
worker that is killed cannot remove any.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from modelkiln_service.locks import in_use, unused

_PREFIX = "modelkiln-worker-"
_NEW_SECONDS = 60
"""A folder this new may be about to be locked."""


@contextmanager
def temporary_folder() -> Iterator[dict[str, str]]:
    """Yields the variables that name it, or none if it cannot be made: most jobs need no temporary file."""
    variables = {}
    with ExitStack() as stack:
        with suppress(OSError):
            _remove_those_of_killed_servers()
            folder = tempfile.mkdtemp(prefix=_PREFIX)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            variables["TMPDIR"] = folder
            stack.enter_context(in_use(Path(folder)))
        yield variables


@cache
def _remove_those_of_killed_servers() -> None:
    for folder in unused(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        status = folder.lstat()
        if status.st_uid == os.getuid() and time.time() - status.st_mtime > _NEW_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
