"""Constraints are changed in place: a definition rewrites what it affects, and a refusal or a trial leaves no trace."""

from itertools import pairwise

import pytest

from modelkiln_service.shapes import Constraints, evaluate, symbol
from modelkiln_service.shapes.budget import SearchBudget
from modelkiln_service.shapes.domains import Domain, narrow


def declared(names):
    constraints = Constraints()
    return constraints, *map(constraints.declare, names)


def test_a_rewritten_relation_keeps_its_place():
    constraints, a, b, c, d, e = declared("ABCDE")
    assert all(constraints.at_least(size, 9) for size in (a * b, c * e, a * d))
    assert constraints.equal(e, b)
    assert constraints.describe() == ["E == B", "A * B >= 9", "B * C >= 9", "A * D >= 9"]


def test_a_definition_drops_relations_that_domains_have_come_to_imply():
    constraints, a, b, c, d = declared("ABCD")
    assert constraints.at_least(a * b, 9) and constraints.at_least(a, 9) and constraints.equal(c, d)
    assert constraints.describe() == ["A >= 9", "D == C"]


def test_a_refusal_part_way_through_a_rewrite_changes_nothing():
    constraints, a, b, c = declared("ABC")
    assert constraints.equal(a * b, 12) and constraints.equal(a * c, 18) and constraints.at_least(b + c, 5)
    before = constraints.describe()
    assert not constraints.equal(a, 4)
    assert constraints.describe() == before
    assert constraints.equal(a, 3)
    assert constraints.describe() == ["A == 3", "B == 4", "C == 6"]


def test_a_chain_of_definitions_is_followed_to_its_end():
    constraints, *symbols = declared("ABCD")
    assert all(constraints.equal(later, earlier + 1) for later, earlier in pairwise(reversed(symbols)))
    assert constraints.copy().describe() == ["B == A + 1", "C == A + 2", "D == A + 3"]
    assert constraints.equal(symbols[0], 5)
    assert constraints.definitions == {"A": 5, "B": 6, "C": 7, "D": 8}


def test_a_trial_takes_back_its_symbols_and_constraints():
    constraints, a, b = declared("AB")
    assert constraints.divisible(a * b, 6)
    with constraints.trial(SearchBudget()):
        assert constraints.equal(a, 2 * constraints.fresh("A", "key"))
        assert constraints.equal(b, 5)
    assert (list(constraints.domains), constraints.describe()) == (["A", "B"], ["(A * B) % 6 == 0"])
    assert constraints.fresh("A", "other") == symbol("A_2")


@pytest.mark.parametrize("factor", range(1, 7))
def test_a_remainder_narrows_a_domain_to_the_values_that_have_it(factor):
    for divisor in range(7, 13):
        for remainder in range(divisor + 1):
            size = (factor * symbol("T") + 3) % divisor - remainder
            domain = narrow(Domain(2, 98, 2), size, exactly=True)
            assert list(domain.upward_from(1)) == [t for t in range(2, 100, 2) if evaluate(size, {"T": t}) == 0]
