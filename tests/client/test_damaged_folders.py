"""Each way in which a folder arrives broken gets one message, and leaves no output."""

import json
import os
from pathlib import Path

import pytest
import torch

from modelkiln import ModelkilnError
from tests.client.folders import INDEX, SHARDS, llama_tensors, write_folder

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"
SHARD = SHARDS[1]


def remove(*names):
    for name in names:
        Path(name).unlink()


def move_in_index(name):
    index = json.loads(Path(INDEX).read_text())
    index["weight_map"]["lm_head.weight"] = name
    Path(INDEX).write_text(json.dumps(index))


def keep_only_a_pickle():
    remove(INDEX, *SHARDS)
    torch.save(llama_tensors(), "pytorch_model.bin")


def replace_with_a_pipe(name):
    remove(name)
    os.mkfifo(name)


DAMAGE = {
    "missing": (lambda: remove(SHARD), f"the shard {SHARD}, which {INDEX} lists, is missing"),
    "missing, with no index": (lambda: remove(INDEX, SHARDS[2]), f"the shard {SHARDS[2]} is missing"),
    "cut in its tensors": (lambda: os.truncate(SHARD, 9000), f"{SHARD} is not a safetensors file: it is truncated"),
    "cut in its header": (lambda: os.truncate(SHARD, 100), "it is truncated, and ends within its header"),
    "cut in its length": (lambda: os.truncate(SHARD, 5), f"{SHARD} is not a safetensors file"),
    "empty": (lambda: os.truncate(SHARD, 0), f"{SHARD} is not a safetensors file: it is empty"),
    "above": (lambda: move_in_index("../a.safetensors"), "names '../a.safetensors', which is outside its folder"),
    "absolute": (lambda: move_in_index(str(Path(SHARDS[2]).absolute())), "which is outside its folder"),
    "another save": (lambda: move_in_index(SHARD), f"it puts 'lm_head.weight' in {SHARD}, which does not hold it"),
    "pointer": (lambda: Path(SHARD).write_text(POINTER), f"{SHARD} is not a safetensors file: it is a Git LFS pointer"),
    "pointer as index": (lambda: Path(INDEX).write_text(POINTER), f"{INDEX} is a Git LFS pointer"),
    "pointer as config": (lambda: Path("config.json").write_text(POINTER), "config.json is a Git LFS pointer"),
    "cut index": (lambda: os.truncate(INDEX, 50), f"{INDEX} is not JSON"),
    "pickle": (keep_only_a_pickle, "pytorch_model.bin is not a safetensors file: it is a pickle"),
    "pickle as a shard": (lambda: torch.save({}, SHARD), f"{SHARD} is not a safetensors file: it is a pickle"),
    "pipe as a shard": (lambda: replace_with_a_pipe(SHARD), "it must be a regular file"),
    "pipe as config": (lambda: replace_with_a_pipe("config.json"), "config.json: it is not a regular file"),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_folder(tmp_path / "tiny", llama_tensors()))


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(kiln, damage, message):
    damage()
    for call in (lambda: kiln.load("."), lambda: kiln.compile(".", ["huggingface"], output="../new/out")):
        with pytest.raises(ModelkilnError) as raised:
            call()
        first, *hints = str(raised.value).splitlines()
        assert message in first
        assert all(line.startswith("  hint: ") for line in hints)
    assert not Path("../new").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_text(POINTER), "tokenizer.model is a Git LFS pointer"),
        (lambda path: path.symlink_to("gone"), "tokenizer.model: no such file"),
    ],
)
def test_a_tokenizer_that_cannot_be_carried_leaves_no_output(kiln, damage, message):
    damage(Path("tokenizer.model"))
    with pytest.raises(ModelkilnError, match=message):
        kiln.compile(".", ["huggingface"], output="../out")
    assert not Path("../out").exists()
