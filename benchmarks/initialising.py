"""Benchmarks of first weights at a rank, beside torch's own initialisers on the same shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import grpc
import numpy as np
import psutil
import torch
import yaml
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.harness import EXAMPLES, Bench, Line, compared, require
from modelkiln import Client, torch_compat
from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub

_SIZES = ("vocab", "width", "hidden", "depth", "heads", "kv_heads")
_LLAMAS = {
    "tiny": (1000, 256, 512, 2, 8, 8),
    "135M": (49152, 576, 1536, 30, 9, 3),
    "1B": (128256, 2048, 8192, 16, 32, 8),
    "8B": (128256, 4096, 14336, 32, 32, 8),
    "405B": (128256, 16384, 53248, 126, 128, 8),
}
_DISTRIBUTIONS = {
    "uniform": ({"name": "uniform", "a": -0.02, "b": 0.02}, partial(nn.init.uniform_, a=-0.02, b=0.02)),
    "normal": ({"name": "normal", "std": 0.02}, partial(nn.init.normal_, std=0.02)),
}
_TENSOR_PARALLEL = {
    **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
    **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
    **{name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
}
_RANKS = [
    ("8B", (64, 1), "uniform", "float32"),
    ("8B", (64, 1), "normal", "bfloat16"),
    ("8B", (8, 8), "normal", "float32"),
    ("405B", (1024, 1), "uniform", "float32"),
    ("405B", (1024, 1), "normal", "bfloat16"),
]
"""A model, its degrees of FSDP2 and of tensor parallelism, a distribution and a dtype."""
_PEER = "torch's initialisers"


def whole(bench: Bench) -> Iterator[Line]:
    for distribution, dtype in product(_DISTRIBUTIONS, ("float32", "bfloat16")):
        load = partial(_load, bench, "1B", distribution, dtype)
        shapes = _local_shapes(load(device="meta"))
        ours, peer = bench.medians(lambda load=load: load, _by_torch(shapes, distribution, dtype))
        yield compared(f"A whole 1B Llama, {distribution}, {dtype}, cold", ours, peer, _PEER, 0.6)


def rank(bench: Bench) -> Iterator[Line]:
    for name, degrees, distribution, dtype in _RANKS:
        ranks = math.prod(degrees)
        with as_rank(1, ranks):
            fill = partial(_fill_rank, bench, name, degrees, distribution, dtype)
            wire_bytes, disk_bytes = _loopback_bytes(), _disk_bytes(bench)
            shapes = _local_shapes(fill())
            wire_bytes, disk_bytes = _loopback_bytes() - wire_bytes, _disk_bytes(bench) - disk_bytes
            ours, peer = bench.medians(lambda fill=fill: fill, _by_torch(shapes, distribution, dtype))
        layout = "FSDP2" if degrees[1] == 1 else f"FSDP2 over {degrees[1]}-way tensor parallelism"
        work = f"One rank of {ranks:,} of Llama {name}, {layout}, {distribution}, {dtype}, cold"
        yield compared(work, ours, peer, _PEER, 0.8)
    for work, size_bytes in {"on the wire": wire_bytes, "on the server's disk": disk_bytes}.items():
        yield Line(
            f"That last run's bytes {work}", f"{size_bytes / 1e6:.2f} MB", target="under 2 MB", met=size_bytes < 2e6
        )


def generator(bench: Bench) -> Iterator[Line]:
    """On one thread, into memory that is already mapped."""
    count = 1 << (20 if bench.small else 26)
    zeros, keystream = bytes(1 << 19), np.empty((1 << 19) + 16, np.uint8)

    def aes() -> None:
        cipher = Cipher(algorithms.AES(bytes(16)), modes.CTR(bytes(16))).encryptor()
        for _ in range(4 * count // len(zeros)):
            cipher.update_into(zeros, keystream.data)

    with Client(bench.address, threads=1) as kiln:
        for (distribution, (init, _)), dtype in product(_DISTRIBUTIONS.items(), ("float32", "bfloat16")):
            node = {"id": "p", "type": "Parameter", "params": {"shape": [count]}, "init": init}
            spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B"]}}, "nodes": [node], "outputs": {"y": "p"}}
            manifest = kiln.compile(spec, ["python", "recipe"], dtype=dtype).manifest
            fill = partial(kiln.fill, kiln.load(manifest), manifest)
            ours, floor = bench.medians(lambda fill=fill: fill, lambda: aes)
            rates = f"{count / ours / 1e6:,.0f}M elements/s", f"{count / floor / 1e6:,.0f}M, AES alone"
            yield Line(f"The generator on one core, {distribution}, {dtype}", *rates, f"{ours / floor:.1f}x")


def read_tensors(bench: Bench) -> Iterator[Line]:
    manifest = bench.kiln.compile(**_llama(bench, "135M", "normal", "bfloat16")).manifest
    ranks, ratios, wire_bytes = 1000, [], _loopback_bytes()
    with grpc.insecure_channel(bench.address) as channel:
        for number in range(ranks):
            request, share_bytes = pb.ReadTensorsRequest(manifest_digest=manifest.digest), 0
            for tensor in manifest.tensors:
                rows = tensor.shape[0]
                start, stop = (rows * each // ranks for each in (number, number + 1))
                if start < stop:
                    request.boxes.add(name=tensor.name, ranges=[pb.AxisRange(start=start, stop=stop)])
                    share_bytes += tensor.size_bytes // rows * (stop - start)
            replies = list(ModelCompilerStub(channel).ReadTensors(request))
            require(sum(len(reply.data) for reply in replies) == share_bytes, "a rank got other bytes than its share")
            ratios.append((_loopback_bytes() - wire_bytes) / share_bytes)
            wire_bytes = _loopback_bytes()
    work = f"A rank's bytes on the wire from `ReadTensors`, over its share: the worst of {ranks:,}"
    yield Line(work, "", "", f"{max(ratios):.2f}x", "at most 1.1x", max(ratios) <= 1.1)


def _llama(bench: Bench, name: str, distribution: str, dtype: str) -> dict[str, Any]:
    """Arguments for a build that no cache has seen. Every matrix has this distribution, and the norms are ones."""
    spec = yaml.safe_load((EXAMPLES / "llama.yaml").read_text())
    del spec["blocks"]["Decoder"]["nodes"][0]["init"]
    spec["init"] = dict.fromkeys(("@Linear.weight", "@Embedding.weight"), _DISTRIBUTIONS[distribution][0])
    if name in ("8B", "405B"):
        del spec["nodes"][-1]["tie"]
    spec["params"] |= dict(zip(_SIZES, _LLAMAS["tiny" if bench.small else name], strict=True)) | {"eps": 1e-5}
    spec["params"]["vocab"] += next(bench.serials)
    return {"spec": spec, "dtype": dtype}


def _load(bench: Bench, name: str, distribution: str, dtype: str, device: str = "cpu") -> nn.Module:
    with bench.untimed():
        build = _llama(bench, name, distribution, dtype)
    return bench.kiln.load(**build, device=device)


def _fill_rank(bench: Bench, name: str, degrees: tuple[int, int], distribution: str, dtype: str) -> nn.Module:
    """As docs/clusters.md does it, for a rank that is given only the digest. The sharding itself is torch's work."""
    with bench.untimed():
        build = _llama(bench, name, distribution, dtype)
    digest = bench.kiln.compile(formats=["python", "recipe"], **build).manifest.digest
    with Client(bench.address) as kiln:
        model = kiln.load(digest, device="meta")
        with bench.untimed():
            shard(model, degrees)
        return kiln.fill(model, digest)


