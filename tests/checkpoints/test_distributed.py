import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from modelkiln.checkpoints.distributed import DistributedFile, is_distributed_checkpoint
from modelkiln.errors import FileError, InvalidRequestError, ModelkilnError
from tests.client.helpers import chain, linear, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")

WEIGHTS = {"model.fc.weight": torch.arange(12.0).reshape(3, 4), "head.bias": torch.ones(3)}
OTHERS = {key: each + 1 for key, each in WEIGHTS.items()}
OPTIMIZER = {"state": {"head.bias": {"exp_avg": torch.zeros(3)}}, "param_groups": [{"lr": 0.1, "params": ["a"]}]}


def save(state, folder, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False, **options), no_dist=True)
    return folder


def read(folder):
    return safetensors.torch.load(b"".join(DistributedFile(folder).chunks()))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def edit_metadata(folder, edit):
    edit(metadata := dcp.FileSystemReader(folder).read_metadata())
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.fixture
def folder(tmp_path):
    return save({"model": WEIGHTS, "optimizer": OPTIMIZER}, tmp_path / "step-1", thread_count=2)


@pytest.mark.integration
def test_what_four_ranks_saved_is_what_they_held(tmp_path):
    torchrun(Path(__file__).with_name("saving_ranks.py"), tmp_path, server="", ranks=4)
    for name in ("fsdp", "hybrid", "tensor", "both"):
        expected = safetensors.torch.load_file(tmp_path / f"{name}.safetensors")
        assert_equal(read(tmp_path / name), expected)
        assert_equal(read(tmp_path / f"{name}-apart"), expected)
        whole = b"".join((file := DistributedFile(tmp_path / name)).chunks())
        for start in range(len(file.header), len(whole) - 50, 3):
            assert file.read(start, start + 50) == whole[start : start + 50]
    (tmp_path / "fsdp-apart/__1.metadata").unlink()
    with pytest.raises(InvalidRequestError, match="do not make up the tensor"):
        DistributedFile(tmp_path / "fsdp-apart")


@pytest.mark.parametrize(
    "state",
    [
        WEIGHTS,
        {"model": WEIGHTS, "optimizer": OPTIMIZER, "step": torch.tensor(3), "config": {"name": "run"}},
        {"app": {"model": WEIGHTS, "ema": OTHERS, "optim": OPTIMIZER}},
        {"state_dict": WEIGHTS, "optimizer_0": OPTIMIZER},
        {"net": WEIGHTS, "adam": OPTIMIZER},
        {**WEIGHTS, "optimizer": {"state.a.step": torch.ones(1)}, "train_state": {"step": torch.tensor(3)}},
    ],
)
def test_the_model_is_found_where_trainers_put_it(tmp_path, state):
    assert is_distributed_checkpoint(save(state, tmp_path))
    assert_equal(read(tmp_path), WEIGHTS)


def test_several_models_keep_their_prefixes(tmp_path):
    save({"student": {"model": WEIGHTS}, "teacher": {"model": OTHERS}, "optimizer": OPTIMIZER}, tmp_path)
    named = {"student": WEIGHTS, "teacher": OTHERS}
    assert_equal(read(tmp_path), {f"{name}.model.{key}": named[name][key] for name in named for key in WEIGHTS})


