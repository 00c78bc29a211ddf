"""Tiny random configs of the sparse, recurrent and hybrid families, as transformers 4 or 5 would write them."""

import pytest

from modelkiln_service.diagnostics import Code, DiagnosticError
from tests.families.dense_configs import draw_scaling
from tests.families.support import assert_matches, draws, padded_tokens
from tests.support import analysed

VOCAB_SIZE = 37
ACTIVATIONS = ["silu", "gelu", "gelu_pytorch_tanh", "relu"]


def _rotary(rng, width):
    theta = rng.choice([100.0, 10000, 1e6])
    kind = rng.choice(["default", "linear", "dynamic", "llama3", "yarn", "yarn", "longrope"])
    scaling = {rng.choice(["rope_type", "type"]): kind} | draw_scaling(rng, kind, width)
    old, new = {"rope_theta": theta, "rope_scaling": scaling}, {"rope_parameters": scaling | {"rope_theta": theta}}
    return {"max_position_embeddings": 64} | rng.choice([old, new, old, new, {"rope_theta": theta}, {}])


def _decoder(rng, rotary_width):
    return _rotary(rng, rotary_width) | {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": rng.choice([16, 24]),
        "intermediate_size": rng.choice([12, 19]),
        "num_hidden_layers": rng.randint(2, 4),
        "num_attention_heads": 4,
        "num_key_value_heads": rng.choice([1, 2, 4]),
        "hidden_act": rng.choice(ACTIVATIONS),
        "rms_norm_eps": rng.choice([1e-6, 1e-3]),
        "initializer_range": rng.choice([0.02, 0.2]),
        "tie_word_embeddings": rng.random() < 0.5,
        "pad_token_id": 0,
        "experts_implementation": "eager",  # Its kernel needs widths that are multiples of 4.
        "num_labels": rng.randint(1, 4),
    }


def _qwen_experts(rng):
    return {
        "num_experts": rng.choice([3, 4, 11]),
        "num_experts_per_tok": rng.randint(1, 3),
        "moe_intermediate_size": rng.choice([7, 8]),
        "norm_topk_prob": rng.random() < 0.5,
        "decoder_sparse_step": rng.choice([1, 1, 2]),
        "mlp_only_layers": rng.choice([None, [], [0], [2]]),
    }


def mixtral(rng):
    head_dim = rng.choice([4, 8])
    return _decoder(rng, head_dim) | {
        "head_dim": head_dim,
        "sliding_window": rng.choice([None, 3]),
        "num_local_experts": rng.choice([3, 4, 11]),
        "num_experts_per_tok": rng.randint(1, 3),
        "router_jitter_noise": rng.choice([0.0, 0.1]),
    }


def qwen3_moe(rng):
    own = {"head_dim": 8, "attention_bias": rng.random() < 0.5}
    window = {"use_sliding_window": rng.random() < 0.5, "sliding_window": 4, "max_window_layers": 1}
    return _decoder(rng, 8) | _qwen_experts(rng) | own | window


def deepseek_v3(rng):
    rotary_width, groups = rng.choice([4, 8]), rng.randint(1, 4)
    return _decoder(rng, rotary_width) | {
        "num_key_value_heads": 4,
        "attention_bias": rng.random() < 0.5,
        "q_lora_rank": rng.choice([None, 10]),
        "kv_lora_rank": rng.choice([6, 9]),
        "qk_nope_head_dim": rng.choice([3, 8]),
        "qk_rope_head_dim": rotary_width,
        "v_head_dim": rng.choice([5, 12]),
        "rope_interleave": rng.random() < 0.5,
        "first_k_dense_replace": rng.randint(0, 1),
        "moe_intermediate_size": rng.choice([7, 8]),
        "n_routed_experts": groups * rng.choice([3, 4]),
        "n_shared_experts": rng.randint(1, 2),
        "n_group": groups,
        "topk_group": rng.randint(1, groups),
        "num_experts_per_tok": rng.randint(1, 3),
        "norm_topk_prob": rng.random() < 0.5,
        "routed_scaling_factor": rng.choice([1.0, 2.5]),
    }


def gpt_oss(rng):
    config = _decoder(rng, 8)
    kinds = rng.choices(["full_attention", "sliding_attention"], k=config["num_hidden_layers"])
    return config | {
        "head_dim": 8,
        "attention_bias": rng.random() < 0.5,
        "sliding_window": rng.randint(2, 5),
        "layer_types": rng.choice([None, kinds]),
        "num_local_experts": rng.choice([3, 5]),
        "num_experts_per_tok": rng.randint(1, 3),
        "swiglu_alpha": rng.choice([1.702, 1.0]),
        "swiglu_limit": rng.choice([7.0, 0.3]),
    }


