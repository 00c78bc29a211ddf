"""A Hugging Face model arrives as `from_pretrained` would give it, or the build says why not."""

import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from modelkiln import Client
from modelkiln_service.diagnostics import Code, DiagnosticError
from modelkiln_service.registry import Registry, RegistrySettings
from modelkiln_service.weights.checkpoint import Checkpoint
from tests.backends.support import LOADERS, build, eager, weights
from tests.registry.helpers import dtypes_of, error_of, one_node
from tests.support import module_of, planned

pytestmark = pytest.mark.integration

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
LLAMA = SIZES | {"num_key_value_heads": 1, "initializer_range": 0.5}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def plan_of(folder, kind="hf_causal_lm", dtype="float32", shape=(1, 4), node=None, **overrides):
    registry = Registry(RegistrySettings(None, allowed_models=(str(folder),)), may_import=True)
    spec = one_node(kind, {"model": str(folder), **overrides}, shape, "int64", **node or {})
    return planned(spec, registry=registry, dtype=dtype)


def save_llama(folder, kind=transformers.LlamaForCausalLM, **fields):
    kind(transformers.LlamaConfig(**LLAMA | fields)).save_pretrained(folder)


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def refusal(plan, tmp_path):
    with pytest.raises(DiagnosticError) as raised:
        build(plan, "safetensors", tmp_path)
    (error,) = raised.value.diagnostics
    assert (error.code, error.node) == (Code.CHECKPOINT_MISMATCH, "n")
    return error


def test_a_float32_table_stays_float32(folder, tmp_path):
    save_llama(folder)
    spec = one_node("hf_causal_lm", {"model": str(folder)}, ["B", "T"], "int64")
    with Client("", cache_dir=tmp_path / "cache", allow_models=[str(folder)]) as kiln:
        manifest = kiln.compile(spec, ["python", "safetensors"], dtype="bfloat16").manifest
        whole, filled = kiln.load(manifest), kiln.load(manifest, device="meta")
        kiln.fill(filled, manifest)
    theirs, tokens = (
        transformers.LlamaForCausalLM.from_pretrained(folder, dtype="bfloat16"),
        torch.randint(16, (1, 2048)),
    )
    for model in (whole, filled):
        assert model.n.model.rotary_emb.inv_freq.dtype is torch.float32
        assert (dtypes_of(model.n), model.n.config.dtype) == (dtypes_of(theirs), theirs.config.dtype)
        assert torch.equal(model(tokens), theirs(tokens).logits)


@pytest.mark.parametrize("format_name", LOADERS)
def test_a_compiled_file_keeps_the_table(folder, tmp_path, format_name):
    save_llama(folder)
    loaded = LOADERS[format_name](build(plan_of(folder, dtype="float16", shape=(1, 2048)), format_name, tmp_path).path)
    theirs, tokens = (
        transformers.LlamaForCausalLM.from_pretrained(folder, dtype="float16"),
        torch.randint(16, (1, 2048)),
    )
    with torch.no_grad():
        expected, actual, rounded = theirs(tokens).logits, loaded(tokens), theirs.half()(tokens).logits
    # ONNX Runtime computes in float32 between its casts, so it cannot match to the bit.
    assert (actual - expected).abs().mean() <= (rounded - expected).abs().mean() / 4 * (format_name == "onnx")