def test_every_dtype_and_layout(tmp_path):
    base = torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    dtypes = "bool uint8 int8 int16 uint16 int32 int64 float8_e4m3fn float16 bfloat16 float64 complex64".split()  # noqa: SIM905
    state = {name: base[:3].abs().to(getattr(torch, name)) for name in dtypes} | {
        "transposed": base.T,
        "channels_last": base.reshape(10, 6, 25, 40).contiguous(memory_format=torch.channels_last),
        "strided": base[::2, 5:9],
        "scalar": torch.tensor(1.5),
        "empty": base[:0],
    }
    assert_equal(read(save(state, tmp_path)), state)
    whole, draw = b"".join((file := DistributedFile(tmp_path)).chunks()), random.Random(0)
    for start in draw.sample(range(len(whole) - 5000), 40):
        assert file.read(start, stop := start + draw.randrange(5000)) == whole[start:stop]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "__0_1.distcp").unlink(), r"the part \S+/__0_1.distcp is missing\n"),
        (lambda folder: os.truncate(folder / "__0_1.distcp", 100), r"__0_1.distcp is truncated: .* it has 100\n"),
        (lambda folder: (folder / ".metadata").unlink(), r"step-1 has no .metadata\n"),
        (lambda folder: os.truncate(folder / ".metadata", 100), r".metadata cannot be read as the metadata"),
        (lambda folder: save(OPTIMIZER, folder), "holds no model's tensors"),
    ],
)
def test_an_incomplete_folder_is_refused_before_any_read(folder, damage, message, recwarn):
    damage(folder)
    assert is_distributed_checkpoint(folder)
    with pytest.raises(ModelkilnError, match=message):
        DistributedFile(folder)


def test_the_code_in_a_pickle_is_not_run(folder):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    edit_metadata(folder, lambda metadata: setattr(metadata, "planner_data", Planted()))
    with pytest.raises(InvalidRequestError, match=r"it names '\w+.mkdir', and a pickle's code is never run"):
        DistributedFile(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("relative_path", "../other", "'../other', which is not a file in its folder"),
        ("transform_descriptors", ["stream.zstd/1"], "encoded with 'stream.zstd/1'"),
        ("length", 4, "more elements than were saved"),
    ],
)
def test_chunks_that_cannot_be_read_are_refused(folder, field, value, message):
    edit_metadata(folder, lambda metadata: [setattr(each, field, value) for each in metadata.storage_data.values()])
    with pytest.raises(InvalidRequestError, match=message):
        DistributedFile(folder)


def test_a_gap_is_never_read_as_zeros(folder):
    def widen(metadata):
        metadata.state_dict_metadata["model.head.bias"].size = torch.Size([4])

    edit_metadata(folder, widen)
    with pytest.raises(InvalidRequestError, match=r"the chunks of 'head.bias' in \S+ do not make up the tensor"):
        DistributedFile(folder)


def test_parts_of_another_save_are_noticed(tmp_path):
    ours, theirs = save(WEIGHTS, tmp_path / "a"), save({k: v.int() for k, v in WEIGHTS.items()}, tmp_path / "b")
    opened = DistributedFile(ours)
    shutil.copy(theirs / "__0_0.distcp", ours)
    with (ours / "__0_0.distcp").open("ab") as part:
        part.write(bytes(100))
    with pytest.raises(FileError, match="it changed while it was being read"):
        opened.hash()
    with pytest.raises(InvalidRequestError, match="does not hold the chunk of"):
        read(ours)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_damaged_byte_never_gives_a_traceback(tmp_path, name):
    path, draw, refused = save({"model": WEIGHTS}, tmp_path) / name, random.Random(0), 0
    sound = path.read_bytes()
    for position in draw.sample(range(len(sound)), 200):
        path.write_bytes(sound[:position] + draw.randbytes(1) + sound[position + 1 :])
        try:
            DistributedFile(tmp_path).hash()
        except ModelkilnError:
            refused += 1
    assert refused > 20


def test_a_folder_is_the_weights_of_a_load_of_a_rank_and_of_a_file(kiln, tmp_path):
    spec = chain(linear("first", 6), linear("second", 3))
    trained = kiln.load(spec, seed=4).state_dict()
    folder = save({"model": trained, "optimizer": OPTIMIZER}, tmp_path / "step-1")
    assert_equal(kiln.load(spec, weights=folder).state_dict(), trained)
    manifest = kiln.compile(spec, ["recipe"], weights=folder).manifest
    columns = kiln.read_tensors(manifest.digest, {"first.weight": (slice(1, 5), slice(2, 4))})
    assert_equal(columns["first.weight"], trained["first.weight"][1:5, 2:4])
    kiln.compile(spec, weights=folder, output=tmp_path / "out")
    assert_equal(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), dict(trained))
