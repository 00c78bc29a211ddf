"""Finds the branches on a size that need no constraint, since one side serves for both.

`if pad > 0: x = F.pad(x, ...)` is one: its general side changes nothing where `pad` is 0. The trace then always
takes that side. Any other branch stays an assumption.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from modelkiln.capturing.decisions import Decision, Site
from modelkiln.capturing.equivalence import agree, are_identical
from modelkiln.capturing.runs import Conditions, Run
from modelkiln.capturing.steps import ASSUME, ModuleCall, Place, Step, Value, all_steps, steps_behind

_MOST_SITES = 16
_MOST_TRIALS = 2
"""Sets of sizes at which a general side is tried in place of a special one."""

Sizes = Mapping[str, int]
Test = Callable[[ModuleCall, ModuleCall], bool]


def generalised(
    run_at: Callable[[Conditions], Run], conditions: Conditions, training: Run, evaluation: Run, batch: str | None
) -> tuple[Conditions, Run, Run]:
    """The conditions with those branches forced, and the two runs under them, which assume nothing there."""
    search = _Search(run_at, conditions, training, evaluation, batch)
    seen: set[Site] = set()
    while len(seen) < _MOST_SITES and (site := next((each for each in search.varying() if each not in seen), None)):
        seen.add(site)
        search.settle(site)
    if not search.hold_together():
        return conditions, training, evaluation
    conditions = replace(search.conditions, training=True)
    runs = search.run(conditions), search.run(search.conditions)
    for run, natural in zip(runs, (training, evaluation), strict=True):
        needless = {each.assumption for site in conditions.forced for each in run.decisions.get(site, [])}
        _remove(run.call, needless)
        run.caveats = natural.caveats
    return conditions, *runs


def _remove(call: ModuleCall, steps: set[Step]) -> None:
    call.steps = [step for step in call.steps if step not in steps]
    for step in call.steps:
        if isinstance(step, ModuleCall):
            _remove(step, steps)


class _Search:
    def __init__(
        self,
        run_at: Callable[[Conditions], Run],
        conditions: Conditions,
        training: Run,
        evaluation: Run,
        batch: str | None,
    ) -> None:
        self.conditions, self.batch = replace(conditions, training=False), batch
        self._run_at = run_at
        self._runs = {_key(conditions): [training], _key(self.conditions): [evaluation]}
        self._trials: list[Sizes] = []
        self._without_effect: list[Site] = []
        sizes = conditions.sizes
        doubled = {name: 2 * size for name, size in sizes.items()}
        self._others = [
            each for each in (doubled, {**sizes, batch: doubled[batch]} if batch else sizes) if each != sizes
        ]

    def run(self, conditions: Conditions) -> Run:
        """A run in which each site came out as these conditions would have it serves again."""
        earlier = self._runs.setdefault(_key(conditions), [])
        if not (run := next((each for each in earlier if _obeys(each, conditions.forced)), None)):
            earlier.append(run := self._run_at(conditions))
        return run

    def varying(self) -> Iterator[Site]:
        """The sites that compare a size which follows from the inputs'."""
        made = self.run(self.conditions).decisions
        others = [replace(self.conditions, sizes=sizes, forced={}) for sizes in self._others if made]
        if others and not self.run(others[0]).error:
            others = others[:1]
        for site, decisions in made.items():
            ours = list(map(_sizes_behind, decisions))
            for other in others:
                theirs = list(map(_sizes_behind, self.run(other).decisions.get(site, [])))
                if not theirs or theirs != ours[: len(theirs)]:
                    yield site
                    break

    def settle(self, site: Site) -> None:
        decisions = self.run(self.conditions).decisions[site]
        first = decisions[0]
        general, special = (
            self.forcing(self.conditions, site, outcome) for outcome in (first.general, not first.general)
        )
        if self.are_alike([(general, special)], are_identical):
            self._without_effect.append(site)
        elif isinstance(first.right, Value) and first.sign not in ("==", "!="):
            return
        elif len({each.right for each in decisions if not isinstance(each.right, Value)}) > 1:
            return  # The trials would come to the edge of only one of these bounds.
        else:
            trials = self.special_sizes(site, decisions)
            natural = [replace(self.conditions, sizes=sizes) for sizes in trials]
            if not trials or not self.are_alike(
                [(self.forcing(each, site, first.general), each) for each in natural], agree
            ):
                return
            self._trials += trials
        self.conditions = general

    @staticmethod
    def forcing(conditions: Conditions, site: Site, outcome: bool) -> Conditions:
        return replace(conditions, forced={**conditions.forced, site: outcome})

    def are_alike(self, pairs: list[tuple[Conditions, Conditions]], test: Test) -> bool:
        """Whether each general run gives what its special run gives, in both modes.

        A branch that only the special side comes to must be harmless on both its sides, each at some of these sizes.
        So must one that it comes to more often, as where two shapes are compared size by size.
        """
        for training in (False, True):
            is_covered: dict[Site, bool] = {}
            for general, special in pairs:
                special = replace(special, training=training)
                ours, theirs = self.run(replace(general, training=training)), self.run(special)
                if not _pass(test, ours, theirs):
                    return False
                known = ours.decisions.keys() | theirs.decisions.keys()
                for site, made in theirs.decisions.items():
                    if len(made) > len(ours.decisions.get(site, [])) and not is_covered.get(site):
                        sides = (self.run(self.forcing(special, site, outcome)) for outcome in (False, True))
                        is_covered[site] = all(
                            side.decisions.keys() <= known and _pass(test, ours, side) for side in sides
                        )
            if not all(is_covered.values()):
                return False
        return True

    def special_sizes(self, site: Site, decisions: list[Decision]) -> list[Sizes]:
        """Some at which the module runs, and takes the special side. For an inequality, its edge must be among them."""
        special = [each for each in decisions if each.holds != each.general]
        found = [self.conditions.sizes] if special else []
        # A wrong side often changes nothing at the edge or at 1, so the size next to the edge is tried too.
        lacking = {0} if decisions[0].sign in ("==", "!=") else {0, 1}
        lacking -= {each.depth for each in special}
        for sizes in {tuple(each.items()): each for each in self.candidates(decisions[0])}.values():
            if not lacking and len(found) >= _MOST_TRIALS:
                break
            natural = replace(self.conditions, sizes=sizes)
            met = sizes != self.conditions.sizes and self._run_at(replace(natural, last=site)).decisions.get(site)
            is_wanted = (
                met and met[0].holds != met[0].general and (len(found) < _MOST_TRIALS or met[0].depth in lacking)
            )
            if met and is_wanted and not self.run(natural).error:
                found.append(sizes)
                lacking.discard(met[0].depth)
        return [] if 0 in lacking else found

    def candidates(self, decision: Decision) -> Iterator[Sizes]:
        sizes = self.conditions.sizes
        names = [name for name in sizes if name != self.batch]
        yield from ({**sizes, name: 1} for name in sizes)
        size, wanted = (abs(each) for each in decision.numbers)
        if size and wanted:
            side = math.prod(sizes[name] for name in names) * wanted / size
            yield {**sizes, **dict.fromkeys(names, max(round(side ** (1 / max(len(names), 1))), 1))}
            for edge in (wanted, wanted - 1, wanted - 2):
                yield from ({**sizes, name: max(round(sizes[name] * edge / size), 1)} for name in sizes)
        yield {**sizes, **dict.fromkeys(names, max(sizes.values()))}
        moduli = (step.args[1] for step in _number_steps(decision) if step.name in ("%", "//"))
        for modulus in (each.number if isinstance(each, Value) else each for each in moduli):
            if type(modulus) is int and 1 < modulus <= 4096:
                yield from (
                    {**sizes, **{name: (sizes[name] // modulus + more) * modulus for name in names}} for more in (1, 2)
                )
                yield {**sizes, **{name: sizes[name] * modulus for name in names}}

    def hold_together(self) -> bool:
        """Two branches that are each harmless may not be so at once."""
        final = self.conditions
        if len(final.forced) > 1:
            flipped = replace(
                final,
                forced={site: outcome != (site in self._without_effect) for site, outcome in final.forced.items()},
            )
            pairs = [
                (final, flipped),
                *((replace(final, sizes=each), replace(final, sizes=each, forced={})) for each in self._trials),
            ]
            return self.are_alike(pairs, agree)
        return True


def _pass(test: Test, general: Run, special: Run) -> bool:
    """The special side may assume nothing more, since that would go unrecorded."""
    is_clean = not any(run.error or run.obstacles for run in (general, special))
    is_clean &= general.branches.keys() == special.branches.keys()
    return is_clean and pins(special) <= pins(general) and test(general.call, special.call)


def pins(run: Run) -> set[Place]:
    """The lines at which a run takes a size as a plain number."""
    decided = {each.assumption for made in run.decisions.values() for each in made}
    return {
        step.place
        for step in all_steps(run.call)
        if step.name == ASSUME and step not in decided and step.args[1] == "=="
    }


def _key(conditions: Conditions) -> Any:
    return tuple(conditions.sizes.items()), conditions.training, conditions.dtype, frozenset(conditions.answers.items())


def _obeys(run: Run, forced: Mapping[Site, bool]) -> bool:
    return all(each.outcome == forced.get(site, each.holds) for site, made in run.decisions.items() for each in made)


def _number_steps(decision: Decision) -> list[Step]:
    return steps_behind(
        [each for each in (decision.left, decision.right) if isinstance(each, Value)], lambda value: value.dtype is None
    )


def _sizes_behind(decision: Decision) -> list[float]:
    return [step.results[0].number for step in _number_steps(decision) if step.name == "size"]
