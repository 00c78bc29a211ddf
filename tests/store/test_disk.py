import hashlib
import os
import random
import zlib
from contextlib import closing

import pytest

from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.store.blobs import BlobDamaged, BlobMissing, BlobWriter, chunk_bytes_for, hash_file
from modelkiln_service.store.disk import DiskCache
from modelkiln_service.store.disk_space import CacheFull
from modelkiln_service.store.records import CacheEntry
from tests.server.harness import flip_a_byte


@pytest.fixture
def disk(tmp_path):
    with closing(DiskCache(tmp_path, 1_000_000)) as disk:
        yield disk


def add(disk, data):
    with disk.scratch() as folder:
        (folder / "file").write_bytes(data)
        return disk.add_blob(folder / "file", hash_file(folder / "file"))


@pytest.mark.parametrize("size", [0, 1, 255, 256, 257, 100_000, 3_000_001])
def test_digest_and_checksums_do_not_depend_on_how_the_writes_were_cut(tmp_path, size):
    generator = random.Random(size)
    data = generator.randbytes(size)
    cuts = sorted(generator.randrange(size + 1) for _ in range(20))
    with BlobWriter(tmp_path / "file", size) as writer:
        for start, stop in zip([0, *cuts], [*cuts, size], strict=True):
            writer.write(data[start:stop])
        blob = writer.finish()
    chunks = [data[start : start + blob.chunk_bytes] for start in range(0, size, blob.chunk_bytes)]
    assert blob.digest == f"sha256:{hashlib.sha256(data).hexdigest()}"
    assert blob.checksums == b"".join(zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    assert hash_file(tmp_path / "file") == blob


def test_a_file_of_another_size_than_promised_is_no_blob(tmp_path):
    with BlobWriter(tmp_path / "file", 4) as writer, pytest.raises(ValueError, match="4 bytes was promised, and 3"):
        writer.write(b"abc")
        writer.finish()


def test_chunks_grow_with_the_file():
    sizes = [0, 2 << 20, (2 << 20) + 1, 500_000_000, 64 << 30]
    assert [chunk_bytes_for(size) for size in sizes] == [256, 256, 512, 65536, 1 << 20]


def test_any_range_is_read_and_any_flipped_byte_in_it_is_noticed(disk):
    generator = random.Random(0)
    data = generator.randbytes(10_000)
    for _ in range(50):
        start = generator.randrange(len(data))
        stop = generator.randint(start + 1, len(data))
        with add(disk, data) as reader:
            assert reader.read(start, stop) == data[start:stop]
            flip_a_byte(reader.path, generator.randrange(start, stop))
            with pytest.raises(BlobDamaged):
                reader.read(start, stop)
        assert not disk.touch_blob(reader.blob.digest)


def test_a_late_reader_of_a_damaged_blob_leaves_its_replacement_alone(disk):
    with add(disk, b"weights") as late:
        flip_a_byte(late.path, 0)
        with add(disk, b"weights") as replacement, pytest.raises(BlobDamaged):
            late.verify()
    assert disk.touch_blob(replacement.blob.digest)


@pytest.mark.parametrize("kind", ["blobs", "checksums"])
def test_a_blob_or_its_checksums_cut_short_is_missing(disk, tmp_path, kind):
    with add(disk, bytes(1000)) as reader:
        os.truncate(tmp_path / "store-v1" / kind / reader.path.name, 20)
    with pytest.raises(BlobMissing):
        disk.open_blob(reader.blob.digest)
    assert not disk.touch_blob(reader.blob.digest)


def test_an_entry_reads_back_whole_or_not_at_all(disk, tmp_path):
    with add(disk, b"weights") as reader:
        entry = CacheEntry(
            {"model.pt": reader.blob}, (Diagnostic(Code.FORMAT_CAVEAT, "traced", "lstm", hint="script"),)
        )
    disk.write_entry("key", entry)
    assert (disk.read_entry("key"), disk.read_entry("other")) == (entry, None)
    flip_a_byte(tmp_path / "store-v1/entries/key", 60)
    assert disk.read_entry("key") is None


def test_eviction_takes_the_least_recently_used_but_none_that_another_server_reads(disk, tmp_path):
    digests = []
    for age in range(4):
        with add(disk, bytes([age]) * 280_000) as reader:
            digests.append(reader.blob.digest)
    with closing(DiskCache(tmp_path, 1 << 40)) as other, other.open_blob(digests[0]) as reading:
        for second, digest in enumerate(digests):
            os.utime(reading.path.with_name(digest.removeprefix("sha256:")), (second, second))
        disk.space.make_room()
        assert [disk.touch_blob(digest) for digest in digests] == [True, False, True, True]
    folders = [each for each in tmp_path.glob("*/*") if each.name != "staging"]  # That is emptied in the background.
    stored = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert (disk.space.used_bytes, disk.space.evictions) == (sum(p.stat().st_size for p in stored), 1)


def stored(disk, *sizes):
    """Blobs that were last used in this order."""
    digests = []
    for second, size in enumerate(sizes):
        with add(disk, bytes([second]) * size) as reader:
            os.utime(reader.path, (second, second))
            digests.append(reader.blob.digest)
    return digests


def kept(disk, digests):
    return [bool(disk.size_bytes(digest)) for digest in digests]


def test_nothing_is_evicted_for_a_file_that_the_disk_could_never_hold(tmp_path):
    with closing(DiskCache(tmp_path, 1 << 62)) as disk, disk.space.reservation() as room:
        digests = stored(disk, 100)
        with pytest.raises(CacheFull, match="disk is full"):
            disk.space.reserve(room, 1 << 60)
        assert kept(disk, digests) == [True]


def test_reservations_count_until_they_end_and_one_that_cannot_fit_evicts_nothing(disk):
    digests = stored(disk, 200_000, 200_000)
    with disk.space.reservation() as second:
        with disk.space.reservation() as first:
            disk.space.reserve(first, 650_000)
            assert kept(disk, digests) == [False, True]
            with pytest.raises(CacheFull, match="busy"):
                disk.space.reserve(second, 400_000)
            assert kept(disk, digests) == [False, True]
        disk.space.reserve(second, 400_000)
        assert disk.space.reserved_bytes == 400_000


def test_a_lease_holds_for_every_server_of_the_folder_and_use_does_not_shorten_it(disk, tmp_path):
    digests = stored(disk, 400_000, 400_000)
    disk.lease(digests[0], 1000)
    disk.lease(digests[0], 1)
    disk.touch_blob(digests[0])
    with closing(DiskCache(tmp_path, 1_000_000)) as other, other.space.reservation() as room:
        other.space.reserve(room, 400_000)
        assert kept(disk, digests) == [True, False]
        with pytest.raises(CacheFull) as caught:
            other.space.reserve(room, 700_000)
    assert 500 < caught.value.retry_seconds <= 1000


def test_what_the_object_store_lacks_is_evicted_last_and_only_for_want_of_room(disk):
    digests = stored(disk, 300_000, 300_000, 300_000)
    disk.layout.mark_unshared(digests[0])
    with disk.space.reservation() as room:
        disk.space.reserve(room, 680_000)
        assert kept(disk, digests) == [True, False, False]
        disk.space.reserve(room, 900_000)
        assert kept(disk, digests) == [False, False, False]


def test_what_is_leased_or_added_during_a_scan_is_not_evicted(disk, tmp_path, monkeypatch):
    digests, scan = stored(disk, 500_000), disk.space._scan
    with add(disk, b"new") as new:
        pass

    def scan_while_others_work():
        new.path.rename(tmp_path / "on its way")
        items = list(scan())
        (tmp_path / "on its way").rename(new.path)
        disk.lease(digests[0], 100)
        return items

    monkeypatch.setattr(disk.space, "_scan", scan_while_others_work)
    with disk.space.reservation() as room:
        disk.space.reserve(room, 950_000)
    for digest in (*digests, new.blob.digest):
        with disk.open_blob(digest) as reader:
            reader.verify()


def test_a_blob_that_is_added_again_keeps_its_lease(disk):
    disk.lease(stored(disk, 500_000)[0], 100)
    with add(disk, bytes(500_000)):
        pass
    with disk.space.reservation() as room, pytest.raises(CacheFull):
        disk.space.reserve(room, 600_000)
