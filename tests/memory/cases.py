"""Every preset and some families, each at sizes where weights matter most, and at sizes where activations do."""

from typing import NamedTuple


class Case(NamedTuple):
    spec: object
    overrides: dict
    sizes: tuple[dict, dict]


_TOKENS = {"B": 1, "T": 24}, {"B": 4, "T": 160}
_GRAPH = {"N": 60, "E": 200}, {"N": 1500, "E": 6000}
_DECODER = {"width": 128, "depth": 3}
_CONFIG = {
    "vocab_size": 512, "hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 4, "num_attention_heads": 4,
    "pad_token_id": 0,
}  # fmt: skip


def _family(model_type, architecture, **fields):
    return Case({"model_type": model_type, "architectures": [architecture], **fields}, {}, _TOKENS)


PRESETS = {
    "actor_critic": Case("actor_critic", {"hidden_dims": [256, 256]}, ({"B": 8}, {"B": 2048})),
    "gnn_encoder": Case("gnn_encoder", {}, _GRAPH),
    "gnn_node_classifier": Case("gnn_node_classifier", {}, _GRAPH),
    "gnn_pretrainer": Case("gnn_pretrainer", {}, _GRAPH),
    "llama": Case("llama", _DECODER | {"vocab": 1000, "hidden": 320, "heads": 4, "kv_heads": 2}, _TOKENS),
    "moe": Case("moe", _DECODER, _TOKENS),
    "resnet50": Case("resnet50", {}, ({"B": 2, "H": 32, "W": 32}, {"B": 4, "H": 160, "W": 160})),
    "sparse_moe": Case("sparse_moe", _DECODER, _TOKENS),
    "tiny_gpt": Case("tiny_gpt", _DECODER, _TOKENS),
    "tiny_reward_model": Case("tiny_reward_model", _DECODER, _TOKENS),
    "unet": Case("unet", {}, ({"B": 1, "H": 32, "W": 32}, {"B": 4, "H": 64, "W": 96})),
    "vae": Case("vae", {}, ({"B": 8}, {"B": 1024})),
    "vit": Case("vit", {"image_size": 96, "depth": 3}, ({"B": 1}, {"B": 24})),
}
FAMILIES = {
    "qwen3": _family("qwen3", "Qwen3ForCausalLM", **_CONFIG, num_key_value_heads=2, head_dim=32),
    "gemma2": _family("gemma2", "Gemma2ForCausalLM", **_CONFIG, num_key_value_heads=2, head_dim=32, sliding_window=16),
    "mixtral": _family("mixtral", "MixtralForCausalLM", **_CONFIG, num_key_value_heads=2, num_local_experts=4),
    "gpt2": _family("gpt2", "GPT2LMHeadModel", vocab_size=512, n_embd=128, n_layer=3, n_head=4, n_positions=256),
    "bert": _family("bert", "BertForMaskedLM", **_CONFIG),
    "mamba2": _family(
        "mamba2", "Mamba2ForCausalLM", vocab_size=512, hidden_size=128, num_hidden_layers=3, num_heads=8, head_dim=32,
        state_size=16, n_groups=1, chunk_size=32,
    ),
    "t5": Case(
        {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "vocab_size": 512, "d_model": 128,
         "d_kv": 32, "d_ff": 256, "num_layers": 2, "num_heads": 4},
        {}, ({"B": 1, "T": 24, "S": 16}, {"B": 4, "T": 96, "S": 64}),
    ),
}  # fmt: skip
CASES = PRESETS | FAMILIES
