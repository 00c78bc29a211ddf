"""The Prometheus endpoint: serves the metrics and the store's statistics over HTTP, from a thread of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from modelkiln.version import VERSION
from modelkiln_service.backends import FORMATS
from modelkiln_service.server.config.parsers import Address
from modelkiln_service.server.config.settings import SettingsError
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.store.tiered_store import Store


@contextmanager
def export(address: Address, store: Store, methods: Sequence[str]) -> Iterator[Address]:
    prometheus_client.disable_created_metrics()
    prometheus_client.ProcessCollector(registry=metrics.REGISTRY)
    metrics.REGISTRY.register(StoreCollector(store))
    metrics.SERVER_INFO.labels(VERSION).set(1)
    metrics.start_at_zero(metrics.REQUESTS, methods, ("OK", "INTERNAL", "RESOURCE_EXHAUSTED", "DATA_LOSS"))
    metrics.start_at_zero(metrics.BUILDS, FORMATS, ("ok", "failed", "error", "cancelled"))
    metrics.start_at_zero(metrics.CACHE_HITS, FORMATS)
    metrics.start_at_zero(metrics.CACHE_MISSES, FORMATS)
    metrics.start_at_zero(metrics.SENT_BYTES, ("Compile", "ReadArtifact", "ReadTensors"))
    try:
        server, _ = prometheus_client.start_http_server(address.port, address.host, metrics.REGISTRY)
    except OSError as error:
        raise SettingsError(f"cannot serve metrics on {address}: {error.strerror}") from None
    with server:
        try:
            yield address._replace(port=server.server_port)
        finally:
            server.shutdown()


class StoreCollector(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        space, remote = self._store.disk.space, self._store.remote.statistics if self._store.remote else None
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield gauge("modelkiln_cache_size_bytes", "What the disk cache holds.", space.used_bytes)
        meaning = "Room that is kept for files being built, uploaded or fetched."
        yield gauge("modelkiln_cache_reserved_bytes", meaning, space.reserved_bytes)
        yield gauge("modelkiln_cache_capacity_bytes", "The setting max_cache_bytes.", space.capacity_bytes)
        yield counter("modelkiln_cache_evictions_total", "Blobs evicted from disk.", space.evictions)
        up, errors = (remote.up, remote.errors) if remote else (None, 0)
        yield gauge("modelkiln_store_up", "Whether the object store answers. Absent without one.", up)
        yield counter("modelkiln_store_errors_total", "Requests to the object store that failed.", errors)
        meaning = "Blobs and entries that are waiting to be copied to the object store."
        yield gauge("modelkiln_store_unpublished", meaning, len(self._store.publisher))
        meaning = "Blobs that failed their check, by tier: disk or store."
        damaged = counter("modelkiln_damaged_blobs_total", meaning, labels=["tier"])
        damaged.add_metric(["disk"], self._store.disk.damaged_blobs)
        damaged.add_metric(["store"], remote.damaged_blobs if remote else 0)
        yield damaged
