"""Stops a job on another thread, with an asynchronous exception.

The job needs no checks of its own, so any loop can be stopped and none is slowed. The exception is raised only in code
whose state ends with the job. Such code may memoise with `functools`, which stores only finished values, but must not
update anything else that outlives the job in more than one step.
"""

import ctypes
import sys
from collections.abc import Iterator
from itertools import compress
from operator import call, is_, itemgetter
from types import FrameType

from modelkiln.collector import collector_paused

_OURS = (
    "analysis backends capture catalog code diagnostics families formulas plan server.jobs shapes spec spelling weights"
    " memory.job"
)
_STATELESS = (*(f"modelkiln_service.{name}." for name in _OURS.split()), "ast.", "copy.", "json.", "yaml.")
"""The modules in which the exception may be raised."""

_IMPORTING = ("importlib.", "_frozen_importlib.", "_frozen_importlib_external.", "pydantic._internal.")
"""pydantic finishes a class when it is first used."""

_STATEFUL = (*_IMPORTING, "modelkiln_service.registry.", "logging.")
"""The modules that it must not unwind through."""

_set_async_exc = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class Interrupted(BaseException):
    """Not an `Exception`, so that no handler within the job takes it for a failure to report or to remember."""


def interrupt(thread_id: int) -> bool:
    """Raises `Interrupted` in a thread, if it is at a safe point just now. Returns whether it was."""
    # A collection would run Python code in the step below, and can deadlock `_current_frames` in Python 3.11.
    with collector_paused():
        frame = sys._current_frames()[thread_id]
        modules = list(_modules(frame))
        if not modules[0].startswith(_STATELESS) or any(name.startswith(_STATEFUL) for name in modules):
            return False
        # The thread may have moved on since. These iterators look again and raise with no bytecode in between, so the
        # GIL cannot change hands.
        innermost = map(itemgetter(thread_id), map(call, [sys._current_frames]))
        if_unmoved = compress([thread_id], map(is_, innermost, [frame]))
        return any(map(_set_async_exc, if_unmoved, [Interrupted]))


def is_importing(thread_id: int) -> bool:
    with collector_paused():
        return any(name.startswith(_IMPORTING) for name in _modules(sys._current_frames()[thread_id]))


def _modules(frame: FrameType | None) -> Iterator[str]:
    """The module of each frame, innermost first, with a final dot."""
    while frame:
        yield f"{frame.f_globals.get('__name__')}."
        frame = frame.f_back