def test_modules_that_transformers_keeps_in_float32_are_stored_so(folder, tmp_path):
    transformers.T5Model(transformers.T5Config(**T5)).save_pretrained(folder)
    plan = plan_of(folder, "hf_model", "float16", node={"inputs": {"input_ids": "x", "decoder_input_ids": "x"}})
    model, theirs = eager(plan, tmp_path), transformers.T5Model.from_pretrained(folder, dtype="float16")
    assert set(dtypes_of(theirs).values()) == {torch.float16, torch.float32}
    torch.testing.assert_close(model.n.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_pretrained_weights_are_never_silently_random(folder, tmp_path):
    save_llama(folder, transformers.LlamaModel)
    edit_weights(folder, lambda state: {f"net.{key}": value for key, value in state.items()})
    error = refusal(plan_of(folder, "hf_model"), tmp_path)
    assert error.message.startswith("node n has a checkpoint that lacks embed_tokens.weight, ")
    assert error.hint.startswith("nothing takes its net.embed_tokens.weight, ")


def test_a_head_that_was_saved_and_is_lost_is_an_error_unless_the_request_supplies_it(folder, tmp_path):
    save_llama(folder)
    edit_weights(folder, lambda state: {key: value for key, value in state.items() if key != "lm_head.weight"})
    plan = plan_of(folder)
    assert refusal(plan, tmp_path).message == "node n has a checkpoint that lacks lm_head.weight"
    save_file({"n.lm_head.weight": torch.ones(16, 16)}, tmp_path / "head.safetensors")
    checkpoint = Checkpoint("sha256:head", tmp_path / "head.safetensors", (), partial=True)
    assert weights(plan, tmp_path, checkpoint=checkpoint)["n.lm_head.weight"].eq(1).all()


def test_a_misshapen_tensor_is_named(folder, tmp_path):
    save_llama(folder)
    edit_weights(folder, lambda state: state | {"model.norm.weight": torch.ones(3)})
    message = refusal(plan_of(folder), tmp_path).message
    assert message.endswith("for model.norm.weight: the first is [3], and should be [16]")


def test_tensors_that_differ_are_not_silently_tied(folder, tmp_path):
    save_llama(folder)
    edit_config(folder, tie_word_embeddings=True)
    assert refusal(plan_of(folder), tmp_path).hint == "set tie_word_embeddings to false"
    stored = weights(plan_of(folder, tie_word_embeddings=False), tmp_path)
    assert torch.equal(stored["n.lm_head.weight"], load_file(folder / "model.safetensors")["lm_head.weight"])


@pytest.mark.parametrize(
    ("save", "kind", "head"),
    [
        (lambda folder: save_llama(folder, transformers.LlamaModel), "hf_causal_lm", "lm_head.weight"),
        (
            lambda folder: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).save_pretrained(folder),
            "hf_model",
            "pooler.dense.weight",
        ),
    ],
)
def test_a_new_head_is_seeded_with_a_warning(folder, tmp_path, save, kind, head):
    save(folder)
    plan = plan_of(folder, kind)
    (warning,) = build(plan, "safetensors", tmp_path).warnings
    assert warning.code is Code.CHECKPOINT_PARTIAL
    assert warning.message.startswith(f"node n has a checkpoint without {head}")
    first, again, other = (weights(plan, tmp_path, seed=seed)[f"n.{head}"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_pretrained_model_keeps_its_generation_config(folder, tmp_path, file):
    """Older checkpoints have these among the fields of config.json."""
    save_llama(folder)
    fields = {"eos_token_id": [2, 7, 9], "min_length": 9, "max_length": 12, "no_repeat_ngram_size": 1}
    if file == "config.json":
        (folder / "generation_config.json").unlink()
        edit_config(folder, **fields)
    else:
        (folder / file).write_text(json.dumps(fields))
    model, theirs = eager(plan_of(folder), tmp_path).n, transformers.LlamaForCausalLM.from_pretrained(folder)
    assert model.generation_config.eos_token_id == [2, 7, 9]
    assert model.generation_config == theirs.generation_config
    assert torch.equal(model.generate(torch.tensor([[1, 5]])), theirs.generate(torch.tensor([[1, 5]])))


def test_the_config_is_that_of_from_pretrained_and_the_graph_keeps_no_cache(folder):
    save_llama(folder)
    edit_config(folder, attn_implementation="eager", task_specific_params={"summary": {"max_length": 9}})
    model = module_of(plan_of(folder, eos_token_id=5))
    theirs = transformers.LlamaForCausalLM.from_pretrained(folder, eos_token_id=5)
    assert model.n.config.to_dict() == theirs.config.to_dict() | {"_name_or_path": ""}
    assert model.n.config._attn_implementation == theirs.config._attn_implementation
    assert model.n.generation_config.eos_token_id == 5
    caches, tokens = [], torch.ones(1, 4, dtype=torch.int64)
    model.n.register_forward_hook(lambda module, inputs, output: caches.append(output.past_key_values))
    model(tokens), model.n(tokens)
    assert [cache is not None for cache in caches] == [False, True]


@pytest.mark.parametrize("infinity", [{"__float__": "Infinity"}, math.inf], ids=["transformers-5", "transformers-4"])
def test_a_config_with_an_infinity_opens(folder, tmp_path, infinity):
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_heads": 2, "head_dim": 8, "n_groups": 1, "num_hidden_layers": 1}
    theirs = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**sizes, chunk_size=4)).eval()
    theirs.save_pretrained(folder)
    edit_config(folder, time_step_limit=[0.0, infinity])
    model, tokens = eager(plan_of(folder), tmp_path), torch.randint(16, (1, 4))
    assert list(model.n.config.time_step_limit) == [0, math.inf]
    torch.testing.assert_close(model(tokens), theirs(tokens).logits)


