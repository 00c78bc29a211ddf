"""The families with mixtures of experts against transformers, on tiny random configs."""

import pytest
import torch
from safetensors.torch import save_file

from modelkiln import ModelkilnError
from tests.families.sparse_configs import assert_padded_batch_matches, assert_refused_by_name, drawn
from tests.families.support import (
    assert_round_trip,
    assert_same_distributions,
    perturbed,
    plan_of,
    reference,
    stored_tensors,
)
from tests.support import module_of

SPARSE = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]


@pytest.mark.parametrize("model_type", SPARSE)
def test_a_random_language_model_matches(model_type):
    assert_padded_batch_matches(drawn(model_type), script=True)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1}),
        ("mixtral", {"num_experts": 5, "head_dim": None, "rope_scaling": None, "rope_parameters": None}),
        ("qwen3_moe", {"num_experts": 0}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}),
        ("deepseek_v3", {"first_k_dense_replace": 9, "n_group": None, "topk_group": None, "qk_nope_head_dim": 0}),
        ("deepseek_v3", {"num_key_value_heads": None, "rope_interleave": None, "norm_topk_prob": None}),
    ],
)
def test_an_option_at_its_limit_matches(model_type, fields):
    assert_padded_batch_matches(drawn(model_type, **fields))


@pytest.mark.parametrize(
    "rotary", [{}, {"rope_theta": 50.0, "rope_scaling": None}, {"rope_parameters": {"rope_theta": 50.0}}]
)
def test_gpt_oss_has_yarn_unless_its_config_has_rope_parameters(rotary):
    config = {key: value for key, value in drawn("gpt_oss").items() if not key.startswith("rope_")}
    assert_padded_batch_matches(config | rotary)


def test_mixtrals_jitter_is_transformers_own_in_training():
    config = drawn("mixtral", router_jitter_noise=0.3)
    theirs, ours = perturbed(reference(config)).train(), module_of(plan_of(config)).train()
    ours.load_state_dict(theirs.state_dict())
    results = []
    for run in (ours, lambda tokens: theirs(tokens).logits, lambda tokens: ours.eval()(tokens)):
        torch.manual_seed(0)
        results.append(run(torch.arange(1, 13).view(2, 6)))
    torch.testing.assert_close(results[0], results[1], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(results[0], results[2], atol=1e-2)


@pytest.mark.parametrize("model_type", SPARSE)
def test_seeded_weights_have_transformers_distributions(model_type, tmp_path):
    assert_same_distributions(drawn(model_type, initializer_range=0.3, tie_word_embeddings=False), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mixtral", {"num_experts_per_tok": 9}),
        ("qwen3_moe", {"decoder_sparse_step": 0}),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"n_group": 7}),
        ("deepseek_v3", {"topk_group": 9}),
        ("deepseek_v3", {"n_shared_experts": -1}),
        ("deepseek_v3", {"q_lora_rank": 0}),
        ("deepseek_v3", {"head_dim": 32}),
        ("gpt_oss", {"sliding_window": None}),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 36}),
        ("gpt_oss", {"architectures": ["GptOssForQuestionAnswering"]}),
    ],
)
def test_an_option_that_is_lacking_is_refused_by_name(model_type, fields):
    assert_refused_by_name(model_type, fields)


def test_deepseeks_router_stays_in_float32():
    tensors = module_of(plan_of(drawn("deepseek_v3"), dtype="bfloat16")).state_dict()
    wide = {key.partition(".mlp.")[2] for key, tensor in tensors.items() if tensor.dtype == torch.float32}
    assert wide == {"gate.weight", "gate.e_score_correction_bias"}


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("deepseek_v3", {"n_shared_experts": 0, "first_k_dense_replace": 0}),
        ("qwen3_next", {"shared_expert_intermediate_size": 0, "decoder_sparse_step": 1, "mlp_only_layers": []}),
    ],
)
def test_with_no_shared_expert_its_tensors_are_empty(kiln, model_type, fields, tmp_path):
    config = drawn(model_type, **fields)
    theirs = perturbed(reference(config))
    assert not all(each.numel() for each in theirs.parameters())
    assert_padded_batch_matches(config)
    assert_same_distributions(config, tmp_path)
    assert_round_trip(kiln, config, theirs, tmp_path)


@pytest.mark.integration
def test_deepseeks_layer_for_multi_token_prediction_is_left_out(kiln, tmp_path):
    theirs = perturbed(reference(drawn("deepseek_v3", num_hidden_layers=2)))
    theirs.save_pretrained(tmp_path)
    stored = stored_tensors(tmp_path)
    extra = {key.replace(".1.", ".61.", 1): each.clone() for key, each in stored.items() if "layers.1." in key}
    save_file(stored | extra | {"model.layers.61.eh_proj.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    torch.testing.assert_close(kiln.load(tmp_path).state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.integration
@pytest.mark.parametrize("expert", [0, 4, 10])
def test_a_missing_expert_is_an_error(kiln, expert, tmp_path):
    reference(drawn("mixtral", num_local_experts=11)).save_pretrained(tmp_path)
    kept = {
        key: each
        for key, each in stored_tensors(tmp_path).items()
        if f".1.block_sparse_moe.experts.{expert}." not in key
    }
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ModelkilnError, match=r"layers\.1\..*experts"):
        kiln.load(tmp_path)
