"""Keeps a trace from leaving marks on the user's module: its attributes, its mode, and its code's caches."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any

from torch import nn

_LRU_CACHE = type(lru_cache(lambda: None))


@contextmanager
def restored(root: nn.Module, files_run: Callable[[], Set[str]] = frozenset) -> Iterator[None]:
    """Puts back each submodule's attributes, and the dicts, lists and sets among them, which hold its tensors too.

    `files_run` is asked at the end for other files whose caches may have been filled.
    """
    attributes = [vars(module) for module in root.modules()]
    held = [each for names in attributes for each in names.values() if isinstance(each, dict | list | set | deque)]
    saved: list[tuple[Any, Any]] = [
        (each, dict(each) if isinstance(each, dict) else list(each)) for each in [*attributes, *held]
    ]
    caches = {cache: cache.cache_info().misses for cache in lru_caches(root)}
    try:
        yield
    finally:
        for container, contents in saved:
            if not _is_unchanged(container, contents):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(contents)
        files = files_run()
        loaded = (each for each in list(sys.modules.values()) if type(each) is ModuleType) if files else ()
        for cache in {*caches, *_caches_in(each for each in loaded if vars(each).get("__file__") in files)}:
            if cache.cache_info().misses != caches.get(cache):
                cache.cache_clear()  # It may hold a fake tensor now.


def _is_unchanged(container: Any, contents: Any) -> bool:
    now, before = (container.values(), contents.values()) if isinstance(container, dict) else (container, contents)
    return list(map(id, now)) == list(map(id, before))


def lru_caches(root: nn.Module) -> Iterator[Any]:
    classes = {base for kind in set(map(type, root.modules())) for base in kind.__mro__}
    files = {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}
    return _caches_in([*classes, *files])


def _caches_in(owners: Iterable[object]) -> Iterator[Any]:
    for owner in owners:
        members = (each.__func__ if type(each) is staticmethod else each for each in list(vars(owner).values()))
        yield from (each for each in members if type(each) is _LRU_CACHE)
