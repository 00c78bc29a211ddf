"""The submodules that a capture leaves as plugins: which they are, and the call that builds each."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import FrameType
from typing import Any, TypeAlias

from torch import nn

from modelkiln.builder.layers import Layer
from modelkiln.builder.modules import ModuleLayer, nn_module
from modelkiln.capturing.module_tree import ModuleTree
from modelkiln.capturing.torch_layers import NamedLayer
from modelkiln.errors import InvalidRequestError
from modelkiln.syntax import PLUGIN_LAYER
from modelkiln.torch_compat import has_hooks

Selector: TypeAlias = "str | type[nn.Module]"
"""A class, its name, or a pattern of paths such as `layers.*.router`."""
Selection: TypeAlias = "Selector | Iterable[Selector] | Mapping[Selector, Layer | None]"

_GIVE_THE_CALL = "pass a function that builds the module, or plugins={{{!r}: modelkiln.nn_module({}, ...)}}"


class Plugins:
    def __init__(self, selection: Selection) -> None:
        listed = [selection] if isinstance(selection, str | type) or not isinstance(selection, Iterable) else selection
        self._selection: dict[Any, Any] = {}
        for selector in listed:
            layer = listed[selector] if isinstance(listed, Mapping) else None
            if not (isinstance(selector, str | type) and isinstance(layer, ModuleLayer | None)):
                raise InvalidRequestError("plugins are classes or patterns of paths, alone or each with an nn_module")
            self._selection[selector] = layer
        self._calls: dict[int, tuple[nn.Module, list[Any], dict[str, Any]]] = {}
        """By `id`: each module that was built, and its constructor's arguments."""

    @contextmanager
    def watching_constructors(self) -> Iterator[None]:
        """A profile function sees the arguments before the constructor can change them, and patches no class."""
        before = sys.getprofile()
        if self._selection:
            sys.setprofile(self._note_constructor)
        try:
            yield
        finally:
            if self._selection:
                sys.setprofile(before if callable(before) else None)

    def _note_constructor(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call" or frame.f_code.co_name != "__init__":
            return
        names, more, keywords, values = inspect.getargvalues(frame)
        module = values[names[0]] if names else None
        if not issubclass(type(module), nn.Module) or id(module) in self._calls:
            return
        assert module is not None
        declared = inspect.signature(type(module).__init__).parameters
        if frame.f_code is not getattr(inspect.unwrap(type(module).__init__), "__code__", None):
            return
        rest = list(values[more]) if more else []
        by_position = [each for each in names[1:] if _goes_by_position(declared[each], bool(rest))]
        given = {each: values[each] for each in names[1:] if values[each] is not declared[each].default}
        kwargs = {name: each for name, each in given.items() if name not in by_position}
        args = [*(values[each] for each in by_position), *rest]
        self._calls[id(module)] = module, _snapshot(args), _snapshot(kwargs | (values[keywords] if keywords else {}))

    def mark(self, tree: ModuleTree) -> None:
        """Adds them to the tree's layers. One that is within another is part of that."""
        chosen: dict[nn.Module, Layer | None] = {}
        for selector, layer in self._selection.items():
            found = [module for module, paths in tree.paths.items() if paths[0] and _matches(selector, module, paths)]
            if not found:
                raise InvalidRequestError(f"the plugin {getattr(selector, '__name__', selector)} matches no submodule")
            chosen |= {module: chosen.get(module) or layer for module in found}
        within = {part for module in chosen for part in module.modules() if part is not module}
        for module in (module for module in chosen if module not in within):
            layer = chosen[module] or self._recorded(module, tree)
            if has_hooks(module) or "forward" in vars(module):
                raise InvalidRequestError(f"{tree.describe(module)} has hooks, which a plugin would lose")
            assert isinstance(layer, ModuleLayer)
            tree.layers[module] = NamedLayer(PLUGIN_LAYER, _snapshot(layer.params))

    def _recorded(self, module: nn.Module, tree: ModuleTree) -> Layer:
        if id(module) not in self._calls:
            way_out = _GIVE_THE_CALL.format(tree.paths[module][0], type(module).__name__)
            raise InvalidRequestError(f"the arguments that built {tree.describe(module)} are not known: {way_out}")
        _, args, kwargs = self._calls[id(module)]
        try:
            return nn_module(type(module), *args, **kwargs)
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{tree.describe(module)} cannot be a plugin: {error}") from None


def _matches(selector: Selector, module: nn.Module, paths: list[str]) -> bool:
    kind = type(module)
    if isinstance(selector, type):
        return isinstance(module, selector)
    names = (kind.__name__, f"{kind.__module__}:{kind.__name__}")
    return selector in names or any(fnmatchcase(path, selector) for path in paths)


def _goes_by_position(parameter: inspect.Parameter, has_more: bool) -> bool:
    return parameter.kind is parameter.POSITIONAL_ONLY or (has_more and parameter.kind is not parameter.KEYWORD_ONLY)


def _snapshot(value: Any) -> Any:
    """A copy in JSON's types, as far as it has them. The constructor, or its caller, may go on to change a list."""
    if isinstance(value, list | tuple | range):
        return list(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return value.item() if type(value).__module__ == "numpy" and not getattr(value, "shape", True) else value
