"""The host's cache stays under its cap, and evicts what was used longest ago."""

import itertools
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from modelkiln import Client, InvalidRequestError
from tests.client.helpers import LARGE, Proxy, chain, linear, serving

MEGABYTE = chain(linear("fc", 1000, bias=False), shape=("B", 250))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache/v1/sha256"


def cached(folder):
    return {path.name for path in folder.iterdir() if path.suffix != ".lock"}


def test_the_file_used_longest_ago_goes_first(server_address, folder, tmp_path):
    clock = itertools.count(1)

    def save(seed):
        for path in sorted(folder.glob("*"), key=lambda path: path.stat().st_mtime_ns):
            os.utime(path, (0, next(clock)))  # So that the order does not rest on the file system's resolution.
        return kiln.compile(MEGABYTE, seed=seed, output=tmp_path / "out").manifest.files[0].digest[7:]

    with Client(server_address, local_cache=tmp_path / "cache", max_local_cache_bytes="2.5MB") as kiln:
        first, second = save(1), save(2)
        assert cached(folder) == {first, second}
        save(1)
        assert {first, save(3)} == cached(folder)


def test_a_file_larger_than_the_cache_passes_it_by(server_address, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_MAX_LOCAL_CACHE_BYTES", "2MiB")
    with Client(server_address, local_cache=tmp_path / "cache") as kiln:
        small = kiln.compile(MEGABYTE, output=tmp_path / "small").manifest.files[0]
        assert len(load_file(kiln.compile(LARGE, output=tmp_path / "large").paths[0])) == 4
    assert cached(folder) == {small.digest[7:]}


def test_abandoned_downloads_are_evicted_and_running_ones_and_strangers_are_not(server_address, folder, tmp_path):
    folder.mkdir(parents=True)
    abandoned, running, on_another_host = (f".{digit * 64}.0123456789ab.partial" for digit in "abc")
    for name in (abandoned, running, "notes.txt"):
        (folder / name).write_bytes(bytes(600_000))
        os.utime(folder / name, (0, 0))
    (folder / on_another_host).write_bytes(bytes(600_000))
    with (
        FileLock(folder / f"{'b' * 64}.lock"),
        Client(server_address, local_cache=tmp_path / "cache", max_local_cache_bytes=1_700_000) as kiln,
    ):
        (file,) = kiln.compile(MEGABYTE, output=tmp_path / "out").manifest.files
    assert cached(folder) == {running, on_another_host, "notes.txt", file.digest[7:]}


@pytest.mark.parametrize("operation", ["unlink", "replace"])
def test_a_file_that_another_rank_holds_open_on_windows_is_bypassed(
    operation, server_address, folder, tmp_path, monkeypatch
):
    def refuse_if_cached(*paths, **options):
        if paths[-1] == entry:
            raise PermissionError("the file is being used by another process")
        return real(*paths, **options)

    with Client(server_address, local_cache=tmp_path / "cache") as kiln:
        result = kiln.compile(MEGABYTE, output=tmp_path / "first")
        entry, real = folder / result.manifest.files[0].digest[7:], getattr(Path, operation)
        sound = entry.read_bytes()
        if operation == "unlink":
            entry.write_bytes(bytes(len(sound)))
        else:
            entry.unlink()
        monkeypatch.setattr(Path, operation, refuse_if_cached)
        assert result.save(tmp_path / "second")[0].read_bytes() == sound


@pytest.mark.parametrize("weights", ["recipe", "safetensors"])
def test_a_host_that_has_loaded_a_build_needs_no_server(weights, folder, tmp_path):
    save_file({"fc.weight": torch.rand(2, 8)}, path := tmp_path / "c")
    spec, cache = chain(linear("fc", 2)), tmp_path / "cache"
    with serving(tmp_path / "server") as server, Client(server["address"], local_cache=cache, retries=0) as kiln:
        builds = [kiln.compile(spec, ["python", weights], **each) for each in ({}, {"weights": path, "partial": True})]
        first = [kiln.load(each.manifest) for each in builds]
        for damaged in folder.glob("*"):
            damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
        assert all(torch.equal(kiln.load(each.manifest).fc.bias, first[0].fc.bias) for each in 2 * builds)
    with Client(server["address"], local_cache=cache, retries=0) as kiln:
        for build, model in zip(builds, first, strict=True):
            torch.testing.assert_close(kiln.load(build.manifest).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_of_which_little_is_used_is_not_fetched_whole(server_address, tmp_path):
    save_file({"fc.weight": torch.ones(2, 8), "decoder": torch.zeros(10**6)}, path := tmp_path / "c")
    with Proxy(server_address) as proxy, Client(proxy.address, local_cache=tmp_path / "cache") as kiln:
        assert kiln.load(chain(linear("fc", 2)), weights=path, partial=True).fc.weight.eq(1).all()
    assert proxy.total < 100_000


def test_ranks_that_load_a_checkpoint_download_it_once(kiln, server_address, tmp_path):
    checkpoint = kiln.compile(LARGE, seed=7, output=tmp_path / "out").paths[0]
    manifest = kiln.compile(LARGE, ["python", "recipe"], weights=checkpoint, dtype="float64").manifest
    with Proxy(server_address) as proxy:
        for _ in range(3):
            with Client(proxy.address, local_cache=tmp_path / "cache") as rank:
                torch.testing.assert_close(
                    rank.load(manifest).float().state_dict(), load_file(checkpoint), rtol=0, atol=0
                )
    assert 1 < proxy.total / checkpoint.stat().st_size < 1.05


@pytest.mark.parametrize("setting", [{"max_local_cache_bytes": "lots"}, {"max_local_cache_bytes": 0}, {"threads": 0}])
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(setting))} must be "):
        Client("127.0.0.1:1", **setting)
