"""Every rank gets the elements that torch's own `distribute_tensor` would give it."""

import math
import random

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from modelkiln import Client
from modelkiln.torch_compat import StridedShard
from tests.client.filling import as_rank, holding, refusal, saved_build
from tests.client.helpers import LARGE, Proxy, chain, linear

SHAPES = [[1], [7], [12], [5, 3], [8, 8], [2, 13], [3, 4, 5], [6, 1, 10]]


@pytest.fixture(scope="module")
def tables(kiln, tmp_path_factory):
    nodes = [
        {"id": f"t{n}", "type": "Parameter", "params": {"shape": s}, "init": "normal"} for n, s in enumerate(SHAPES)
    ]
    spec = chain(*nodes, outputs={node["id"]: node["id"] for node in nodes})
    return saved_build(kiln, tmp_path_factory.mktemp("tables"), spec, seed=1)


@pytest.fixture(scope="module")
def pair(kiln, tmp_path_factory):
    return saved_build(kiln, tmp_path_factory.mktemp("pair"), chain(linear("up", 10), linear("down", 5)), seed=1)


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


@pytest.mark.parametrize("mesh_shape", [(1,), (2,), (3,), (5,), (2, 2), (3, 2), (2, 1, 3)], ids=str)
def test_any_placements_on_every_rank(kiln, tables, mesh_shape):
    dice = random.Random(str(mesh_shape))

    def placement(rank):
        axis = dice.randrange(rank)
        return dice.choice([Replicate(), Shard(axis), Shard(axis), StridedShard(axis, split_factor=dice.randint(2, 4))])

    plans = [{key: [placement(t.dim()) for _ in mesh_shape] for key, t in tables.stored.items()} for _ in range(3)]
    for rank in range(math.prod(mesh_shape)):
        with as_rank(rank, math.prod(mesh_shape)):
            mesh = init_device_mesh("cpu", mesh_shape)
            for plan, device in zip(plans, ["meta", "meta", "cpu"], strict=True):
                blanks = {key: torch.zeros_like(tensor, device=device) for key, tensor in tables.stored.items()}
                model = holding(**{key: spread(blank, mesh, plan[key]) for key, blank in blanks.items()})
                for key, shard in kiln.fill(model, tables.manifest).named_parameters():
                    expected = spread(tables.stored[key], mesh, plan[key])
                    assert shard.placements == expected.placements
                    assert torch.equal(shard.to_local(), expected.to_local()), (rank, key, plan[key])


def test_fill_follows_a_strided_shard(kiln, pair):
    from transformers.distributed.tensor_parallel import PackedColwiseParallel

    model = kiln.load(pair.manifest, device="meta")
    with as_rank(0, 2):
        PackedColwiseParallel().shard_param(model.up, "weight", init_device_mesh("cpu", (2,)))
        kiln.fill(model, pair.manifest)
    assert torch.equal(model.up.weight.to_local(), pair.stored["up.weight"][[0, 1, 2, 5, 6, 7]])


def test_a_strided_shard_fetches_only_its_rows(kiln, server_address, tmp_path):
    manifest = kiln.compile(LARGE, weights=kiln.compile(LARGE, output=tmp_path).paths[0]).manifest
    with as_rank(1, 2), Proxy(server_address) as proxy, Client(proxy.address) as rank:
        blank = torch.empty(2048, 1024, device="meta")
        second = holding(weight=spread(blank, init_device_mesh("cpu", (2,)), [StridedShard(0, split_factor=2)]))
        rank.fill(nn.ModuleDict({"second": second}), manifest)
        assert proxy.total < 0.55 * blank.nbytes
    (whole,) = kiln.read_tensors(manifest, ["second.weight"]).values()
    assert torch.equal(second.weight.to_local(), torch.cat([whole[512:1024], whole[1536:]]))


@pytest.mark.parametrize("replicas", [(), (2,)], ids=["FSDP2", "HSDP"])
def test_fsdp2_over_tensor_parallelism_gives_what_sharding_real_weights_does(kiln, pair, replicas):
    shape, names = (*replicas, 2, 3), ("replica", "dp", "tp")[-len(replicas) - 2 :]

    def sharded(model, mesh):
        styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], styles, src_data_rank=None)
        return fully_shard(model, mesh=mesh[names[:-1]])

    for rank in range(math.prod(shape)):
        with as_rank(rank, math.prod(shape)):
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
            filled = kiln.fill(sharded(kiln.load(pair.manifest, device="meta"), mesh), pair.manifest)
            for got, wanted in zip(
                filled.parameters(), sharded(kiln.load(pair.manifest), mesh).parameters(), strict=True
            ):
                assert torch.equal(got.to_local(), wanted.to_local())


def test_fsdp2_over_a_strided_shard_is_refused_since_its_placements_are_untrue(kiln, pair):
    with as_rank(1, 4):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        whole = pair.stored["up.weight"][:8]
        real = fully_shard(
            holding(weight=spread(whole, mesh["tp"], [StridedShard(0, split_factor=2)])), mesh=mesh["dp"]
        )
        assert not torch.equal(real.weight.to_local(), spread(whole, mesh, real.weight.placements).to_local())

        model = kiln.load(pair.manifest)
        model.up.weight = nn.Parameter(spread(model.up.weight, mesh["tp"], [StridedShard(0, split_factor=5)]))
        (reason,) = refusal(kiln, fully_shard(model, mesh=mesh["dp"]), pair.manifest)
    assert reason.startswith("up.weight is a strided shard that FSDP2 cut on the same axis")


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_rank_outside_the_mesh_holds_nothing(kiln, tables, device):
    with as_rank(2, 3):
        mesh = DeviceMesh("cpu", [0, 1])
        model = holding(t4=spread(torch.zeros(8, 8, device=device), mesh, [Shard(1)]), t1=torch.zeros(7))
        kiln.fill(model, tables.manifest)
        assert model.t4.to_local().numel() == 0
    assert torch.equal(model.t1, tables.stored["t1"])


def test_a_partial_is_filled_only_where_every_rank_holds_the_whole(kiln, tables):
    with as_rank(1, 2):
        mesh = init_device_mesh("cpu", (2,))
        greatest = kiln.fill(holding(t1=spread(torch.zeros(7), mesh, [Partial("max")])), tables.manifest)
        assert torch.equal(greatest.t1.to_local(), tables.stored["t1"])
        assert refusal(kiln, holding(t1=spread(torch.zeros(7), mesh, [Partial()])), tables.manifest) == [
            "t1 has the placement Partial(sum), which does not say what values a rank holds"
        ]


def test_a_shard_that_is_not_the_size_that_its_placements_give_is_refused(kiln, tables):
    with as_rank(0, 2):
        uneven = DTensor.from_local(torch.zeros(2), init_device_mesh("cpu", (2,)), [Shard(0)], shape=(7,), stride=(1,))
        assert refusal(kiln, holding(t1=uneven), tables.manifest) == [
            "t1 has a shard of shape [2], where its placements give [4]"
        ]
