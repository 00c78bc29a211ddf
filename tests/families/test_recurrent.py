"""The recurrent and hybrid families against transformers, on tiny random configs."""

import pytest
import torch
from safetensors.torch import save_file

from modelkiln_service.plan.digest import plan_digest
from tests.families.sparse_configs import assert_padded_batch_matches, assert_refused_by_name, drawn
from tests.families.support import (
    assert_same_distributions,
    perturbed,
    plan_of,
    reference,
    stored_tensors,
)
from tests.support import module_of

RECURRENT = ["mamba2", "qwen3_next", "qwen3_5_text"]


@pytest.mark.parametrize("side", ["left", pytest.param("right", marks=pytest.mark.integration)])
@pytest.mark.parametrize("model_type", RECURRENT)
def test_a_random_language_model_matches_over_several_chunks(model_type, side):
    assert_padded_batch_matches(drawn(model_type), side, length=70, script=side == "left")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mamba2", {"expand": 1, "num_heads": 1, "head_dim": 16, "n_groups": 1, "state_size": 1, "conv_kernel": 1}),
        ("qwen3_next", {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "num_experts": 0}),
        ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 1}),
        ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 9, "use_cache": False}),
    ],
)
def test_an_option_at_its_limit_matches(model_type, fields):
    assert_padded_batch_matches(drawn(model_type, **fields))


def test_a_hybrid_may_rotate_no_feature():
    config = {key: value for key, value in drawn("qwen3_5_text").items() if not key.startswith("rope_")}
    assert_padded_batch_matches(
        config | {"partial_rotary_factor": 0.0, "layer_types": None, "full_attention_interval": 1}
    )


@pytest.mark.parametrize("model_type", RECURRENT)
def test_half_precision_is_as_accurate_as_in_transformers(model_type):
    config, tokens = drawn(model_type), torch.arange(90).view(2, 45) % 37
    theirs = perturbed(reference(config, dtype=torch.bfloat16))
    ours = module_of(plan_of(config, dtype="bfloat16")).eval()
    exact = reference(config)
    for model in (ours, exact):
        model.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        actual, expected, truth = ours(tokens), theirs(tokens).logits, exact(tokens).logits
    assert actual.dtype == expected.dtype
    assert (actual - truth).abs().mean() < 1.5 * (expected - truth).abs().mean()


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mamba2", {"hidden_size": 32, "expand": 8, "num_heads": 256, "head_dim": 1, "rescale_prenorm_residual": True}),
        ("qwen3_next", {"linear_num_value_heads": 128}),
        ("qwen3_5_text", {"initializer_range": 0.3}),
    ],
)
def test_seeded_weights_have_transformers_distributions(model_type, fields, tmp_path):
    assert_same_distributions(drawn(model_type, tie_word_embeddings=False, **fields), tmp_path)


@pytest.mark.parametrize("limit", ["Infinity", '{"__float__": "Infinity"}'])
def test_mamba2_reads_an_infinite_time_step_limit_as_each_version_writes_it(limit):
    text = f'{{"model_type": "mamba2", "time_step_limit": [0.0, {limit}]}}'
    assert plan_digest(plan_of(text)) == plan_digest(plan_of({"model_type": "mamba2"}))


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mamba2", {"expand": 3}),
        ("mamba2", {"n_groups": 3}),
        ("mamba2", {"hidden_act": "xielu"}),
        ("mamba2", {"time_step_limit": [0.0]}),
        ("qwen3_next", {"linear_num_key_heads": 5}),
        ("qwen3_next", {"full_attention_interval": 0}),
        ("qwen3_next", {"shared_expert_intermediate_size": -1}),
        ("qwen3_next", {"use_sliding_window": True}),
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 32}),
        ("qwen3_5_text", {"architectures": ["Qwen3_5ForConditionalGeneration"]}),
        ("qwen3_5_text", {"architectures": ["Qwen3_5ForTokenClassification"]}),
    ],
)
def test_an_option_that_is_lacking_is_refused_by_name(model_type, fields):
    assert_refused_by_name(model_type, fields)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model_type", "old", "new", "extra"),
    [
        ("mamba2", ".embeddings.", ".embedding.", []),
        ("qwen3_next", "", "", ["mtp.fc.weight", "mtp.layers.0.mlp.experts.3.up_proj.weight"]),
        ("qwen3_5_text", "model.", "model.language_model.", ["mtp.fc.weight", "model.visual.pos_embed.weight"]),
    ],
)
def test_the_keys_of_released_checkpoints_load(kiln, model_type, old, new, extra, tmp_path):
    theirs = perturbed(reference(drawn(model_type)))
    theirs.save_pretrained(tmp_path)
    stored = {key.replace(old, new, 1): each for key, each in stored_tensors(tmp_path).items()}
    save_file(stored | {key: torch.ones(2, 2) for key in extra}, tmp_path / "model.safetensors")
    torch.testing.assert_close(kiln.load(tmp_path).state_dict(), theirs.state_dict(), rtol=0, atol=0)
