"""Folds long lists of keys by their indices, for messages: `layers.{0..29}.mlp.weight`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, islice

from modelkiln.text import plural

_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_MOST_INDICES = 4
"""In one key. Later ones are left as text."""
_MOST_PATTERNS = 16
_MOST_CHARS = 200


def counted(keys: Collection[str]) -> str:
    return f"{plural(len(keys), 'tensor')}: {folded(keys)}"


def folded(keys: Collection[str]) -> str:
    """Keys as patterns such as `layers.{0..31}.bias`, each exact. Keys past a limit are only counted."""
    templates: defaultdict[tuple[str, ...], set[tuple[int, ...]]] = defaultdict(set)
    for key in keys:
        pieces = _INDEX.split(key, _MOST_INDICES)
        templates[tuple(pieces[::2])].add(tuple(map(int, pieces[1::2])))
    patterns = (pattern for texts, indices in templates.items() for pattern in _patterns(texts, indices))
    shown = list(islice(patterns, _MOST_PATTERNS))
    text = ", ".join(shortened(pattern) for pattern, _ in shown)
    rest = sum(map(len, templates.values())) - sum(count for _, count in shown)
    return f"{text}, and {rest:,} more" if rest else text


def without_indices(key: str) -> str:
    return _INDEX.sub("*", key)


def shortened(key: str) -> str:
    return key if len(key) <= _MOST_CHARS else f"{key[: _MOST_CHARS // 2]}...{key[-_MOST_CHARS // 2 :]}"


def _patterns(texts: tuple[str, ...], indices: Iterable[tuple[int, ...]]) -> Iterator[tuple[str, int]]:
    """Each with its number of keys. Values of the first index share a pattern if the same indices follow them."""
    if len(texts) == 1:
        yield texts[0], 1
        return
    firsts: defaultdict[tuple[tuple[int, ...], ...], list[int]] = defaultdict(list)
    for first, group in groupby(sorted(indices), lambda each: each[0]):
        firsts[tuple(each[1:] for each in group)].append(first)
    for following, values in firsts.items():
        for rest, count in _patterns(texts[1:], following):
            yield texts[0] + _braces(values) + rest, count * len(values)


def _braces(values: list[int]) -> str:
    runs = [[value for _, value in run] for _, run in groupby(enumerate(values), lambda each: each[1] - each[0])]
    text = ",".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
    return f"{{{text}}}" if len(values) > 1 else text