def shard(llama: nn.Module, degrees: tuple[int, int]) -> None:
    """By FSDP2 and by tensor parallelism."""
    mesh = init_device_mesh("cpu", degrees, mesh_dim_names=("data", "tensor"))
    for layer in llama.model.layers:
        if degrees[1] > 1:
            parallelize_module(layer, mesh["tensor"], _TENSOR_PARALLEL, src_data_rank=None)
        fully_shard(layer, mesh=mesh["data"])
    fully_shard(llama, mesh=mesh["data"])


def _by_torch(shapes: list[torch.Size], distribution: str, dtype: str) -> Callable[[], Callable[[], object]]:
    def initialise() -> list[torch.Tensor]:
        tensors = (torch.empty(shape, dtype=getattr(torch, dtype)) for shape in shapes)
        return [(_DISTRIBUTIONS[distribution][1] if each.dim() > 1 else nn.init.ones_)(each) for each in tensors]

    return lambda: initialise


def _local_shapes(model: nn.Module) -> list[torch.Size]:
    return [getattr(each, "to_local", each.detach)().shape for each in model.parameters()]


@contextmanager
def as_rank(number: int, ranks: int) -> Iterator[None]:
    store = torch_compat.FakeStore()  # Its module registers the backend.
    distributed.init_process_group("fake", rank=number, world_size=ranks, store=store)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _loopback_bytes() -> int:
    """Both directions, with TCP's headers, as the kernel counts them."""
    return next(each.bytes_sent for name, each in psutil.net_io_counters(pernic=True).items() if name in ("lo", "lo0"))


def _disk_bytes(bench: Bench) -> int:
    return sum(
        path.stat().st_size
        for kind in ("blobs", "checksums", "entries")
        for path in bench.scratch.glob(f"cache/*/{kind}/*")
    )
