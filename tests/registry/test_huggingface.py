import json
import socket

import pytest
import torch

from modelkiln_service.backends import FORMATS
from modelkiln_service.backends.job import BuildJob
from modelkiln_service.backends.source import lower
from modelkiln_service.diagnostics import Code
from modelkiln_service.limits import Limits
from modelkiln_service.registry import Registry, RegistrySettings
from tests.backends.support import LOADERS, assert_agrees, build, eager
from tests.registry.helpers import error_of, one_node, shapes_of, write
from tests.support import REGISTRY, module_of, planned

DISTILBERT = "distilbert/distilbert-base-uncased"
SMALL_GPT2 = {"n_layer": 1, "hidden_size": 16, "n_head": 2, "vocab_size": 50, "n_positions": 32}


def language_model(kind, **params):
    return one_node(kind, params, ["B", "T"], "int64")


def allowing(*models, cache_dir=None):
    return Registry(RegistrySettings(cache_dir, allowed_models=tuple(map(str, models))), may_import=True)


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.mark.integration
def test_pretrained_distilbert_with_a_head_matches_transformers(tmp_path, monkeypatch):
    import huggingface_hub
    import transformers

    spec = f"""
        modelkiln: 1
        inputs:
          tokens: {{shape: [B, T], dtype: int64}}
          mask: {{shape: [B, T], dtype: int64}}
        nodes:
          - {{id: bert, type: hf_model, params: {{model: {DISTILBERT}}}, inputs: [tokens, mask]}}
          - expr: bert.last_hidden_state[:, 0]
          - {{id: head, type: Linear, params: {{out_features: 3}}}}
    """
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        patch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        plan = planned(spec, registry=allowing("distilbert/*", cache_dir=tmp_path))
    (config,) = (tmp_path / "hub").glob("*/snapshots/*/*")
    assert config.name == "config.json"
    assert plan.plugins[0].version == f"{transformers.__version__}+{config.parent.name}"
    assert (shapes_of(plan), plan.constraints.describe()) == ({"output": "float32[B, 3]"}, ["T <= 512"])
    assert "from_pretrained" not in lower(plan)

    model, theirs = eager(plan, tmp_path), transformers.AutoModel.from_pretrained(DISTILBERT)
    tokens = torch.tensor([[101, 7592, 2088, 102, 0], [101, 1037, 4937, 2938, 102]])
    expected = model.head(theirs(tokens, attention_mask=(tokens > 0).long()).last_hidden_state[:, 0])
    torch.testing.assert_close(model(tokens, (tokens > 0).long()), expected, rtol=0, atol=0)


@pytest.mark.integration
def test_a_config_class_with_overrides_compiles_with_no_download(no_network, worker, tmp_path):
    import transformers

    plan = planned(language_model("hf_causal_lm", config="GPT2Config", **SMALL_GPT2), registry=worker)
    assert (shapes_of(plan), plan.constraints.describe()) == ({"output": "float32[B, T, 50]"}, ["T <= 32"])
    model, tokens = eager(plan, tmp_path), torch.randint(50, (3, 7))
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL_GPT2)).eval()
    theirs.load_state_dict(model.n.state_dict())
    torch.testing.assert_close(model(tokens), theirs(tokens).logits)
    assert plan.parameter_count == theirs.num_parameters()
    assert plan.tensors[0].aliases == ("n.lm_head.weight",)


@pytest.mark.integration
def test_a_large_architecture_is_validated_without_being_allocated(no_network, worker):
    spec = language_model("hf_config", config="LlamaConfig", overrides={"num_hidden_layers": 2, "vocab_size": 10**6})
    plan = planned(spec, registry=worker)
    assert (shapes_of(plan), plan.constraints.describe()) == ({"output": "float32[B, T, 4096]"}, [])
    assert plan.parameter_count > 4 * 10**9


@pytest.mark.integration
def test_the_longest_input_is_the_longest_that_runs(no_network, worker):
    small = {"num_hidden_layers": 1, "hidden_size": 12, "vocab_size": 9, "max_position_embeddings": 20}
    plan = planned(language_model("hf_config", config="RobertaConfig", **small), registry=worker)
    assert plan.constraints.describe() == ["T <= 18"]
    assert module_of(plan)(torch.full((1, 18), 5)).shape == (1, 18, 12)
    with pytest.raises((IndexError, RuntimeError)):
        module_of(plan)(torch.full((1, 19), 5))


@pytest.mark.integration
def test_attention_with_a_learned_bias_exports(no_network, worker, tmp_path):
    small = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
    spec = language_model("hf_config", config="T5Config", **small)
    spec["nodes"][0]["inputs"] = {"input_ids": "x", "decoder_input_ids": "x"}
    plan = planned(spec, registry=worker)
    assert_agrees(
        LOADERS["onnx"](build(plan, "onnx", tmp_path).path), eager(plan, tmp_path), [torch.randint(9, (2, 7))]
    )


