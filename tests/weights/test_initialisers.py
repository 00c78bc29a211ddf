"""Initialisers that are literal, computed, or read their tensor's sizes. torch and transformers judge the values."""

import math

import pytest
import torch
from torch.nn.functional import softplus

from modelkiln.weights.batches import Part, Piece
from modelkiln.weights.boxes import Box
from modelkiln.weights.recipe import Seeded, Stored, gives_known_answers, read_recipe
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from tests.backends.support import build, weights
from tests.support import EXAMPLES, analysed, module_of, planned
from tests.weights.support import chain, holding, linear, parameters, told

EXAMPLE = EXAMPLES / "computed_weights.yaml"


def formula(expr, **let):
    return {"name": "formula", "expr": expr, "let": let}


def recipe_of(plan, folder, **options):
    return read_recipe((build(plan, "recipe", folder, **options).path.parent / "recipe.binpb").read_bytes())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize(
    ("shape", "init", "expected"),
    [
        ([1, 1], "eye", torch.eye(1)),
        ([3, 5], "eye", torch.eye(3, 5)),
        ([5, 3], "eye", torch.eye(5, 3)),
        ([], [0.5], torch.tensor(0.5)),
        ([2, 2], [[1, -0.0], [0.25, True]], torch.tensor([[1, -0.0], [0.25, 1]])),
        ([3, 1, 1], {"name": "values", "values": [1, 2, 3]}, torch.tensor([1.0, 2, 3]).view(3, 1, 1)),
        ([2, 300], formula("log(arange(1, shape[1] + 1))"), torch.arange(1, 301).log().expand(2, 300)),
        ([2, 3, 4], formula("full([], fan_in + fan_out / 8)"), torch.full((2, 3, 4), 13.0)),
        ([3, 3], formula("triu(torch, 1)", torch="full(shape, -inf)"), torch.full((3, 3), -math.inf).triu(1)),
        ([2], formula("é * 2", é="arange(2)"), torch.tensor([0, 2])),
    ],
)
def test_the_file_and_the_constructor_both_give_the_values(tmp_path, shape, init, expected, dtype):
    plan = parameters(dtype, p=(shape, init))
    for made in (weights(plan, tmp_path)["p"], module_of(plan).p.detach()):
        torch.testing.assert_close(made, expected.to(getattr(torch, dtype)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "init", "expected"),
    [
        ("int64", [2**53, -3], [2**53, -3]),
        ("int64", formula("arange(2) + 2 ** 60"), [2**60, 2**60 + 1]),
        ("bool", [True, 0], [True, False]),
        ("uint8", formula("arange(2) > 0"), [0, 1]),
        ("float64", formula("linspace(0.1, 0.3, 2)"), [0.1, 0.3]),
    ],
)
def test_a_buffer_has_exact_values_in_its_own_dtype(tmp_path, dtype, init, expected):
    plan = planned(holding("Buffer", init, shape=[2], dtype=dtype), dtype="bfloat16")
    assert weights(plan, tmp_path)["t"].tolist() == module_of(plan).t.tolist() == expected


@pytest.mark.parametrize("shape", [[1, 1], [8, 8], [4, 9], [9, 4], [6, 2, 2, 2]])
def test_orthogonal_has_orthonormal_rows_or_columns(tmp_path, shape):
    plan = parameters(p=(shape, {"name": "orthogonal", "gain": 2}))
    for made in (weights(plan, tmp_path)["p"], module_of(plan).p.detach()):
        matrix = made.flatten(1)
        short = matrix if len(matrix) <= matrix.size(1) else matrix.T
        torch.testing.assert_close(short @ short.T, 4 * torch.eye(len(short)))


