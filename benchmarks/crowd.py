"""Concurrency benchmarks. Each client is a thread with its own Client, and calls again as soon as it can."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import EXAMPLES, Bench, Line, duration, require
from modelkiln import Client

_CLIENTS = 64
_SPEC = EXAMPLES / "resnet50.yaml"


def crowd(bench: Bench) -> Iterator[Line]:
    bench.kiln.compile(_SPEC)
    calls: dict[str, Callable[[Client], object]] = {
        "validate resnet50.yaml, cold": lambda kiln: (
            kiln.validate(_SPEC, overrides={"classes": 1001 + next(bench.serials)}).valid
        ),
        "validate resnet50.yaml, repeated": lambda kiln: kiln.validate(_SPEC).valid,
        "get the manifest of a cached resnet50.yaml": lambda kiln: kiln.compile(_SPEC).cache_hit,
    }
    with ExitStack() as stack, ThreadPoolExecutor(_CLIENTS) as threads:
        clients = [stack.enter_context(Client(bench.address)) for _ in range(_CLIENTS)]
        for work, call in calls.items():
            list(threads.map(call, clients))
            start = time.perf_counter()
            each = threads.map(partial(_call_until, start + bench.repeats, call), clients)
            latencies = [seconds for taken in each for seconds in taken]
            rate = len(latencies) / (time.perf_counter() - start)
            p99 = statistics.quantiles(latencies, n=100, method="inclusive")[-1]
            yield Line(f"{_CLIENTS} clients {work}", f"{rate:,.0f} requests/s, p99 {duration(p99)}")


def _call_until(deadline: float, call: Callable[[Client], object], kiln: Client) -> list[float]:
    latencies = []
    while (start := time.perf_counter()) < deadline:
        require(call(kiln), "an invalid spec, or a cache miss")
        latencies.append(time.perf_counter() - start)
    return latencies
