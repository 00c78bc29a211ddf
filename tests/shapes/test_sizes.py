"""Symbolic sizes and constraints, judged by Python's own integers."""

import itertools
import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln_service.shapes import Constraints, DType, evaluate, maximum, minimum, promote, symbol

H, W = symbol("H"), symbol("W")
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def arithmetic(names):
    """Functions of a mapping of names, so that one can be run on symbols and on integers."""

    def combine(function, left, right):
        return lambda values: function(left(values), right(values))

    def constant(low, high):
        return st.integers(low, high).map(lambda number: lambda values: number)

    def grow(inner):
        return st.one_of(
            st.builds(combine, st.sampled_from([operator.add, operator.sub]), inner, inner),
            st.builds(combine, st.sampled_from([operator.floordiv, operator.mod, operator.mul]), inner, constant(1, 4)),
            *([st.builds(combine, st.just(operator.mul), inner, inner)] if len(names) > 1 else []),
        )

    return st.recursive(st.sampled_from(names).map(operator.itemgetter) | constant(0, 9), grow, max_leaves=4)


def declared(*names):
    constraints = Constraints()
    for name in names:
        constraints.declare(name)
    return constraints


def narrowing(floor):
    """Runs a property test, which gives `seen` its `Constraints`. At least `floor` must have accepted a constraint."""

    def wrap(test):
        def run():
            results = []
            test(seen=results.append)
            assert sum(bool(constraints.describe()) for constraints in results) >= floor

        return run

    return wrap


def holds(constraints, values):
    return all(eval(text, dict(values)) for text in constraints.describe())


@seeded
@given(arithmetic(["H", "W"]), st.integers(1, 99), st.integers(1, 99))
def test_a_size_and_its_text_have_the_value_of_plain_arithmetic(function, height, width):
    values = {"H": height, "W": width}
    size = function({"H": H, "W": W})
    assert evaluate(size, values) == eval(str(size), dict(values)) == function(values)


@seeded
@given(st.lists(st.tuples(st.sampled_from(["at_least", "divisible", "equal"]), arithmetic(["H"]), st.integers(2, 6))))
def test_the_constraints_allow_just_the_values_that_meet_every_one(wanted):
    tests = {"at_least": operator.ge, "divisible": lambda size, n: size % n == 0, "equal": operator.eq}
    constraints, allowed = Constraints(), set(range(1, 200))
    constraints.declare("H")
    for method, function, number in wanted[:4]:
        meeting = {value for value in allowed if tests[method](function({"H": value}), number)}
        if getattr(constraints, method)(function({"H": H}), number):
            allowed = meeting
            assert holds(constraints, constraints.example())
        else:
            assert not meeting
        assert {value for value in range(1, 200) if holds(constraints, {"H": value})} == allowed
        plain = constraints.simplify(function({"H": H}))
        assert all(evaluate(plain, {"H": value}) == function({"H": value}) for value in sorted(allowed)[:8])


@narrowing(20)
@seeded
@given(st.lists(st.tuples(arithmetic(["H", "W"]), arithmetic(["H", "W"])), min_size=1, max_size=2))
def test_constraints_on_two_symbols_are_kept_exactly(seen, pairs):
    constraints, allowed = Constraints(), set(itertools.product(range(1, 14), repeat=2))
    symbols = {name: constraints.declare(name) for name in "HW"}
    for left, right in pairs:
        if constraints.equal(left(symbols), right(symbols)):
            allowed = {(h, w) for h, w in allowed if left({"H": h, "W": w}) == right({"H": h, "W": w})}
    found = {(h, w) for h, w in itertools.product(range(1, 14), repeat=2) if holds(constraints, {"H": h, "W": w})}
    assert found == allowed
    seen(constraints)


