"""The constraint solver for a model's symbolic sizes.

A constraint that always holds is dropped, one that can hold is stored, and one that cannot is refused. A *witness*, one
solution of the relations so far, is kept and repaired, so that a new constraint is checked without solving them all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count

from modelkiln_service.shapes import condition_solver, sizes
from modelkiln_service.shapes.budget import BudgetSpent, SearchBudget
from modelkiln_service.shapes.domains import Domain
from modelkiln_service.shapes.identities import paired_by_symbol
from modelkiln_service.shapes.propagation import Propagator
from modelkiln_service.shapes.relations import Relation
from modelkiln_service.shapes.sizes import Size, Symbolic, grouped, symbol, terms_of
from modelkiln_service.shapes.trail import Attempt

_GUESSES_IN_ALL = 400
_FEW_RELATIONS = 8


class Constraints(Propagator):
    """`equal`, `at_least` and the like add a constraint and return True, or change nothing if it cannot hold.

    Once the budget is spent, one that would take more work to decide changes nothing either, and gives True.
    """

    def __init__(self, likely: Mapping[str, int] | None = None) -> None:
        """`likely` are values to try before any search, such as those at which a model is known to run."""
        super().__init__()
        self._likely = likely or {}
        self._fresh: dict[object, Symbolic] = {}
        self._last_suffix: dict[str, int] = {}
        self._witness: dict[str, int] = {}

    def declare(self, name: str) -> Symbolic:
        if name not in self.domains:
            self._trail.put(self._ranks, name, len(self.domains))
            self._trail.put(self.domains, name, Domain())
        return symbol(name)

    def fresh(self, stem: str, key: object) -> Symbolic:
        """A new symbol for a size that only the data decides. An equal key gives the same symbol again."""
        if key not in self._fresh:
            for suffix in count(self._last_suffix.get(stem, 1)):
                if (name := f"{stem}_{suffix}" if suffix > 1 else stem) not in self.domains:
                    break
            self._trail.put(self._last_suffix, stem, suffix)
            self._fresh[key] = self.declare(name)
        return self._fresh[key]

    def equal(self, left: Size, right: Size) -> bool:
        if left == right:
            return True
        left, right = self.resolve(left), self.resolve(right)
        if left == right:
            return True
        # `H == (H + 1) // 2` holds where both sides are 1, which is a forgotten downsampling and not a constraint.
        must_vary = isinstance(left, Symbolic) and isinstance(right, Symbolic)
        must_vary = must_vary and any(self.bounds(side)[1] > 1 for side in (left, right))
        return self._impose(
            lambda: self._require(left - right, exactly=True) and (not must_vary or self.bounds(left)[1] > 1)
        )

    def equal_products(self, left: Iterable[Size], right: Iterable[Size]) -> bool:
        """Like `equal`. Where it can, it adds one constraint a symbol, which is decided exactly and reads plainly.

        `H * W == 2 * (H // 2) * 2 * (W // 2)` needs both to be even, as neither factor can make up for the other.
        """
        left, right = list(map(self.resolve, left)), list(map(self.resolve, right))
        whole_left, whole_right = sizes.product(left), sizes.product(right)
        if whole_left == whole_right:
            return True
        pairs = paired_by_symbol(left, right)
        if len(pairs) > 1 and all(self.always_at_least(one, 1) for one, _ in pairs):
            positive = all(self.always_at_least(other, 0) for _, other in pairs)
            if positive and any(all(self.always_at_least(*pair[::way]) for pair in pairs) for way in (1, -1)):
                with self._trail.attempt():
                    if not all(self.equal(*pair) for pair in pairs):
                        return False
                return self._impose(lambda: all(self._require(one - other, exactly=True) for one, other in pairs))
        return self.equal(whole_left, whole_right)

    def at_least(self, size: Size, floor: Size) -> bool:
        if isinstance(size, int) and isinstance(floor, int):
            return size >= floor
        if self.always_at_least(size, floor):
            return True
        return self._impose(lambda: self._require(size - floor, exactly=False))

    def not_empty(self, size: Size) -> bool:
        """Like `at_least` with a floor of 1, for the size of an axis. It adds no relation that always holds."""
        return size > 0 if isinstance(size, int) else (not self.may_be_empty(size) or self.at_least(size, 1))

    def divisible(self, size: Size, divisor: Size) -> bool:
        size, divisor = self.resolve(size), self.resolve(divisor)
        if isinstance(divisor, int):
            if divisor == 0:
                return False
            if isinstance(size, int):
                return size % divisor == 0
            common = math.gcd(divisor, *terms_of(size).values())
            size, divisor = size // common, divisor // common
        text = f"{grouped(size)} % {grouped(divisor)} == 0"
        return self._impose(lambda: self._require(size % divisor, exactly=True, text=text))

    def fix(self, name: str, value: int) -> bool:
        """Like `equal`, for one symbol, if the `conditions` can then hold too."""
        with self._trail.attempt() as attempt:
            attempt.is_kept = self.equal(symbol(name), value) and self.is_satisfiable()
        return attempt.is_kept

    def is_satisfiable(self) -> bool:
        """Whether values are found that meet the `conditions`. The constraints alone always have some."""
        return not self.conditions or condition_solver.can_hold(self, *self.conditions)

    def example(self, near: Mapping[str, int] | None = None) -> dict[str, int]:
        """Values that meet every constraint and condition: if possible distinct, and no smaller than `near`, or 2."""
        if not self.conditions:
            return self.solution(near or {})
        if (found := condition_solver.search(self, self.conditions, near or {})) is None:
            raise ValueError(f"no sizes were found for which {' and '.join(self.describe())}")
        return found

    def solution(self, near: Mapping[str, int]) -> dict[str, int]:
        """Like `example`, without the `conditions`."""
        # The others come last, or each dead end would be reached again for every guess at them.
        related = self._relations.symbols
        names, twin = sorted(self.domains, key=lambda name: name not in related), self.copy()
        twin.budget = SearchBudget()
        for floors in (near, {}, dict.fromkeys(self.domains, 1)):
            if twin._search(names, floors, iter(range(_GUESSES_IN_ALL))):
                return twin._values_of(self.domains)
        # There are too many symbols for one search, though each constraint was solved as it came.
        values = {name: self._witness.get(name, domain.low) for name, domain in self.domains.items()}
        try:
            return {name: sizes.evaluate(self.resolve(symbol(name)), values) for name in self.domains}
        except ZeroDivisionError:
            raise ValueError(f"no sizes were found for which {' and '.join(self.describe())}") from None

    def copy(self) -> Constraints:
        """An independent copy, which draws on the same budget."""
        twin = Constraints(self._likely)
        twin.domains, twin._ranks, twin._witness = dict(self.domains), dict(self._ranks), dict(self._witness)
        twin.optional, twin.budget, twin.conditions = self.optional, self.budget, self.conditions
        twin._definitions.fill_from(self._definitions)
        twin._relations.extend(self._relations)
        return twin

    @contextmanager
    def trial(self, budget: SearchBudget) -> Iterator[None]:
        """The symbols and constraints that are added within it are taken back at its end."""
        saved = self._fresh, self.budget
        self._fresh, self.budget = {}, budget
        try:
            with self._trail.attempt():
                yield
        finally:
            self._fresh, self.budget = saved

    @contextmanager
    def keeping(self, symbols: frozenset[str]) -> Iterator[None]:
        """Within it, an equation defines one of these only if it can define no other. Else it is the last declared."""
        outer, self._kept = self._kept, symbols
        try:
            yield
        finally:
            self._kept = outer

    def _impose(self, add: Callable[[], bool]) -> bool:
        """Keeps what `add` does, if it succeeds and there is still a solution."""
        try:
            with self._trail.attempt() as attempt:
                attempt.is_kept = add() and self._update_witness(attempt)
        except BudgetSpent:
            return True  # A refusal would report a mistake that may not be one.
        return attempt.is_kept

    def _update_witness(self, attempt: Attempt) -> bool:
        """Finds a solution that also meets what the attempt has added. It keeps as much of the last one as it can."""
        witness, changed = self._witness, self._relations.changed_in(attempt)
        for name in sizes.symbols_in(relation.size for relation in changed):
            if name not in self._relations.symbols:
                self._trail.remove(witness, name)
        unmet = [relation for relation in changed if relation in self._relations and not relation.holds_at(witness)]
        free = {name for relation in unmet for name in relation.size.symbols if name not in witness}
        narrowed = filter(witness.__contains__, self._trail.written(self.domains, attempt))
        free.update(name for name in narrowed if witness[name] not in self.domains[name])
        if not unmet and not free:
            return True
        self.budget.spend()
        values = next((found for found in self._repairs(unmet, free) if found is not None), None)
        for name, value in (values or {}).items():
            self._trail.put(witness, name, value)
        return values is not None

    def _repairs(self, unmet: list[Relation], free: set[str]) -> Iterator[dict[str, int] | None]:
        """Ever wider searches: for the symbols that need a new value, for all that are joined to them, and for all."""
        if self._likely and self._is_solution(self._likely):
            yield {name: self._likely[name] for name in self._relations.symbols}
        if not unmet and all(self._witness[n] < self.domains[n].low and self._relations.let_rise(n) for n in free):
            yield {name: self.domains[name].low for name in free}
        if all(not free.isdisjoint(relation.size.symbols) for relation in unmet):
            yield self._solve(free, self._relations.strongest_on(free))
        names = self._relations.connected(free | sizes.symbols_in(relation.size for relation in unmet))
        relations = self._relations.strongest_on(names)
        if len(relations) > _FEW_RELATIONS and not any(relation.exactly for relation in relations):
            # Doubling leaves room, so that ever higher lower bounds seldom need a search.
            yield self._solve(names, relations, floors={name: 2 * self._witness.get(name, 1) for name in names})
        yield self._solve(names, relations)
        if not self.budget.is_enforced and (everything := list(self._relations)) != list(relations):
            yield self._solve(self._relations.symbols, everything)

    def _is_solution(self, values: Mapping[str, int]) -> bool:
        is_within = all(name in values and values[name] in self.domains[name] for name in self._relations.symbols)
        return is_within and all(relation.holds_at(values) for relation in self._relations)

    def _solve(
        self, names: Collection[str], relations: Collection[Relation], floors: Mapping[str, int] | None = None
    ) -> dict[str, int] | None:
        """Values for the named symbols. Any other that the relations mention keeps its value in the witness."""
        self.budget.spend(len(relations))
        part, order = Constraints(), sorted(names, key=self._ranks.__getitem__)
        part.domains, part._ranks = {name: self.domains[name] for name in order}, self._ranks
        part.optional, part.budget = self.optional, self.budget
        for name in sizes.symbols_in(relation.size for relation in relations).difference(names):
            part._definitions.add(name, self._witness[name])
        if not part.definitions:
            part._relations.extend(relations)
        elif not all(part._require(relation.size, exactly=relation.exactly) for relation in relations):
            return None
        solved = part._search(order, floors or dict.fromkeys(order, 1), iter(range(_GUESSES_IN_ALL)), distinct=False)
        return part._values_of(order) if solved else None
