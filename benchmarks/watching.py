"""A watcher of a server's health and memory. It has a process of its own, so the load adds nothing to its times."""

from __future__ import annotations

import multiprocessing
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

_PERIOD_SECONDS = 0.05


class Sample(NamedTuple):
    front_mebibytes: int
    largest_worker_mebibytes: int
    descriptors: int
    workers: int


@dataclass
class Watched:
    latencies: list[float] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    peak_mebibytes: int = 0
    """Of the front process since it started, as the kernel records it."""

    @property
    def health_p99(self) -> float:
        return statistics.quantiles(self.latencies * 2, n=100, method="inclusive")[-1]


@contextmanager
def watching(address: str, pid: int) -> Iterator[Watched]:
    """What it yields is filled in when the context ends."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_watch, args=(address, pid, theirs), daemon=True)).start()
    theirs.close()
    ours.recv()
    try:
        yield (watched := Watched())
    finally:
        ours.send("stop")
    watched.latencies, watched.samples = ours.recv()
    watched.peak_mebibytes = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10
    process.join()


def _watch(address: str, pid: int, pipe: Connection) -> None:
    latencies, samples, front = [], [], psutil.Process(pid)
    with grpc.insecure_channel(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        pipe.send(check(health_pb2.HealthCheckRequest(), timeout=30).status)
        while not latencies or not pipe.poll(_PERIOD_SECONDS):
            started = time.perf_counter()
            assert check(health_pb2.HealthCheckRequest(), timeout=30).status == health_pb2.HealthCheckResponse.SERVING
            latencies.append(time.perf_counter() - started)
            if len(latencies) % 10 == 0:
                with suppress(psutil.NoSuchProcess):
                    workers = [child.memory_info().rss >> 20 for child in front.children()]
                    mebibytes = front.memory_info().rss >> 20
                    samples.append(Sample(mebibytes, max(workers, default=0), front.num_fds(), len(workers)))
    pipe.send((latencies, samples))
