"""The builder reopens whatever the server accepts, as the same model."""

import json
import random
from functools import partial

import pytest

from modelkiln.builder import Block, Input, Layer, Model, open_model
from modelkiln.builder.reader import read_model
from modelkiln.builder.wiring_probe import probe_wiring
from modelkiln_service.plan.digest import plan_digest
from tests.builder.helpers import opened, spec_of
from tests.source.test_random_programs import draw_block
from tests.support import EXAMPLES, ROOT, analysed, planned

MLNODE_SEED = ROOT / "fuzz/seeds/everything.mlnode.json"
EVERY_EXAMPLE = [*EXAMPLES.glob("*.yaml"), MLNODE_SEED]
# Those that release 0.1.0 can read too.
EXAMPLE_SPECS = [
    *(EXAMPLES / f"{name}.yaml" for name in ("encoder", "llama", "mish", "resnet50", "slots")),
    MLNODE_SEED,
]
LINEAR = {"type": "Linear", "params": {"out_features": 4}}
STORED = {"params": {"shape": [4]}}
BLOCKS = {
    "Maybe": {
        "inputs": {"x": {"optional": True}},
        "nodes": [{"id": "p", "type": "Parameter", **STORED}, {"expr": "p if x is None else x * p"}],
    },
    "Étage": {"nodes": [LINEAR]},
    "层": {"nodes": [LINEAR]},
    "Pair": {"inputs": {"a": {}, "b": {}}, "nodes": [{"expr": "a - 2 * b"}]},
    "Unused": {"nodes": [{"id": "a", "type": "ReLU", "inputs": "gone"}, {"id": "a", "type": "Tanh"}]},
}
NODES = [
    LINEAR,
    LINEAR | {"type": "LINEAR", "repeat": 2},
    {"type": "tanh"},
    {"type": "activation/gelu"},
    {"type": "Étage"},
    {"type": "层"},
    {"type": "Maybe"},
    {"type": "Maybe", "inputs": []},
    {"type": "ReLU", "when": False},
    {"type": "$act"},
    {"type": "$stored", **STORED},
    *({"type": kind, **STORED} for kind in ("Parameter", "parameter", "BUFFER")),
    {"expr": "ones([4])", "when": "$flag"},
    {"expr": "x + 1", "repeat": 2},
]


def digest(spec):
    return plan_digest(planned(spec))


def draw_defaults(rng):
    """A model that leaves its ids, inputs and outputs to the server."""
    nodes, ids = [], ["x"]
    for name in rng.sample(["a.b", "a", "Linear_0", "s/t", "0", "é", "expr_0"], rng.randint(1, 6)):
        node = dict(rng.choice(NODES))
        if rng.random() < 0.2:
            wires = [{"b": rng.choice(ids)}, rng.choice([{"a": ids[-1]}, ids[-1]])]
            node = {"type": "Pair", "inputs": wires, "when": rng.random() < 0.5}
        if rng.random() < 0.4:
            node["id"] = name
            ids.append(name)
        nodes.append(node)
    params = {"flag": rng.random() < 0.5, "stored": "Buffer", "act": {"role": "activation", "default": "silu"}}
    blocks = BLOCKS | ({"Parameter": {"params": {"shape": [1]}, "nodes": [LINEAR]}} if rng.random() < 0.1 else {})
    if "Parameter" in blocks:
        blocks["Maybe"] = {"inputs": {"x": {"optional": True}}, "nodes": [{"expr": "ones([4]) if x is None else x"}]}
    return {"modelkiln": 1, "params": params, "inputs": {"x": ["B", 4]}, "blocks": blocks, "nodes": nodes}


def draw_nest(rng):
    blocks = {}
    for name in ("Inner", "Outer"):
        blocks[name] = draw_block(rng, blocks)
    return {"modelkiln": 1, "blocks": blocks, **draw_block(rng, blocks)}


@pytest.mark.parametrize(("draw", "count"), [(draw_defaults, 150), (draw_nest, 25)])
def test_a_random_spec_keeps_its_digest(draw, count):
    for seed in range(count):
        spec = draw(random.Random(seed))
        assert digest(spec_of(opened(spec))) == digest(spec), spec


def test_every_example_keeps_its_digest():
    for path in EVERY_EXAMPLE:
        assert digest(spec_of(opened(path))) == digest(path), path


def test_every_example_keeps_its_digest_when_its_wiring_is_probed(kiln):
    validate = partial(kiln.validate, nodes=True)
    for path in EVERY_EXAMPLE:
        data = json.loads(kiln.convert(path, "json").text)
        model = read_model(data, probe_wiring(validate, data, validate(path)))
        assert digest(spec_of(model)) == digest(path), path


def test_the_builder_reopens_what_the_server_accepts(kiln):
    nodes = [{"id": "scale", "type": "parameter", **STORED}, {"expr": "x * scale"}]
    model = {"modelkiln": 1, "inputs": {"x": ["B", 4]}, "nodes": nodes}
    assert kiln.validate(model).valid
    assert kiln.validate(open_model(kiln, model)).valid


def test_the_letter_case_of_a_parameter_changes_no_wire():
    def model(kind):
        nodes = [{"id": "scale", "type": kind, **STORED}, {"id": "h", "type": "Tanh"}, {"expr": "h * scale"}]
        return {"modelkiln": 1, "inputs": {"x": ["B", 4]}, "nodes": nodes}

    assert digest(model("parameter")) == digest(model("Parameter"))


def test_a_block_that_is_called_with_nothing_reads_nothing():
    x, maybe = Input("x", ["B", 4]), Input("x", optional=True)
    block = Block("Start", maybe, Layer("Parameter", "p", shape=[4])() + Layer("Identity").when(False)(maybe))
    (found,) = analysed(spec_of(Model(x, Layer(block, "start")()))).diagnostics
    assert "None" in found.message


def test_removing_a_node_hands_on_what_skipping_it_would():
    def model(**more):
        pair = {"id": "pair", "type": "Pair", "inputs": {"b": "x", "a": "h"}, **more}
        nodes = [{"id": "h", "type": "Tanh"}, pair, {"expr": "pair + h [ : ]"}]
        return {"modelkiln": 1, "inputs": {"x": ["B", 4]}, "blocks": BLOCKS, "nodes": nodes}

    assert digest(spec_of(opened(model()).select("pair").remove())) == digest(model(when=False))
