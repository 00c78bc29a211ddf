"""Small models with tensor-parallel plans: every preset, example and family that has one, and rarer styles."""

import math

import torch

from modelkiln_service.example_inputs import seeded_inputs
from modelkiln_service.families.lookup import built_in_model_types
from modelkiln_service.registry import built_in
from tests.support import EXAMPLES, REGISTRY, planned

VOCAB = 37  # No degree divides it.
PAD = 21  # On the second of two ranks.
_LLAMA = {"vocab": VOCAB, "width": 32, "hidden": 24, "depth": 2, "heads": 4, "kv_heads": 2}
_SMALL = {"vocab": VOCAB, "width": 16, "depth": 1}
# Overrides for each preset and example that needs any.
_SPECS = {
    "llama": [_LLAMA],
    "llama.yaml": [],  # It is the preset.
    "llama_cached.yaml": [_LLAMA],
    "encoder.yaml": [_SMALL],
    "slots.yaml": [_SMALL | {"ffn": "relu2"}],
    "tiny_gpt": [
        _SMALL | {"kv_heads": 2, "attention": {"name": "causal_self_attention", "bias": True}, "ffn": "gelu_mlp"},
        _SMALL | {"ffn": "sparse_swiglu", "norm": "layernorm", "embed.trainable": False},
    ],
    "tiny_reward_model": [_SMALL],
    "moe": [_SMALL],
    "sparse_moe": [_SMALL],
    "vit": [{"image_size": 16, "patch_size": 8, "width": 16, "heads": 4, "depth": 1, "classes": 5}],
}

_DECODER = {
    "vocab_size": VOCAB,
    "pad_token_id": PAD,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_HYBRID = _GROUPED | {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 4, "linear_value_head_dim": 5}
_DEEPSEEK = _DECODER | {"kv_lora_rank": 5, "qk_nope_head_dim": 3, "qk_rope_head_dim": 4, "v_head_dim": 5}
_DEEPSEEK |= {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 2}
_DEEPSEEK |= {"first_k_dense_replace": 1, "moe_intermediate_size": 6}
_VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "image_size": 16, "patch_size": 8}
_ENCODER = _DECODER | {"num_hidden_layers": 1, "pad_token_id": 1}
_WHISPER = {"vocab_size": VOCAB, "pad_token_id": PAD, "d_model": 12, "num_mel_bins": 4, "max_source_positions": 5}
_WHISPER |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 10, "decoder_ffn_dim": 10}
_CONFIGS = {
    "llama": [_GROUPED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}],
    "mistral": [_GROUPED | {"sliding_window": 3}],
    "qwen2": [_GROUPED, _GROUPED | {"architectures": ["Qwen2ForSequenceClassification"]}],
    "qwen3": [_GROUPED],
    "gemma2": [_GROUPED | {"sliding_window": 3}],
    "gemma3_text": [_GROUPED | {"sliding_window": 3, "sliding_window_pattern": 2}],
    "phi3": [_GROUPED],
    "olmo2": [_GROUPED | {"attention_bias": True}],
    "gpt2": [{key: value for key, value in _DECODER.items() if key != "intermediate_size"}],
    "gpt_neox": [_DECODER | {"rotary_pct": 0.5}],
    "mixtral": [_GROUPED | _EXPERTS],
    "qwen3_moe": [_GROUPED | _EXPERTS | {"moe_intermediate_size": 7, "mlp_only_layers": [0]}],
    "gpt_oss": [_GROUPED | _EXPERTS | {"sliding_window": 3}],
    "deepseek_v3": [_DEEPSEEK | {"q_lora_rank": 7}, _DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 0}],
    "qwen3_next": [_HYBRID | _EXPERTS | {"moe_intermediate_size": 7, "shared_expert_intermediate_size": 6}],
    "qwen3_5_text": [_HYBRID],
    "bert": [_ENCODER | {"architectures": ["BertForMaskedLM"]}],
    "roberta": [_ENCODER],
    "xlm-roberta": [_ENCODER],
    "distilbert": [{"vocab_size": VOCAB, "dim": 16, "hidden_dim": 12, "n_layers": 1, "n_heads": 4}],
    "modernbert": [_ENCODER | {"pad_token_id": PAD}],
    "vit": [_VISION | {"intermediate_size": 12}],
    "dinov2": [_VISION | {"use_swiglu_ffn": True}],
    "t5": [{"vocab_size": VOCAB, "d_model": 16, "d_kv": 3, "d_ff": 12, "num_layers": 2, "num_heads": 4}],
    "whisper": [_WHISPER],
}

