"""A thousand simulated ranks that start at once, each with a connection of its own, against a fresh server."""

from __future__ import annotations

import asyncio
import hashlib
import multiprocessing
import resource
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any

import grpc
import psutil
import torch
from safetensors import safe_open

from benchmarks.harness import Bench, Line, duration, require, server
from benchmarks.watching import Watched, watching
from modelkiln import Client, Manifest
from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub

_PROCESSES = 2
_HEALTH_P99_SECONDS, _FRONT_MEBIBYTES, _PINNED_CPU_SECONDS = 0.25, 500, 0.02
_LLAMA_70B = {"vocab": 128256, "width": 8192, "hidden": 28672, "depth": 80, "heads": 64, "kv_heads": 8}
_SMALL_LLAMA = {"vocab": 1000, "width": 64, "hidden": 128, "depth": 2, "heads": 4, "kv_heads": 2}
_CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
_SAMPLING_STEP, _SAMPLED_COLUMNS = 8, 256

Boxes = dict[str, tuple[slice, ...]]
Share = Callable[[Manifest, int, int], Boxes]


def ranks(bench: Bench) -> Iterator[Line]:
    count, sizes = (8, _SMALL_LLAMA) if bench.small else (1000, _LLAMA_70B)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    with fresh_server(bench) as (kiln, address, pid):
        manifest = kiln.compile("llama", ["python", "recipe"], overrides=sizes, dtype="bfloat16").manifest
        work = f"{count:,} ranks, a seeded 70B recipe"
        made = yield from _start(work, address, pid, partial(_python_ranks, address, manifest, _sample, count))
        work = f"{count:,} ranks with no generator, the same boxes by `ReadTensors`"
        sent = yield from _start(work, address, pid, partial(_bare_ranks, address, manifest, _sample, count))
        require(made == sent and len(set(made)) == count, "ranks that generate and ranks that download disagree")

    with fresh_server(bench) as (kiln, address, pid):
        options: dict[str, Any] = {"overrides": _SMALL_LLAMA if bench.small else {}, "dtype": "bfloat16"}
        checkpoint = kiln.compile("llama", output=bench.scratch / "checkpoint", **options).paths[0]
        manifest = kiln.compile("llama", ["python", "recipe"], weights=checkpoint, **options).manifest
        work = f"{count:,} ranks, a stored checkpoint of {checkpoint.stat().st_size / 1e6:.0f} MB"
        read = yield from _start(work, address, pid, partial(_python_ranks, address, manifest, _rows, count))
        require(read == _from_file(checkpoint, manifest, count), "a rank got other bytes than the checkpoint has")

    with fresh_server(bench) as (kiln, address, pid):
        manifest = kiln.compile(experts(2 if bench.small else 60), ["python", "recipe"]).manifest
        for gzip in (True, False):
            work = f"{count:,} pinned calls for {len(manifest.tensors):,} tensors, {'gzip' if gzip else 'plain'}"
            before = sum(psutil.Process(pid).cpu_times()[:2])
            yield from _start(work, address, pid, partial(_pinned_calls, address, manifest, gzip, count))
            each = (sum(psutil.Process(pid).cpu_times()[:2]) - before) / count
            yield Line("The front's CPU for each", duration(each), target="under 20 ms", met=each < _PINNED_CPU_SECONDS)


def experts(depth: int) -> dict[str, Any]:
    """Layers of 256 experts, with three tensors each."""
    linear = {"type": "Linear", "params": {"out_features": 64, "bias": False}}
    blocks = {
        "expert": {"nodes": [{"id": f"{name}_proj", **linear} for name in ("gate", "up", "down")]},
        "mixture": {"nodes": [{"id": "experts", "type": "expert", "repeat": 256}]},
    }
    nodes = [{"id": "layers", "type": "mixture", "repeat": depth}]
    return {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 64]}}, "blocks": blocks, "nodes": nodes}


@contextmanager
def fresh_server(bench: Bench) -> Iterator[tuple[Client, str, int]]:
    with server(bench.scratch / f"cache-{next(bench.serials)}") as (address, pid), Client(address) as kiln:
        yield kiln, address, pid


def _start(work: str, address: str, pid: int, prepare: Callable[[], Any]) -> Any:
    """Yields the line of one start, and returns what its ranks got. A call that fails raises."""
    with prepare() as run, watching(address, pid) as watched:
        began = time.perf_counter()
        results = run()
        seconds = time.perf_counter() - began
    yield verdict(f"{work}: all done in {duration(seconds)}", watched)
    return results


