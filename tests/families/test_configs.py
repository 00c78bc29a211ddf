"""A config.json as a spec: its fields, overrides, refusals, conversion, and families of one's own."""

import json

import pytest
import torch

from modelkiln import Document
from modelkiln.builder import open_model
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.registry import Registry, RegistrySettings
from tests.families.support import plan_of, reference
from tests.support import analysed, planned

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
OWN = """
    modelkiln: 1
    family:
      model_type: scaled
      extends: [llama]
      fields: {embedding_multiplier: 1.0}
      fixed: {flavour: [plain]}
      requires: {embedding_multiplier > 0: embedding_multiplier must be positive}
    params: {embed_scale: $embedding_multiplier}
"""


def findings(changes, **options):
    try:
        found = analysed(json.dumps(LLAMA | changes, indent=1), **options).diagnostics
    except DiagnosticError as error:
        found = error.diagnostics
    return [f"{each.code} {each.line}: {each.message}" for each in found]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "falcon"}, 'unknown-family 2: there is no family for the model_type "falcon"'),
        ({"model_type": "decoder"}, 'unknown-family 2: there is no family for the model_type "decoder"'),
        ({"model_type": ["llama"]}, "unknown-family 2: there is no family for the model_type a list"),
        ({"architectures": ["Other"]}, 'unsupported-option 3: the family llama has no architecture "Other"'),
        ({"hidden_act": "$x"}, 'unsupported-option 11: hidden_act is "$x", which the family llama does not support'),
        (
            {"quantization_config": {"quant_method": "gptq"}},
            'unsupported-option 12: quantization_config.quant_method is "gptq", '
            "which the family llama does not support",
        ),
        (
            {"add_cross_attention": True},
            "unsupported-option 11: add_cross_attention is true, which the family llama does not support",
        ),
        (
            {"model_type": "gpt_oss", "architectures": ["GptOssModel"], "rope_parameters": {}},
            "unsupported-option 11: rope_parameters is empty, which the family gpt_oss does not support",
        ),
        ({"hidden_size": "16"}, "invalid-param 7: the config has hidden_size '16', which should be an integer"),
        ({"new_trick": 2}, 'unknown-field 11: the family llama has no field "new_trick", so it changes nothing'),
    ],
)
def test_what_a_family_lacks_is_named_with_its_line(changes, expected):
    assert findings(changes) == [expected]


def test_fields_that_say_nothing_of_the_model_pass_in_silence():
    fields = {"_name_or_path": "$x", "transformers.js_config": {"a": 1}, "max_length": 10**30, "new_trick": None}
    assert plan_digest(plan_of(LLAMA | fields)) == plan_digest(plan_of(LLAMA))


def test_a_null_flag_is_false_as_in_transformers():
    gpt2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2}
    digests = [plan_digest(plan_of(gpt2 | {"scale_attn_weights": value})) for value in (None, False, True)]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    "overrides",
    [
        {"num_hidden_layers": 3},
        {"hidden_size": 32},
        {"num_attention_heads": 8},
        {"rope_theta": 5.0},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"architectures": "LlamaForSequenceClassification", "num_labels": 5},
    ],
)
def test_an_override_of_a_field_edits_the_config_and_what_followed_from_it(overrides):
    saved = json.loads(reference(LLAMA).config.to_json_string()) | {"architectures": LLAMA["architectures"]}
    plan = plan_of(saved, overrides=overrides)
    assert plan_digest(plan) == plan_digest(plan_of(LLAMA | overrides)) != plan_digest(plan_of(LLAMA))
    assert plan_digest(plan_of(plan.huggingface_config)) == plan_digest(plan)
    shapes = {key: tuple(each.shape) for key, each in reference(plan.huggingface_config).state_dict().items()}
    assert shapes == {tensor.name: tensor.weight.shape for tensor in plan.tensors}


def test_other_overrides_reach_the_nodes():
    plan = plan_of(LLAMA, overrides={"model.layers.0.mlp.when": False, "lm_head.trainable": False})
    assert plan.parameter_count == plan_of(LLAMA).parameter_count - 3 * 16 * 24
    assert plan.edits == ("model.layers.0.mlp.when",)
    expected = "unmatched-override 0: the override hiden_size matches no param of the model"
    assert findings({}, overrides={"hiden_size": 8}) == [expected]


def test_a_family_of_ones_own_is_a_library_file():
    config = LLAMA | {"model_type": "scaled", "embedding_multiplier": 3.0}
    expected = planned(LLAMA, overrides={"embed_scale": 3.0})
    assert plan_digest(plan_of(config, libraries=[OWN])) == plan_digest(expected) != plan_digest(plan_of(LLAMA))
    assert findings(config | {"embedding_multiplier": 0, "flavour": "spicy"}, libraries=[OWN]) == [
        'unsupported-option 12: flavour is "spicy", which the family scaled does not support'
    ]
    assert findings(config | {"embedding_multiplier": 0}, libraries=[OWN]) == [
        "unsupported-option 11: embedding_multiplier must be positive"
    ]


def test_a_library_folder_adds_families(tmp_path):
    (tmp_path / "families").mkdir()
    (tmp_path / "families/scaled.yaml").write_text(OWN.replace("\n    ", "\n"))
    (tmp_path / "families/broken.yaml").write_text("modelkiln: 1\nfamily: {extend: [llama]}")
    registry = Registry(RegistrySettings(library_folders=(tmp_path,)))
    config = LLAMA | {"model_type": "scaled", "embedding_multiplier": 3.0}
    assert plan_digest(plan_of(config, registry=registry)) == plan_digest(plan_of(config, libraries=[OWN]))
    assert findings({"model_type": "broken"}, registry=registry) == ["unknown-key 2: extend is not a key of a family"]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": 8, "n_layer": 2, "n_head": 2},
        LLAMA | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_key_value_heads": 2},
    ],
    ids=["gpt2", "mixtral"],
)
def test_a_converted_or_opened_config_is_the_same_model_with_the_same_key_rules(kiln, config, tmp_path):
    (theirs := reference(config)).save_pretrained(tmp_path)
    file, tokens = tmp_path / "config.json", torch.arange(6).view(2, 3)
    converted = [Document(kiln.convert(file, expanded=expanded).text.encode()) for expanded in (False, True)]
    for spec in (*converted, open_model(kiln, file)):
        assert not kiln.validate(spec).diagnostics
        torch.testing.assert_close(kiln.load(spec, weights=tmp_path).eval()(tokens), theirs(tokens).logits)
