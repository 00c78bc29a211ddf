"""The plan that a generated model carries, with no process group."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn.utils import prune

from modelkiln import InvalidRequestError, tensor_parallel_plan, torch_compat
from modelkiln.split_marks import SPLIT_ATTRIBUTE
from modelkiln.tensor_parallel.one_rank import as_one_rank
from modelkiln_service.analysis.tensor_parallel import parallel_plan
from modelkiln_service.backends.source import lower
from tests.support import EXAMPLES, module_of
from tests.tensor_parallel.models import CASES, LISTED, inputs_for, plan_of, sources


def model_of(name, **overrides):
    source, own = CASES[name]
    return module_of(plan_of(source, own | overrides))


@pytest.mark.integration
def test_every_built_in_plan_holds_and_is_tested_on_ranks():
    plans = {name: parallel_plan(plan_of(source)) for name, source in sources()}
    assert [error.message for plan in plans.values() for error in plan.errors] == []
    assert {name for name, plan in plans.items() if plan.splits} == LISTED


def test_a_llama_has_the_standard_plan_in_torchs_own_styles():
    plan = tensor_parallel_plan(model_of("llama").model.layers[1])
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    assert [key for key, style in plan.items() if isinstance(style, ColwiseParallel)] == columns
    rows = [key for key, style in plan.items() if isinstance(style, RowwiseParallel)]
    assert rows == ["self_attn.o_proj", "mlp.down_proj"]


def test_the_plan_survives_copying_and_regrouping():
    model = model_of("llama")
    stage = nn.Sequential(pickle.loads(pickle.dumps(model)).model.layers[1], copy.deepcopy(model).lm_head)
    assert {"0.mlp.down_proj", "1"} < tensor_parallel_plan(stage).keys()


def test_the_source_does_not_grow_with_depth():
    shallow, deep = (lower(plan_of("llama", {"depth": depth})) for depth in (10, 80))
    assert len(shallow) == len(deep)


def test_layers_may_be_split_differently():
    plan = tensor_parallel_plan(model_of("llama", tensor_parallel={"model.layers.0.mlp": None}))
    assert [key for key in plan if key.endswith("up_proj")] == ["model.layers.1.mlp.up_proj"]


def test_a_model_with_no_plan_is_refused():
    with pytest.raises(InvalidRequestError, match="this Model has no tensor-parallel plan"):
        tensor_parallel_plan(module_of(plan_of("vae")))


def test_a_plan_that_an_override_broke_is_refused_with_the_reason():
    overrides = CASES["llama"][1] | {"**.q_proj.type": "LoRA"}
    plan = plan_of(EXAMPLES / "llama.yaml", overrides, libraries=[EXAMPLES / "libraries/lora.yaml"])
    with pytest.raises(InvalidRequestError, match=r"does not hold for this model: .*q_proj"):
        tensor_parallel_plan(module_of(plan))


def _replace_norm(model):
    model.model.layers[1].self_attn.q_norm = nn.RMSNorm(8)


def _prune(model):
    prune.identity(model.model.layers[0].self_attn.o_proj, "weight")


def _patch_embedding(model):
    model.model.embed_tokens.forward = lambda ids: 2 * model.model.embed_tokens.weight[ids]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (_replace_norm, "model.layers.1.self_attn.q_norm is among split layers, and has been replaced"),
        (_prune, "model.layers.0.self_attn.o_proj computes its weight"),
        (_patch_embedding, "model.embed_tokens has a patched forward"),
    ],
)
def test_a_change_that_the_plan_cannot_follow_is_refused(change, words):
    model = model_of("qwen3 family")
    model.lm_head, model.model.layers[0].mlp = nn.Linear(16, 2), nn.Identity()
    assert "lm_head" not in tensor_parallel_plan(model)
    change(model)
    with pytest.raises(InvalidRequestError, match=words):
        tensor_parallel_plan(model)


def test_a_newer_plan_is_refused():
    model = model_of("llama")
    getattr(model, SPLIT_ATTRIBUTE).plan["version"] += 1
    with pytest.raises(InvalidRequestError, match="has version 2, and this client reads up to 1"):
        tensor_parallel_plan(model)


def test_a_degree_that_does_not_divide_the_experts_is_refused():
    with pytest.raises(InvalidRequestError, match="6 experts do not divide among 4 ranks"):
        as_one_rank(model_of("sparse_moe", n_experts=6), 4)


@pytest.mark.parametrize("name", ["llama", "gpt2 family", "olmo2 family", "gpt_oss family"])
def test_one_rank_has_local_weights_and_whole_outputs(name):
    plan = plan_of(*CASES[name])
    whole, inputs = module_of(plan), inputs_for(plan)
    with torch.device("meta"):
        model = as_one_rank(module_of(plan), 2)
    output = model(*(each.to("meta") for each in inputs))
    output.sum().backward()
    assert output.shape == whole(*inputs).shape
    assert dict(model.named_parameters()).keys() == dict(whole.named_parameters()).keys()
    held = sum(each.grad.numel() for each in model.parameters()) / plan.parameter_count
    assert 0.5 < held < (0.9 if name == "gpt2 family" else 0.6)  # Its positions are whole.


def test_the_plan_stays_out_of_torchscript():
    assert not any(hasattr(each, SPLIT_ATTRIBUTE) for each in torch_compat.script(model_of("vit")).modules())
