"""A Hugging Face folder goes in, as a spec or as weights, and one comes out."""

import asyncio
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from modelkiln import AsyncClient, BuildError, FileError, InvalidRequestError, LoadError
from modelkiln.checkpoints.model_folders import PRESET_NAMES
from modelkiln.cli import app
from modelkiln_service.backends.job import optional_input_warnings
from modelkiln_service.registry import built_in
from tests.client.filling import assert_same_bytes
from tests.client.folders import CONFIG, INDEX, SHARDS, contents, llama_tensors, read_folder, write_folder
from tests.client.helpers import succeed
from tests.support import planned

TRAINED = llama_tensors()
COUNT = sum(each.numel() for each in TRAINED.values())
CARRIED = {
    "generation_config.json": b'{"do_sample": true}',
    "tokenizer.json": b"{}",
    "tokenizer.model": b"\x00\xff",
    "merges.txt": b"a b\r\n",
    "preprocessor_config.json": b"{ }",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder(Path("tiny"), TRAINED)


@pytest.fixture
def cli(server_address):
    def call(line):
        done = CliRunner().invoke(app, [*shlex.split(line), "--server", server_address], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    return call


def add_tokenizer(folder):
    (folder / "additional_chat_templates").mkdir()
    for name, content in (CARRIED | {"README.md": b"", "tokenizer.py": b"", "training_args.bin": b""}).items():
        (folder / name).write_bytes(content)


def test_a_folder_is_a_spec_and_its_weights_and_its_config_is_seeded(kiln, folder):
    for spec in (folder, "tiny", "./tiny/"):
        assert_same_bytes(kiln.load(spec).state_dict(), TRAINED)
    seeded = kiln.load(folder / "config.json", seed=3).state_dict()
    assert_same_bytes(seeded, kiln.load(CONFIG, seed=3).state_dict())
    assert seeded["model.norm.weight"].eq(1).all()


def test_what_builds_nothing_needs_no_weights(kiln, cli, folder):
    for name in (*SHARDS, INDEX):
        (folder / name).unlink()
    assert kiln.validate(folder).parameter_count == COUNT
    assert kiln.load(folder, device="meta").lm_head.weight.is_meta
    assert f"{COUNT:,} parameters" in cli("validate tiny")
    assert "lm_head" in cli("show tiny")
    cli("convert tiny -o tiny.yaml")
    assert kiln.validate("tiny.yaml").parameter_count == COUNT
    with pytest.raises(FileError, match=r"tiny holds no weights\n  hint: for seeded weights, give tiny/config\.json"):
        kiln.load(folder)


def test_a_folder_does_not_hide_a_built_in_preset(kiln, folder, caplog):
    Path("llama").mkdir()
    assert kiln.validate("llama").parameter_count > COUNT
    with pytest.raises(FileError, match=r"llama is a folder with no config\.json"):
        kiln.validate("./llama")
    shutil.copy(folder / "config.json", "llama")
    assert kiln.validate("./llama").parameter_count == COUNT
    assert not caplog.messages
    assert kiln.compile("llama", ["python"]).manifest.parameter_count > COUNT
    assert caplog.messages == ["llama is the preset: for the folder, write ./llama"]
    assert set(built_in.preset_names()) == PRESET_NAMES


def test_every_form_of_weights_gives_the_same_model(kiln, folder):
    save_file(TRAINED, "one.safetensors")
    shutil.copytree(folder, "unindexed", ignore=shutil.ignore_patterns("*.json"))
    same_names = [Path(str(number), "part") for number in range(3)]
    for name, copy in zip(SHARDS, same_names, strict=True):
        copy.parent.mkdir()
        shutil.copy(folder / name, copy)
    forms = [folder, folder / INDEX, "one.safetensors", "unindexed", same_names, [folder, folder / SHARDS[0]], TRAINED]
    for weights in forms:
        assert_same_bytes(kiln.load(CONFIG, weights=weights).state_dict(), TRAINED)
        assert_same_bytes(load_file(kiln.compile(CONFIG, weights=weights, output="out").paths[0]), TRAINED)
    assert_same_bytes(kiln.load(CONFIG, weights=folder.glob("*.safetensors")).state_dict(), TRAINED)


def test_a_tensor_that_the_index_leaves_out_is_read_as_transformers_reads_it(kiln, folder):
    index = json.loads((folder / INDEX).read_text())
    del index["weight_map"]["lm_head.weight"]
    (folder / INDEX).write_text(json.dumps(index))
    assert_same_bytes(kiln.load(folder).state_dict(), TRAINED)


def test_weights_that_are_given_replace_the_folders_own(kiln, folder):
    other = llama_tensors(seed=1)
    assert_same_bytes(kiln.load(folder, weights=other).state_dict(), other)


def test_links_as_in_the_hubs_cache_and_json_as_windows_saves_it(kiln, folder):
    add_tokenizer(folder)
    for name in (INDEX, "config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=2).replace("\n", "\r\n")
        (folder / name).write_bytes(text.encode("utf-8-sig"))
    Path("blobs").mkdir()
    for number, path in enumerate([each for each in folder.iterdir() if each.is_file()]):
        path.rename(f"blobs/{number}")
        path.symlink_to(f"../blobs/{number}")
    assert_same_bytes(kiln.load(folder).state_dict(), TRAINED)
    kiln.compile(folder / "config.json", "huggingface", weights=folder / INDEX, output="out")
    assert CARRIED.items() <= contents(Path("out")).items()
    assert not any(path.is_symlink() for path in Path("out").iterdir())


def test_a_tuned_model_goes_back_with_its_tokenizer(kiln, folder):
    add_tokenizer(folder)
    model = kiln.load(folder)
    model.lm_head.weight.data += 1
    result = kiln.compile("tiny/config.json", ["huggingface"], weights=model.state_dict(), output="tuned")
    assert_same_bytes(read_folder(Path("tuned")), model.state_dict())
    written = contents(Path("tuned"))
    assert written.keys() == {*CARRIED, *(file.name for file in result.manifest.files), "manifest.json"}
    assert CARRIED.items() <= written.items()
    assert {str(path.relative_to("tuned")) for path in result.paths} == written.keys()
    assert_same_bytes(kiln.load("tuned").state_dict(), model.state_dict())


def test_a_config_in_memory_takes_the_tokenizer_of_its_weights_and_other_formats_take_none(kiln, folder, monkeypatch):
    add_tokenizer(folder)
    result, out = kiln.compile(CONFIG, "huggingface", weights=folder), Path("out").absolute()
    assert [path.name for path in kiln.compile(folder, output="plain").paths] == ["model.safetensors", "manifest.json"]
    monkeypatch.chdir(folder)
    result.save(out)
    assert CARRIED.items() <= contents(out).items()


def test_a_source_folder_is_never_overwritten(kiln, folder):
    before = contents(folder)
    for spec, options, role in [
        (folder, {"formats": "huggingface"}, "spec"),
        (CONFIG, {"formats": "huggingface", "weights": folder}, "checkpoint's config"),
        (CONFIG, {"weights": folder, "max_shard_bytes": 40_000}, "checkpoint"),
        (CONFIG, {"weights": [folder / name for name in SHARDS], "max_shard_bytes": 40_000}, "checkpoint"),
    ]:
        with pytest.raises(FileError, match=f"it is the {role} "):
            kiln.compile(spec, output=folder, dtype="bfloat16", **options)
    assert contents(folder) == before


@pytest.mark.parametrize("is_sharded", [True, False])
def test_seeded_weights_do_not_take_the_place_of_those_beside_their_config(kiln, folder, is_sharded):
    if not is_sharded:
        (folder / INDEX).unlink()
        save_file(TRAINED, folder / "model.safetensors")
    kiln.compile(folder / "config.json", "python", output=folder)
    before = contents(folder)
    for format in ("safetensors", "sharded_safetensors"):
        with pytest.raises(FileError, match="they would take the place of"):
            kiln.compile(folder / "config.json", format, output=folder)
    assert contents(folder) == before


def test_a_build_beside_its_config_can_be_replaced(kiln, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    for format, seed in [("safetensors", 0), ("python", 0), ("safetensors", 1), ("safetensors", 0)]:
        assert kiln.compile(config, format, seed=seed, output=tmp_path).paths


def test_another_models_tokenizer_in_the_output_gets_a_warning(kiln, folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    kiln.compile(folder, "huggingface", output="out")
    assert not kiln.compile(folder, "huggingface", output="out", dtype="bfloat16").warnings
    (warning,) = kiln.compile(CONFIG, "huggingface", output="out").warnings
    assert warning.message == "out/chat_template.jinja may be left from a different build"


def test_a_size_of_shards_shards_safetensors(kiln, cli, folder):
    cli("compile tiny --max-shard-size 30kB")
    assert_same_bytes(read_folder(Path("out")), TRAINED)
    sizes = [sum(each.nbytes for each in load_file(path).values()) for path in Path("out").glob("*.safetensors")]
    assert len(sizes) > 2
    assert max(sizes) <= 30_000
    with pytest.raises(InvalidRequestError, match="applies only to the formats safetensors and huggingface"):
        kiln.compile(folder, ["python"], max_shard_bytes=100)
    with pytest.raises(InvalidRequestError, match="max_shard_bytes must be a size"):
        kiln.compile(folder, max_shard_bytes=0)


def test_ignored_tensors_are_dropped_and_missing_ones_stay_errors(kiln, cli, folder):
    write_folder(folder, TRAINED | {"value_head.weight": torch.ones(2), "value_head.bias": torch.ones(1)})
    with pytest.raises(BuildError, match="value_head"):
        kiln.load(folder)
    assert_same_bytes(kiln.load(folder, ignore="value_head.*").state_dict(), TRAINED)
    with pytest.raises(BuildError, match=r"lm_head\.weight"):
        kiln.load(folder, ignore=["*_head.*"])
    cli("compile tiny --ignore '*.bias' --ignore value_head.weight")
    assert_same_bytes(load_file("out/model.safetensors"), TRAINED)


def test_key_rules_come_from_a_list_or_a_file(kiln, cli, folder):
    stored = dict(TRAINED)
    stored["output.kernel"] = stored.pop("lm_head.weight").T.contiguous()
    write_folder(folder, stored)
    rules = [{"from": "output.kernel", "to": "lm_head.weight", "steps": [{"permute": [1, 0]}]}]
    assert_same_bytes(kiln.load(folder, key_rules=rules).state_dict(), TRAINED)
    Path("rules.json").write_text(json.dumps(rules))
    cli(f"compile tiny/config.json --key-rules rules.json {' '.join(f'--weights tiny/{name}' for name in SHARDS)}")
    assert_same_bytes(load_file("out/model.safetensors"), TRAINED)
    for upload in (False, True):  # With no recipe in the build, the rank asks for one, from the manifest alone.
        digest = kiln.compile(folder, ["python"], key_rules="rules.json", upload=upload).manifest.digest
        assert_same_bytes(kiln.load(digest).state_dict(), TRAINED)


def test_warnings_reach_whoever_loads(kiln, folder, caplog):
    kiln.load(folder)
    assert not caplog.records
    write_folder(folder, {key: TRAINED[key] for key in list(TRAINED)[:-1]}, CONFIG | {"hiden_size": 3})
    kiln.load(folder, partial=True, ignore="lm_haed.*")
    codes = sorted(record.message.partition("]")[0].removeprefix("warning[") for record in caplog.records)
    assert codes == ["checkpoint-partial", "unknown-field", "unused-pattern"]


def test_the_async_client_takes_folders(server_address, folder):
    async def there_and_back():
        async with AsyncClient(server_address) as kiln:
            model = await kiln.load(folder)
            await kiln.save(await kiln.compile(folder, ["huggingface"], weights=model.state_dict()), "tuned")

    add_tokenizer(folder)
    asyncio.run(there_and_back())
    assert_same_bytes(read_folder(Path("tuned")), TRAINED)
    assert CARRIED.items() <= contents(Path("tuned")).items()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ignore": ["a"]}, InvalidRequestError, "ignore applies to weights, and none were given"),
        ({"weights": []}, InvalidRequestError, "the list of weights is empty"),
        ({"weights": ""}, FileError, "their name is empty"),
        ({"weights": torch.nn.Sequential(torch.nn.ReLU())}, TypeError, r"not Sequential: pass its state_dict\(\)"),
        ({"weights": torch.ones(3)}, TypeError, "not Tensor"),
        ({"weights": TRAINED, "upload": False}, InvalidRequestError, "only the formats python and recipe"),
        ({"weights": TRAINED, "upload": False, "formats": "recipe"}, InvalidRequestError, "not in a file"),
    ],
)
def test_a_wrong_argument_is_named(kiln, options, error, message):
    with pytest.raises(error, match=message):
        kiln.compile(CONFIG, **options)


def test_a_command_that_reads_no_weights_imports_no_numpy():
    code = "import sys, modelkiln.cli, modelkiln.client; sys.exit('numpy' in sys.modules)"
    succeed(sys.executable, "-c", code)


@pytest.mark.parametrize("format", ["huggingface", "sharded_safetensors"])
def test_a_build_is_loaded_from_its_shards_if_its_weights_cannot_be_made_again(kiln, tmp_path, format):
    sizes = {"vocab_size": 8, "hidden_size": 4, "num_heads": 2, "head_dim": 4, "n_groups": 1, "state_size": 2}
    config = {"model_type": "mamba2", "num_hidden_layers": 1, **sizes}
    manifest = kiln.compile(config, format, max_shard_bytes=500, output=tmp_path).manifest
    assert not manifest.portable
    assert_same_bytes(kiln.load(manifest.digest).state_dict(), read_folder(tmp_path))
    trained = kiln.compile(config, "python", weights=tmp_path).manifest
    assert_same_bytes(kiln.load(trained).state_dict(), read_folder(tmp_path))
    assert_same_bytes(kiln.load(config, seed=1, weights=trained).state_dict(), read_folder(tmp_path))


def test_a_checkpoint_that_no_format_has_read_is_judged_by_whoever_loads_it(kiln, folder):
    manifest = kiln.compile(folder, "python", overrides={"num_hidden_layers": 3}).manifest
    with pytest.raises(LoadError, match=r"(?s)does not fit.*lacks 9 tensors: model\.layers\.2\."):
        kiln.load(manifest)


def test_a_builds_own_shards_are_not_read_through_its_key_rules(kiln, tmp_path):
    node = {"id": "q", "type": "Linear", "params": {"out_features": 4}, "init": {"weight": "orthogonal"}}
    rule = {"from": "q.weight", "steps": [{"permute": [1, 0]}]}
    spec = {"modelkiln": 1, "inputs": {"x": ["B", 4]}, "nodes": [node], "key_rules": [rule]}
    manifest = kiln.compile(spec, "sharded_safetensors", output=tmp_path).manifest
    assert_same_bytes(kiln.load(manifest).state_dict(), read_folder(tmp_path))


def test_a_configs_user_is_told_what_to_pass_for_an_input_that_a_file_requires():
    warnings = list(optional_input_warnings(planned(CONFIG), "model.onnx"))
    assert [each.hint.partition(":")[0] for each in warnings] == ["pass it in every call"] * 2
