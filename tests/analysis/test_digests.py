"""Specs that behave differently, when they are really run, share no plan digest and no cache key."""

import copy
import os
import random
from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

import pytest
import torch

from modelkiln_service.backends import FORMATS
from modelkiln_service.backends.job import BuildJob
from modelkiln_service.backends.module import make_weights
from modelkiln_service.limits import Limits
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from modelkiln_service.server.jobs.build_task import cache_key
from tests.support import analysed, module_of, planned

pytestmark = pytest.mark.filterwarnings("ignore")

FAMILIES = int(os.environ.get("MODELKILN_TEST_CASES", "12"))
UNARY = [
    {"type": "Dropout"},
    {"type": "Dropout", "params": {"p": 0.25}},
    {"type": "AlphaDropout"},
    {"type": "RReLU"},
    {"type": "Tanh"},
    {"type": "Linear", "params": {"out_features": 4}},
    {"type": "Linear", "params": {"out_features": 4}, "init": {"bias": "ones"}},
    {"type": "Linear", "params": {"out_features": 4}, "share": "dense"},
    {"type": "BatchNorm1d"},
    {"type": "BatchNorm1d", "share": "norm"},
    {"type": "BatchNorm1d", "share": "norm"},
    {"type": "Noisy"},
    {"expr": "a + randn_like(a)"},
    {"expr": "dropout(a, 0.5)"},
    {"expr": "a * 3 if B > 2 else -a"},
    {"expr": "a if extra is None else a + extra"},
]
BINARY = [{"type": "Subtract"}, {"type": "Multiply"}, {"expr": "a - 2 * b"}]
NOISY = {"inputs": {"x": {"shape": ["B", 4]}}, "nodes": [{"type": "Dropout"}]}


def wired(kind, name, sources):
    return kind | {"id": name, "inputs": dict(zip("ab", sources, strict=False)) if "expr" in kind else list(sources)}


def sources_of(node):
    return list(node["inputs"].values() if "expr" in node else node["inputs"])


def draw_spec(dice):
    """Few kinds of node that mostly read the same values, so that many nodes are nearly alike."""
    kinds, nodes = dice.sample(UNARY, 2), []
    for index in range(4):
        nodes.append(wired(dice.choice(kinds), f"n{index}", [dice.choice(["x", "x", *(n["id"] for n in nodes)])]))
    for name, sources in (("left", ["n0", "n1"]), ("right", ["n2", "n3"]), ("both", ["left", "right"])):
        nodes.append(wired(dice.choice(BINARY), name, sources))
    inputs = {"x": {"shape": ["B", 4]}, "extra": {"shape": ["B", 4], "optional": True}}
    return {"modelkiln": 1, "inputs": inputs, "blocks": {"Noisy": NOISY}, "nodes": nodes, "outputs": {"y": "both"}}


def rewire(dice, spec, nodes):
    at = dice.randrange(len(nodes))
    sources = sources_of(nodes[at])
    sources[dice.randrange(len(sources))] = dice.choice(["x", *(node["id"] for node in nodes[:at])])
    nodes[at] = wired(nodes[at], nodes[at]["id"], sources)


def reorder(dice, spec, nodes):
    at = dice.randrange(len(nodes) - 1)
    nodes[at : at + 2] = nodes[at + 1], nodes[at]


def retype(dice, spec, nodes):
    node = nodes[at := dice.randrange(len(nodes))]
    nodes[at] = wired(dice.choice(UNARY if len(node["inputs"]) == 1 else BINARY), node["id"], sources_of(node))


def constrain(dice, spec, nodes):
    nodes.insert(0, wired({"expr": f"a[{dice.randint(1, 3)}]"}, "check", ["x"]))


def require(dice, spec, nodes):
    spec["inputs"]["extra"]["optional"] = False


def repeat(dice, spec, nodes):
    dice.choice(nodes)["repeat"] = 2


def family(seed):
    """A spec and small mutations of it, each with its plan."""
    dice = random.Random(seed)
    specs = [draw_spec(dice)]
    for mutate in (rewire, rewire, rewire, reorder, reorder, reorder, retype, constrain, require, repeat):
        specs.append(spec := copy.deepcopy(specs[0]))
        mutate(dice, spec, spec["nodes"])
    members = [(spec, analysis.plan) for spec in specs if (analysis := analysed(spec)).valid]
    assert len(members) >= len(specs) // 2
    return members


def outputs_of(model):
    """Seeded, in training and then in evaluation, which shows the statistics that training left."""
    x, results = torch.arange(20.0).sin().view(5, 4), []
    for training, extra in ((True, x.cos()), (True, None), (False, x.cos())):
        torch.manual_seed(0)
        try:
            results.append(model.train(training)(x, extra).detach().numpy().tobytes())
        except TypeError:
            results.append(None)
    return tuple(results)


