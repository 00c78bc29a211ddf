"""Placement of queries: tries one in this process, and returns its reply or the kind of worker that must run it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import TypeAlias, TypeVar

from modelkiln_service.analysis import TooCostly
from modelkiln_service.catalog.component import NeedsTorch
from modelkiln_service.server.jobs.context import JobContext

Reply = TypeVar("Reply")
Query: TypeAlias = Callable[[bytes, JobContext], Reply]


class RunIn(Enum):
    ANALYSIS_WORKER = auto()
    """The query is too costly for the front process."""
    BUILD_WORKER = auto()
    """The query must import torch or a plugin."""


def attempt(query: Query[Reply], request: bytes, context: JobContext) -> Reply | RunIn:
    """Analysis learns midway that it cannot go on, and unwinds to here."""
    try:
        return query(request, context)
    except TooCostly:
        return RunIn.ANALYSIS_WORKER
    except NeedsTorch:
        return RunIn.BUILD_WORKER
