"""Finds the user's line behind a torch call, and the variable that it assigns."""

import dis
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from modelkiln.capturing.steps import Place

_LIBRARIES = ("torch.", "modelkiln.capturing.", "contextlib.", "einops.")


def is_users(frame: FrameType) -> bool:
    return not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)


def user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and not is_users(frame):
        frame = frame.f_back
    return frame


def calling_frame() -> FrameType:
    """The nearest that is not the tracer's, though it may be torch's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def place_of(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno)


def assigned_variable(frame: FrameType) -> str:
    return _assignments(frame.f_code).get(frame.f_lasti, "")


@lru_cache(maxsize=1024)
def _assignments(code: CodeType) -> dict[int, str]:
    """By the offset of each instruction whose result is stored at once, its inline caches included."""
    return {
        offset: following.argval if isinstance(following.argval, str) else following.argval[0]
        for current, following in pairwise(dis.get_instructions(code))
        if following.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        for offset in range(current.offset, following.offset, 2)
    }
