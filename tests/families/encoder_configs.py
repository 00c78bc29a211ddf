"""Tiny random configs of the encoders, the vision transformers, T5 and Whisper, and inputs for them."""

import torch

from tests.families.support import padded_tokens

VOCAB_SIZE = 37
_TEXT_HEADS = ["Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"]
_TEXT_HEADS += ["ForQuestionAnswering", "ForMultipleChoice"]
_ACTIVATIONS = ["gelu", "gelu_new", "relu", "silu", "quick_gelu", "gelu_pytorch_tanh"]


def _flags(rng, *names):
    return {name: rng.random() < 0.5 for name in names}


def _rates(rng, *names):
    return {name: rng.uniform(0.05, 0.4) for name in names}


def _stack(rng):
    heads = rng.randint(1, 3)
    return {
        "hidden_size": heads * rng.choice([8, 12]),
        "num_attention_heads": heads,
        "num_hidden_layers": rng.randint(1, 3),
        "initializer_range": rng.choice([0.02, 0.1]),
    }


def _text(rng):
    return _flags(rng, "tie_word_embeddings") | {
        "vocab_size": VOCAB_SIZE,
        "pad_token_id": rng.randint(0, 3),
        "max_position_embeddings": rng.randint(20, 30),
    }


def _bert(rng):
    return (_stack(rng) | _text(rng) | _rates(rng, "hidden_dropout_prob", "attention_probs_dropout_prob")) | {
        "intermediate_size": rng.randint(5, 20),
        "hidden_act": rng.choice(_ACTIVATIONS),
        "type_vocab_size": rng.randint(1, 3),
        "layer_norm_eps": rng.choice([1e-12, 1e-2]),
        "classifier_dropout": rng.choice([None, 0.3]),
        "is_decoder": rng.random() < 0.25,
        "position_embedding_type": "absolute",
    }


def _distilbert(rng):
    config = _stack(rng) | _text(rng) | _flags(rng, "sinusoidal_pos_embds")
    config |= _rates(rng, "dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout")
    if rng.random() < 0.7:
        names = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
        config = {names.get(name, name): value for name, value in config.items()}
    return config | {"hidden_dim": rng.randint(5, 20), "activation": rng.choice(_ACTIVATIONS), "tie_weights_": True}


def _modernbert(rng):
    scalings = [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 6},
    ]
    layers = rng.randint(2, 4)
    as_in_4 = {
        "global_attn_every_n_layers": rng.randint(1, 3),
        "global_rope_theta": 500.0,
        "local_rope_theta": 20.0,
        "rope_scaling": rng.choice([None, *scalings]),
    }
    as_in_5 = {
        "layer_types": rng.choices(["full_attention", "sliding_attention"], k=layers),
        "rope_parameters": {
            "full_attention": rng.choice(scalings) | {"rope_theta": 300.0},
            "sliding_attention": rng.choice(scalings) | {"rope_theta": 30.0},
        },
    }
    biases = _flags(rng, "norm_bias", "attention_bias", "mlp_bias", "decoder_bias", "classifier_bias")
    rates = _rates(rng, "attention_dropout", "embedding_dropout", "mlp_dropout", "classifier_dropout")
    return (_stack(rng) | _text(rng) | biases | rates | rng.choice([as_in_4, as_in_5])) | {
        "num_hidden_layers": layers,
        "intermediate_size": rng.randint(5, 20),
        "hidden_activation": rng.choice(_ACTIVATIONS),
        "classifier_activation": rng.choice(_ACTIVATIONS),
        "classifier_pooling": rng.choice(["cls", "mean"]),
        "local_attention": rng.randint(2, 7),
        "norm_eps": rng.choice([1e-5, 1e-2]),
        "initializer_cutoff_factor": rng.choice([1.0, 2.0]),
    }


def _vision(rng):
    rates = _rates(rng, "hidden_dropout_prob", "attention_probs_dropout_prob")
    return (_stack(rng) | rates | _flags(rng, "qkv_bias") | rng.choice([{}, {"head_dim": 5}])) | {
        "hidden_act": rng.choice(_ACTIVATIONS),
        "layer_norm_eps": rng.choice([1e-12, 1e-2]),
        "num_channels": rng.randint(1, 3),
        "image_size": rng.choice([8, 12]),
        "patch_size": 4,
    }


def _vit(rng):
    return _vision(rng) | {
        "intermediate_size": rng.randint(5, 20),
        "pooler_output_size": rng.choice([None, 7]),
        "pooler_act": rng.choice(["tanh", "relu"]),
        "encoder_stride": 4,
    }


def _dinov2(rng):
    return (_vision(rng) | _flags(rng, "use_swiglu_ffn", "use_mask_token")) | {
        "image_size": rng.choice([8, 13]),
        "mlp_ratio": rng.randint(1, 4),
        "layerscale_value": rng.choice([0.5, 1.0]),
        "drop_path_rate": rng.choice([0.0, 0.2]),
    }