def test_equal_expressions_have_one_form():
    assert (H // 2) // 2 == H // 4
    assert ((H - 1) // 2 + 1 - 1) // 2 + 1 == (H + 3) // 4
    assert 64 * H * W // (2 * W) == 32 * H
    assert str((H - 3) // 2 + 1) == "(H - 1) // 2"


def test_skip_connections_come_down_to_one_divisibility():
    constraints = Constraints()
    constraints.declare("H")
    assert all(constraints.equal(H // step, 16 // step * (H // 16)) for step in (8, 4, 2, 1))
    assert constraints.describe() == ["H % 16 == 0"]
    assert constraints.simplify(16 * (H // 16)) == H


def test_a_slice_that_must_be_whole_is_a_bound():
    constraints = Constraints()
    constraints.declare("H")
    assert constraints.equal(H, constraints.minimum(H, 128))
    assert constraints.describe() == ["H <= 128"]


def test_a_symbol_is_not_assumed_to_be_one():
    constraints = Constraints()
    constraints.declare("H")
    assert not constraints.equal(H, (H + 1) // 2)
    assert constraints.describe() == []


@pytest.mark.parametrize("left", DType)
def test_dtypes_promote_as_in_torch(left):
    for right in DType:
        assert getattr(torch, promote(left, right)) == torch.promote_types(getattr(torch, left), getattr(torch, right))


@narrowing(20)
@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4), st.integers(1, 4)), min_size=4, max_size=4))
def test_equal_products_are_kept_exactly(seen, factors):
    def sides(height, width):
        sizes = [(size + a) // b * c for size, (a, b, c) in zip([height, width] * 2, factors, strict=True)]
        return sizes[:2], sizes[2:]

    constraints = declared("H", "W")
    if constraints.equal_products(*sides(H, W)):
        for height, width in itertools.product(range(1, 14), repeat=2):
            left, right = map(math.prod, sides(height, width))
            assert holds(constraints, {"H": height, "W": width}) == (left == right)
    seen(constraints)


def test_cutting_an_image_into_patches_is_a_constraint_on_each_side():
    constraints = declared("B", "H", "W")
    assert constraints.equal_products([symbol("B"), 3, H, W], [symbol("B"), H // 4 * (W // 2), 24])
    assert constraints.describe() == ["H % 4 == 0", "W % 2 == 0"]


def test_padding_up_to_a_multiple_adds_no_constraint():
    constraints = declared("H", "W")
    assert constraints.equal_products([H + -H % 4, W + -W % 4], [(H + 3) // 4, 4, (W + 3) // 4, 4])
    assert constraints.describe() == []


def test_what_min_and_max_make_sure_of_is_known():
    constraints = declared("H", "W")
    assert constraints.minimum(H, constraints.minimum(H, 4)) == minimum(H, 4)
    assert constraints.at_least(H + W, maximum(H, W))
    assert constraints.equal(H, maximum(H - 3, 0) + minimum(H, 3))
    assert constraints.describe() == []
    assert not constraints.always_at_least(H, maximum(H, W))
    assert constraints.equal(W, maximum(minimum(H + W, 16) - H, 0))
    assert constraints.describe() == ["H + W <= 16"]


@narrowing(20)
@seeded
@given(*[arithmetic(["H", "W"])] * 3, st.booleans(), st.sampled_from(["equal", "at_least"]))
def test_constraints_on_a_min_or_max_are_kept_exactly(seen, first, second, other, is_min, method):
    constraints, symbols = declared("H", "W"), {"H": H, "W": W}
    if getattr(constraints, method)(other(symbols), (minimum if is_min else maximum)(first(symbols), second(symbols))):
        for height, width in itertools.product(range(1, 10), repeat=2):
            values = {"H": height, "W": width}
            gap = other(values) - (min if is_min else max)(first(values), second(values))
            assert holds(constraints, values) == (gap == 0 if method == "equal" else gap >= 0)
    seen(constraints)


def test_an_example_is_found_past_a_symbol_that_is_free():
    constraints = declared("B", "H", "W")
    assert constraints.at_least(W, 4)
    assert constraints.divisible(symbol("B") * W, 16 * (W // 4))
    assert holds(constraints, constraints.example())