def verdict(work: str, watched: Watched) -> Line:
    return Line(
        work,
        f"health p99 {duration(watched.health_p99)}, front {watched.peak_mebibytes} MiB",
        target="under 250 ms and 500 MiB",
        met=watched.health_p99 < _HEALTH_P99_SECONDS and watched.peak_mebibytes < _FRONT_MEBIBYTES,
    )


def _rows(manifest: Manifest, rank: int, count: int) -> Boxes:
    return {
        each.name: (slice(each.shape[0] * rank // count, each.shape[0] * (rank + 1) // count),)
        for each in manifest.tensors
    }


def _sample(manifest: Manifest, rank: int, count: int) -> Boxes:
    """The start of its first row of every eighth tensor: one machine cannot make a whole 70B in a burst's time."""
    boxes = {}
    for tensor in manifest.tensors[rank % _SAMPLING_STEP :: _SAMPLING_STEP]:
        row = tensor.shape[0] * rank // count
        boxes[tensor.name] = (slice(row, row + 1), *(slice(0, min(n, _SAMPLED_COLUMNS)) for n in tensor.shape[1:]))
    return boxes


def _digest(tensors: Iterator[torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(each.flatten().view(torch.uint8).numpy().tobytes() for each in tensors)).hexdigest()


def _from_file(path: Path, manifest: Manifest, count: int) -> list[str]:
    with safe_open(path, "pt") as file:
        whole = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
    return [_digest(whole[name][box] for name, box in _rows(manifest, n, count).items()) for n in range(count)]


@contextmanager
def _python_ranks(address: str, manifest: Manifest, share: Share, count: int) -> Iterator[Callable[[], list[str]]]:
    with ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("spawn")) as processes:
        list(processes.map(_import_and_wait, range(_PROCESSES)))
        parts = [range(count * n // _PROCESSES, count * (n + 1) // _PROCESSES) for n in range(_PROCESSES)]
        host = partial(_host, address, manifest, share, count)
        yield lambda: [digest for part in processes.map(host, parts) for digest in part]


def _import_and_wait(_: int) -> None:
    time.sleep(2)  # So that each process takes one.


def _host(address: str, manifest: Manifest, share: Share, count: int, numbers: range) -> list[str]:
    def rank(number: int) -> str:
        with Client(address, threads=1) as kiln:
            barrier.wait()
            return _digest(iter(kiln.read_tensors(manifest.digest, share(manifest, number, count)).values()))

    barrier = Barrier(len(numbers))
    with ThreadPoolExecutor(len(numbers)) as threads:
        return list(threads.map(rank, numbers))


@contextmanager
def _bare_ranks(address: str, manifest: Manifest, share: Share, count: int) -> Iterator[Callable[[], list[str]]]:
    def request(number: int) -> pb.ReadTensorsRequest:
        boxes = (
            pb.TensorBox(name=name, ranges=[pb.AxisRange(start=each.start, stop=each.stop) for each in box])
            for name, box in share(manifest, number, count).items()
        )
        return pb.ReadTensorsRequest(manifest_digest=manifest.digest, boxes=boxes)

    async def rank(stub: Any, number: int) -> str:
        return hashlib.sha256(b"".join([reply.data async for reply in stub.ReadTensors(requests[number])])).hexdigest()

    requests = list(map(request, range(count)))
    yield lambda: asyncio.run(burst(address, rank, count))


@contextmanager
def _pinned_calls(address: str, manifest: Manifest, gzip: bool, count: int) -> Iterator[Callable[[], object]]:
    request = pb.CompileRequest(manifest_digest=manifest.digest, omit_chunks=True, accept_gzip_manifest=gzip)

    async def rank(stub: Any, _: int) -> None:
        result = [event async for event in stub.Compile(request)][-1].result
        require(result.manifest_digest == manifest.digest, "another manifest")
        require(gzip or result.manifest_json == manifest.content, "another manifest")

    yield lambda: asyncio.run(burst(address, rank, count))


async def burst(address: str, call: Callable[[Any, int], Awaitable[Any]], count: int) -> list[Any]:
    """Makes the calls at once, as clients that have only the proto would: they wait when told to, and no more."""

    async def client(number: int) -> Any:
        async with grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
            while True:
                try:
                    return await call(ModelCompilerStub(channel), number)
                except grpc.aio.AioRpcError as error:
                    if not (delay_ms := error.trailing_metadata().get("grpc-retry-pushback-ms")):
                        raise
                    await asyncio.sleep(int(delay_ms) / 1000)

    return await asyncio.gather(*map(client, range(count)))
