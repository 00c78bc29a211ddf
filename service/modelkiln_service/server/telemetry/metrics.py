"""The Prometheus metrics. Every label takes its values from a short, fixed set, and never from a request's text.

The server counts into plain dictionaries, and only `exporter` turns them into Prometheus's types, when scraped. So a
server that exports nothing imports nothing, and a state that some part already keeps is read where it is kept.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Literal, TypeAlias

Labels: TypeAlias = tuple[str, ...]

BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


@dataclass(slots=True)
class Metric:
    name: str
    kind: Literal["counter", "gauge"]
    meaning: str
    labels: Labels = ()
    values: dict[Labels, float] = field(default_factory=lambda: defaultdict(float))
    source: Callable[[], Mapping[Labels, float]] | None = None
    """Gives the values at each scrape, for a state that is kept elsewhere."""

    def add(self, *labels: str, amount: float = 1) -> None:
        self.values[labels] += amount

    def start_at_zero(self, *choices: Iterable[str]) -> None:
        for labels in product(*choices):
            self.add(*labels, amount=0)


@dataclass(slots=True)
class Timings:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    total_seconds: float = 0.0


@dataclass(slots=True)
class Histogram:
    name: str
    meaning: str
    labels: Labels
    values: dict[Labels, Timings] = field(default_factory=lambda: defaultdict(Timings))

    def observe(self, *labels: str, seconds: float) -> None:
        timings = self.values[labels]
        timings.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        timings.total_seconds += seconds


class Metrics:
    def __init__(self) -> None:
        self.info = Metric("server_info", "gauge", "Always 1.", ("version",))
        self.requests = Metric("requests_total", "counter", "Calls that have ended.", ("method", "code"))
        self.request_time = Histogram("request_duration_seconds", "From a call's start to its end.", ("method",))
        self.in_flight = Metric("requests_in_flight", "gauge", "Calls that have not ended.")
        self.sent = Metric("sent_bytes_total", "counter", "Bytes of files sent.", ("method",))
        self.received = Metric("received_bytes_total", "counter", "Bytes of checkpoints uploaded.")

        self.builds = Metric(
            "builds_total",
            "counter",
            "Builds of one format that a worker began, by outcome: ok, failed, error or cancelled.",
            ("format", "outcome"),
        )
        self.build_time = Histogram("build_duration_seconds", "A worker's time on a build.", ("format",))
        self.queue_time = Histogram(
            "queue_duration_seconds", "A job's wait for a worker of the build or analysis pool.", ("pool",)
        )
        self.queue_length = Metric("queue_length", "gauge", "Jobs that wait for a worker.", ("pool",))
        self.workers = Metric("workers", "gauge", "Worker processes, by state: busy or idle.", ("pool", "state"))
        self.worker_restarts = Metric(
            "worker_restarts_total",
            "counter",
            "Workers lost or replaced, by reason: crash, timeout, memory, cancelled, stale or grown.",
            ("pool", "reason"),
        )

        self.cache_hits = Metric(
            "cache_hits_total", "counter", "Formats asked for that were already stored.", ("format",)
        )
        self.cache_misses = Metric(
            "cache_misses_total", "counter", "Formats asked for that had to wait for a build.", ("format",)
        )
        self.cache_size = Metric("cache_size_bytes", "gauge", "What the disk cache holds.")
        self.cache_capacity = Metric("cache_capacity_bytes", "gauge", "The setting max_cache_bytes.")
        self.evictions = Metric("cache_evictions_total", "counter", "Blobs evicted from disk.")
        self.damaged = Metric(
            "damaged_blobs_total", "counter", "Blobs that failed their check, by tier: disk or store.", ("tier",)
        )
        self.store_up = Metric("store_up", "gauge", "Whether the object store answers. Absent without one.")
        self.store_errors = Metric("store_errors_total", "counter", "Requests to the object store that failed.")

        self.components = Metric("registry_components", "gauge", "Components that a spec may name.")
        self.libraries = Metric(
            "registry_libraries", "gauge", "Installed libraries, by state: ok or failed.", ("state",)
        )

    def all(self) -> list[Metric | Histogram]:
        return list(vars(self).values())