def mamba2(rng):
    expand, heads = rng.randint(1, 3), rng.choice([2, 4, 8])
    return {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 16,
        "num_hidden_layers": rng.randint(1, 3),
        "expand": expand,
        "num_heads": heads,
        "head_dim": 16 * expand // heads,
        "n_groups": rng.choice([1, 2, heads]),
        "state_size": rng.choice([3, 8]),
        "conv_kernel": rng.randint(1, 5),
        "chunk_size": rng.choice([4, 16]),
        "use_bias": rng.random() < 0.5,
        "use_conv_bias": rng.random() < 0.5,
        "hidden_act": rng.choice(ACTIVATIONS),
        "layer_norm_epsilon": rng.choice([1e-5, 1e-2]),
        "residual_in_fp32": rng.random() < 0.5,
        "time_step_max": rng.choice([0.1, 1.0]),
        "time_step_limit": rng.choice([[0.0, float("inf")], [0.01, 0.05]]),
        "tie_word_embeddings": rng.random() < 0.5,
    }


def _hybrid(rng):
    factor, key_heads = rng.choice([0.25, 0.5, 1.0]), rng.randint(1, 2)
    config = _decoder(rng, int(16 * factor))
    kinds = ["full_attention", "linear_attention", "linear_attention", "full_attention"][: config["num_hidden_layers"]]
    layers = [{"full_attention_interval": 2}, {"layer_types": kinds}, {"num_hidden_layers": 4}]
    config.get("rope_parameters", config)["partial_rotary_factor"] = factor
    return (config | rng.choice(layers)) | {
        "head_dim": 16,
        "attention_bias": rng.random() < 0.5,
        "linear_conv_kernel_dim": rng.randint(1, 5),
        "linear_key_head_dim": rng.choice([4, 7]),
        "linear_value_head_dim": rng.choice([4, 5]),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * rng.randint(1, 3),
    }


def qwen3_next(rng):
    return _hybrid(rng) | _qwen_experts(rng) | {"shared_expert_intermediate_size": rng.choice([5, 8])}


def qwen3_5_text(rng):
    config = _hybrid(rng)
    config.get("rope_parameters", {}).update(mrope_section=[1, 1, 0], mrope_interleaved=True)
    return config


def _classes(prefix, *heads):
    return [f"{prefix}{each}" for each in ("ForCausalLM", "Model", *heads)]


_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")
FAMILIES = {
    "mixtral": (mixtral, _classes("Mixtral", *_CLASSIFIERS, "ForQuestionAnswering")),
    "qwen3_moe": (qwen3_moe, _classes("Qwen3Moe", *_CLASSIFIERS, "ForQuestionAnswering")),
    "deepseek_v3": (deepseek_v3, _classes("DeepseekV3", *_CLASSIFIERS)),
    "gpt_oss": (gpt_oss, _classes("GptOss", *_CLASSIFIERS)),
    "mamba2": (mamba2, _classes("Mamba2")),
    "qwen3_next": (qwen3_next, _classes("Qwen3Next", *_CLASSIFIERS, "ForQuestionAnswering")),
    "qwen3_5_text": (
        qwen3_5_text,
        [f"Qwen3_5{each}" for each in ("ForCausalLM", "TextModel", "TextForSequenceClassification")],
    ),
}


def drawn(model_type, number=0, **fields):
    """The numbers take the family's architectures in turn."""
    draw, architectures = FAMILIES[model_type]
    config = {"model_type": model_type, "architectures": [architectures[number % len(architectures)]]}
    return config | draw(draws(model_type, number + 1)[number]) | fields


def assert_padded_batch_matches(config, side=None, length=13, script=False):
    inputs = padded_tokens(draws(config, 1)[0], VOCAB_SIZE, length, side=side)
    assert_matches(config, inputs, kept=inputs["attention_mask"], script=script)


def assert_refused_by_name(model_type, fields):
    with pytest.raises(DiagnosticError) as raised:
        analysed({"model_type": model_type} | fields)
    (error,) = raised.value.diagnostics
    assert error.code == Code.UNSUPPORTED_OPTION
    assert next(iter(fields)) in f"{error.message} {error.field_path}"