WHOLE_KEYS = {"tensor_parallel": {"**.k_proj": "whole", "**.v_proj": "whole"}}

# What no built-in plan has: parts by rows and of a Parameter, a Buffer, an Embedding by columns, a summed input.
RARE_STYLES = """
modelkiln: 1
inputs: {tokens: {shape: [B, T], dtype: int64}}
tensor_parallel:
  table: columns
  up: {style: columns, parts: 3}
  gain: {style: split, parts: 3}
  down: {style: rows, parts: 3}
  shift: split
  out: rows
blocks:
  Gate:
    inputs: {x: {}, gate: {}}
    nodes: [{expr: x * sigmoid(gate)}]
nodes:
  - {id: table, type: Embedding, params: {num_embeddings: 37, embedding_dim: 8}}
  - {id: shift, type: Buffer, params: {shape: [8]}, init: normal}
  - {id: shifted, expr: table + shift}
  - {id: out, type: Linear, params: {out_features: 6}}
  - {id: up, type: Linear, params: {out_features: 24}}
  - {id: gain, type: Parameter, params: {shape: [24]}, init: normal}
  - {id: gate, type: Linear, inputs: out, params: {out_features: 1}}
  - {id: scaled, expr: tanh(up * gain)}
  - {id: gated, type: Gate, inputs: [scaled, gate]}
  - {id: down, type: Linear, params: {out_features: 5}}
"""


def sources():
    """Every built-in model by name, as a request would give it."""
    yield from ((name, name) for name in built_in.preset_names())
    yield from ((path.name, path) for path in sorted(EXAMPLES.glob("*.yaml")))
    yield from ((f"{name} family", {"model_type": name}) for name in built_in_model_types())


def _cases():
    for name, source in sources():
        if isinstance(source, dict):
            variants = [(source | fields, {}) for fields in _CONFIGS.get(source["model_type"], [])]
        else:
            variants = [(source, overrides) for overrides in _SPECS.get(name, [])]
        yield from ((f"{name} {number}" if number else name, each) for number, each in enumerate(variants))


CASES = dict(_cases())
"""By name, a spec and its overrides."""
LISTED = {*_SPECS, *(f"{name} family" for name in _CONFIGS)}


def plan_of(source, overrides=None, **options):
    is_preset = isinstance(source, str) and source in built_in.preset_names()
    return planned(REGISTRY.preset(source) if is_preset else source, overrides=overrides, **options)


def inputs_for(plan):
    """Four rows that hold every token between them, of which two are padded if the model takes a mask."""
    sizes = dict.fromkeys("HW", 16) | {"B": 4, "S": 10, "T": 10, "P": 3}
    inputs = dict(zip(plan.inputs, seeded_inputs(plan.inputs, sizes, integers=_tokens), strict=True))
    for name in inputs.keys() & {"attention_mask", "decoder_attention_mask"}:
        inputs[name] = (torch.arange(10) >= torch.tensor([[0], [3], [0], [6]])).long()
    return [tensor for name, tensor in inputs.items() if name not in ("position_ids", "token_type_ids")]


def _tokens(shape, _, generator):
    return torch.randperm(math.prod(shape), generator=generator).view(shape) % VOCAB
