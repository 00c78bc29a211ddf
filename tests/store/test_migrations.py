"""A change to the store's records comes with a migration, and old and new servers read each other's."""

import json
import shutil
from contextlib import closing

import pytest

from modelkiln_service.store import records
from modelkiln_service.store.disk import DiskCache
from tests.release.write_fixtures import FIXTURES

RELEASED = FIXTURES / "0.1.0/cache"
KINDS = {
    "entries": (records.read_entry, records.write_entry),
    "checksums": (records.read_blob_record, records.write_blob_record),
}


def released(kind):
    found = [path.read_bytes() for path in RELEASED.glob(f"*/{kind}/*")]
    assert found
    return found


def fields_of(record):
    return json.loads(record.partition(b"\n")[2])


@pytest.mark.parametrize("kind", KINDS)
def test_the_migrations_lead_to_the_record_that_is_written_today(kind):
    """Fails for a record that has changed without a step in MIGRATIONS."""
    read, write = KINDS[kind]
    for record in released(kind):
        migrated = fields_of(record)
        for migrate in records.MIGRATIONS:
            migrated = migrate(migrated)
        assert fields_of(write(read(record))) == {"version": len(records.MIGRATIONS) + 1, **migrated}


def test_a_record_goes_through_only_the_steps_after_its_version(monkeypatch):
    def add_warning(message):
        warning = {"code": "unused-node", "message": message, "node": "", "hint": ""}
        return lambda fields: fields | {"warnings": [*fields["warnings"], warning]}

    def messages(record):
        return [warning.message for warning in records.read_entry(record).warnings]

    monkeypatch.setattr(records, "MIGRATIONS", [])
    first = records.write_entry(records.CacheEntry({}))
    records.MIGRATIONS.append(add_warning("to 2"))
    second = records.write_entry(records.CacheEntry({}))
    records.MIGRATIONS.append(add_warning("to 3"))
    third = records.write_entry(records.CacheEntry({}))
    assert [messages(each) for each in (first, second, third)] == [["to 2", "to 3"], ["to 3"], []]
    assert messages(released("entries")[0])[-2:] == ["to 2", "to 3"]


def test_a_later_version_keeps_a_released_store_and_todays_reads_what_it_writes(monkeypatch, tmp_path):
    shutil.copytree(RELEASED, tmp_path / "cache")
    keys = [path.name for path in RELEASED.glob("*/entries/*")]
    with closing(DiskCache(tmp_path / "cache", 1 << 30)) as disk:
        before = {key: disk.read_entry(key) for key in keys}
        with monkeypatch.context() as later:
            blob_fields = records._blob_fields
            later.setattr(records, "MIGRATIONS", [*records.MIGRATIONS, lambda fields: fields | {"codec": "none"}])
            later.setattr(records, "_blob_fields", lambda blob: blob_fields(blob) | {"codec": "none"})
            for key in keys:
                disk.write_entry(key, disk.read_entry(key))
                for blob in before[key].files.values():
                    with disk.open_blob(blob.digest) as reader:
                        reader.verify()
        assert {key: disk.read_entry(key) for key in keys} == before
        assert disk.damaged_blobs == 0
    assert all(b'"codec"' in path.read_bytes() for path in tmp_path.glob("cache/*/entries/*"))
