"""Keeps a trace from leaving marks on the user's module: its attributes, its mode, and its code's caches."""

import builtins
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from modelkiln.torch_compat import FakeTensor

_LRU_CACHE = type(lru_cache(lambda: None))


@contextmanager
def restored(root: nn.Module, files_run: Callable[[], Set[str]] = frozenset) -> Iterator[None]:
    """Puts back each submodule's attributes, and the dicts, lists and sets among them, which hold its tensors too.

    So too a cache in a helper object, a class or a global, if the trace left its fake tensors there.
    `files_run` is asked at the end for other files whose caches may have been filled.
    """
    attributes = [vars(module) for module in root.modules()]
    held = [each for names in attributes for each in names.values() if isinstance(each, dict | list | set | deque)]
    saved, beyond = _with_contents([*attributes, *held]), _with_contents(_containers_beyond(root))
    caches = {cache: cache.cache_info().misses for cache in lru_caches(root)}
    try:
        yield
    finally:
        saved += [pair for pair in beyond if not _is_unchanged(*pair) and _holds_fakes(pair[0])]
        for container, contents in saved:
            if not _is_unchanged(container, contents):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(contents)
        files = files_run()
        loaded = (each for each in list(sys.modules.values()) if type(each) is ModuleType) if files else ()
        for cache in {*caches, *_caches_in(each for each in loaded if vars(each).get("__file__") in files)}:
            if cache.cache_info().misses != caches.get(cache):
                cache.cache_clear()  # It may hold a fake tensor now.


def _with_contents(containers: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [(each, dict(each) if isinstance(each, dict) else list(each)) for each in containers]


def _containers_beyond(root: nn.Module) -> Iterable[Any]:
    helpers = {
        id(each): vars(each)
        for module in root.modules()
        for each in vars(module).values()
        if type(getattr(each, "__dict__", None)) is dict and not isinstance(each, nn.Module | Tensor | ModuleType)
    }
    owners = [*helpers.values(), *(vars(each) for each in _classes_and_files(root))]
    held = (each for names in owners for each in list(names.values()) if type(each) in (dict, list, OrderedDict))
    return [*helpers.values(), *{id(each): each for each in held if each is not vars(builtins)}.values()]


def _holds_fakes(container: Any) -> bool:
    return any(type(each) is FakeTensor for each in parts_of(container))


def parts_of(attribute: object, depth: int = 3) -> Iterator[object]:
    """The leaves of a value's nested lists, tuples and dicts."""
    if not isinstance(attribute, list | tuple | deque | dict):
        yield attribute
    elif depth:
        for part in attribute.values() if isinstance(attribute, dict) else attribute:
            yield from parts_of(part, depth - 1)


def _is_unchanged(container: Any, contents: Any) -> bool:
    now, before = (container.values(), contents.values()) if isinstance(container, dict) else (container, contents)
    return list(map(id, now)) == list(map(id, before))


def lru_caches(root: nn.Module) -> Iterator[Any]:
    return _caches_in(_classes_and_files(root))


def _classes_and_files(root: nn.Module) -> list[object]:
    classes = {base for kind in set(map(type, root.modules())) for base in kind.__mro__}
    files = {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}
    return [*classes, *files]


def _caches_in(owners: Iterable[object]) -> Iterator[Any]:
    for owner in owners:
        members = (each.__func__ if type(each) is staticmethod else each for each in list(vars(owner).values()))
        yield from (each for each in members if type(each) is _LRU_CACHE)
