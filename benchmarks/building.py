"""Benchmarks of building and downloading artifacts."""

from __future__ import annotations

import asyncio
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from mlnode import MLnodeModel
from safetensors.torch import save_file

from benchmarks import bare_stream, graphs
from benchmarks.harness import (
    COMMAND,
    ENVIRONMENT,
    EXAMPLES,
    Bench,
    Line,
    compared,
    duration,
    free_address,
    listening,
    require,
    server,
)
from modelkiln import torch_compat

_LLAMA_7B = {"vocab": 32000, "width": 4096, "hidden": 11008, "depth": 32, "heads": 32, "kv_heads": 32}
_SAMPLING_SECONDS = 0.05


def weights(bench: Bench) -> Iterator[Line]:
    def peer(path: Path) -> None:
        save_file(MLnodeModel.load(path).build().state_dict(), bench.downloads / "peer.safetensors")

    def load_and_save(path: Path) -> None:
        save_file(bench.kiln.load(path).state_dict(), bench.downloads / "loaded.safetensors")

    write = partial(graphs.transformer, small=bench.small)

    def write_and_empty_cache(folder: Path, serial: int) -> Path:
        for blob in bench.scratch.glob("cache/*/blobs/*"):
            blob.unlink()
        return write(folder, serial)

    stored, delivered, local, saved = bench.medians(
        bench.on_new_file(write_and_empty_cache, partial(_compile, bench, hit=False)),
        bench.on_new_file(write_and_empty_cache, partial(_compile, bench, hit=False, output=bench.downloads)),
        bench.on_new_file(write_and_empty_cache, load_and_save),
        bench.on_new_file(write_and_empty_cache, peer),
    )
    millions = bench.kiln.validate(write(bench.scratch, 0)).parameter_count / 1e6
    peer_name = "mlnode's `build` + `save_file`"
    yield compared(f"{millions:.0f}M parameters to a stored artifact, cold", stored, saved, peer_name, 0.5)
    yield compared("The same, to a verified file at the client, cold", delivered, saved, peer_name, 0.9)
    yield compared("The same weights by `load` + `save_file`, with no digest, cold", local, saved, peer_name)


def cached(bench: Bench) -> Iterator[Line]:
    path = graphs.transformer(bench.scratch, next(bench.serials), small=bench.small)
    (file,) = bench.kiln.compile(path).manifest.files
    address = free_address()

    def download() -> Callable[[], None]:
        return partial(_compile, bench, path, hit=True, output=bench.downloads)

    def bare() -> None:
        require(asyncio.run(bare_stream.receive(address, file.size_bytes)) == file.size_bytes, "a short stream")

    with listening(address, sys.executable, "-m", bare_stream.__name__, address):
        ours, floor = bench.medians(download, lambda: bare)
    megabytes = file.size_bytes / 1e6
    yield Line(
        f"A cached file of {megabytes:.0f} MB, to a verified file at the client",
        f"{megabytes / ours:.0f} MB/s",
        f"{megabytes / floor:.0f} MB/s, a bare grpc.aio stream",
        f"{floor / ours:.2f}x",
        "at least 0.7x",
        floor / ours >= 0.7,
    )
    (manifest,) = bench.medians(lambda: partial(_compile, bench, path, hit=True), brief=True)
    yield Line("Its manifest alone", duration(manifest), target="at most 5 ms", met=manifest <= 0.005)


def torchscript(bench: Bench) -> Iterator[Line]:
    compiled: list[Path] = []

    def cold(path: Path) -> None:
        _compile(bench, path, hit=False, formats=["torchscript"])
        compiled.append(path)

    def reseeded() -> Callable[[], None]:
        return partial(_compile, bench, compiled[-1], hit=False, formats=["torchscript"], seed=1)

    def peer(path: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            traced = torch_compat.trace(MLnodeModel.load(path).build().eval(), torch.randn(1, 3, 224, 224))
            torch_compat.save(traced, bench.downloads / "peer.pt")

    first, again, traced = bench.medians(
        bench.on_new_file(graphs.resnet50, cold), reseeded, bench.on_new_file(graphs.resnet50, peer)
    )
    yield compared("ResNet-50 to TorchScript, cold", first, traced, "mlnode's `build` + `jit.trace` + `save`", 0.6)
    yield compared("The same spec with a new seed", again, first, "cold", 0.5)


def memory(bench: Bench) -> Iterator[Line]:
    spec, sizes = EXAMPLES / "llama.yaml", {"depth": 1} if bench.small else _LLAMA_7B
    billions = bench.kiln.validate(spec, overrides=sizes).parameter_count / 1e9
    options = [f"--set={name}={size}" for name, size in sizes.items()]
    yield peak_memory(bench, f"llama.yaml at {billions:.2g}B parameters, bfloat16", spec, "--dtype=bfloat16", *options)


def peak_memory(bench: Bench, work: str, spec: Path, *options: str) -> Line:
    """Of `modelkiln compile`, on a server of its own, so that what other rows left in the workers does not count."""
    peak_bytes = 0
    with server(bench.scratch / "large") as (address, pid):
        options += (f"--server={address}", "-o", str(bench.downloads))
        start = time.perf_counter()
        quiet = subprocess.DEVNULL
        with psutil.Popen([*COMMAND, "compile", spec, *options], env=ENVIRONMENT, stdout=quiet) as client:
            while client.poll() is None:
                peak_bytes = max(peak_bytes, _resident_bytes(client.pid) + _resident_bytes(pid))
                time.sleep(_SAMPLING_SECONDS)
        require(client.returncode == 0, "modelkiln compile failed")
        seconds = time.perf_counter() - start
    shutil.rmtree(bench.scratch / "large")
    bench.settle()
    ours = f"{peak_bytes >> 20} MiB, in {duration(seconds)}"
    return Line(f"{work}: peak memory of client and server", ours, target="under 1 GiB", met=peak_bytes < 1 << 30)


def _resident_bytes(pid: int) -> int:
    """Of a process and all its descendants. Pages that they share are counted once for each."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total


def _compile(bench: Bench, path: Path, *, hit: bool, **options: Any) -> None:
    result = bench.kiln.compile(path, **options)
    require(result.cache_hit == hit and not result.failures, result)
