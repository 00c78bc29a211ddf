"""Runs model.py's `Model()` on the meta device, except for those of its plugins that need real tensors.

model.py knows nothing of this, so that it stays plain torch: its plugin calls are wrapped as it is imported.
"""

from __future__ import annotations

import ast
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modelkiln.loading.meta_trial import try_on_meta
from modelkiln.loading.swapping import release, release_large, stored_tensors

_Constructor = Callable[[], nn.Module]

_HOOK = "_modelkiln_build_plugin"
_PLUGIN_IMPORT = re.compile(r"^import (?!math$|torch$)([\w.]+)$", re.MULTILINE)
_BUILDER: ContextVar[_PluginBuilder | None] = ContextVar("plugin_builder", default=None)
_INITIALISERS = {nn.init.uniform_, nn.init.normal_, nn.init.constant_, nn.init.kaiming_uniform_}
# The generator belongs to the process, so two forks of it that overlap would not restore it.
_FORKING = threading.RLock()


def plugin_modules(source: str) -> list[str]:
    """The modules that model.py imports for its plugins. Unpickling has no manifest to ask."""
    return _PLUGIN_IMPORT.findall(source)


def wrap_plugin_calls(tree: ast.Module, modules: Iterable[str]) -> ast.Module:
    """Rewrites each `library.Layer(...)` in a constructor to `build_plugin(lambda: library.Layer(...))`."""
    prefixes = tuple(f"{module}." for module in modules)

    class Wrapper(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if not ast.unparse(node.func).startswith(prefixes):
                return self.generic_visit(node)
            thunk = ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)
            return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), [thunk], []), node)

    for member in (member for kind in tree.body if isinstance(kind, ast.ClassDef) for member in kind.body):
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            Wrapper().visit(member)
    tree.body.append(ast.ImportFrom(__name__, [ast.alias(build_plugin.__name__, _HOOK)], 0))
    return ast.fix_missing_locations(tree)


def build_plugin(construct: _Constructor) -> nn.Module:
    """What a wrapped call runs. Outside `build_on_meta`, it is the plain call."""
    builder = _BUILDER.get()
    return builder.build(construct) if builder else construct()


def build_on_meta(kind: _Constructor, *, plugins_too: bool) -> nn.Module:
    """`plugins_too` puts plugins' stored tensors on meta too. Whatever else they keep is always on the CPU."""
    if not plugins_too:
        return _PluginBuilder(lambda number: True).run(kind)
    model = (first := _PluginBuilder(lambda number: False)).run(kind)
    if stranded := first.stranded(model):
        model = _PluginBuilder(stranded.__contains__).run(kind)
    release(model, lambda tensor: not tensor.is_meta)
    return model


class _PluginBuilder(TorchFunctionMode):
    """Builds the plugins of one model, which it numbers in order of construction."""

    def __init__(self, stays_real: Callable[[int], bool]) -> None:
        self._stays_real = stays_real
        self._numbers = itertools.count()
        self._released: list[tuple[int, weakref.ref[torch.UntypedStorage]]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Skips initialisers on meta. They do nothing there, and the first of them imports torch's compiler."""
        if function in _INITIALISERS and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))

    def run(self, kind: _Constructor) -> nn.Module:
        token = _BUILDER.set(self)
        try:
            with torch.device("meta"), self:
                return kind()
        finally:
            _BUILDER.reset(token)

    def build(self, construct: _Constructor) -> nn.Module:
        number = next(self._numbers)
        token = _BUILDER.set(None)  # A plugin may itself construct a generated model.
        try:
            with _FORKING, torch.random.fork_rng(devices=[]), torch.device("cpu"):
                if self._stays_real(number):
                    return construct()
                if (module := try_on_meta(construct)) is None:
                    module = construct()
        finally:
            _BUILDER.reset(token)
        release_large(module)  # The rest wait, in case a later plugin reads them.
        self._released += [(number, weakref.ref(t.untyped_storage())) for t in stored_tensors(module) if t.is_meta]
        return module

    def stranded(self, model: nn.Module) -> set[int]:
        """Plugins that still hold a meta tensor after a tie or a cast replaced it, so that nothing would fill it."""
        filled = {id(tensor.untyped_storage()) for tensor in stored_tensors(model)}
        return {number for number, held in self._released if held() is not None and id(held()) not in filled}
