"""Plugins that cache a tensor, which is a meta or fake one if a probe asks for it first."""

import shutil

import pytest
import torch

from modelkiln import Client, InvalidSpecError
from modelkiln_service.registry.probe_cache import FOLDER_NAME
from tests.registry.helpers import direct, write
from tests.server.harness import Server

LIBRARY = """
import functools
import torch
from torch import nn

@functools.cache
def memoised(n):
    return torch.ones(n, n).tril()

TABLES = {}

def kept(n):
    return TABLES.setdefault(n, torch.ones(n, n).tril())

class Derived(nn.Module):
    def __init__(self, n, cache):
        super().__init__()
        self.table = nn.Parameter(torch.eye(n) @ globals()[cache](n))

    def forward(self, x):
        return x @ self.table

class Stored(Derived):
    def __init__(self, n, cache):
        nn.Module.__init__(self)
        self.register_buffer("table", globals()[cache](n))

class Late(Derived):
    def forward(self, x):
        return x @ self.table * memoised(len(self.table))[0]

class Recording(Derived):
    def forward(self, x):
        TABLES[id(x)] = x
        return x @ self.table
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    library = write(folder / "library" / "caching.py", LIBRARY)
    allowed = [f"--allow-factory=caching:{name}" for name in ("Derived", "Stored", "Late", "Recording")]
    server = Server(folder, f"--library-folder={library}", "--build-workers=1", *allowed)
    yield server.wait_until_listening()
    server.stop()


def spec(name, n, cache):
    return direct(f"caching:{name}", n, cache, shape=("B", n))


def assert_builds_the_table(server, name, n, cache, before_build=lambda: None):
    with Client(server.address) as kiln:
        assert kiln.validate(spec(name, n, cache)).valid
        before_build()
        manifest = kiln.compile(spec(name, n, cache), ["safetensors"]).manifest
        table = kiln.read_tensors(manifest, ["n.table"])["n.table"]
    assert torch.equal(table, torch.ones(n, n).tril())


def replaced_workers(server):
    return server.metric("worker_restarts_total", reason="stale")


@pytest.mark.parametrize(("name", "n"), [("Derived", 3), ("Stored", 4), ("Late", 5)])
def test_a_functools_cache_gives_true_values_in_the_same_worker(server, name, n):
    before = replaced_workers(server)
    assert_builds_the_table(server, name, n, "memoised")
    assert replaced_workers(server) == before


def test_an_export_costs_no_worker(server):
    before = replaced_workers(server)
    with Client(server.address) as kiln:
        assert kiln.compile(spec("Stored", 9, "memoised"), ["pt2"]).manifest.file("pt2")
    assert replaced_workers(server) == before


def test_an_export_that_leaves_a_fake_tensor_costs_a_worker(server):
    with Client(server.address) as kiln:
        assert kiln.validate(spec("Recording", 10, "memoised")).valid
        before = replaced_workers(server)
        assert kiln.compile(spec("Recording", 10, "memoised"), ["pt2"]).manifest.file("pt2")
    assert replaced_workers(server) == before + 1


def test_any_other_cache_costs_a_worker(server):
    before = replaced_workers(server)
    assert_builds_the_table(server, "Derived", 6, "kept")
    assert replaced_workers(server) == before + 1


def test_a_stored_meta_tensor_is_named(server):
    with Client(server.address) as kiln, pytest.raises(InvalidSpecError, match="has table on the meta device"):
        kiln.compile(spec("Stored", 7, "kept"), ["safetensors"])


def test_a_build_that_must_probe_again_does_not_use_what_that_left(server):
    assert_builds_the_table(server, "Derived", 8, "kept", lambda: shutil.rmtree(server.cache / FOLDER_NAME))
