"""Crash attribution. A dead worker cannot say which plugin killed it, so it reports each plugin call beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from modelkiln_service.diagnostics import Code, Problem


class PluginCall(NamedTuple):
    key: str
    """Equal whenever the same code is run for the same purpose, so a retry can skip the call that crashed."""
    library: str
    node: str = ""

    def problem(self, cause: str) -> Problem:
        return Problem(Code.PLUGIN_FAILED, f"crashed its worker ({cause}) while it used the library {self.library}")


class CurrentCall(NamedTuple):
    """A worker's message to the front process: the plugin call that it is in from now on, if any."""

    call: PluginCall | None


class _Tracker(NamedTuple):
    report: Callable[[CurrentCall], None] = lambda current: None
    crashed: Mapping[str, str] = {}
    call: PluginCall | None = None


_tracker = ContextVar("tracker", default=_Tracker())  # noqa: B039 - it is immutable


@contextmanager
def tracking_calls(report: Callable[[CurrentCall], None], crashed: Mapping[str, str]) -> Iterator[None]:
    """Wraps one job. `crashed` has the cause, by key, of each call that killed a worker in an earlier attempt."""
    token = _tracker.set(_Tracker(report, crashed))
    try:
        yield
    finally:
        _tracker.reset(token)


@contextmanager
def calling_plugin(call: PluginCall) -> Iterator[None]:
    """Wraps a plugin's code. A call that has already crashed raises a Problem instead of running again."""
    outer = _tracker.get()
    if call.key in outer.crashed:
        raise call.problem(outer.crashed[call.key])
    token = _tracker.set(outer._replace(call=call))
    outer.report(CurrentCall(call))
    try:
        yield
    finally:
        _tracker.reset(token)
        outer.report(CurrentCall(outer.call))
