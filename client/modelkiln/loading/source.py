"""The importer of generated source, such as model.py, from memory. The server's workers use it too."""

from __future__ import annotations

import ast
import copyreg
import hashlib
import linecache
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.abc import SourceLoader
from importlib.util import module_from_spec, spec_from_loader
from types import ModuleType
from typing import Any

from torch import nn

from modelkiln.loading.meta_build import plugin_modules, wrap_plugin_calls
from modelkiln.torch_compat import jit_script_exported

Rewrite = Callable[[ast.Module], ast.Module]

_PREFIX = "modelkiln_model_"
_IMPORTING = threading.RLock()


class _MemoryLoader(SourceLoader):
    def __init__(self, file_name: str, source: bytes) -> None:
        self._file_name, self._source = file_name, source

    def get_filename(self, fullname: str) -> str:
        return self._file_name

    def get_data(self, path: str) -> bytes:
        return self._source


def execute_source(name: str, file_name: str, source: bytes, rewrite: Rewrite | None = None) -> ModuleType:
    """A new module in `sys.modules`, whose source `inspect`, tracebacks and TorchScript find through `linecache`."""
    spec = spec_from_loader(name, _MemoryLoader(file_name, source))
    assert spec is not None
    compiled = compile(rewrite(ast.parse(source)) if rewrite else source, file_name, "exec", dont_inherit=True)
    # An entry with no modification time is never dropped as stale.
    linecache.cache[file_name] = len(source), None, [line.decode() for line in source.splitlines(True)], file_name
    module = sys.modules[name] = module_from_spec(spec)
    try:
        with jit_script_exported():
            exec(compiled, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def import_source(source: bytes) -> ModuleType:
    """Imports it once, under a name made from its digest."""
    name = f"{_PREFIX}{hashlib.sha256(source).hexdigest()[:24]}"
    with _IMPORTING:
        if name not in sys.modules:
            modules = plugin_modules(source.decode())
            rewrite = partial(wrap_plugin_calls, modules=modules) if modules else None
            _register_pickling(execute_source(name, f"{name}/model.py", source, rewrite), source)
        return sys.modules[name]


def is_generated(module_name: str) -> bool:
    """Whether `import_source` made this module, so that its code is a server's and has not been edited."""
    loader = getattr(sys.modules.get(module_name), "__loader__", None)
    return module_name.startswith(_PREFIX) and isinstance(loader, _MemoryLoader)


def new_instance(source: bytes, class_name: str) -> nn.Module:
    """What unpickling calls. Saved pickles name this function, so it must stay where it is."""
    kind: type[nn.Module] = getattr(import_source(source), class_name)
    return kind.__new__(kind)


def _register_pickling(module: ModuleType, source: bytes) -> None:
    """An instance pickles the source along with itself, so it can be unpickled in another process."""

    def reduce(instance: Any) -> tuple[Any, ...]:
        return new_instance, (source, type(instance).__name__), instance.__getstate__()

    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == module.__name__:
            copyreg.pickle(value, reduce)
