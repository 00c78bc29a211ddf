import json
import random
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from modelkiln.checkpoints.state_dict import StateDictFile
from modelkiln.errors import InvalidRequestError
from modelkiln.weights.box_views import span_slices


def content(file):
    return b"".join(file.chunks())


def aliases(file):
    return json.loads(json.loads(file.header[8:])["__metadata__"]["modelkiln"])["aliases"]


def awkward_tensors(device="cpu"):
    base = torch.randn(6, 5, 4, generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "parameter": torch.nn.Parameter(base.clone()),
        "permuted": base.permute(2, 0, 1),
        "strided": base[1::2, :, 1:3],
        "row": base[2],
        "one": base[1:2, 2, 3],
        "expanded": base[0, 0].expand(3, 4),
        "scalar": base[1, 1, 1],
        "empty": base[:0],
        "also empty": base[:0],
        "bfloat16": base.bfloat16().transpose(0, 1),
        "float8": base.to(torch.float8_e4m3fn).transpose(1, 2),
        "conjugate": torch.complex(base, base).conj(),
        "negated": torch.complex(base, base).conj().imag,
        "mask": base > 0,
        "steps": torch.tensor(2**40, device=device),
        "ünïcode": base.double(),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_safetensors_reads_back_every_kind_of_tensor(device):
    tensors = awkward_tensors(device)
    read = safetensors.torch.load(content(StateDictFile(tensors)))
    torch.testing.assert_close(read, {key: each.detach().cpu() for key, each in tensors.items()}, rtol=0, atol=0)


def test_any_range_of_bytes_is_that_of_the_whole_file():
    file, draw = StateDictFile(awkward_tensors()), random.Random(0)
    whole = content(file)
    for _ in range(200):
        start = draw.randrange(len(file.header) - 8, len(whole))
        stop = min(start + draw.randrange(200), len(whole))
        assert file.read(start, stop) == whole[start:stop]


def test_boxes_cover_exactly_the_elements_asked_for():
    numbers = np.arange(24).reshape(2, 1, 3, 4)
    for start in range(25):
        for stop in range(start, 25):
            covered = [each for box in span_slices(numbers.shape, start, stop) for each in numbers[box].flat]
            assert covered == list(range(start, stop))


def test_numpy_arrays_of_any_layout_and_byte_order():
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    arrays = {"reversed": base[::-1].T, "big": base.astype(">i4"), "scalar": np.float16(3), "empty": base[:0]}
    read = safetensors.numpy.load(content(StateDictFile(arrays)))
    assert {key: each.tolist() for key, each in read.items()} == {key: each.tolist() for key, each in arrays.items()}


def test_only_ties_become_aliases():
    square = torch.randn(4, 4)
    views = {"transposed": square.T, "top": square[:2], "bits": square.view(torch.int32), "copy": square.clone()}
    assert aliases(StateDictFile({"head": square.detach(), "embed": square, **views})) == {"head": "embed"}


def test_the_digest_does_not_depend_on_order():
    tensors = awkward_tensors()
    tensors["tied"] = tensors["row"]
    assert StateDictFile(tensors).hash() == StateDictFile(dict(reversed(tensors.items()))).hash()


def test_a_large_view_is_never_copied_whole():
    file = StateDictFile({"wide": np.broadcast_to(np.arange(2048, dtype=np.float32), (4096, 2048)).T})
    tracemalloc.start()
    try:
        assert sum(map(len, file.chunks())) > 32 << 20
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (torch.empty(2, device="meta"), "is on the meta device, and has no values"),
        (torch.nn.UninitializedParameter(), "belongs to a lazy module, and has no values yet"),
        (torch.eye(2).to_sparse(), "is not a dense tensor"),
        (torch.zeros(2, dtype=torch.complex128), "is complex128, which safetensors cannot hold"),
        (np.array([None]), "is object, which safetensors cannot hold"),
        ({"weight": torch.ones(1)}, "is a mapping, not a tensor"),
        (3, "is of type int, not a tensor"),
    ],
)
def test_what_has_no_plain_values_is_refused_by_its_key(value, problem):
    with pytest.raises(InvalidRequestError, match=f"^'bad' in the state dict {problem}\n  hint: "):
        StateDictFile({"good": torch.ones(1), "bad": value})


@pytest.mark.parametrize("state", [{}, {0: torch.ones(1)}, {"__metadata__": torch.ones(1)}])
def test_keys_that_no_file_can_have_are_refused(state):
    with pytest.raises(InvalidRequestError, match="the state dict"):
        StateDictFile(state)


def test_a_dtensor_is_taken_only_if_this_rank_has_all_of_it():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    from modelkiln.torch_compat import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh, local = init_device_mesh("cpu", (2, 1)), torch.randn(2, 3)
        file = StateDictFile({"w": DTensor.from_local(local, mesh, [Replicate(), Shard(0)])})
        assert torch.equal(safetensors.torch.load(content(file))["w"], local)
        for placement in (Shard(0), Partial()):
            with pytest.raises(InvalidRequestError, match=r"only a part\n.*checkpoint.save.*full_state_dict=True"):
                StateDictFile({"w": DTensor.from_local(local, mesh, [placement, Replicate()])})
    finally:
        torch.distributed.destroy_process_group()
