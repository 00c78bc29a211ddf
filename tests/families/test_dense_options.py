"""Fields, inputs and checkpoint keys of the dense families that random configs seldom reach."""

import json

import pytest
import torch
from safetensors.torch import save_file

from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.plan.digest import plan_digest
from tests.families.dense_configs import ROPE_TYPES, draw_scaling, tiny
from tests.families.support import assert_matches, draws, padded_tokens, perturbed, plan_of, reference
from tests.support import analysed, module_of


def check(config):
    inputs = padded_tokens(*draws("tokens", 1), config["vocab_size"], 30)
    assert_matches(config, inputs, kept=inputs["attention_mask"], script=False)


def both(config):
    theirs, ours = perturbed(reference(config), std=0.3), module_of(plan_of(config)).eval()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("rope_type", ROPE_TYPES)
def test_each_rope_type_matches_and_is_one_model_in_both_spellings(rope_type):
    scaling = draw_scaling(*draws(rope_type, 1), rope_type, 8)
    base = tiny("llama", max_position_embeddings=26, initializer_range=0.3)
    old = base | {"rope_theta": 70, "rope_scaling": {"type": rope_type} | scaling}
    new = base | {"rope_parameters": {"rope_type": rope_type, "rope_theta": 70.0} | scaling}
    assert plan_digest(plan_of(old)) == plan_digest(plan_of(new))
    check(old)


_FACTORS = {"short_factor": [1, 1.5, 2, 3], "long_factor": [2, 3, 5, 9]}
_ONE_CUT = {"low_freq_factor": 2, "high_freq_factor": 2}
_OPTIONS = [
    ("llama", {"is_causal": False}),
    ("llama", {"num_key_value_heads": None, "head_dim": None, "pad_token_id": -1}),
    ("llama", {"partial_rotary_factor": 0.5}),
    ("llama", {"original_max_position_embeddings": 8, "rope_scaling": {"type": "longrope"} | _FACTORS}),
    ("llama", {"rope_scaling": {"type": "yarn", "factor": 3, "truncate": False}, "max_position_embeddings": 99}),
    ("llama", {"rope_scaling": {"type": "yarn", "factor": 3, "finetuned": True, "attn_factor": 0.9}}),
    ("llama", {"original_max_position_embeddings": 20, "rope_scaling": {"type": "llama3", "factor": 8} | _ONE_CUT}),
    ("mistral", {"is_causal": False, "sliding_window": 3}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0, "use_mrope": False}),
    ("qwen3", {"architectures": ["Qwen3ForTokenClassification"], "token_classification_bias": False}),
    ("phi3", {"original_max_position_embeddings": 8, "rope_scaling": {"type": "su"} | _FACTORS}),
    ("phi3", {"original_max_position_embeddings": 8, "rope_scaling": {"type": "yarn"} | _FACTORS}),
    ("phi3", {"partial_rotary_factor": 0.4, "attention_bias": True, "embd_pdrop": 0.5}),
    ("phi3", {"partial_rotary_factor": 0.1}),
    ("gemma2", {"hidden_act": "relu", "cache_implementation": "hybrid", "sliding_window_size": 3}),
    ("gemma3_text", {"_sliding_window_pattern": 2, "sliding_window": 3}),
    ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 5, "sliding_window_pattern": 2}),
    ("gpt2", {"hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 1, "max_position_embeddings": 30}),
    ("gpt_neox", {"rotary_pct": 0.4, "rotary_emb_base": 50, "partial_rotary_factor": 0.4, "rope_theta": 50}),
    ("gpt_neox", {"rotary_pct": 0.0}),
    ("gpt_neox", {"rotary_pct": 0.125}),
]


@pytest.mark.integration
@pytest.mark.parametrize(("model_type", "fields"), _OPTIONS, ids=[f"{each} {', '.join(of)}" for each, of in _OPTIONS])
def test_a_rare_option_matches(model_type, fields):
    check(tiny(model_type, initializer_range=0.3) | fields)


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("llama", {"hidden_act": "xielu"}, "xielu"),
        ("llama", {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}, "mrope"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "alpha"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}, "partial_rotary_factor": 0.5}, "partial_rotary"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 3}, "3 key and value heads"),
        ("llama", {"head_dim": 7}, "head_dim"),
        ("llama", {"pad_token_id": 32}, "pad_token_id"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ("qwen3", {"architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters.rope_theta"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}, "GPT2DoubleHeadsModel"),
        ("gpt2", {"n_head": 3}, "n_head"),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(model_type, fields, named):
    try:
        found = analysed(tiny(model_type) | fields).diagnostics
    except DiagnosticError as error:
        found = error.diagnostics
    assert any(each.is_error and named in each.message for each in found), [each.message for each in found]


@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_packed_documents_do_not_see_each_other(model_type):
    ours, theirs = both(tiny(model_type))
    ids, positions = torch.arange(18).view(2, 9), torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4], list(range(5, 14))])
    expected = theirs(ids, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(ours(ids, position_ids=positions), expected, rtol=1e-4, atol=1e-4)


def test_positions_with_gaps_are_one_document():
    ours, theirs = both(tiny("llama"))
    ids, positions = torch.arange(9)[None], torch.arange(9)[None] * 50
    expected = theirs(ids, position_ids=positions).logits
    torch.testing.assert_close(ours(ids, position_ids=positions), expected, rtol=1e-4, atol=1e-4)


def test_without_a_padding_token_a_classifier_reads_the_last_token_of_the_mask():
    ours, theirs = both(tiny("llama", "LlamaForSequenceClassification", pad_token_id=None))
    inputs = padded_tokens(*draws("tokens", 1), 32, side="right")
    rows = [theirs(ids[mask == 1][None]).logits[0] for ids, mask in zip(*inputs.values(), strict=True)]
    torch.testing.assert_close(ours(**inputs), torch.stack(rows), rtol=1e-4, atol=1e-4)


def test_a_mistral_with_layer_types_is_what_the_auto_classes_make_of_it():
    config = tiny("mistral", layer_types=["full_attention", "sliding_attention"], sliding_window=3)
    theirs = perturbed(reference(config | {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}))
    ours, ids = module_of(plan_of(config)).eval(), torch.arange(9)[None]
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(ids), theirs(ids).logits)


