"""Telling whose code a worker was in when it died. A dead worker cannot say, so it says so beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from modelkiln_service.diagnostics import Code, Problem


class Suspect(NamedTuple):
    key: str
    """The same whenever the same code is run for the same purpose."""
    library: str
    node: str = ""

    def problem(self, cause: str) -> Problem:
        return Problem(Code.PLUGIN_FAILED, f"crashed its worker ({cause}) while it used the library {self.library}")


class Running(NamedTuple):
    """From now on, until the next of these."""

    suspect: Suspect | None


class _Watch(NamedTuple):
    announce: Callable[[Running], None] | None = None
    crashed: Mapping[str, str] | None = None
    suspect: Suspect | None = None


_watch = ContextVar("watch", default=_Watch())  # noqa: B039 - it is immutable


@contextmanager
def watched(announce: Callable[[Running], None], crashed: Mapping[str, str]) -> Iterator[None]:
    """Around one job. `crashed` has the cause for each suspect that has killed a worker in an earlier try of it."""
    token = _watch.set(_Watch(announce, crashed))
    try:
        yield
    finally:
        _watch.reset(token)


@contextmanager
def suspecting(suspect: Suspect) -> Iterator[None]:
    """Around a plugin's code."""
    outer = _watch.get()
    if outer.crashed and suspect.key in outer.crashed:
        raise suspect.problem(outer.crashed[suspect.key])
    announce, token = outer.announce or (lambda running: None), _watch.set(outer._replace(suspect=suspect))
    announce(Running(suspect))
    try:
        yield
    finally:
        _watch.reset(token)
        announce(Running(outer.suspect))
