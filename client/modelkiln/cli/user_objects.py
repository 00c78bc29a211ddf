"""Imports what a command line names, as MODULE:NAME or FILE.py:NAME, and reports failures in the user's own code."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

from modelkiln.errors import ModelkilnError
from modelkiln.files import read_file
from modelkiln.settings import user_path

_LIBRARIES = ("torch.", "modelkiln.", "importlib.", "contextlib.")


def split_reference(text: str, option: str) -> tuple[str, str]:
    where, _, name = text.rpartition(":")
    dotted = name if where.endswith(".py") else f"{where}.{name}"
    if not all(part.isidentifier() for part in dotted.split(".")):
        raise typer.BadParameter(f"expected MODULE:NAME or FILE.py:NAME, not {text!r}", param_hint=option)
    return where, name


def import_object(where: str, name: str) -> tuple[Any, Path | None]:
    """The object, and the file of its module. The current folder is importable, as it is under `python -m`."""
    if "" not in sys.path:
        sys.path.insert(0, "")
    with user_errors(f"cannot import {where}"):
        module = _import_file(user_path(where)) if where.endswith(".py") else importlib.import_module(where)
        found: Any = module
        for part in name.split("."):
            if not hasattr(found, part):
                raise ModelkilnError(f"{where} has no {name}")
            found = getattr(found, part)
    file = getattr(module, "__file__", None)
    return found, Path(file) if file else None


def _import_file(path: Path) -> ModuleType:
    """Its siblings are importable, as they are when it is run. Within a package, so are its relatives."""
    read_file(path)
    path = path.resolve()
    root = next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)
    sys.path[:0] = [str(root)]
    sys.path.append(str(path.parent))
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if root != path.parent or getattr(sys.modules.get(name), "__file__", None) == str(path):
        return importlib.import_module(name)
    # A file such as types.py must not take the place of a module that is in use.
    spec = spec_from_file_location(f"_{name}_file" if name in sys.modules else name, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def user_errors(doing: str) -> Iterator[None]:
    """Turns an exception into one message, with the innermost line that is not torch's or ours."""
    try:
        yield
    except ModelkilnError:
        raise
    except SyntaxError as error:
        raise ModelkilnError(f"{doing}: {error.filename}:{error.lineno}: SyntaxError: {error.msg}") from None
    except (Exception, SystemExit) as error:
        places = [
            f"{frame.f_code.co_filename}:{line}: "
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)
        ]
        if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
            raise  # A signal ended the command.
        raise ModelkilnError(f"{doing}: {''.join(places[-1:])}{type(error).__name__}: {error}") from None
