"""The encoders, the vision transformers, T5 and Whisper against transformers, on tiny random configs."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from modelkiln_service.backends.source import lower
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.weights.checkpoint import Checkpoint
from tests.backends.support import weights
from tests.families.encoder_configs import ARCHITECTURES, draw_config, draw_inputs
from tests.families.support import (
    assert_matches,
    assert_round_trip,
    assert_same_distributions,
    assert_same_results,
    draws,
    named_outputs,
    perturbed,
    plan_of,
    reference,
    stored_tensors,
)
from tests.support import analysed, module_of

HEADS = [each for names in ARCHITECTURES.values() for each in names]
USUAL_HEADS = [names[1] for names in ARCHITECTURES.values()]


def case(architecture, **fields):
    (rng,) = draws(architecture, 1)
    config = draw_config(rng, architecture) | fields
    return config, draw_inputs(rng, config)


def holding(theirs, config, **options):
    plan = plan_of(config, **options)
    ours = module_of(plan).train(theirs.training)
    ours.load_state_dict(theirs.state_dict())
    return plan, ours


@pytest.mark.parametrize("architecture", USUAL_HEADS)
def test_a_random_model_matches(architecture):
    assert_matches(*case(architecture))


@pytest.mark.integration
@pytest.mark.parametrize("architecture", HEADS)
def test_every_head_matches_on_random_configs(architecture, tmp_path):
    for number, rng in enumerate(draws(f"more of {architecture}", 2)):
        config = draw_config(rng, architecture)
        assert_matches(config, draw_inputs(rng, config), script=number == 0)
    assert_same_distributions(config, tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("architecture", HEADS)
def test_training_drops_what_transformers_drops(architecture):
    config, inputs = case(architecture)
    # These draw their numbers in another way.
    unlike = {"drop_path_rate": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0, "apply_spec_augment": False}
    config |= {name: value for name, value in unlike.items() if name in config}
    theirs = perturbed(reference(config)).train()
    plan, ours = holding(theirs, config)
    torch.manual_seed(0)
    actual = named_outputs(plan, ours(**inputs))
    torch.manual_seed(0)
    expected = theirs(**inputs)
    torch.testing.assert_close(actual, {name: expected[name] for name in actual}, rtol=1e-4, atol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize("architecture", [each for names in ARCHITECTURES.values() for each in names[:2]])
def test_a_folder_goes_out_and_comes_back(kiln, architecture, tmp_path):
    config, _ = case(architecture, **{"use_swiglu_ffn": True} if architecture == "Dinov2Model" else {})
    assert_round_trip(kiln, config, perturbed(reference(config)), tmp_path)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_absent_fields_have_transformers_defaults(model_type):
    config = {"model_type": model_type, "architectures": ARCHITECTURES[model_type][1:2]}
    written = json.loads(transformers.AutoConfig.for_model(**config).to_json_string(use_diff=False))
    assert lower(plan_of(config)) == lower(plan_of(written))


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True, "add_cross_attention": True}, "add_cross_attention"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"num_attention_heads": 7}, "num_attention_heads"),
        ("bert", {"architectures": ["BertForQuestionAnswering"], "num_labels": 3}, "num_labels"),
        ("roberta", {"architectures": ["BertModel"]}, "BertModel"),
        ("xlm-roberta", {"position_embedding_type": "rotary"}, "position_embedding_type"),
        ("distilbert", {"activation": "prelu"}, "activation"),
        ("modernbert", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("modernbert", {"vocab_size": 99}, "pad_token_id"),
        ("modernbert", {"is_causal": True}, "is_causal"),
        ("modernbert", {"layer_types": ["full_attention"]}, "layer_types"),
        ("modernbert", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling.type"),
        ("vit", {"hidden_act": "xielu"}, "hidden_act"),
        ("dinov2", {"architectures": ["Dinov2Backbone"]}, "Dinov2Backbone"),
        ("t5", {"feed_forward_proj": "gated-prelu"}, "feed_forward_proj"),
        ("t5", {"relative_attention_max_distance": 4}, "relative_attention_max_distance"),
        ("whisper", {"decoder_attention_heads": 5}, "decoder_attention_heads"),
    ],
)
def test_an_option_that_is_lacking_is_refused_by_name(model_type, fields, named):
    try:
        diagnostics = analysed({"model_type": model_type} | fields).diagnostics
    except DiagnosticError as error:
        diagnostics = error.diagnostics
    (diagnostic,) = diagnostics
    assert diagnostic.code.value == "unsupported-option"
    assert named in diagnostic.message


@pytest.mark.parametrize(
    ("architecture", "fields", "size"),
    [
        ("ViTModel", {"image_size": [8, 12], "patch_size": [4, 3]}, [8, 12]),
        ("Dinov2Model", {"image_size": [8, 8], "patch_size": [4, 2]}, [8, 8]),
        ("Dinov2Model", {"image_size": [8, 8], "patch_size": [8, 2]}, [8, 8]),
        ("Dinov2Model", {"image_size": [8, 8], "patch_size": [8, 2]}, [16, 6]),
    ],
)
def test_images_and_patches_need_not_be_square(architecture, fields, size):
    config = case(architecture)[0] | fields
    assert_matches(config, {"pixel_values": torch.randn(2, config["num_channels"], *size)}, script=False)


def test_modernberts_padding_token_is_seeded_like_the_others_and_is_not_trained(tmp_path):
    config, inputs = case("ModernBertModel")
    assert weights(plan_of(config), tmp_path)["embeddings.tok_embeddings.weight"].all()
    assert_matches(config, {"input_ids": inputs["input_ids"]}, script=False)


def test_a_t5_of_transformers_4_has_its_own_head_and_no_scale():
    config, inputs = case("T5ForConditionalGeneration", tie_word_embeddings=False)
    del config["scale_decoder_outputs"]
    theirs = reference(config)
    # transformers 5 unties the head only when it loads a checkpoint that has one.
    theirs.lm_head.weight = torch.nn.Parameter(torch.randn_like(theirs.shared.weight))
    assert_same_results(*holding(theirs, config | {"architectures": ["T5WithLMHeadModel"]}), theirs, inputs)


def test_a_t5_decoder_may_be_padded_on_the_left():
    config, inputs = case("T5ForConditionalGeneration")
    flipped = {name: tensor.flip(1) for name, tensor in inputs.items()}
    assert_matches(config, flipped, kept=flipped["decoder_attention_mask"], script=False)


def test_t5_in_float16_survives_sums_that_float16_cannot_hold():
    config, inputs = case("T5EncoderModel", feed_forward_proj="relu")
    theirs = reference(config)
    layer = theirs.encoder.block[0].layer[-1].DenseReluDense
    with torch.no_grad():
        layer.wi.weight *= 1000
        layer.wo.weight *= 1000
    actual = holding(theirs, config, dtype="float16")[1](**inputs)
    torch.testing.assert_close(actual.float(), theirs(**inputs).last_hidden_state, rtol=0, atol=0.02)


def test_whisper_masks_spans_of_the_audio_in_training():
    fields = {"max_source_positions": 50, "mask_time_length": 5, "mask_time_prob": 0.0001, "mask_time_min_masks": 1}
    config, _ = case("WhisperModel", apply_spec_augment=True, **fields)
    augment = module_of(plan_of(config)).mask_time
    features, mask = torch.ones(200, config["num_mel_bins"], 100), (torch.arange(100) < 8).long().expand(200, -1)
    masked = {tuple((row == 0).all(0).nonzero().flatten().tolist()) for row in augment.train()(features, mask)}
    assert masked == {tuple(range(start, start + 5)) for start in range(4)}
    assert augment.eval()(features, mask).all()


def loaded(config, tensors, folder, **overrides):
    save_file(tensors, path := folder / "old.safetensors")
    return weights(plan_of(config, overrides=overrides), folder, checkpoint=Checkpoint("sha256:0", path))


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        ("BertForPreTraining", "BertModel"),
        ("BertForPreTraining", "BertForMaskedLM"),
        ("XLMRobertaForMultipleChoice", "XLMRobertaModel"),
        ("DistilBertForMaskedLM", "DistilBertModel"),
        ("ModernBertForMaskedLM", "ModernBertModel"),
        ("Dinov2ForImageClassification", "Dinov2Model"),
        ("T5ForSequenceClassification", "T5ForConditionalGeneration"),
        ("T5ForConditionalGeneration", "T5EncoderModel"),
        ("WhisperForConditionalGeneration", "WhisperModel"),
        ("WhisperModel", "WhisperForCausalLM"),
    ],
)
def test_a_checkpoint_serves_an_architecture_that_uses_part_of_it(saved, wanted, tmp_path):
    config, _ = case(saved, tie_word_embeddings=True)
    perturbed(reference(config)).save_pretrained(tmp_path)
    expected = type(reference(config | {"architectures": [wanted]})).from_pretrained(tmp_path).state_dict()
    actual = loaded(config, stored_tensors(tmp_path), tmp_path, architectures=wanted)
    torch.testing.assert_close(actual, {key: expected[key] for key in actual}, rtol=0, atol=0)


def test_an_old_bert_loads_as_it_is_unless_it_lacks_a_tensor(tmp_path):
    config, _ = case("BertModel")
    expected = perturbed(reference(config)).state_dict()
    old = {
        "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in expected.items()
    }
    old["bert.embeddings.position_ids"] = torch.arange(config["max_position_embeddings"])[None]
    torch.testing.assert_close(loaded(config, old, tmp_path), dict(expected), rtol=0, atol=0)
    del old["bert.pooler.dense.weight"]
    with pytest.raises(DiagnosticError, match=r"pooler\.dense\.weight"):
        loaded(config, old, tmp_path)
    assert loaded(config, old, tmp_path, add_pooling_layer=False).keys() == {k for k in expected if "pooler" not in k}


def test_layers_that_the_config_lacks_are_not_dropped(tmp_path):
    config, _ = case("T5Model", num_decoder_layers=2)
    reference(config).save_pretrained(tmp_path)
    with pytest.raises(DiagnosticError, match=r"decoder\.block\.1"):
        loaded(config, stored_tensors(tmp_path), tmp_path, num_decoder_layers=1)