@pytest.mark.parametrize("init", ["orthogonal", formula("randn(shape)")])
def test_random_values_follow_the_seed_and_the_key_alone(tmp_path, init):
    state = torch.get_rng_state()
    both = weights(parameters(a=([4, 4], init), b=([4, 4], init)), tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(both["a"], both["b"])
    assert torch.equal(weights(parameters(b=([4, 4], init)), tmp_path)["b"], both["b"])
    assert torch.equal(weights(parameters("bfloat16", b=([4, 4], init)), tmp_path)["b"], both["b"].bfloat16())
    assert not torch.equal(weights(parameters(b=([4, 4], init)), tmp_path, seed=1 << 40)["b"], both["b"])


def test_a_random_name_of_let_is_drawn_once(tmp_path):
    plan = parameters(p=([9], formula("r - r + 1", r="rand(shape)")))
    assert weights(plan, tmp_path)["p"].tolist() == module_of(plan).p.tolist() == [1] * 9


def test_mambas_step_sizes_are_log_uniform(tmp_path):
    made = weights(planned(EXAMPLE, overrides={"heads": 4000}, dtype="bfloat16"), tmp_path)
    assert made["dt_bias"].dtype == made["A_log"].dtype == torch.float32
    exponents = softplus(made["dt_bias"]).log10().sort().values
    torch.testing.assert_close(exponents, torch.linspace(-3, -1, 4000), rtol=0, atol=0.06)
    assert torch.equal(made["A_log"], torch.arange(1, 4001).log())


@pytest.mark.integration
@pytest.mark.parametrize(("mels", "width"), [(80, 64), (128, 384)])
def test_whispers_tables_are_those_of_transformers(tmp_path, mels, width):
    from transformers import WhisperFeatureExtractor
    from transformers.models.whisper.modeling_whisper import sinusoids

    plan = planned(EXAMPLE, overrides={"mels": mels, "width": width})
    filters = torch.from_numpy(WhisperFeatureExtractor(feature_size=mels).mel_filters).float()
    torch.testing.assert_close(module_of(plan).mel_filters, filters, rtol=1e-6, atol=1e-9)
    assert torch.equal(weights(plan, tmp_path)["positions"], sinusoids(1500, width))


def test_fans_are_those_of_each_tensor_and_a_bias_has_its_matrixs(tmp_path):
    def convolutions(init):
        nodes = [{"id": f"c{n}", "type": "Conv1d", "params": {"out_channels": n, "kernel_size": 3}} for n in (4, 6)]
        return planned(
            {
                "modelkiln": 1,
                "inputs": {"x": ["B", 2, 9]},
                "nodes": [*nodes, {"id": "act", "type": "PReLU"}],
                "init": init,
            }
        )

    by_name = {"name": "uniform", "a": "$(-1 / sqrt(fan_in))", "b": "$(1 / sqrt(fan_in))"}
    assert plan_digest(convolutions({"**": by_name})) == plan_digest(convolutions({}))
    made = weights(convolutions({"**": "$(100 * fan_in + fan_out)"}), tmp_path)
    assert {name: each.unique().item() for name, each in made.items()} == {
        "c4.weight": 612,
        "c4.bias": 612,
        "c6.weight": 1218,
        "c6.bias": 1218,
        "act.weight": 0.25,
    }


def test_an_init_reads_params_sizes_and_the_index_which_hide_the_tensors_names(tmp_path):
    spec = """
        modelkiln: 1
        params: {fan_in: 7, scale: {default: {name: formula, expr: "full([], fan_in * index)"}}}
        inputs: {x: [B, 3]}
        nodes:
          - {id: late, type: Parameter, params: {shape: [3]}, init: {name: formula, expr: arange(W)}}
          - {id: copies, type: Parameter, repeat: 2, params: {shape: [1, 1]}, init: $scale}
          - {id: own, type: Parameter, params: {shape: [1, 1]}, init: $(fan_in + fan_out)}
          - {id: y, type: Identity, inputs: x, expect: [B, W]}
          - expr: y + late + copies + own
    """
    made = {name: each.flatten().tolist() for name, each in weights(planned(spec), tmp_path).items()}
    assert made == {"late": [0, 1, 2], "copies.0": [0], "copies.1": [7], "own": [8]}


def test_a_padding_row_stays_zero(tmp_path):
    params = {"num_embeddings": 3, "embedding_dim": 2, "padding_idx": 1}
    for init in ([1] * 6, formula("ones(shape)"), formula("a", a="ones([2])")):
        plan = chain({"id": "e", "type": "Embedding", "params": params, "init": {"weight": init}}, input_dtype="int64")
        assert (
            weights(plan, tmp_path)["e.weight"].tolist()
            == module_of(plan).e.weight.tolist()
            == [[1, 1], [0, 0], [1, 1]]
        )


@pytest.mark.parametrize(("row", "expected"), [(False, [1, 1, 1]), (0, [0, 1, 1]), (-1, [1, 1, 0])])
def test_zero_row_takes_the_place_of_the_padding_row(tmp_path, row, expected):
    params = {"num_embeddings": 3, "embedding_dim": 1, "padding_idx": 1}
    init = {"weight": {"name": "ones", "zero_row": row}}
    plan = chain({"id": "e", "type": "Embedding", "params": params, "init": init}, input_dtype="int64")
    assert weights(plan, tmp_path)["e.weight"].flatten().tolist() == expected
    assert module_of(plan).e.weight.flatten().tolist() == expected


def test_every_copy_of_a_layer_gets_a_formula_with_a_helper_function(tmp_path):
    init = {"weight": formula("rope(square)", square="ones(shape)")}
    plan = chain(linear("fc", 8, repeat=2, init=init))
    first, second = (each.weight for each in module_of(plan).fc)
    angles = torch.outer(torch.arange(8), 10000 ** (-torch.arange(4) / 4))
    expected = torch.cat([angles.cos() - angles.sin(), angles.cos() + angles.sin()], 1)
    for made in (first, second, weights(plan, tmp_path)["fc.1.weight"]):
        torch.testing.assert_close(made, expected)


def test_a_rank_makes_its_own_box_of_eye_and_of_literal_values(tmp_path):
    literal = torch.arange(35.0).view(5, 7)
    plan = parameters(eye=([5, 7], "eye"), literal=([5, 7], literal.tolist()))
    recipe = recipe_of(plan, tmp_path)
    assert plan.portable
    assert gives_known_answers(recipe.values())
    index = (slice(1, 5), slice(1, 6, 2))
    for name, whole in {"eye": torch.eye(5, 7), "literal": literal}.items():
        box, out = Box.of([5, 7], index), torch.empty(12)
        Piece(Part(box, "float32", recipe[name].filler()), 0, 0, 12).fill(out.numpy())
        assert torch.equal(out.view(4, 3), whole[index])


def test_only_computed_tensors_are_stored_beside_the_recipe(tmp_path):
    plan = planned(EXAMPLE)
    sources = {name: type(each.source) for name, each in recipe_of(plan, tmp_path).items()}
    assert not plan.portable
    assert [name for name in sources if sources[name] is Stored] == ["project.weight", "positions", "dt_bias", "A_log"]
    assert set(recipe_of(plan, tmp_path, omit_constructed=True)) == {
        name for name in sources if sources[name] is Seeded
    }


def test_the_digest_follows_what_is_computed_and_not_how_it_is_spelled():
    def digest(init):
        return plan_digest(parameters(p=([2, 2], init)))

    assert digest([[1, 2], [3, 4]]) == digest([1.0, 2.0, 3.0, 4.0]) != digest([1, 2, 3, 5])
    assert digest(formula("a + 1", a="eye(fan_in)")) == digest(formula("b+1", b="eye(2)"))
    assert digest(formula("a + 1", a="eye(2)")) != digest(formula("a + 1", a="ones([2])"))
    assert digest("orthogonal") != digest({"name": "orthogonal", "gain": 2})
    plan = planned(EXAMPLE)
    assert plan_digest(planned(flatten(plan))) == plan_digest(plan)


CANNOT = "invalid-init: node t (Buffer) cannot initialise its tensor: "
ASKS = "invalid-init: the init of this node asks for "
GIVES = "invalid-init: the init of this node gives "
RANDOM = "a buffer that is not persistent cannot be random, since each load would give it other values"


@pytest.mark.parametrize(
    ("init", "params", "expected"),
    [
        ("eye", {"shape": [2, 2, 2]}, CANNOT + "eye needs two axes"),
        ("orthogonal", {}, CANNOT + "orthogonal needs two or more axes"),
        (
            "orthogonal",
            {"shape": [2, 2], "dtype": "int8"},
            CANNOT + "only a constant, eye, values or a formula suits int8",
        ),
        ("$fan_in", {}, CANNOT + "only a tensor with two or more axes, or its bias, has fan_in and fan_out"),
        ([1, 2, 3], {}, CANNOT + "its shape is [2], and the values' is [3]"),
        ([[1, 2, 3], [4, 5, 6]], {"shape": [3, 2]}, CANNOT + "its shape is [3, 2], and the values' is [2, 3]"),
        ([1, 0.5], {"dtype": "int64"}, CANNOT + "int64 cannot hold 0.5"),
        ([1, 2], {"dtype": "bool"}, CANNOT + "bool cannot hold 2"),
        ([1, 1e6], {"dtype": "float16"}, CANNOT + "float16 cannot hold 1e+06"),
        ("normal", {"persistent": False}, CANNOT + RANDOM),
        (formula("a", a="rand(shape)"), {"persistent": False}, CANNOT + RANDOM),
        ([], {}, ASKS + "the values [], which should be numbers in lists of equal lengths"),
        ([[1], [2, 3]], {}, ASKS + "the values [[1], [2, 3]], which should be numbers in lists of equal lengths"),
        ([1, "2"], {}, ASKS + "values with '2', which is not a finite number"),
        ([1, 2**53 + 1], {}, ASKS + "values with 9007199254740993, which would be rounded"),
        ("formula", {}, ASKS + "formula without its expr"),
        (formula(3), {}, ASKS + "a formula whose expr is 3, which is not text"),
        (formula("a", a=1), {}, ASKS + "a formula whose let is {'a': 1}, which should map names to formulas"),
        (formula("ones([3])"), {}, GIVES + "float32[3], which does not broadcast to float32[2]"),
        (formula("ones([2])"), {"dtype": "int64"}, GIVES + "float32, which int64 cannot hold"),
        (formula("sort(ones([2]))"), {}, GIVES + "several tensors, where one is needed"),
        (formula("arange(B)"), {}, "invalid-init: the init of this node depends on B, which is not fixed"),
        (
            formula("dropout(ones([2]))"),
            {},
            "invalid-init: the init of this node depends on the module's mode, which an init does not have",
        ),
        (
            formula("x * 2"),
            {},
            "unknown-name: the init of this node uses x, and an init has only params, fixed sizes, its let, "
            "and the tensor's shape, fan_in and fan_out",
        ),
        (
            "$(shape[0] + fanin)",
            {},
            "unknown-name: the init of this node uses the name fanin, which is no param or size here",
        ),
    ],
)
def test_mistakes(init, params, expected):
    assert told(holding("Buffer", init, **{"shape": [2]} | params)) == [expected]


@pytest.mark.parametrize(
    ("init", "hint"),
    [
        ("log(arange(2))", 'for a formula, write {name: formula, expr: "..."}'),
        ({"expr": "ones([2])"}, 'for a formula, write {name: formula, expr: "..."}'),
        (formula("ones([2, 1])"), "reshape(..., shape) gives it the tensor's shape"),
    ],
)
def test_hints(init, hint):
    assert [each.hint for each in analysed(holding("Parameter", init, shape=[2])).diagnostics] == [hint]


def test_literal_values_are_bounded_for_one_tensor_and_for_the_model():
    assert told(holding("Parameter", [0] * 9, shape=[9]), limits=Limits(max_value_items=8)) == [
        "limit-exceeded: the init of this node has more than 8 values (max_value_items)"
    ]
    spec = {
        "modelkiln": 1,
        "inputs": {"x": ["B", 64]},
        "nodes": [linear("fc", 64, repeat=9)],
        "init": {"**.weight": [0] * 4096},
    }
    assert told(spec, limits=Limits(max_nodes=20)) == [
        "limit-exceeded: node fc expands the model to more than 20 nodes, the limit max_nodes"
    ]


@pytest.mark.parametrize(("format_name", "persistent"), [("safetensors", True), ("torchscript", False)])
@pytest.mark.parametrize(
    ("expr", "dtype", "reason"),
    [
        ("sqrt(arange(2) - 1)", "float32", "gives NaN"),
        ("arange(2) * 1e6", "float16", "gives 1e+06, which float16 cannot hold"),
        ("arange(2) - 1", "uint8", "gives -1, which uint8 cannot hold"),
        (
            "ones([2])[arange(2) * 5]",
            "float32",
            "fails: IndexError: index 5 is out of bounds for dimension 0 with size 2",
        ),
    ],
)
def test_what_only_running_a_formula_shows_fails_the_build(tmp_path, format_name, persistent, expr, dtype, reason):
    plan = planned(holding("Buffer", formula(expr), shape=[2], dtype=dtype, persistent=persistent))
    with pytest.raises(DiagnosticError) as caught:
        build(plan, format_name, tmp_path)
    assert str(caught.value) == f"node t cannot initialise its tensor: its init {reason}"
