"""One-line summaries of plugins' and torch's exceptions, which are safe to show to a client."""

import re
from collections.abc import Container
from pathlib import PurePath
from traceback import walk_tb

_MAX_CHARACTERS = 400
_COLOURS_AND_FOLDERS = re.compile(r"\x1b\[[0-9;]*m|(?<![\w/:)\]])/(?:[\w.@+-]+/)+")
_PLACE_IN_SOURCE = re.compile(r'File "|Traceback ')


def summary(error: BaseException, packages: Container[str] = ()) -> str:
    """The message without the server's folders, then the last file and line of its traceback within `packages`."""
    return _first_line(error) + _source_line(error, packages)


def _first_line(error: BaseException) -> str:
    """The second line is included if the first only introduces it."""
    first, *rest = [line.strip() for line in _COLOURS_AND_FOLDERS.sub("", str(error)).strip().splitlines()] or [""]
    if first.endswith(":") and rest and not _PLACE_IN_SOURCE.match(rest[0]):
        first = f"{first} {rest[0]}"
    text = first.rstrip(":. ")[:_MAX_CHARACTERS]
    # `KeyError: 'width'` needs its class, and the names of torch's own classes say nothing that their text does not.
    needs_class = not text or type(error).__module__.partition(".")[0] not in ("torch", "onnxruntime")
    return f"{type(error).__name__}: {text}".removesuffix(": ") if needs_class else text


def _source_line(error: BaseException, packages: Container[str]) -> str:
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        modules, file = str(frame.f_globals.get("__name__")).split("."), PurePath(frame.f_code.co_filename)
        if modules[0] in packages:
            depth = len(modules) + (file.stem == "__init__")
            return f" ({'/'.join(file.parts[-depth:])}:{line})"
    return ""
