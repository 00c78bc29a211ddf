"""The Prometheus metrics. Every label takes its values from a short, fixed set, and never from a request's text.

The store keeps statistics of its own, which `exporter` adds to these.
"""

from collections.abc import Iterable
from functools import partial
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

REGISTRY = CollectorRegistry()

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_counter = partial(Counter, namespace="modelkiln", registry=REGISTRY)
_gauge = partial(Gauge, namespace="modelkiln", registry=REGISTRY)
_histogram = partial(Histogram, namespace="modelkiln", registry=REGISTRY, buckets=_BUCKET_SECONDS)

SERVER_INFO = _gauge("server_info", "Always 1.", ["version"])
REQUESTS = _counter("requests_total", "Calls that have ended.", ["method", "code"])
REQUEST_SECONDS = _histogram("request_duration_seconds", "From a call's start to its end.", ["method"])
IN_FLIGHT = _gauge("requests_in_flight", "Calls that have not ended.")
STREAMS = _gauge("streams_in_flight", "Those of them that count against max_concurrent_streams.")
STALLED_CALLS = _counter(
    "stalled_calls_total", "Calls that were ended because their client stopped reading or sending."
)
SENT_BYTES = _counter("sent_bytes_total", "Bytes of files sent.", ["method"])
RECEIVED_BYTES = _counter("received_bytes_total", "Bytes of checkpoints uploaded.")

BUILDS = _counter(
    "builds_total",
    "Builds of one format that a worker began, by outcome: ok, failed, error or cancelled.",
    ["format", "outcome"],
)
BUILD_SECONDS = _histogram("build_duration_seconds", "A worker's time on a build.", ["format"])
QUEUE_SECONDS = _histogram(
    "queue_duration_seconds", "A job's wait for a worker of the build or analysis pool.", ["pool"]
)
QUEUE_LENGTH = _gauge("queue_length", "Jobs that wait for a worker.", ["pool"])
WORKERS = _gauge("workers", "Worker processes, by state: busy or idle.", ["pool", "state"])
WORKER_RESTARTS = _counter(
    "worker_restarts_total",
    "Workers lost or replaced, by reason: crash, timeout, memory, cancelled, stale or grown.",
    ["pool", "reason"],
)

CACHE_HITS = _counter("cache_hits_total", "Formats asked for that were already stored.", ["format"])
CACHE_MISSES = _counter("cache_misses_total", "Formats asked for that had to wait for a build.", ["format"])

COMPONENTS = _gauge("registry_components", "Components that a spec may name.")
LIBRARIES = _gauge("registry_libraries", "Installed libraries, by state: ok or failed.", ["state"])


def start_at_zero(counter: Counter, *label_values: Iterable[str]) -> None:
    """Creates every combination of labels, since Prometheus cannot see the rise of a series that first appears at 1."""
    for labels in product(*label_values):
        counter.labels(*labels)
