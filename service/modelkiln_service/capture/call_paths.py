"""Chooses the path by which each call reaches a module that has several."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

from modelkiln_service.capture.program import Call, ancestors
from modelkiln_service.capture.trace import ModuleRecord


class CallPaths:
    def __init__(self, modules: Sequence[ModuleRecord]) -> None:
        self._calls: Counter[str] = Counter()
        self._heaps: defaultdict[tuple[int, str], list[tuple[int, int, str]]] = defaultdict(list)
        """By a module and a path around it: its paths in there, each after its count of calls, which may be stale."""
        for index, module in enumerate(modules):
            for position, path in enumerate(module.paths):
                for outer in ancestors(path):
                    self._heaps[index, outer].append((0, position, path))

    def next(self, module: int, caller: Call) -> str:
        """The path for a call of a module: the least called of its paths within the nearest caller that has any."""
        heap = next(filter(None, (self._heaps.get((module, outer.path)) for outer in caller.stack())), None)
        if heap is None:
            return ""
        while (calls := self._calls[heap[0][2]]) != heap[0][0]:
            heapq.heapreplace(heap, (calls, *heap[0][1:]))
        self._calls[path := heap[0][2]] += 1
        return path
