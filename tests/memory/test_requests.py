"""What an estimate says beyond its totals, and what it refuses."""

import random

import pytest

from modelkiln import InvalidRequestError, InvalidSpecError
from modelkiln_service.memory.batch_search import largest_batch
from modelkiln_service.shapes.domains import Domain
from tests.memory.cases import CASES

MLP = {
    "modelkiln": 1,
    "inputs": {"x": {"shape": ["B", 100]}},
    "blocks": {
        "Step": {
            "nodes": [
                {"id": "fc", "type": "Linear", "params": {"out_features": 100}},
                {"id": "wave", "expr": "sin(fc)"},
            ]
        }
    },
    "nodes": [{"id": "steps", "type": "Step", "repeat": 3}],
}


def test_each_node_has_what_it_saves_first(kiln):
    estimate = kiln.estimate(MLP, sizes={"B": 7}, nodes=True)
    saved = {block.path: block.activation_bytes for block in estimate.blocks}
    # A Linear saves its input, and so does sin.
    assert saved == {"steps": 6 * 2800} | {
        f"steps.{n}{node}": size for n in range(3) for node, size in {"": 5600, ".fc": 2800, ".wave": 2800}.items()
    }
    whole = estimate.blocks[0]
    assert (whole.parameter_bytes, whole.gradient_bytes) == (estimate.parameter_bytes, estimate.gradient_bytes)
    assert whole.optimizer_bytes == estimate.optimizer_bytes == 2 * 3 * 40_400 + 6 * 4


@pytest.mark.parametrize(("require", "step"), [([], 1), (["B % 8 == 0"], 8)])
def test_the_largest_batch_fits_and_the_next_does_not(kiln, require, step):
    spec, memory = MLP | {"require": require}, 3_000_000
    estimate = kiln.estimate(spec, sizes={"B": 8}, memory=memory)
    for mode in ("training", "inference"):
        largest = getattr(estimate, mode).largest_batch
        peaks = [getattr(kiln.estimate(spec, sizes={"B": n}), mode).peak_bytes for n in (largest, largest + step)]
        assert peaks[0] <= memory < peaks[1]


def test_the_largest_batch_may_be_none_or_the_models_own_limit(kiln):
    estimate = kiln.estimate(MLP, sizes={"B": 8}, memory=200_000)
    assert (estimate.fits, estimate.largest_batch, estimate.inference.fits) == (False, 0, True)
    assert kiln.estimate(MLP | {"require": ["B <= 50"]}, sizes={"B": 8}, memory="1GiB").largest_batch == 50


@pytest.mark.parametrize("shape", [["B"], ["B", 64], ["B", "T"]], ids=str)
def test_a_size_that_follows_from_the_batch_grows_with_it(kiln, shape):
    inputs = {"x": {"shape": shape}, "y": {"shape": ["N"]}}
    spec = {"modelkiln": 1, "inputs": inputs, "nodes": [{"id": "z", "expr": "reshape(x, [-1]) + y"}]}
    others = {"T": 64} if "T" in shape else {}
    row = 64 if len(shape) > 1 else 1
    estimate = kiln.estimate(spec, sizes={"B": 2, "N": 2 * row, **others}, memory=1_200_000)
    assert estimate.inference.largest_batch == 1_200_000 // (3 * 4 * row)


def test_the_search_passes_over_a_batch_of_one_that_cannot_train(kiln):
    spec = MLP | {"nodes": [*MLP["nodes"], {"id": "norm", "type": "BatchNorm1d"}]}
    assert kiln.estimate(spec, sizes={"B": 8}, memory=1).largest_batch == 0


def test_a_constraint_that_cannot_be_searched_still_gives_a_verdict(kiln):
    estimate = kiln.estimate(MLP | {"require": ["B % 10007 == 0"]}, sizes={"B": 10007}, memory="1GB")
    assert (estimate.fits, estimate.largest_batch) == (True, None)
    assert "No largest batch is given, since the model's constraints cannot be searched." in estimate.assumptions


