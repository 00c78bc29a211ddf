"""Configs of real size, with the fields of the released models, against transformers' modules on the meta device."""

import pytest
import torch

from modelkiln_service.plan.digest import plan_digest
from tests.families.sparse_configs import FAMILIES
from tests.families.support import as_saved, plan_of, reference

_YARN = {"factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
_QWEN_EXPERTS = {"norm_topk_prob": True, "mlp_only_layers": [], "output_router_logits": False, "rope_scaling": None}
RELEASED = {
    "Llama-3.1-405B": (405_853_388_800, {
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "hidden_size": 16384,
        "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 500000.0, "pretraining_tp": 1,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }),
    "DeepSeek-V3": (671_026_404_352, {
        "model_type": "deepseek_v3", "max_position_embeddings": 163840, "num_key_value_heads": 128, "ep_size": 1,
        "aux_loss_alpha": 0.001, "seq_aux": True, "moe_layer_freq": 1, "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid", "topk_method": "noaux_tc", "pretraining_tp": 1, "rope_theta": 10000,
        "rope_scaling": _YARN | {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "quantization_config": {
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
        },
    }),
    "gpt-oss-20b": (20_914_757_184, {
        "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "experts_per_token": 4,
        "initial_context_length": 4096, "hidden_act": "silu", "pad_token_id": 199999, "router_aux_loss_coef": 0.9,
        "layer_types": ["sliding_attention", "full_attention"] * 12, "rope_theta": 150000,
        "rope_scaling": _YARN | {"rope_type": "yarn", "truncate": False},
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    }),
    "Mixtral-8x7B": (46_702_792_704, {
        "model_type": "mixtral", "max_position_embeddings": 32768, "sliding_window": None, "rope_theta": 1e6,
        "router_aux_loss_coef": 0.02,
    }),
    "Qwen3-30B-A3B": (30_532_122_624, _QWEN_EXPERTS | {
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "max_window_layers": 48,
        "sliding_window": None, "use_sliding_window": False, "rope_theta": 1e6,
    }),
    "Qwen3-Next-80B-A3B": (79_674_391_296, _QWEN_EXPERTS | {
        "model_type": "qwen3_next", "intermediate_size": 5120, "full_attention_interval": 4, "rope_theta": 10000000,
        "partial_rotary_factor": 0.25, "use_sliding_window": False,
    }),
    "mamba2-130m": (128_989_632, {
        "model_type": "mamba2", "vocab_size": 50288, "hidden_size": 768, "num_hidden_layers": 24, "num_heads": 24,
        "n_groups": 1, "tie_word_embeddings": True, "time_step_rank": 256, "rms_norm": True,
        "time_step_limit": [0.0, float("inf")],
    }),
}  # fmt: skip


def on_meta(config):
    architectures = FAMILIES[config["model_type"]][1][:1] if "architectures" not in config else config["architectures"]
    with torch.device("meta"):
        return reference(config | {"architectures": architectures})


def assert_same_tensors(plan, theirs):
    shapes = {key: tensor.weight.shape for tensor in plan.tensors for key in (tensor.name, *tensor.aliases)}
    assert shapes == {key: tuple(tensor.shape) for key, tensor in theirs.state_dict().items()}
    assert plan.parameter_count == theirs.num_parameters()


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_config_has_transformers_tensors(name):
    count, config = RELEASED[name]
    plan = plan_of(config)
    assert_same_tensors(plan, on_meta(config))
    assert plan.parameter_count == count


@pytest.mark.parametrize("model_type", FAMILIES)
def test_an_empty_config_has_transformers_defaults(model_type):
    plan, theirs = plan_of({"model_type": model_type}), on_meta({"model_type": model_type})
    assert_same_tensors(plan, theirs)
    assert plan_digest(plan) == plan_digest(plan_of(as_saved(theirs)))
