"""A rank reads its own boxes from a checkpoint that it can see, and nothing is hashed or uploaded."""

import os
import random
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from modelkiln import Client, FileError, LoadError
from tests.client.filling import assert_same_bytes, random_box
from tests.client.folders import CONFIG, SHARDS, llama_tensors, write_folder
from tests.client.helpers import Proxy, chain, linear, torchrun

WIDE = CONFIG | {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
TRAINED = llama_tensors()
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "tiny", TRAINED)


@pytest.fixture
def rank(server_address):
    with Client(server_address) as client:
        yield client


def test_nothing_is_hashed_or_moved(server_address, tmp_path):
    folder, stages = write_folder(tmp_path, tensors := llama_tensors(WIDE), WIDE), set()
    with Proxy(server_address) as proxy, Client(proxy.address) as kiln:
        for weights in (None, tensors):
            model = kiln.load(folder, weights=weights, progress=lambda event: stages.add(event.stage))
            assert_same_bytes(model.state_dict(), tensors)
        digest = kiln.compile(folder, ["python", "recipe"]).manifest.digest
        assert_same_bytes(kiln.load(digest).state_dict(), tensors)
    assert proxy.sent + proxy.total < sum(each.nbytes for each in tensors.values()) / 50
    assert stages.isdisjoint({"hashing", "uploading"})


@pytest.mark.parametrize("axis", [0, 1])
def test_one_rank_of_eight_reads_little_more_than_its_share(kiln, rank, tmp_path, axis):
    tensors = llama_tensors(WIDE, torch.bfloat16)
    manifest = kiln.compile(write_folder(tmp_path, tensors, WIDE), ["recipe"]).manifest
    eighths = {key: each.shape[axis] // 8 for key, each in tensors.items() if each.ndim == 2}
    boxes = {key: (*[slice(None)] * axis, slice(3 * size, 4 * size)) for key, size in eighths.items()}
    kiln.read_tensors(manifest, boxes)  # Imports read files too.
    before = psutil.Process().io_counters().read_chars
    mine = rank.read_tensors(manifest, boxes)
    read_bytes = psutil.Process().io_counters().read_chars - before
    assert_same_bytes(mine, {key: tensors[key][box].float() for key, box in boxes.items()})
    assert 1 <= read_bytes / sum(2 * each.numel() for each in mine.values()) <= 1.1


@pytest.mark.parametrize("stored", FLOATS)
def test_any_box_is_converted_as_torch_converts_it(kiln, tmp_path, stored):
    dice, shape = random.Random(str(stored)), [5, 37, 1500]
    table = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(stored)
    table[0, 0, :4] = torch.tensor([-0.0, torch.inf, -torch.inf, 1e-7])
    save_file({"table": table}, path := tmp_path / "table")
    spec = chain({"id": "table", "type": "Parameter", "params": {"shape": shape}})
    for dtype in FLOATS:
        manifest = kiln.compile(spec, ["recipe"], weights=path, dtype=dtype, upload=False).manifest
        # A recipe rounds float64 to half precision through float32, which not every release of torch does.
        expected = (table.float() if dtype.itemsize == 2 else table).to(dtype)
        for box in [(), (slice(None), slice(None), slice(1)), *(random_box(dice, shape) for _ in range(8))]:
            assert_same_bytes(kiln.read_tensors(manifest, {"table": box}), {"table": expected[box]})


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.bfloat16, "float16"), (torch.float64, "bfloat16"), (torch.float64, "float32")]
)
def test_only_a_value_that_became_infinite_is_warned_of(kiln, caplog, stored, dtype):
    weight = torch.full((2, 8), -torch.finfo(stored).max, dtype=stored)
    weights = {"fc.weight": weight, "fc.bias": torch.tensor([torch.inf, torch.nan], dtype=stored)}
    kiln.load(chain(linear("fc", 2)), weights=weights, dtype=dtype)
    assert f"too large for {dtype}, which became infinite, in 1 tensor: fc.weight\n" in caplog.text


def test_a_tied_head_that_was_saved_too_must_be_equal(kiln, tmp_path):
    tied = TRAINED | {"lm_head.weight": TRAINED["model.embed_tokens.weight"].clone()}
    config = CONFIG | {"tie_word_embeddings": True}
    assert_same_bytes(kiln.load(write_folder(tmp_path, tied, config)).state_dict(), tied)
    tied["lm_head.weight"][-1, -1] += 1
    with pytest.raises(LoadError, match="are one tensor in the model, and differ in the checkpoint"):
        kiln.load(write_folder(tmp_path, tied, config))


def change_the_last_byte(path):
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 1_000_000))


def train_and_keep_the_time(path):
    status = path.stat()
    shutil.copy(write_folder(path.parent / "other", llama_tensors(seed=1)) / path.name, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (Path.unlink, "cannot read .*: no such file or directory\n  hint: .*upload=True"),
        (change_the_last_byte, "may have changed since: it has another modification time"),
        (train_and_keep_the_time, "has changed since\n"),
        (lambda path: os.truncate(path, 5000), "has changed since: .* it is truncated"),
    ],
)
def test_a_rank_refuses_a_file_that_is_gone_or_changed(kiln, rank, folder, change, message):
    digest = kiln.compile(folder, ["python", "recipe"]).manifest.digest
    change(folder / SHARDS[2])
    model = rank.load(digest, device="meta")
    with pytest.raises(LoadError, match=f"{SHARDS[2]}, which was not uploaded, and .*{message}"):
        rank.fill(model, digest)
    assert all(each.is_meta for each in model.parameters())
    first = {"model.embed_tokens.weight": TRAINED["model.embed_tokens.weight"]}  # From a shard that is as it was.
    assert_same_bytes(rank.read_tensors(digest, list(first)), first)


def test_a_change_between_two_calls_is_seen_and_a_faithful_copy_is_taken(kiln, rank, folder, tmp_path):
    manifest = kiln.compile(folder, ["recipe"]).manifest
    shutil.copytree(folder.rename(tmp_path / "moved"), folder)
    assert_same_bytes(rank.read_tensors(manifest, list(TRAINED)), TRAINED)
    change_the_last_byte(folder / SHARDS[2])
    with pytest.raises(FileError, match="it changed while it was being read"):
        rank.read_tensors(manifest, list(TRAINED))


def test_what_was_uploaded_needs_no_files(kiln, rank, folder):
    save_file(TRAINED, one := folder / "one")
    asked = [(folder, True), (one, None), (TRAINED, None)]
    builds = [kiln.compile(CONFIG, ["python", "recipe"], weights=each, upload=upload) for each, upload in asked]
    shutil.rmtree(folder)
    for build in builds:
        assert_same_bytes(rank.load(build.manifest.digest).state_dict(), TRAINED)


def test_no_file_stays_open(kiln, folder):
    manifest = kiln.compile(folder, ["python", "recipe"]).manifest
    kiln.fill(kiln.load(folder), manifest)
    assert not [each.path for each in psutil.Process().open_files() if each.path.startswith(str(folder))]


@pytest.mark.integration
def test_ranks_under_fsdp2_train_a_folder_and_write_another(server_address, tmp_path):
    folder = write_folder(tmp_path / "tiny", llama_tensors(dtype=torch.bfloat16))
    program = Path(__file__).with_name("folder_ranks.py")
    assert torchrun(program, folder, tmp_path, server=server_address).count("agrees") == 2