class Behaviour(NamedTuple):
    weights: tuple
    outputs: tuple
    """With those weights."""
    code: tuple
    """The outputs with weights that depend on nothing but their shapes."""
    sizes: tuple
    """The batch sizes that the spec allows."""


def behaviour_of(plan):
    weights, model, bare = make_weights(BuildJob(plan, Limits()))[0], module_of(plan), module_of(plan)
    model.load_state_dict({key: weights[t.name] for t in plan.tensors for key in (t.name, *t.aliases)})
    for parameter in bare.parameters():
        parameter.data = torch.arange(parameter.numel()).cos().view_as(parameter)
    return Behaviour(
        tuple((name, tensor.numpy().tobytes()) for name, tensor in weights.items()),
        outputs_of(model),
        outputs_of(bare),
        tuple(all(eval(rule, {"B": size}) for rule in plan.constraints.describe()) for size in range(1, 6)),
    )


def test_specs_that_behave_differently_never_share_a_key():
    covered = dict.fromkeys(FORMATS, ("weights", "outputs", "sizes"))
    covered |= {"digest": ("weights", "outputs"), "python": ("code",)}
    covered |= dict.fromkeys(("safetensors", "sharded_safetensors", "huggingface", "recipe"), ("weights",))
    by_key = defaultdict(list)
    for seed in range(FAMILIES):
        for spec, plan in family(seed):
            keys = {name: cache_key(name, BuildJob(plan, Limits())) for name in FORMATS} | {"digest": plan_digest(plan)}
            behaviour = behaviour_of(plan)
            for name, key in keys.items():
                by_key[name, key].append((spec, [getattr(behaviour, aspect) for aspect in covered[name]]))
            assert plan_digest(planned(flatten(plan))) == keys["digest"], spec
    for (name, _), members in by_key.items():
        for (one, behaviour), (other, same) in combinations(members, 2):
            assert behaviour == same, (name, one["nodes"], other["nodes"])
    assert any(len(members) > 1 for (name, _), members in by_key.items() if name == "digest")


@pytest.mark.integration
def test_a_server_that_remembers_its_answers_gives_each_spec_its_own(kiln):
    members = [member for seed in range(4) for member in family(seed)]
    for spec, plan in members * 2:
        assert outputs_of(kiln.load(spec)) == behaviour_of(plan).outputs, spec
        assert kiln.validate(spec).constraints == plan.constraints.describe()


def digest(*nodes, shape=("B", 4), dtype="float32", **options):
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": list(shape), "dtype": dtype}}, "nodes": list(nodes)}
    return plan_digest(planned(spec, **options))


def twice_and_once(kind, **options):
    a, b = (wired(kind, name, ["x"]) for name in "pq")
    two, one = (wired({"type": "Subtract"}, "c", ["p", other]) for other in "qp")
    return digest(a, b, two, **options), digest(a, one, **options)


def test_two_random_draws_are_not_one():
    pool = {"type": "FractionalMaxPool2d", "params": {"kernel_size": 2, "output_size": 2}}
    for kind in ({"type": "Dropout"}, {"type": "RReLU"}, pool, {"expr": "rand_like(a)"}, {"expr": "dropout(a)"}):
        two, one = twice_and_once(kind, shape=("B", 6, 6))
        assert two != one, kind


def test_two_equal_computations_are_one():
    for kind in ({"type": "ReLU"}, {"type": "Dropout", "params": {"p": 0}}, {"expr": "sin(a)"}):
        two, one = twice_and_once(kind)
        assert two == one, kind


def test_order_counts_only_between_effects():
    def in_both_orders(first, second, **options):
        p, q, c = wired(first, "p", ["x"]), wired(second, "q", ["x"]), wired({"type": "Add"}, "c", ["p", "q"])
        return digest(p, q, c, **options), digest(q, p, c, **options)

    assert len(set(in_both_orders({"type": "Dropout"}, {"type": "Tanh"}))) == 1
    assert len(set(in_both_orders({"type": "Dropout"}, {"type": "RReLU"}))) == 2


def test_a_size_that_an_unread_node_fixes_changes_what_squeeze_drops():
    fixing = wired({"expr": "cat([a, zeros([1, 1])], -1)"}, "unread", ["x"])
    assert digest(wired({"expr": "squeeze(a)"}, "y", ["x"])) != digest(
        fixing, wired({"expr": "squeeze(a)"}, "y", ["x"])
    )


def test_draws_whose_order_the_wiring_gives_keep_the_released_digest():
    assert digest({"type": "Dropout"}, {"type": "Tanh", "id": "t"}, {"expr": "t + rand_like(t)"}) == (
        "sha256:816e1378c664251176aad06f586c42eef22b9bdad721f538e7ef1adac02b4c85"
    )
