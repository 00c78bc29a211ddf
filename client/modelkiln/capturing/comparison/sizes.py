"""Sizes to compare at: they meet the model's constraints, and are not those that it was captured at."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, combinations

from modelkiln.report_data import ReportData, Size

Sizes = dict[str, int]

_FURTHEST = 8192
"""Up to here every value is tried."""


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    """A size or a constraint of a report. The server wrote it, and is trusted as it is for model.py."""
    return size if isinstance(size, int) else int(eval(size, {"__builtins__": {"min": min, "max": max}}, sizes))


def meets(constraints: Iterable[str], sizes: Mapping[str, int]) -> bool:
    try:
        return all(evaluate(constraint, sizes) for constraint in constraints)
    except ZeroDivisionError:
        return False


def other_sizes(report: ReportData, captured: Mapping[str, int]) -> list[Sizes]:
    """A smaller set, with a batch of 1, and a larger one. There is only one set if the constraints allow no other."""
    batches = {tensor.shape[0] for tensor in report.inputs if tensor.shape}
    named = {name for tensor in report.inputs for size in tensor.shape for name in _symbols(size)}
    # The report shows a size that is fixed as a number.
    symbols = [name for name in captured if name in named]
    smaller = {name: 1 if name in batches else captured[name] * 3 // 4 for name in symbols}
    larger = {name: captured[name] + 1 if name in batches else captured[name] * 3 // 2 + 1 for name in symbols}
    first = _nearest(smaller, report.constraints, [dict(captured)])
    second = _nearest(larger, report.constraints, [dict(captured), first])
    return [{name: each[name] for name in symbols} for each in ([first] if first == second else [first, second])]


def _symbols(size: Size) -> set[str]:
    return set(re.findall(r"\w+", str(size)))


def _nearest(wanted: Sizes, constraints: list[str], used: list[Sizes]) -> Sizes:
    """Moves one symbol at a time from the captured sizes, or those that the constraints tie together."""
    captured = used[0]
    sizes, settled, groups = dict(captured), set[str](), list(map(_symbols, constraints))
    for name in wanted:
        if name in settled:
            continue
        old, taken = captured[name], {each[name] for each in used}
        # Two axes of one size would hide a mix-up between them.
        others = {sizes[other] for other in wanted if other != name} - {1}
        values = sorted(
            {*range(1, min(2 * old, _FURTHEST) + 65), wanted[name], 2 * old, 3 * old} - {0, old},
            key=lambda value: (value in taken, value in others, abs(value - wanted[name])),
        )
        tied = [other for other in wanted if other != name and any({name, other} <= it for it in groups)]
        for move in _moves(name, values, tied, captured):
            if meets(constraints, sizes | move):
                sizes |= move
                settled |= set(move)
                break
    return sizes


def _moves(name: str, values: list[int], tied: list[str], captured: Sizes) -> Iterator[Sizes]:
    """Each value alone, and then with tied symbols that keep their ratio to it, their distance, or their product."""
    old = captured[name]
    for group in chain([()], combinations(tied, 1), [tuple(tied)] * (len(tied) > 1)):
        for new in values:
            ways = [
                (size * new // old, size + new - old, size * old // new) for size in map(captured.get, group) if size
            ]
            for followed in zip(*ways, strict=True) if group else [()]:
                if min(followed, default=1) >= 1:
                    yield {name: new, **dict(zip(group, followed, strict=True))}
