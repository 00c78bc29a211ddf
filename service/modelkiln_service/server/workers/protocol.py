"""What the front process and a worker say to each other, over a socket that only the two of them hold.

Messages are pickled, each behind its length. A client's bytes travel inside them as bytes, and are never unpickled.
The front sends one `Setup`, and then jobs. For each job the worker sends `Started`, any events, and an `Outcome`.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar, cast

from modelkiln_service.server.config.settings import Settings

if TYPE_CHECKING:
    from modelkiln_service.server.jobs.context import JobContext

Result = TypeVar("Result")
Job: TypeAlias = Callable[["JobContext"], Result]

LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class Setup:
    settings: Settings
    may_import: bool
    """Whether the worker may import torch and plugins."""
    warm: bool
    """Whether it imports what jobs will need at once, rather than when they need it."""


@dataclass(frozen=True)
class Retried(Generic[Result]):
    """A job, with the plugins that killed a worker in it. It reports those as mistakes, and does not run them again."""

    job: Job[Result]
    crashed: Mapping[str, str]

    def __call__(self, context: JobContext) -> Result:
        return self.job(context)


class Started:
    pass


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    result: Result | None = None
    error: Exception | None = None
    stale: bool = False
    """Whether the worker has imported a plugin that has since changed, and so must be replaced."""
    declined: bool = False
    """Whether it saw that before the job, which another worker must then run."""
    has_torch: bool = False

    def unwrap(self) -> Result:
        if self.error:
            raise self.error
        return cast(Result, self.result)


class WorkerFault(Exception):
    """Stands for an exception that nobody foresaw. It holds the traceback, as text."""


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body
