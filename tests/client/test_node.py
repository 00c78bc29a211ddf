"""The programs in examples/node, which know only the .proto files, each judged against what the service makes."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from modelkiln.v1 import recipe_pb2
from tests.client.helpers import EXAMPLES, chain, linear, run, succeed

pytestmark = pytest.mark.integration

RECIPE_JS = EXAMPLES / "node" / "recipe.js"
SEED = 2**64 - 5


def buffer(id, init, size=1001, **params):
    return {"id": id, "type": "Buffer", "params": {"shape": [size], **params}, "init": init}


def truncated(**arguments):
    return {"name": "truncated_normal", **arguments}


SPEC = {
    "modelkiln": 1,
    "inputs": {"x": {"shape": ["B"], "dtype": "int64"}},
    "nodes": [
        buffer("uniform", {"name": "uniform", "a": -0.3, "b": 1.1}),
        buffer("normal", {"name": "normal", "mean": 0.1, "std": 0.02}, 300_000),
        buffer("truncated", truncated(mean=0.1, std=0.7, a=-0.3, b=1.9), 300_000),
        buffer("tail", truncated(a=40, b=41), 300_000),
        buffer("farthest_tail", truncated(mean=3, std=1e-20, a=-1, b=0)),
        buffer("huge", {"name": "normal", "std": 40_000}),
        buffer("tiny", {"name": "normal", "std": 1e-6}),
        buffer("flat", truncated(mean=0.5, std=1e-50)),
        buffer("signed_zeros", truncated(mean=-1e-50, std=1e-50, a=-1, b=-1e-60)),
        # Rounding to float32 first makes each of these a tie.
        buffer("float16_tie", 1 + 2**-11 + 2**-40),
        buffer("bfloat16_tie", 1 + 2**-8 + 2**-40),
        buffer("long", -(2**40) - 1.7, dtype="int64"),
        buffer("byte", -2.7, dtype="int8"),
        buffer("flag", 0.5, dtype="bool"),
        # Its padding row lies across element 2**16, where recipe.js starts a new chunk.
        {"id": "emb", "type": "Embedding", "params": {"num_embeddings": 700, "embedding_dim": 101, "padding_idx": 648}},
    ],
}
KINDS = ["uniform", "normal", "truncated"]
CASES = {
    "float32": [*KINDS, "tail", "signed_zeros", "emb.weight", "long", "byte", "flag"],
    "float64": [*KINDS, "farthest_tail", "float16_tie"],
    "float16": [*KINDS, "huge", "tiny", "float16_tie"],
    "bfloat16": [*KINDS, "bfloat16_tie"],
}


@pytest.fixture(scope="module")
def builds(kiln, tmp_path_factory):
    """By dtype, a recipe's path and the tensors in the same build's model.safetensors."""
    found = {}
    for dtype in CASES:
        folder = tmp_path_factory.mktemp(dtype)
        kiln.compile(SPEC, ["recipe", "safetensors"], seed=SEED, dtype=dtype, output=folder)
        found[dtype] = folder / "recipe.binpb", load_file(folder / "model.safetensors")
    return found


@pytest.fixture
def edited(builds, tmp_path):
    """The path of the float32 recipe, after a change to it, to one of its tensors or to that tensor's initialiser."""

    def edit(name, change):
        recipe = recipe_pb2.Recipe.FromString(builds["float32"][0].read_bytes())
        tensor = next(tensor for tensor in recipe.tensors if tensor.name == name)
        change(recipe, tensor, recipe.initialisers[tensor.seeded.initialiser])
        (path := tmp_path / "edited.binpb").write_bytes(recipe.SerializeToString())
        return path

    return edit


def assert_makes(expected, *arguments):
    done = subprocess.run(["node", RECIPE_JS, *map(str, arguments)], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    made = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
    torch.testing.assert_close(made, expected.flatten().view(torch.uint8), rtol=0, atol=0)


def assert_refuses(message, *arguments):
    done = run("node", RECIPE_JS, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


@pytest.mark.parametrize(("dtype", "name"), [(dtype, name) for dtype, names in CASES.items() for name in names])
def test_recipe_js_makes_the_bytes_of_model_safetensors(builds, dtype, name):
    path, tensors = builds[dtype]
    assert_makes(tensors[name], path, name)


def test_the_cases_reach_the_edges_that_they_name(builds):
    singles, halves = builds["float32"][1], builds["float16"][1]
    assert set(halves["huge"][halves["huge"].isinf()].tolist()) == {-torch.inf, torch.inf}
    assert 0 < halves["tiny"].abs().max() < torch.finfo(torch.float16).smallest_normal
    assert set(singles["signed_zeros"].signbit().tolist()) == {False, True}
    assert not singles["emb.weight"][648].any()


@pytest.mark.parametrize(("first", "count"), [(3, 70_001), (648 * 101 + 50, 99)])
def test_recipe_js_starts_and_stops_at_any_element(builds, first, count):
    path, tensors = builds["bfloat16"]
    assert_makes(tensors["emb.weight"].flatten()[first : first + count], path, "emb.weight", first, count)


def test_recipe_js_keys_an_alias_by_the_tensors_own_name(builds, edited):
    path = edited("uniform", lambda recipe, tensor, initialiser: tensor.aliases.append("other"))
    assert_makes(builds["float32"][1]["uniform"], path, "other")


def test_recipe_js_takes_a_std_of_zero(builds, edited):
    """A spec cannot ask for one, but a std that float32 rounds to 0 gives the same elements."""
    path = edited("flat", lambda recipe, tensor, initialiser: initialiser.truncated_normal.ClearField("std"))
    assert_makes(builds["float32"][1]["flat"], path, "flat")


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("version 2 is unknown", lambda recipe, tensor, initialiser: setattr(recipe, "recipe_version", 2)),
        ("is stored", lambda recipe, tensor, initialiser: tensor.stored.SetInParent()),
        ("kind of initialiser is unknown", lambda recipe, tensor, initialiser: initialiser.ClearField("kind")),
        ("known values", lambda recipe, tensor, initialiser: initialiser.ClearField("known_values")),
        ("known values", lambda recipe, tensor, initialiser: initialiser.ClearField("known_checksum")),
    ],
)
def test_recipe_js_refuses_a_recipe_that_it_cannot_follow(edited, message, change):
    assert_refuses(message, edited("uniform", change), "uniform")


@pytest.mark.parametrize(
    ("message", "arguments"),
    [("no tensor named absent", ["absent"]), ("only 1001 elements", ["uniform", 1000, 2]), ("usage", ["uniform", 1])],
)
def test_recipe_js_refuses_wrong_arguments(builds, message, arguments):
    assert_refuses(message, builds["float32"][0], *arguments)


def test_node_builds_a_typed_spec_runs_its_onnx_and_reads_boxes(kiln, server_address):
    printed = json.loads(succeed("node", EXAMPLES / "node" / "client.js", server_address))
    same = chain(linear("hidden", 16), {"type": "Mish"}, linear("head", 3), shape=("B", 4))
    model = kiln.load(same, seed=7)
    expected = model(torch.tensor([[0.5, -1, 2, 0], [1, 1, -3, 0.25]])).softmax(-1)
    assert printed["parameterCount"] == kiln.validate(same).parameter_count
    torch.testing.assert_close(torch.tensor(printed["probabilities"]).reshape(printed["shape"]), expected)
    assert printed["headColumns"] == model.head.weight[:, 8:].flatten().tolist()
    assert printed["hiddenBias"] == model.hidden.bias.tolist()
