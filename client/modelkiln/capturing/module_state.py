"""Keeps a trace from leaving marks on the user's module: its attributes, its mode, and its code's caches."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from torch import nn

_LRU_CACHE = type(lru_cache(lambda: None))


@contextmanager
def restored(root: nn.Module) -> Iterator[None]:
    """Puts back each submodule's attributes, and the dicts, lists and sets among them, which hold its tensors too."""
    attributes = [vars(module) for module in root.modules()]
    held = [each for names in attributes for each in names.values() if isinstance(each, dict | list | set)]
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
                (container.extend if isinstance(container, list) else container.update)(contents)
        for cache, misses in caches.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()  # It may hold a fake tensor now.


def _is_unchanged(container: Any, contents: Any) -> bool:
    now, before = (container.values(), contents.values()) if isinstance(container, dict) else (container, contents)
    return list(map(id, now)) == list(map(id, before))


def lru_caches(root: nn.Module) -> Iterator[Any]:
    classes = {base for kind in set(map(type, root.modules())) for base in kind.__mro__}
    files = {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}
    for owner in [*classes, *files]:
        members = (each.__func__ if type(each) is staticmethod else each for each in list(vars(owner).values()))
        yield from (each for each in members if type(each) is _LRU_CACHE)