@pytest.mark.integration
def test_a_model_of_images(no_network, worker):
    params = {"config": "ViTConfig", "num_hidden_layers": 1, "hidden_size": 24, "image_size": 32}
    spec = one_node("hf_config", params, ["B", 3, 32, 32]) | {"outputs": {"all": "n", "pooled": "n.pooler_output"}}
    assert shapes_of(planned(spec, registry=worker)) == {"all": "float32[B, 5, 24]", "pooled": "float32[B, 24]"}


@pytest.mark.integration
def test_a_folder_is_read_when_allowed_and_its_weights_are_in_the_key(no_network, tmp_path):
    import transformers

    def save():
        theirs = transformers.GPT2Model(transformers.GPT2Config(**SMALL_GPT2)).eval()
        theirs.save_pretrained(tmp_path / "gpt")
        return theirs

    theirs, registry = save(), allowing(tmp_path / "gpt")
    spec, tokens = language_model("hf_model", model=str(tmp_path / "gpt")), torch.randint(50, (2, 5))
    plan = planned(spec, registry=registry)
    torch.testing.assert_close(eager(plan, tmp_path)(tokens), theirs(tokens).last_hidden_state)
    random = planned(language_model("hf_config", config=str(tmp_path / "gpt")), registry=registry)
    assert len({str(FORMATS["safetensors"].key(BuildJob(each, Limits()))) for each in (plan, random)}) == 2
    wider = language_model("hf_model", model=str(tmp_path / "gpt"), vocab_size=51)
    assert "change wte.weight, so the pretrained weights would not fit" in error_of(wider, registry).message
    save()
    registry.refresh()
    assert planned(spec, registry=registry).plugins != plan.plugins


@pytest.mark.integration
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"config": "BertConfig", "hiden_size": 8}, "overrides hiden_size, which BertConfig lacks"),
        ({"config": "BertConfig", "dtype": "int8"}, "overrides dtype, which BertConfig lacks"),
        ({"config": "CLIPConfig", "text_config": {"depth": 1}}, "overrides text_config.depth, which CLIPTextConfig"),
        ({"config": "BertConfig", "hidden_size": 7}, "is not a multiple of the number of attention heads"),
        ({"config": "AutoConfig"}, "has config AutoConfig, which is not a config class of transformers"),
        ({"config": "TimmWrapperConfig"}, "which is not a config class of transformers"),
    ],
)
def test_mistakes_in_a_config(no_network, worker, params, message):
    assert message in error_of(language_model("hf_config", **params), worker).message


@pytest.mark.integration
def test_a_config_cannot_bring_in_remote_code(no_network, tmp_path):
    remote = {"model_type": "novel", "auto_map": {"AutoModel": "theirs.Model"}}
    folder = write(tmp_path / "novel" / "config.json", json.dumps(remote))
    assert error_of(language_model("hf_config", config=str(folder)), allowing(folder)).code is Code.FACTORY_NOT_ALLOWED
    known = {
        "model_type": "gpt2",
        "_attn_implementation_internal": "owner/kernel",
        "attn_implementation": "owner/kernel",
    }
    write(folder / "config.json", json.dumps(remote | known | SMALL_GPT2))
    source = lower(planned(language_model("hf_config", config=str(folder)), registry=allowing(folder)))
    assert [word in source for word in ("GPT2Model", "theirs", "owner/kernel")] == [True, False, False]


@pytest.mark.parametrize("name", ["gpt2", "distilbert/../other/model", "distilbert/a/b", "/etc", "distilbert-x/y"])
def test_a_model_that_is_not_allowed_is_refused_before_anything_is_fetched(no_network, name):
    error = error_of(language_model("hf_model", model=name), allowing("distilbert/*"))
    assert error.code is Code.FACTORY_NOT_ALLOWED
    assert error.hint.endswith(f"can start the server with --allow-model {name}")


@pytest.mark.parametrize(
    "overrides",
    [
        {"trust_remote_code": True},
        {"auto_map": {"AutoModel": "theirs.Model"}},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation_internal": "kernel"},
        {"text_config": {"_experts_implementation": "kernel"}},
        {"use_kernels": True},
        {"backbone": "resnet50"},
        {"_name_or_path": "other"},
        {"device_map": "auto"},
    ],
)
def test_overrides_that_would_fetch_or_run_something_are_refused(overrides):
    error = error_of(language_model("hf_config", config="GPT2Config", overrides=overrides), REGISTRY)
    assert "a request may not choose" in error.message


def test_pickled_weights_are_refused(tmp_path):
    folder = write(tmp_path / "old" / "config.json", '{"model_type": "gpt2"}')
    write(folder / "pytorch_model.bin", "")
    error = error_of(language_model("hf_model", model=str(folder)), allowing(folder))
    assert error.message.endswith("which has no safetensors weights")
