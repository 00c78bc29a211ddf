"""Ten times the overrides, init keys, ties or constraints take about ten times the function calls."""

import cProfile
from functools import partial

import pytest

from benchmarks import graphs
from modelkiln_service.shapes import Constraints
from modelkiln_service.shapes.domains import narrow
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


def on_distinct_symbols(serial, count):
    spec = graphs.reshapes(serial, count)
    nodes = [{"id": f"n{name}", "expr": f"reshape({name}, [-1, 6])"} for name in spec["inputs"]]
    return spec | {"nodes": nodes, "outputs": {node["id"]: node["id"] for node in nodes}}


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
    "constraints on distinct symbols": on_distinct_symbols,
}


def calls(spec):
    narrow.cache_clear()
    with cProfile.Profile() as profile:
        planned(spec)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", SPECS)
def test_the_work_is_linear(name):
    make = SPECS[name]
    planned(make(0, 2))  # Imports are not counted.
    assert calls(make(0, 200)) <= 15 * calls(make(0, 20))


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
