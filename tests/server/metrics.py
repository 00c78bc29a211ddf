"""Every metric that a server can export, also those that have no sample yet."""

from collections import namedtuple
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client.metrics import MetricWrapperBase

from modelkiln_service.server.telemetry import metrics
from modelkiln_service.server.telemetry.exporter import StoreCollector
from modelkiln_service.store.disk import DiskCache
from modelkiln_service.store.tiered_store import Store

Declared = namedtuple("Declared", "name type labels")


def declared_metrics():
    counted = [each for each in vars(metrics).values() if isinstance(each, MetricWrapperBase)]
    families = [(family, each._labelnames) for each in counted for family in each.describe()]
    with TemporaryDirectory() as folder, closing(DiskCache(Path(folder), 1)) as disk:
        families += [(family, family._labelnames) for family in StoreCollector(Store(disk)).collect()]
    return [Declared(each.name + "_total" * (each.type == "counter"), each.type, labels) for each, labels in families]