@pytest.mark.integration
@pytest.mark.parametrize(
    ("case", "dtype", "warnings"),
    [("gpt2", "bfloat16", ["far less"]), ("llama", "float32", ["far more"]), ("llama", "bfloat16", [])],
)
def test_attention_that_a_gpu_runs_otherwise_is_named(kiln, case, dtype, warnings):
    spec, overrides, (sizes, _) = CASES[case]
    said = " ".join(kiln.estimate(spec, overrides=overrides, sizes=sizes, dtype=dtype).assumptions)
    assert [each for each in ("far less", "far more") if each in said] == warnings


@pytest.mark.parametrize("seed", range(100))
def test_the_search_finds_what_trying_every_batch_does(seed):
    rng, tried = random.Random(seed), []
    lines = [(rng.randrange(10**5), rng.choice([0, rng.randrange(1, 10 ** rng.randint(1, 4))])) for _ in range(3)]
    modulus, memory = rng.choice([1, 1, 8]), rng.randrange(2 * 10**5)
    allowed = Domain(modulus * rng.randint(1, 2), modulus * rng.randint(2, 500), modulus)
    batches = list(allowed.upward_from(1))

    def peak(batch):
        return max(base + slope * batch for base, slope in lines)

    found = largest_batch(lambda batch: tried.append(batch) or peak(batch), allowed, rng.choice(batches), memory)
    assert found == max((batch for batch in batches if peak(batch) <= memory), default=0)
    assert set(tried) <= set(batches)
    assert len(tried) <= 12


@pytest.mark.integration
def test_a_405b_model_needs_no_memory_to_estimate(kiln):
    sizes = {"vocab": 128256, "width": 16384, "hidden": 53248, "depth": 126, "heads": 128, "kv_heads": 8}
    estimate = kiln.estimate("llama", overrides=sizes, sizes={"B": 1, "T": 8192}, mesh={"dp": 128})
    assert estimate.parameter_bytes == estimate.report.parameter_count * 4 // 128


@pytest.mark.parametrize(
    ("options", "message", "hint"),
    [
        ({"sizes": {"B": 2}}, "an estimate needs a size for T", "give --size T=N"),
        ({"recompute": "blocks.*"}, "the pattern 'blocks.*' names no block or layer to recompute", "try 'layers.*'"),
        (
            {"recompute": "layers.0.h"},
            "the pattern 'layers.0.h' names no block or layer to recompute",
            "try 'layers.*'",
        ),
        (
            {"optional_inputs": "attention_msk"},
            "the model has no input 'attention_msk'",
            "did you mean attention_mask?",
        ),
        ({"mesh": {"pp": 3}}, "a pipeline of 3 stages needs as many copies of a repeat, and the model has 2", ""),
        ({"sizes": {"B": 2**50, "T": 1024}}, "at these sizes the model needs more than 8 EiB", ""),
    ],
)
def test_a_job_that_does_not_suit_the_model(kiln, options, message, hint):
    with pytest.raises(InvalidSpecError) as raised:
        kiln.estimate("tiny_gpt", **{"sizes": {"B": 2, "T": 8}} | options)
    assert [(each.message, each.hint) for each in raised.value.diagnostics] == [(message, hint)]


def test_a_degree_that_does_not_divide(kiln):
    with pytest.raises(InvalidSpecError) as raised:
        kiln.estimate("llama", sizes={"B": 2, "T": 8}, mesh={"tp": 2})
    assert "9 heads" in raised.value.diagnostics[0].message


@pytest.mark.parametrize("option", ["optimizer", "loss", "mixed_precision"])
def test_an_unknown_choice(kiln, option):
    with pytest.raises(InvalidRequestError, match="'float64': choose from"):
        kiln.estimate(MLP, sizes={"B": 2}, **{option: "float64"})