@pytest.mark.parametrize(
    ("model_type", "legacy"),
    [
        ("llama", ["layers.0.self_attn.rotary_emb.inv_freq", "rotary_emb.inv_freq"]),
        ("gpt2", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("gpt_neox", [f"layers.1.attention.{each}" for each in ("bias", "masked_bias", "rotary_emb.inv_freq")]),
    ],
)
def test_old_buffers_load_with_the_prefix_of_the_base_model_or_without(model_type, legacy, kiln, tmp_path):
    config = tiny(model_type, tie_word_embeddings=True)
    whole = perturbed(reference(config))
    buffers = {key: torch.ones(1, 4, dtype=torch.uint8) for key in legacy}
    for wanted, prefix in [(whole, ""), (whole.base_model, f"{whole.base_model_prefix}.")]:
        tensors = {prefix + key: tensor for key, tensor in (whole.base_model.state_dict() | buffers).items()}
        head = {"lm_head.weight": whole.lm_head.weight.detach().clone()} if prefix else {}
        save_file(tensors | head, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [type(wanted).__name__]}))
        loaded = kiln.load(tmp_path / "config.json", weights=tmp_path / "model.safetensors")
        torch.testing.assert_close(loaded.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_llama_405b_has_its_published_parameter_count():
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_hidden_layers": 126,
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_scaling": {"rope_type": "llama3"} | scaling,
    }
    assert plan_of(config).parameter_count == 405_853_388_800
