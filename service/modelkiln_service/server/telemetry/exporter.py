"""Serves the metrics over HTTP, from a thread of its own, each under the prefix `modelkiln_`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import prometheus_client
from prometheus_client import core
from prometheus_client.registry import Collector

from modelkiln_service.server.config.parsers import Address
from modelkiln_service.server.config.settings import SettingsError
from modelkiln_service.server.telemetry.metrics import BUCKET_SECONDS, Histogram, Metric, Metrics

_BOUNDS = [*(str(float(bound)) for bound in BUCKET_SECONDS), "+Inf"]


@contextmanager
def export(metrics: Metrics, address: Address) -> Iterator[Address]:
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Collector(metrics))
    prometheus_client.ProcessCollector(registry=registry)
    try:
        server, _ = prometheus_client.start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise SettingsError(f"cannot serve metrics on {address}: {error.strerror}") from None
    with server:
        try:
            yield address._replace(port=server.server_port)
        finally:
            server.shutdown()


class _Collector(Collector):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def collect(self) -> list[core.Metric]:
        return [_histogram(each) if isinstance(each, Histogram) else _plain(each) for each in self._metrics.all()]


def _plain(metric: Metric) -> core.Metric:
    make = core.CounterMetricFamily if metric.kind == "counter" else core.GaugeMetricFamily
    family = make(f"modelkiln_{metric.name}", metric.meaning, labels=metric.labels)
    # A copy, because the event loop goes on counting meanwhile.
    for labels, value in dict(metric.source() if metric.source else metric.values).items():
        family.add_metric(labels, value)
    return family


def _histogram(metric: Histogram) -> core.Metric:
    family = core.HistogramMetricFamily(f"modelkiln_{metric.name}", metric.meaning, labels=metric.labels)
    for labels, timings in dict(metric.values).items():
        family.add_metric(labels, list(zip(_BOUNDS, accumulate(timings.counts), strict=True)), timings.total_seconds)
    return family
