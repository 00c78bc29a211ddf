"""Two replicas on a shared folder, which obstore treats as it does a bucket."""

import asyncio
import hashlib
from contextlib import closing

import pytest

from modelkiln_service.store.blobs import BlobMissing
from modelkiln_service.store.disk import DiskCache
from modelkiln_service.store.object_store import ObjectStore
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.tiered_store import Store
from tests.server.harness import flip_a_byte
from tests.store.test_disk import add


@pytest.fixture
def replicas(tmp_path):
    with closing(DiskCache(tmp_path / "a", 1 << 30)) as a, closing(DiskCache(tmp_path / "b", 1 << 30)) as b:
        yield [Store(disk, ObjectStore((tmp_path / "bucket").as_uri())) for disk in (a, b)]


def publish(store, data):
    with add(store.disk, data) as reader:
        return asyncio.run(store.publish("key", CacheEntry({"model.pt": reader.blob})))


def served(store):
    async def read():
        entry = await store.lookup("key")
        with await store.open(entry.files["model.pt"].digest) as reader:
            return reader.read(0, reader.blob.size_bytes)

    return asyncio.run(read())


def in_bucket(tmp_path, data):
    return tmp_path / "bucket/v1/blobs" / hashlib.sha256(data).hexdigest()


def test_the_first_entry_published_wins(replicas):
    first, second = replicas
    assert publish(first, b"one build") == publish(second, b"another build")
    assert served(first) == served(second) == b"one build"


def test_what_was_built_without_the_store_gives_way_or_is_published(replicas):
    first, second = replicas
    publish(Store(first.disk), b"built alone")
    publish(Store(second.disk), b"also built alone")
    assert served(second) == served(first) == b"also built alone"


def test_an_entry_whose_blob_is_lost_is_replaced(replicas, tmp_path):
    first, second = replicas
    publish(first, b"one build")
    in_bucket(tmp_path, b"one build").unlink()
    assert asyncio.run(second.lookup("key")) is None
    publish(second, b"another build")
    assert served(Store(first.disk, first.remote)) == b"another build"


def test_a_blob_damaged_in_the_store_is_dropped_there(replicas, tmp_path):
    first, second = replicas
    publish(first, b"one build")
    flip_a_byte(in_bucket(tmp_path, b"one build"), 3)
    with pytest.raises(BlobMissing, match="was damaged"):
        served(second)
    assert asyncio.run(second.lookup("key")) is None


@pytest.mark.parametrize("size", [100, 20 << 20], ids=["one part", "many parts"])
def test_a_blob_damaged_on_disk_is_never_published(replicas, tmp_path, size):
    first, _ = replicas
    with add(first.disk, bytes(size)) as reader:
        first.disk.write_entry("key", CacheEntry({"model.pt": reader.blob}))
        flip_a_byte(reader.path, size - 1)
    assert asyncio.run(first.lookup("key")) is None
    assert not in_bucket(tmp_path, bytes(size)).exists()
    assert first.remote.statistics.up
