"""Tiny versions of transformers' configs, made by rules on the names of their fields."""

import copy
import inspect
import re

from transformers import PreTrainedConfig

VOCABULARY, HEADS, HEAD_WIDTH = 160, 4, 16

_DEPTH = r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers)|depth|layers|num_blocks|\w_layers"
_HEADS = r"(\w+_)?(attention_heads|num_heads|n_heads?)"
_KEY_HEADS = r"(\w+_)?num_(key_value|kv)(_attention)?_heads|num_query_groups"
_HEAD_WIDTH = r"(\w+_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels"
_WIDTH = r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_(dim|size)|proj(ection)?_(dim|size))(_\w+)?"
_WIDTH += r"|d_model|n_embd|dim|emb_dim|lru_width|output_dim|codebook_dim|adapter_(in|out)_dim|adapter_input_size"

# Each is the most that a field may be. The first pattern that matches counts.
_COUNTS = {
    r"(\w+_)?vocab(_size\w*)?|num_(bpe|wordpiece)_labels|num_hash_buckets": VOCABULARY,
    r"(\w+_)?intermediate_(size|dim)(_mlp)?|\w*ffn_(hidden_size|dim)|d_ff|dff|dim_ff|d_inner|mlp_dim": 96,
    r"\w*dim_feedforward|feed_forward_size|moe_hidden_size|share_expert_dim": 96,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|attn_layer_offset|num_res_blocks|num_kv_shared_layers": 1,
    r"attn_layer_period|\w+_every_n_layers|no_rope_layer_interval|layer_group_size": 2,
    r"sliding_window(_size)?|local_attention|attention_window(_size)?|attention_chunk_size": 4,
    r"max_position_embeddings|n_positions": 512,
    r"num_queries|num_detection_tokens": 6,
    r"(\w+_)?(lora_rank|state_size|d_state)": 32,
    r"codebook_size": 64,
    r"num_frames|frames_per_clip": 4,
}
_STAGE_DEPTHS = r"depths|num_block_repeats|block_sizes|stage_num_blocks"
_STAGE_WIDTHS = r"hidden_sizes|embed_dims?"

LEVELS = ("narrow", "whole heads", "whole widths")
"""From the smallest to the safest. Fields that no rule knows often depend on a head's width, or on the model's."""

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HALF_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}

# What a default config lacks, without which its model does not run.
_LACKING = {
    "chameleon": {"vocabulary_map": {"<image>": 150}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32, "position_embedding_type": "rotary"},
    **{name: {"text_config": _HALF_ROTARY} for name in ("glm4v", "glm46v", "glm_image", "glmga")},
    "glm4v_text": _HALF_ROTARY,
    "glm_image_text": _HALF_ROTARY,
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "xmod": {"default_language": "en_XX"},
}
# What the rules get wrong.
_CORRECTIONS = {
    "cvt": {"depth": [1, 2, 3]},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "codegen": {"rotary_dim": 8},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.5, "hidden_dim": 320},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gptj": {"rotary_dim": 8},
    "mistral_large4_text": {"kv_source_layers": None},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "nemotron_h": {"n_groups": 2},
    "swin2sr": {"depths": [2, 2], "num_heads": [3, 3], "embed_dim": 24, "image_size": 16},
    "zamba": {
        "num_hidden_layers": 6,
        "layers_block_type": None,
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
    },
}


def usable_config(kind):
    return kind(**copy.deepcopy(_LACKING.get(kind.model_type, {})))


def tiny_config(kind, level):
    """A config of this class with few layers, though one of each kind."""
    return _shrunk(usable_config(kind), level)


def _shrunk(config, level):
    kind = type(config)
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    shrunk = {name: _field(name, value, fields, level) for name, value in fields.items()} | _fewer_layers(fields)
    # A nested config is often not its class's default. A field that the class derives is left for it to derive again.
    default, parameters = vars(usable_config(kind)), inspect.signature(kind).parameters
    given = {
        name: value
        for name, value in shrunk.items()
        if name in parameters and (isinstance(value, PreTrainedConfig) or value != default.get(name))
    }
    if indices := vars(config).get("_out_indices"):
        depth = max(indices) if "depths" in fields else given.get("num_hidden_layers", max(indices))
        given["out_indices"] = sorted({min(index, depth) for index in indices})
    return kind(**copy.deepcopy(_LACKING.get(kind.model_type, {}) | given | _CORRECTIONS.get(kind.model_type, {})))


def _field(name, value, fields, level):
    if isinstance(value, PreTrainedConfig):
        return _shrunk(value, level)
    if re.search(r"(token_(id|index)|pad_index)$", name):
        return _token(value)
    if isinstance(value, list | tuple) and all(type(item) is int for item in value):
        if re.fullmatch(_STAGE_DEPTHS, name):
            return type(value)(min(item, 2) for item in value)
        if name == "vision_feature_layer":
            return [min(item, 1) for item in value]
        if re.fullmatch(_STAGE_WIDTHS, name) and level == "narrow":
            return type(value)(item // 4 for item in value)
        return value
    if type(value) is not int:
        return value
    if name in ("image_size", "img_size") and type(fields.get("patch_size")) is int and "depths" not in fields:
        return min(value, 4 * fields["patch_size"])
    for pattern, most in _COUNTS.items():
        if re.fullmatch(pattern, name):
            return min(value, most)
    staged = any(isinstance(fields.get(each), list | tuple) for each in ("depths", "hidden_sizes", "blocks_per_stage"))
    if staged and name == "embed_dim" and level == "narrow":
        return value // 4
    return value if level == "whole widths" or staged else _width(name, value, fields, level)


def _width(name, value, fields, level):
    heads = next((fields[each] for each in fields if re.fullmatch(_HEADS, each) and type(fields[each]) is int), None)
    if re.fullmatch(_KEY_HEADS, name):
        return min(value, HEADS if value == heads else HEADS // 2)
    if re.fullmatch(_HEADS, name):
        return HEADS if value > 2 else value
    if re.fullmatch(_HEAD_WIDTH, name) and level == "narrow":
        return min(value, HEAD_WIDTH)
    if re.fullmatch(_WIDTH, name):
        return min(value, HEADS * (HEAD_WIDTH if level == "narrow" else 128))
    return value


def _token(value):
    """Special tokens go to the top of the vocabulary, and mostly stay distinct."""
    if isinstance(value, list):
        return [_token(item) for item in value]
    return VOCABULARY - 1 - value % 31 if type(value) is int and value >= VOCABULARY else value


def _fewer_layers(fields):
    """Two layers, or the first of each kind where lists give each layer's kind."""
    changes = {}
    for name, depth in fields.items():
        if not (re.fullmatch(_DEPTH, name) and type(depth) is int and depth > 2) or "depths" in fields:
            continue
        lists = {key: each for key, each in fields.items() if isinstance(each, list | tuple) and len(each) == depth}
        if depth <= 4 and lists:  # Such a list may be that long by chance.
            continue
        kinds = [[each[at] for each in lists.values() if len(set(map(str, each))) <= 4] for at in range(depth)]
        kept = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})
        changes |= {name: len(kept)} | {key: type(each)(each[at] for at in kept) for key, each in lists.items()}
    return changes
