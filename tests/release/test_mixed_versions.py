"""The last release and today's code work together, as they must during a rolling upgrade. This needs git's history."""

import compileall
import io
import os
import random
import subprocess
import sys
import tarfile
from contextlib import contextmanager

import pytest
import torch

from modelkiln import Client, ServerError
from modelkiln.builder import open_model
from modelkiln.version import VERSION
from tests.builder.test_reopening import MLNODE_SEED, draw_defaults
from tests.client.helpers import MISH, chain, succeed, torchrun
from tests.release import sharded_ranks
from tests.release.use_the_client import PLUGIN, assert_right
from tests.server.harness import Server
from tests.support import ROOT

pytestmark = pytest.mark.integration

RELEASED_VERSION, RELEASED_COMMIT = "0.1.0", "e8d256d42a65771559b353c68a41b3082c7c66a2"
RELEASED_FORMATS = ("python", "torchscript", "pt2", "onnx", "safetensors")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT, "client", "service", "examples"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=2)  # Many processes import it.
    # It asks its package's metadata for its version, and would otherwise find today's.
    (metadata := folder / f"client/modelkiln-{RELEASED_VERSION}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: modelkiln\nVersion: {RELEASED_VERSION}\n")
    return folder


def python_path(tree):
    return os.pathsep.join(map(str, [tree / "client", tree / "service", ROOT]))


@contextmanager
def serving(tree, folder):
    server = Server(folder, f"--allow-factory={PLUGIN}", PYTHONPATH=python_path(tree))
    try:
        yield server.wait_until_listening()
    finally:
        server.stop()


def use_the_client(tree, server, folder):
    variables = {"PYTHONPATH": python_path(tree), "MODELKILN_SERVER": server.address}
    return succeed(sys.executable, "-m", "tests.release.use_the_client", env=variables, cwd=folder)


def test_the_released_client_works_with_the_new_server(released, tmp_path):
    with serving(ROOT, tmp_path) as server:
        assert use_the_client(released, server, tmp_path) == f"{released} {VERSION}\n"
    assert_right(torch.load(tmp_path / "module.pickle", weights_only=False))


def test_the_new_client_works_with_the_released_server(released, tmp_path):
    with serving(released, tmp_path) as server:
        assert use_the_client(ROOT, server, tmp_path) == f"{ROOT} {RELEASED_VERSION}\n"
        with Client(server.address) as kiln:
            state = kiln.load(MISH, seed=1).state_dict()
            torch.testing.assert_close(kiln.load(MISH, weights=state).state_dict(), state, rtol=0, atol=0)
            with pytest.raises(ServerError, match="takes weights only as one file"):
                kiln.load(MISH, weights=state, ignore="hidden.*", partial=True)


def test_gloo_ranks_in_every_layout_gather_the_releases_weights(released, tmp_path):
    with serving(released, tmp_path / "old") as old, serving(ROOT, tmp_path / "new") as new:
        with Client(old.address) as kiln:
            for dtype in sharded_ranks.DTYPES:
                kiln.compile(sharded_ranks.SPEC, output=tmp_path / dtype, dtype=dtype, seed=sharded_ranks.SEED)
        printed = torchrun(sharded_ranks.__file__, tmp_path, server=new.address, ranks=4)
        assert printed.count("identical") == 4 * len(sharded_ranks.DTYPES) * len(sharded_ranks.LAYOUTS)
        assert (
            new.metric("builds_total", format="safetensors") == new.metric("requests_total", method="ReadTensors") == 0
        )

        # The same program, compiling as released programs do, downloads its shards from the released server.
        printed = torchrun(sharded_ranks.__file__, tmp_path, "safetensors", server=old.address, ranks=4)
        assert printed.count("identical") == 4 * len(sharded_ranks.DTYPES) * len(sharded_ranks.LAYOUTS)


def test_the_builder_opens_a_spec_unchanged_with_the_released_server_or_says_to_upgrade(released, tmp_path):
    drawn = [draw_defaults(random.Random(seed)) for seed in range(40)]
    # The release has no message for a block that is called with nothing.
    refused = [spec for spec in drawn if any(node.get("inputs") == [] for node in spec["nodes"])]
    accepted = [*released.glob("examples/*.yaml"), MLNODE_SEED, *(spec for spec in drawn if spec not in refused)]
    assert refused and len(accepted) > 30
    with serving(released, tmp_path) as server, Client(server.address) as kiln:
        for spec in accepted:
            assert kiln.convert(open_model(kiln, spec), expanded=True).text == kiln.convert(spec, expanded=True).text
        for spec in refused:
            with pytest.raises(ServerError, match="upgrade the server"):
                open_model(kiln, spec)


def test_nothing_that_the_release_cached_answers_a_new_request(released, tmp_path):
    """Some of its files and probes were wrong. Each version still serves the builds that the other made."""
    plugin = chain({"type": "NnModule", "params": {"factory": PLUGIN}})
    # The release cannot write TorchScript with a torch that no longer exports `script`.
    formats = [name for name in RELEASED_FORMATS if name != "torchscript" or hasattr(torch.jit, "script")]

    def compile_each(server):
        with Client(server.address, local_cache=tmp_path / "local") as kiln:
            assert kiln.validate(plugin).valid
            return [kiln.compile(MISH, [format], output=tmp_path / "out") for format in formats]

    def probes():
        return set(tmp_path.glob("cache/registry-*/*/*.json"))

    with serving(released, tmp_path) as old, serving(ROOT, tmp_path) as new:
        before = compile_each(old)
        old_probes = probes()
        after = compile_each(new)
        assert [result.cache_hit for result in after] == [False] * len(after)
        assert len(probes() - old_probes) >= len(old_probes) > 0
        assert b'"format":"pt"' in (tmp_path / "out/model.safetensors").read_bytes()
        for server, results in [(new, before), (old, after)]:
            for manifest in (result.manifest for result in results):
                assert server.compile(manifest_digest=manifest.digest).files.keys() == {manifest.files[0].name}
