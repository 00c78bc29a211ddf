"""What an ordinary client waits for, while others leave downloads unread and send costly specs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from threading import Event

import grpc

from benchmarks import graphs
from benchmarks.harness import EXAMPLES, Bench, Line, duration, require
from benchmarks.ranks import fresh_server, verdict
from benchmarks.watching import watching
from modelkiln import Client, DeadlineError
from modelkiln.text import plural
from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub

_SPEC = EXAMPLES / "resnet50.yaml"


def bystander(bench: Bench) -> Iterator[Line]:
    readers, costly = (4, 2) if bench.small else (512, 50)
    for connections in (1, readers):
        yield from _beside(bench, readers, connections, costly)


def _beside(bench: Bench, readers: int, connections: int, costly: int) -> Iterator[Line]:
    calls: dict[str, Callable[[Client], object]] = {
        "validates resnet50.yaml, cold": lambda kiln: (
            kiln.validate(_SPEC, overrides={"classes": 1001 + next(bench.serials)}).valid
        ),
        "gets a cached manifest": lambda kiln: kiln.compile(_SPEC).cache_hit,
        "downloads a cached file of 23 MB": lambda kiln: kiln.compile("vit", output=bench.downloads).cache_hit,
    }
    seconds, done = defaultdict[str, list[float]](list), Event()
    with fresh_server(bench) as (kiln, address, pid), Client(address) as other, ThreadPoolExecutor(costly) as threads:
        kiln.compile("vit")
        digest = kiln.compile(_SPEC).manifest.files[0].digest

        def send_costly_specs(number: int) -> None:
            while not done.is_set():
                with suppress(DeadlineError):
                    other.validate(graphs.COSTLY[number % len(graphs.COSTLY)](next(bench.serials)), timeout=5)

        with watching(address, pid) as watched, stalled_readers(address, digest, readers, connections):
            senders, until = threads.map(send_costly_specs, range(costly)), time.perf_counter() + bench.repeats
            try:
                while time.perf_counter() < until:
                    for work, call in calls.items():
                        began = time.perf_counter()
                        require(call(kiln), "an invalid spec, or a cache miss")
                        seconds[work].append(time.perf_counter() - began)
            finally:
                done.set()
            list(senders)
    yield verdict(
        f"{readers} unread downloads on {plural(connections, 'connection')}, and {costly} costly specs in flight",
        watched,
    )
    for work, taken in seconds.items():
        worst = f"{duration(max(taken))}, the worst of {len(taken)}"
        yield Line(f"Meanwhile, another client {work}", worst, target="under 1 s", met=max(taken) < 1)


@contextmanager
def stalled_readers(address: str, digest: str, count: int, connections: int = 1) -> Iterator[None]:
    """gRPC still takes up to a few megabytes for each, before its window closes."""
    with ExitStack() as stack:
        connect = partial(grpc.insecure_channel, address, [("grpc.use_local_subchannel_pool", 1)])
        stubs = [ModelCompilerStub(stack.enter_context(connect())) for _ in range(connections)]
        calls = [stubs[n % connections].ReadArtifact(pb.ReadArtifactRequest(digest=digest)) for n in range(count)]
        for call in calls:
            call.initial_metadata()  # The server has begun to send.
        yield
        for call in calls:
            call.cancel()
