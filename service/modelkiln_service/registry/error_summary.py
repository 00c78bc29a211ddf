"""An exception of a plugin or of torch, in one line that a client may see."""

import re
from collections.abc import Container
from pathlib import PurePath
from traceback import walk_tb

_MOST_CHARACTERS = 400
_COLOURS_AND_FOLDERS = re.compile(r"\x1b\[[0-9;]*m|(?<![\w/:)\]])/(?:[\w.@+-]+/)+")
_PLACE_IN_SOURCE = re.compile(r'File "|Traceback ')


def summary(error: BaseException, packages: Container[str] = ()) -> str:
    """Without this machine's folders, and with the last line of these packages that led to it."""
    return _gist(error) + _place(error, packages)


def _gist(error: BaseException) -> str:
    """Its first line, and the next where that only leads up to it."""
    first, *rest = [line.strip() for line in _COLOURS_AND_FOLDERS.sub("", str(error)).strip().splitlines()] or [""]
    if first.endswith(":") and rest and not _PLACE_IN_SOURCE.match(rest[0]):
        first = f"{first} {rest[0]}"
    text = first.rstrip(":. ")[:_MOST_CHARACTERS]
    # `KeyError: 'width'` needs its class, and the names of torch's own classes say nothing that their text does not.
    is_telling = not text or type(error).__module__.partition(".")[0] not in ("torch", "onnxruntime")
    return f"{type(error).__name__}: {text}".removesuffix(": ") if is_telling else text


def _place(error: BaseException, packages: Container[str]) -> str:
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        modules, file = str(frame.f_globals.get("__name__")).split("."), PurePath(frame.f_code.co_filename)
        if modules[0] in packages:
            depth = len(modules) + (file.stem == "__init__")
            return f" ({'/'.join(file.parts[-depth:])}:{line})"
    return ""
