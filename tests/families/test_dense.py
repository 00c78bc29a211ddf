"""The dense families against transformers, on tiny random configs."""

import pytest
import torch

from modelkiln_service.plan.digest import plan_digest
from tests.backends.support import LOADERS, build, eager
from tests.families.dense_configs import ARCHITECTURES, draw_config, draw_inputs, tiny
from tests.families.support import (
    as_saved,
    assert_matches,
    assert_round_trip,
    assert_same_distributions,
    draws,
    padded_tokens,
    perturbed,
    plan_of,
    reference,
)
from tests.support import module_of

HEADS = [(model_type, each) for model_type, names in ARCHITECTURES.items() for each in names]


def check(rng, model_type, architecture=None, script=True):
    config = draw_config(rng, model_type, architecture)
    inputs = draw_inputs(rng, config)
    assert_matches(config, inputs, kept=inputs["attention_mask"], script=script)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_random_language_model_matches(model_type):
    check(*draws(model_type, 1), model_type)


@pytest.mark.integration
@pytest.mark.parametrize(("model_type", "architecture"), HEADS)
def test_every_head_matches_on_random_configs(model_type, architecture):
    for number, rng in enumerate(draws(architecture, 2)):
        check(rng, model_type, architecture, script=number == 0)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_empty_config_is_the_default_model_of_transformers(model_type):
    empty = {"model_type": model_type}
    with torch.device("meta"):
        theirs = reference(empty | {"architectures": ARCHITECTURES[model_type]})
    plan = plan_of(empty)
    assert plan.parameter_count == theirs.num_parameters()
    assert plan_digest(plan) == plan_digest(plan_of(as_saved(theirs)))


@pytest.mark.integration
@pytest.mark.parametrize(("model_type", "architecture"), HEADS)
def test_seeded_weights_have_the_distributions_of_transformers(model_type, architecture, tmp_path):
    assert_same_distributions(tiny(model_type, architecture, initializer_range=0.3, num_labels=20), tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_folder_goes_to_transformers_and_back(model_type, kiln, tmp_path):
    config = draw_config(*draws(f"{model_type} folder", 1), model_type)
    assert_round_trip(kiln, config, perturbed(reference(config)), tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("model_type", ARCHITECTURES)
@torch.no_grad()
def test_half_precision_is_as_close_to_float32_as_in_transformers(model_type):
    (rng,) = draws(f"{model_type} half", 1)
    config = draw_config(rng, model_type)
    # bfloat16 cannot count past 256.
    ids = padded_tokens(rng, config["vocab_size"], 300)["input_ids"][:1]
    for dtype in ("bfloat16", "float16"):
        theirs = perturbed(reference(config, dtype=dtype, attn_implementation="eager"))
        exact, ours = reference(config, attn_implementation="eager"), module_of(plan_of(config, dtype=dtype)).eval()
        for model in (exact, ours):
            model.load_state_dict(theirs.state_dict())
        expected, actual = exact(ids).logits, ours(ids)
        assert actual.dtype == theirs.dtype
        assert (actual - expected).norm() < 1.25 * (theirs(ids).logits - expected).norm()


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "olmo2", "gpt_neox"])
def test_bfloat16_is_rounded_where_transformers_rounds(model_type):
    config, ids = tiny(model_type), torch.arange(20)[None]
    theirs, ours = perturbed(reference(config, dtype="bfloat16")), module_of(plan_of(config, dtype="bfloat16")).eval()
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours(ids), theirs(ids).logits)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model_type", "architecture", "format_name"),
    [("gemma3_text", "Gemma3ForCausalLM", "onnx"), ("gpt2", "GPT2ForSequenceClassification", "pt2")],
)
@torch.no_grad()
def test_an_exported_model_matches_on_a_padded_batch(model_type, architecture, format_name, tmp_path):
    (rng,) = draws(f"{architecture} export", 1)
    config = draw_config(rng, model_type, architecture)
    plan, inputs = plan_of(config), draw_inputs(rng, config)
    inputs.setdefault("position_ids", torch.arange(13).repeat(3, 1))
    built = build(plan, format_name, tmp_path)
    expected = eager(plan, tmp_path)(**inputs)
    torch.testing.assert_close(LOADERS[format_name](built.path)(*inputs.values()), expected, rtol=1e-4, atol=1e-4)
