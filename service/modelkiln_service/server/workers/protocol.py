"""The messages between the front process and a worker, sent over a socket pair.

Messages are pickled, each behind its length. A client's bytes travel inside them as bytes, and are never unpickled.
The front sends one `WorkerSetup`, then jobs. For each the worker sends `JobStarted`, any events, and a `JobOutcome`.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar, cast

from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.jobs.context import JobContext

Result = TypeVar("Result")
Job: TypeAlias = Callable[[JobContext], Result]

LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class WorkerSetup:
    settings: Settings
    may_import: bool
    """Whether the worker may import torch and plugins."""
    warm: bool
    """Whether it imports what jobs will need at once, rather than when they need it."""


@dataclass(frozen=True)
class RetriedJob(Generic[Result]):
    """A job that is run again after plugins crashed its worker. It reports those as errors, and does not run them."""

    job: Job[Result]
    crashed: Mapping[str, str]

    def __call__(self, context: JobContext) -> Result:
        return self.job(context)


class JobStarted:
    pass


@dataclass(frozen=True)
class JobOutcome(Generic[Result]):
    result: Result | None = None
    error: Exception | None = None
    stale: bool = False
    """Whether the worker's plugins can no longer be trusted, so that it must be replaced."""
    declined: bool = False
    """Whether it was stale before the job began, so that another worker must run it."""
    has_torch: bool = False

    def unwrap(self) -> Result:
        if self.error:
            raise self.error
        return cast(Result, self.result)


class WorkerFault(Exception):
    """An unexpected exception in a worker, as the text of its traceback."""


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body