@pytest.mark.parametrize(
    ("params", "port"),
    [
        ({"config": "T5Config", **T5}, "decoder_input_ids"),
        ({"config": "LxmertConfig", "hidden_size": 12, "l_layers": 1, "x_layers": 1, "r_layers": 1}, "visual_feats"),
        ({"config": "CLIPConfig", "text_config": SIZES, "vision_config": {"num_hidden_layers": 1}}, "pixel_values"),
    ],
)
def test_a_port_that_the_model_needs_is_named(worker, params, port):
    error = error_of(one_node("hf_config", params, [1, 4], "int64"), worker)
    assert error.code is Code.WRONG_INPUTS
    assert error.message.startswith(f"node n (hf_config) needs the input {port}")
    assert error.hint == f"wire it by name: inputs: {{input_ids: ..., {port}: ...}}"


def test_an_unwired_port_is_not_blamed_for_an_input_of_the_wrong_rank(worker):
    params = {"config": "GitConfig", "vision_config": {"num_hidden_layers": 1}, **SIZES}
    assert planned(one_node("hf_config", params, [1, 4], "int64"), registry=worker).outputs
    assert error_of(one_node("hf_config", params, [1, 1, 1, 4], "int64"), worker).code is Code.SHAPE_MISMATCH


def test_embeddings_can_stand_for_token_ids(worker):
    params = {"config": "BertConfig", "max_position_embeddings": 20, **SIZES}
    plan = planned(one_node("hf_config", params, [1, "T", 16], inputs={"inputs_embeds": "x"}), registry=worker)
    assert plan.constraints.describe() == ["T <= 20"]
    model, embeddings = module_of(plan).eval(), torch.randn(1, 20, 16)
    assert torch.equal(model(embeddings), model.n(inputs_embeds=embeddings).last_hidden_state)
    masked = one_node("hf_config", params, [1, 4], "int64", inputs={"attention_mask": "x"})
    assert "needs the input input_ids" in error_of(masked, worker).message


def test_whispers_longest_transcript_is_a_constraint(worker):
    halves = {
        f"{half}_{name}": 1 for half in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    params = {"config": "WhisperConfig", "d_model": 8, "max_source_positions": 4, **halves}
    spec = one_node("hf_config", params, [1, 80, 8], inputs={"input_features": "x", "decoder_input_ids": "tokens"})
    spec["inputs"]["tokens"] = {"shape": [1, "T"], "dtype": "int64"}
    plan = planned(spec, registry=worker)
    assert plan.constraints.describe() == ["T <= 448"]
    model = module_of(plan)
    assert model(torch.ones(1, 80, 8), torch.ones(1, 448, dtype=torch.int64)).shape == (1, 448, 8)
    with pytest.raises(IndexError):
        model(torch.ones(1, 80, 8), torch.ones(1, 449, dtype=torch.int64))
