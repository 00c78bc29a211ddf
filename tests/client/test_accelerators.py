"""Filling through staging buffers. Each test that can run on the CPU does, and all run on CUDA where there is one."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from modelkiln import LoadError
from modelkiln.loading import generating
from modelkiln.loading.destinations import Destination
from tests.client.filling import as_rank, assert_same_bytes, holding, random_tables, saved_build
from tests.client.helpers import LARGE, chain, linear

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def _many_turns_of_the_ring(monkeypatch):
    monkeypatch.setattr(generating, "_BATCH_BYTES", 1 << 16)


@pytest.fixture(scope="module")
def large(kiln, tmp_path_factory):
    return saved_build(kiln, tmp_path_factory.mktemp("large"), LARGE, seed=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_a_model_is_loaded_seeded_or_from_a_checkpoint(kiln, device, dtype, tmp_path):
    spec = random_tables(random.Random(0))
    stored = saved_build(kiln, tmp_path, spec, dtype=dtype).stored
    for weights in (None, tmp_path / "model.safetensors"):
        state = kiln.load(spec, dtype=dtype, weights=weights, device=device).state_dict()
        assert {tensor.device.type for tensor in state.values()} == {device}
        assert_same_bytes(state, stored)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_cast_shard_is_filled(kiln, large, device, axis):
    with as_rank(1, 3):
        blank = torch.empty(2048, 1024, dtype=torch.bfloat16, device="meta")
        shard = distribute_tensor(blank, init_device_mesh(device, (3,)), [Shard(axis)], src_data_rank=None)
        local = kiln.fill(
            torch.nn.ModuleDict({"second": holding(weight=shard)}), large.manifest
        ).second.weight.to_local()
    assert local.device.type == device
    assert torch.equal(local.cpu(), large.stored["second.weight"].chunk(3, axis)[1].bfloat16())


@pytest.mark.cuda
def test_no_buffer_is_reused_while_a_busy_stream_has_yet_to_copy_it(kiln, large):
    model = kiln.load(LARGE, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        kiln.fill(model, large.manifest)
    assert stream.query()
    assert_same_bytes(model.state_dict(), large.stored)


def test_nor_on_a_simulated_device_that_copies_only_when_it_is_waited_for(kiln, large, monkeypatch):
    queued, done, copy_now, empty = [], [], Destination.copy_from, torch.empty

    def record_event():
        def synchronize(recorded=len(queued)):  # noqa: B008
            for arguments in queued[len(done) : recorded]:
                done.append(copy_now(*arguments))
                in_flight.append(len(queued) - len(done))

        return SimpleNamespace(synchronize=synchronize)

    model, in_flight = kiln.load(LARGE).double(), []
    device = SimpleNamespace(current_stream=lambda device: SimpleNamespace(record_event=record_event))
    monkeypatch.setattr(generating, "_PINNING_DEVICES", ("cpu",))
    monkeypatch.setattr(Destination, "copy_from", lambda *arguments, non_blocking: queued.append(arguments))
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    kiln.fill(model, large.manifest)
    assert_same_bytes(model.state_dict(), {key: tensor.double() for key, tensor in large.stored.items()})
    assert max(in_flight) > 1  # Copies overlap the making of later buffers.


@pytest.mark.cuda
def test_a_model_that_is_larger_than_the_gpu_is_refused(kiln):
    with pytest.raises(LoadError, match=r"need 4\.0 TB of memory on cuda"):
        kiln.load(chain(linear("fc", 10**6), shape=("B", 10**6)), device="cuda")
