"""Ten times the overrides, init keys, ties or constraints take about ten times the function calls."""

import cProfile
from functools import partial

import pytest

from benchmarks import graphs
from modelkiln_service.shapes import Constraints, budget
from modelkiln_service.shapes.domains import narrow
from tests.analysis import many_constraints
from tests.support import analysed, planned


def in_a_block(serial, count):
    spec = graphs.overridden(serial, count, "b.n{}.out_features")
    return spec | {"blocks": {"chain": {"nodes": spec["nodes"]}}, "nodes": [{"id": "b", "type": "chain"}]}


def of_copies(serial, count):
    copies = {"id": "r", "type": "Linear", "repeat": count, "params": {"out_features": 4}}
    return graphs.overridden(serial, count, "r.{}.out_features") | {"nodes": [copies]}


def retyped(serial, count):
    return graphs.overridden(serial, count) | {"overrides": {f"**.n{n}.type": "ReLU" for n in range(count)}}


def of_every_slope(serial, count):
    """No constraint implies another, and each rules out the least solution of those before it."""
    spec = graphs.constrained(serial, count)
    for n, node in enumerate(spec["nodes"], 1):
        node["expr"] = f"zeros([size(x, 0) + {n} * size(x, 1)])[{n * n + n}]"
    return spec


SPECS = {
    "overrides": graphs.overridden,
    "overrides at any depth": partial(graphs.overridden, key="**.n{}.out_features"),
    "overrides with globs": partial(graphs.overridden, key="?{}.out_features"),
    "overrides in a block": in_a_block,
    "overrides of copies": of_copies,
    "overrides of types": retyped,
    "init keys": graphs.initialised,
    "init patterns": partial(graphs.initialised, key="**.n{}.w*"),
    "ties": graphs.tied,
    "constraints": graphs.constrained,
    "constraints of every slope": of_every_slope,
}


def calls(spec, *, valid=True, **options):
    narrow.cache_clear()
    with cProfile.Profile() as profile:
        assert analysed(spec, **options).valid == valid
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", SPECS)
def test_the_work_is_linear(name):
    make = SPECS[name]
    planned(make(0, 2))  # Imports are not counted.
    assert calls(make(0, 200)) <= 15 * calls(make(0, 20))


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 300)


@pytest.mark.parametrize("name", many_constraints.VALID)
def test_many_constraints_are_added_in_linear_work_without_copies(name, monkeypatch):
    """A copy is few calls however large it is, so copies are counted too."""
    copies, copy = [], Constraints.copy
    monkeypatch.setattr(Constraints, "copy", lambda self: copies.append(self) or copy(self))
    _, few, many = (calls(spec, sizes=sizes) for spec, sizes in map(many_constraints.VALID[name], (2, 10, 100)))
    assert many <= 15 * few
    assert len(copies) == 3


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("name", many_constraints.INVALID)
def test_many_constraints_are_refused_in_linear_work(name):
    few, many = (calls(spec, valid=False, sizes=sizes) for spec, sizes in map(many_constraints.INVALID[name], (20, 60)))
    assert many <= 4.5 * few


def test_a_spent_budget_keeps_the_first_errors_and_those_that_need_no_search(monkeypatch):
    spec, _ = many_constraints.unmeetable(20)
    spec["nodes"].append({"id": "last", "expr": "zeros([3])[5]"})
    errors = [each for each in analysed(spec).diagnostics if each.is_error]
    monkeypatch.setattr(budget, "STEPS", 300)
    *first, last = (each for each in analysed(spec).diagnostics if each.is_error)
    assert 1 < len(first) < len(errors) - 1
    assert (first, last) == (errors[: len(first)], errors[-1])


def test_the_first_error_is_still_blamed_on_its_block(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 0)
    nodes = [{"expr": "reshape(x, [-1, 4])"}, {"expr": "reshape(zeros([N * M + 1]), [-1, 4])"}]
    block = {"inputs": {"x": {"shape": ["N", "M"]}}, "nodes": nodes}
    spec, _ = many_constraints.uses_of(block, 1)
    assert [each.code for each in analysed(spec).diagnostics if each.is_error] == ["block-misconfigured"]


def test_a_valid_spec_has_no_budget(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 0)
    spec, _ = many_constraints.reshapes(2)
    assert planned(spec).constraints.describe() == ["(A0 * B0) % 6 == 0", "(A1 * B1) % 6 == 0"]


@pytest.mark.parametrize(
    ("key", "changed"),
    [("n1*", [1, 10, 11]), ("*1", [1, 11]), ("n[02]", [0, 2]), ("n?", range(10)), ("?[!0-9]*", []), ("*1*0", [10])],
)
def test_a_glob_finds_its_nodes_among_other_globs(key, changed):
    spec = graphs.overridden(0, 12) | {"overrides": {"n*.bias": True, f"{key}.bias": False}}
    steps = analysed(spec).plan.root.steps
    assert [n for n, step in enumerate(steps) if len(step.operation.weights) == 1] == list(changed)


def test_a_constraint_is_refused_when_it_contradicts_any_before_it():
    constraints = Constraints()
    a, b, c = map(constraints.declare, "ABC")
    assert all(constraints.at_least(a + n * b, n * n) for n in range(2, 20))
    assert constraints.at_least(c, a + b)
    assert not constraints.at_least(15, c)
    assert constraints.at_least(40, c)


def test_there_is_an_example_for_more_symbols_than_one_search_covers():
    constraints = Constraints()
    assert all(constraints.divisible(constraints.declare(f"A{n}") * constraints.declare(f"B{n}"), 6) for n in range(3))
    for n in range(400):
        constraints.declare(f"C{n}")
    example = constraints.example()
    assert all(example[f"A{n}"] * example[f"B{n}"] % 6 == 0 for n in range(3))
