"""The formats huggingface and sharded_safetensors, through a real server."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from modelkiln import Document, FileError, ModelkilnError
from tests.families.support import perturbed, reference, stored_tensors
from tests.families.test_configs import LLAMA

INDEX = "model.safetensors.index.json"


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA | {"tie_word_embeddings": True}))
    return path


@pytest.mark.parametrize("max_bytes", [1, 2000, 10**9])
def test_shards_hold_the_single_files_tensors_within_their_bound(kiln, tmp_path, max_bytes):
    kiln.compile("tiny_gpt", seed=3, output=tmp_path / "whole", overrides=(sizes := {"vocab": 20, "width": 8}))
    folder = tmp_path / "shards"
    kiln.compile("tiny_gpt", ["sharded_safetensors"], seed=3, overrides=sizes, output=folder, max_shard_bytes=max_bytes)
    expected = load_file(tmp_path / "whole/model.safetensors")
    torch.testing.assert_close(stored_tensors(folder), expected, rtol=0, atol=0)
    index, shards = json.loads((folder / INDEX).read_text()), sorted(folder.glob("*.safetensors"))
    assert index["weight_map"] == {key: path.name for path in shards for key in load_file(path)}
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in expected.values())
    assert shards[-1].name == f"model-{len(shards):05}-of-{len(shards):05}.safetensors"
    for tensors in map(load_file, shards):
        assert len(tensors) == 1 or sum(each.nbytes for each in tensors.values()) <= max_bytes
    assert (len(shards) == 1) == (max_bytes == 10**9)
    loaded = kiln.load("tiny_gpt", overrides=sizes, weights=folder).state_dict()
    torch.testing.assert_close({key: loaded[key] for key in expected}, expected, rtol=0, atol=0)


def test_the_config_says_what_the_folder_holds(kiln, config, tmp_path):
    source = {"torch_dtype": "float32", "auto_map": {"AutoModel": "code.Model"}, "id2label": {"0": "$é"}}
    config.write_text(json.dumps(LLAMA | source | {"quantization_config": {"quant_method": "fp8"}}))
    overrides = {"num_hidden_layers": 1, "init": {"lm_head.weight": "ones"}}
    kiln.compile(config, ["huggingface"], dtype="bfloat16", overrides=overrides, output=tmp_path / "out")
    changed = {"num_hidden_layers": 1, "dtype": "bfloat16", "torch_dtype": "bfloat16", "id2label": {"0": "$é"}}
    assert json.loads((tmp_path / "out/config.json").read_text()) == LLAMA | changed
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(model.lm_head.weight, torch.ones(40, 16, dtype=torch.bfloat16))


def test_configs_of_one_model_are_not_mixed_up_in_the_cache(kiln, config, tmp_path):
    for token in (1, 2):
        config.write_text(json.dumps(LLAMA | {"eos_token_id": token}))
        kiln.compile(config, ["huggingface"], output=tmp_path / "out")
        assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == token


def test_a_manifests_spec_builds_the_same_folder(kiln, config):
    config.write_text(json.dumps(LLAMA | {"max_length": 10**30, "temperature": float("inf"), "prefix": "$(1)"}))
    first = kiln.compile(config, ["huggingface"], overrides={"hidden_size": 8}).manifest
    assert kiln.compile(Document(first.spec_json.encode()), ["huggingface"]).manifest.files == first.files


def test_a_second_build_in_a_folder_is_the_one_that_opens(kiln, config, tmp_path):
    kiln.compile(config, ["huggingface"], output=tmp_path / "out", max_shard_bytes=8000)
    expected = perturbed(reference(json.loads(config.read_text()))).state_dict()
    result = kiln.compile(config, ["huggingface"], weights=expected, output=tmp_path / "out")
    assert {each.code for each in result.warnings} == {"stale-file"}
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(opened.state_dict(), expected, rtol=0, atol=0)


def test_shards_are_not_written_beside_a_file_that_would_hide_them(kiln, config, tmp_path):
    kiln.compile(config, output=tmp_path / "out")
    with pytest.raises(FileError, match=r"cannot write shards beside .*model.safetensors, which would be loaded"):
        kiln.compile(config, ["huggingface"], seed=1, output=tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"manifest.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("spec", "formats", "overrides", "message"),
    [
        ("tiny_gpt", ["huggingface"], {}, "huggingface cannot hold this model: its spec is not a config.json"),
        (None, ["huggingface"], {"qk_norm": True}, "a config.json cannot say what the override qk_norm does"),
        (None, ["huggingface"], {"lm_head.tie": {"weight": None}}, "cannot say what the override lm_head.tie does"),
        (None, ["huggingface", "sharded_safetensors"], {}, "write files of the same names"),
    ],
)
def test_a_folder_that_would_mislead_is_refused(kiln, config, tmp_path, spec, formats, overrides, message):
    with pytest.raises(ModelkilnError, match=message):
        kiln.compile(spec or config, formats, overrides=overrides, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
