"""An index of file-name patterns, which finds those that match a name without trying them all."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase

_WILDCARDS = re.compile(r"\[.*\]|[*?]", re.DOTALL)


class GlobIndex:
    """A pattern is filed under its rarest run of plain text, which any name that it matches must contain."""

    def __init__(self, patterns: Collection[str]) -> None:
        self._patterns = frozenset(patterns)
        runs = {pattern: parts for pattern in patterns if len(parts := _WILDCARDS.split(pattern)) > 1}
        counts = Counter(run for parts in runs.values() for run in parts)
        self._by_run: defaultdict[str, list[str]] = defaultdict(list)
        for pattern, parts in runs.items():
            self._by_run[min(filter(None, parts), key=counts.__getitem__, default="")].append(pattern)
        self._lengths = set(map(len, self._by_run))

    def matching(self, name: str) -> set[str]:
        runs = {name[at : at + length] for length in self._lengths for at in range(len(name) - length + 1)}
        found = {pattern for run in runs for pattern in self._by_run.get(run, ()) if fnmatchcase(name, pattern)}
        return found | {name} if name in self._patterns else found