def _t5(rng):
    return (_flags(rng, "scale_decoder_outputs") | _rates(rng, "dropout_rate", "classifier_dropout")) | {
        "vocab_size": VOCAB_SIZE,
        "d_model": rng.choice([10, 16]),
        "d_kv": rng.randint(3, 8),
        "d_ff": rng.randint(5, 20),
        "num_heads": rng.randint(1, 3),
        "num_layers": rng.randint(1, 3),
        "num_decoder_layers": rng.choice([None, 1, 2]),
        "relative_attention_num_buckets": rng.choice([4, 7, 8, 12]),
        "relative_attention_max_distance": rng.choice([7, 16, 128]),
        "feed_forward_proj": rng.choice(["relu", "gelu", "gated-gelu", "gated-silu", "gated-relu"]),
        "layer_norm_epsilon": rng.choice([1e-6, 1e-2]),
        "initializer_factor": rng.choice([0.5, 1.0]),
        "pad_token_id": 0,
        "eos_token_id": VOCAB_SIZE - 1,
        "decoder_start_token_id": rng.randint(0, 2),
    }


def _whisper(rng):
    flags = _flags(rng, "scale_embedding", "tie_word_embeddings", "use_weighted_layer_sum", "apply_spec_augment")
    stacks = {
        f"{stack}_{name}": rng.choice(values)
        for stack in ("encoder", "decoder")
        for name, values in {
            "layers": [1, 2],
            "attention_heads": [1, 2, 3],
            "ffn_dim": [7, 20],
            "layerdrop": [0.0, 0.2],
        }.items()
    }
    return (flags | stacks | _rates(rng, "dropout", "attention_dropout", "activation_dropout")) | {
        "vocab_size": VOCAB_SIZE,
        "d_model": rng.choice([12, 18]),
        "num_mel_bins": rng.randint(3, 6),
        "max_source_positions": rng.randint(5, 9),
        "max_target_positions": rng.randint(9, 20),
        "activation_function": rng.choice(_ACTIVATIONS),
        "classifier_proj_size": rng.randint(3, 9),
        "init_std": rng.choice([0.02, 0.1]),
        "pad_token_id": rng.randint(0, 3),
    }


_FAMILIES = {
    "bert": (_bert, "Bert", [*_TEXT_HEADS, "LMHeadModel", "ForPreTraining", "ForNextSentencePrediction"]),
    "roberta": (_bert, "Roberta", [*_TEXT_HEADS, "ForCausalLM"]),
    "xlm-roberta": (_bert, "XLMRoberta", [*_TEXT_HEADS, "ForCausalLM"]),
    "distilbert": (_distilbert, "DistilBert", _TEXT_HEADS),
    "modernbert": (_modernbert, "ModernBert", _TEXT_HEADS),
    "vit": (_vit, "ViT", ["Model", "ForImageClassification", "ForMaskedImageModeling"]),
    "dinov2": (_dinov2, "Dinov2", ["Model", "ForImageClassification"]),
    "t5": (_t5, "T5", ["Model", "ForConditionalGeneration", "EncoderModel", *_TEXT_HEADS[2:5]]),
    "whisper": (_whisper, "Whisper", ["Model", "ForConditionalGeneration", "ForCausalLM", "ForAudioClassification"]),
}
ARCHITECTURES = {family: [stem + head for head in heads] for family, (_, stem, heads) in _FAMILIES.items()}
"""The base model comes first, and the commonest head next."""


def draw_config(rng, architecture):
    family = next(family for family, names in ARCHITECTURES.items() if architecture in names)
    labels = 2 if architecture.endswith("QuestionAnswering") else rng.randint(1, 4)
    return _FAMILIES[family][0](rng) | {"model_type": family, "architectures": [architecture], "num_labels": labels}


def draw_inputs(rng, config):
    """A padded batch, if the model takes tokens."""
    family, (architecture,) = config["model_type"], config["architectures"]
    torch.manual_seed(rng.getrandbits(32))
    if family in ("vit", "dinov2"):
        return _images(rng, config)

    def tokens(length=9, side="right", prefix=""):
        batch = padded_tokens(rng, VOCAB_SIZE - 1, length, config["pad_token_id"], side)
        return {prefix + name: tensor for name, tensor in batch.items()}

    if family == "whisper":
        audio = {"input_features": torch.randn(3, config["num_mel_bins"], 2 * config["max_source_positions"])}
        if architecture.endswith("CausalLM"):
            memory = torch.randn(3, config["max_source_positions"], config["d_model"])
            return tokens() | rng.choice([{}, {"encoder_outputs": memory}])
        return audio if architecture.endswith("Classification") else audio | tokens(prefix="decoder_")
    # A padding token that sees no other has no result that attention's kernels agree on.
    inputs = tokens(side="right" if config.get("is_decoder") or family == "modernbert" else None)
    if architecture in ("T5Model", "T5ForConditionalGeneration"):
        inputs |= tokens(11, prefix="decoder_")
    elif family == "t5":
        inputs["input_ids"][torch.arange(3), (inputs["attention_mask"] * torch.arange(9)).argmax(1)] = VOCAB_SIZE - 1
    if "type_vocab_size" in config and rng.random() < 0.7:
        inputs["token_type_ids"] = torch.randint(config["type_vocab_size"], (3, 9))
    if architecture.endswith("MultipleChoice"):
        return {name: torch.stack([tensor, tensor.roll(1, 0)]) for name, tensor in inputs.items()}
    return inputs


def _images(rng, config):
    size = [config["image_size"]] * 2
    if config["model_type"] == "dinov2" and rng.random() < 0.7:
        size = [rng.randint(4, 20), rng.randint(4, 20)]
    inputs = {"pixel_values": torch.randn(2, config["num_channels"], *size)}
    if config["architectures"] == ["ViTForMaskedImageModeling"]:
        inputs["bool_masked_pos"] = torch.rand(2, (size[0] // config["patch_size"]) ** 2) < 0.5
    return inputs
