"""Tiny random configs of the dense families, as transformers 4 or 5 would write them."""

from tests.families.support import padded_tokens

_ALL_HEADS = ["ForCausalLM", "Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
ARCHITECTURES = {
    "llama": [f"Llama{head}" for head in _ALL_HEADS],
    "mistral": [f"Mistral{head}" for head in _ALL_HEADS],
    "qwen2": [f"Qwen2{head}" for head in _ALL_HEADS],
    "qwen3": [f"Qwen3{head}" for head in _ALL_HEADS],
    "phi3": [f"Phi3{head}" for head in _ALL_HEADS[:4]],
    "gemma2": [f"Gemma2{head}" for head in _ALL_HEADS[:4]],
    "gemma3_text": ["Gemma3ForCausalLM", "Gemma3TextModel", "Gemma3TextForSequenceClassification"],
    "olmo2": [f"Olmo2{head}" for head in _ALL_HEADS[:3]],
    "gpt2": ["GPT2LMHeadModel", *(f"GPT2{head}" for head in _ALL_HEADS[1:])],
    "gpt_neox": [f"GPTNeoX{head}" for head in _ALL_HEADS],
}
ROPE_TYPES = ["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]
_ACTIVATIONS = ["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "quick_gelu", "relu2", "mish"]


def tiny(model_type, architecture=None, **fields):
    """Small sizes, and otherwise transformers' defaults."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    if model_type == "gpt2":
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}
    elif model_type != "gpt_neox":
        sizes |= {"num_key_value_heads": 1, "head_dim": 8}
    names = {"model_type": model_type, "architectures": [architecture or ARCHITECTURES[model_type][0]]}
    return names | {"vocab_size": 32, "pad_token_id": 0} | sizes | fields


def draw_config(rng, model_type, architecture=None):
    config = {
        "model_type": model_type,
        "architectures": [architecture or ARCHITECTURES[model_type][0]],
        "vocab_size": rng.randint(20, 40),
        "pad_token_id": rng.randrange(20),
    }
    config |= _some(
        rng,
        tie_word_embeddings=[False, True],
        initializer_range=[0.05, 0.15],
        id2label=[{str(index): f"class {index}" for index in range(count)} for count in (1, 3)],
        classifier_dropout=[0.0, 0.3],
    )
    return config | _DRAWS[model_type](rng)


def draw_inputs(rng, config):
    """Longer than every window and original context that is drawn."""
    inputs = padded_tokens(rng, config["vocab_size"], 13, config["pad_token_id"])
    if rng.random() < 0.5:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return inputs


def draw_scaling(rng, rope_type, width):
    context = {"original_max_position_embeddings": rng.choice([8, 24])}
    factors = {name: [rng.uniform(1, 4) for _ in range(width // 2)] for name in ("short_factor", "long_factor")}
    yarn = _some(rng, beta_fast=[2, 8.0], beta_slow=[0.1], attention_factor=[1.3], mscale=[0.7], mscale_all_dim=[1.2])
    return {
        "default": {},
        "linear": {"factor": 2.5},
        "dynamic": {"factor": 3.0},
        "llama3": {"factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 3.0} | context,
        "yarn": {"factor": 4.0} | context | yarn,
        "longrope": factors | context | _some(rng, factor=[3.0], attention_factor=[1.2]),
        "proportional": {"partial_rotary_factor": 0.5} | _some(rng, factor=[2.0]),
    }[rope_type]


def _some(rng, **choices):
    """A field that is left out tests its default."""
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.7}


def _rope(rng, width, types=ROPE_TYPES, names=("rope_theta", "partial_rotary_factor"), fraction=None):
    rope_type, theta = rng.choice(types), rng.choice([50, 500.0, 1e6])
    scaling = draw_scaling(rng, rope_type, width)
    config = {"max_position_embeddings": 8 if rope_type == "dynamic" else 64}
    if rng.random() < 0.5:
        partial = {"partial_rotary_factor": fraction} if fraction else {}
        return config | {"rope_parameters": {"rope_type": rope_type, "rope_theta": theta} | partial | scaling}
    scaling = None if rope_type == "default" else {rng.choice(["type", "rope_type"]): rope_type} | scaling
    return config | {names[0]: theta, "rope_scaling": scaling} | ({names[1]: fraction} if fraction else {})


def _sizes(rng, activation="hidden_act", has_head_dim=True):
    """The fields, and the width of a head."""
    heads, width = rng.choice([2, 4]), rng.choice([8, 16])
    config = {
        "hidden_size": heads * width,
        "intermediate_size": rng.randint(9, 40),
        "num_hidden_layers": rng.randint(2, 3),
        "num_attention_heads": heads,
        "num_key_value_heads": rng.choice([1, 2, heads]),
    }
    if has_head_dim:
        config |= {"hidden_size": heads * rng.choice([3, 6]), "head_dim": width}
    options = _some(rng, rms_norm_eps=[1e-3, 0.02], attention_dropout=[0, 0.2], **{activation: _ACTIVATIONS})
    return config | options, width


def _decoder(rng, activation="hidden_act", has_head_dim=None, **options):
    config, width = _sizes(rng, activation, has_head_dim or rng.random() < 0.5)
    return config | _rope(rng, width) | _some(rng, **options)


def _with_layer_types(rng, config):
    kinds = rng.choices(["full_attention", "sliding_attention"], k=config["num_hidden_layers"])
    return config | {"sliding_window": rng.randint(2, 7)} | ({"layer_types": kinds} if rng.random() < 0.5 else {})


def _qwen(rng, **options):
    config = _decoder(rng, max_window_layers=[0, 1, 5], **options)
    if rng.random() < 0.3:
        return config | {"sliding_window": 3, "use_sliding_window": False}
    return _with_layer_types(rng, config) | {"use_sliding_window": True}


def _phi3(rng):
    config, width = _sizes(rng, has_head_dim=False)
    fraction = rng.choice([None, 0.5, 0.75])
    config |= _rope(rng, int(width * (fraction or 1)), ["default", "longrope"], fraction=fraction)
    return config | _some(rng, sliding_window=[None, 4], resid_pdrop=[0.1], original_max_position_embeddings=[8, 16])


_GEMMA = {
    "attention_bias": [False, True],
    "query_pre_attn_scalar": [3, 24],
    "final_logit_softcapping": [None, 1.5],
    "attn_logit_softcapping": [None, 0.5],
}


def _gemma3(rng):
    config, width = _sizes(rng, "hidden_activation")
    config |= _some(rng, sliding_window_pattern=[1, 2, 3], use_bidirectional_attention=[False, True], **_GEMMA)
    config = _with_layer_types(rng, config) | {"max_position_embeddings": 8}
    full, local = ({"rope_type": each} | draw_scaling(rng, each, width) for each in rng.choices(ROPE_TYPES[:5], k=2))
    if rng.random() < 0.5:
        return config | _some(rng, rope_theta=[300.0], rope_local_base_freq=[20], rope_scaling=[full])
    by_type = {"full_attention": full | {"rope_theta": 300.0}, "sliding_attention": local | {"rope_theta": 20.0}}
    return config | {"rope_parameters": by_type}


def _gpt2(rng):
    heads = rng.randint(1, 4)
    sizes = {"n_embd": heads * rng.choice([5, 8]), "n_head": heads, "n_layer": rng.randint(2, 3), "n_positions": 300}
    flags = ["scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn"]
    options = {"n_inner": [None, 19], "activation_function": _ACTIVATIONS, "layer_norm_epsilon": [1e-3, 0.02]}
    return sizes | _some(rng, **options, **{flag: [False, True] for flag in flags})


def _gpt_neox(rng):
    heads, fraction = rng.randint(1, 3), rng.choice([None, 0.5, 1.0])
    sizes = {"hidden_size": heads * 16, "num_attention_heads": heads, "intermediate_size": 21, "num_hidden_layers": 2}
    rope = _rope(rng, int(16 * (fraction or 0.25)), names=("rotary_emb_base", "rotary_pct"), fraction=fraction)
    flags = {"use_parallel_residual": [False, True], "attention_bias": [False, True]}
    return sizes | rope | _some(rng, hidden_act=_ACTIVATIONS, layer_norm_eps=[0.02], hidden_dropout=[0.1], **flags)


_DRAWS = {
    "llama": lambda rng: _decoder(rng, attention_bias=[False, True], mlp_bias=[False, True], pretraining_tp=[1, 2]),
    "mistral": lambda rng: _decoder(rng, sliding_window=[None, 1, 4]),
    "qwen2": _qwen,
    "qwen3": lambda rng: _qwen(rng, has_head_dim=True, attention_bias=[False, True]),
    "phi3": _phi3,
    "gemma2": lambda rng: _with_layer_types(rng, _decoder(rng, "hidden_activation", True, **_GEMMA)),
    "gemma3_text": _gemma3,
    "olmo2": lambda rng: _decoder(rng, attention_bias=[False, True]),
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
}
