"""Importing a build's model.py without a file on disk.

The module is named for its digest and registered with `linecache`, so `inspect`, tracebacks and TorchScript
find its source. An instance pickles that source along with itself, so it can be unpickled in another process.
"""

from __future__ import annotations

import copyreg
import hashlib
import linecache
import sys
import threading
from importlib.abc import SourceLoader
from importlib.util import module_from_spec, spec_from_loader
from types import ModuleType
from typing import Any

from torch import nn

from modelkiln.torch_compat import jit_script_exported

_IMPORTING = threading.RLock()


class _MemoryLoader(SourceLoader):
    def __init__(self, source: bytes) -> None:
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return f"{fullname}/model.py"

    def get_data(self, path: str) -> bytes:
        return self._source


def import_source(source: bytes) -> ModuleType:
    name = f"modelkiln_model_{hashlib.sha256(source).hexdigest()[:24]}"
    with _IMPORTING:
        if name not in sys.modules:
            _execute(name, source)
        return sys.modules[name]


def new_instance(source: bytes, class_name: str) -> nn.Module:
    """What unpickling calls. Saved pickles name this function, so it must stay where it is."""
    kind: type[nn.Module] = getattr(import_source(source), class_name)
    return kind.__new__(kind)


def _execute(name: str, source: bytes) -> None:
    loader = _MemoryLoader(source)
    spec = spec_from_loader(name, loader)
    assert spec is not None
    file_name = loader.get_filename(name)
    # An entry with no modification time is never dropped as stale.
    linecache.cache[file_name] = len(source), None, [line.decode() for line in source.splitlines(True)], file_name
    module = sys.modules[name] = module_from_spec(spec)
    try:
        with jit_script_exported():
            loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise

    def reduce(instance: Any) -> tuple[Any, ...]:
        return new_instance, (source, type(instance).__name__), instance.__getstate__()

    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == name:
            copyreg.pickle(value, reduce)
