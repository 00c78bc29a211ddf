"""Networks that cut, damage and stall, and servers that are absent or busy."""

import hashlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from modelkiln import Client, DeadlineError, IntegrityError, UnavailableError
from tests.client.helpers import LARGE, MISH, Proxy, closed_port, run, serving, wait_until

MIB = 1 << 20
SIZE = 12 * MIB


@pytest.fixture(scope="module")
def manifest(kiln, tmp_path_factory):
    """Of a checkpoint, since seeded weights would not cross the network."""
    checkpoint = kiln.compile(LARGE, output=tmp_path_factory.mktemp("checkpoint")).paths[0]
    return kiln.compile(LARGE, ["safetensors", "python"], weights=checkpoint).manifest


@pytest.fixture(scope="module")
def weights(kiln, manifest):
    return kiln.load(manifest).state_dict()


def assert_saved(folder, manifest):
    digests = {path.name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for path in folder.iterdir()}
    assert digests == {file.name: file.digest for file in manifest.files} | {"manifest.json": manifest.digest}


@pytest.mark.parametrize("seed", [0, 201], ids=["cached", "while it is built"])
def test_a_download_that_is_cut_halfway_resumes(server_address, manifest, tmp_path, seed):
    # gRPC drops the messages that it has not yet handed over, so the cut waits until the client has taken half.
    def watch(progress):
        if progress.stage == "downloading" and progress.done_bytes >= SIZE // 2:
            proxy.cut_where_stalled()

    with Proxy(server_address, stall_at=SIZE // 2 + 5 * MIB // 2) as proxy, Client(proxy.address) as kiln:
        result = kiln.compile(LARGE, seed=seed, output=tmp_path, progress=watch)
    assert_saved(tmp_path, result.manifest)
    assert len(proxy.received) == 2
    assert proxy.received[1] < SIZE // 2 + 0.2 * MIB


def test_each_interruption_of_a_load_has_its_own_retries(server_address, manifest, weights):
    cuts = [3 * MIB, 6 * MIB, 9 * MIB, 12 * MIB]
    with Proxy(server_address, cut_at=cuts) as proxy, Client(proxy.address, retries=3) as kiln:
        torch.testing.assert_close(kiln.load(manifest).state_dict(), weights, rtol=0, atol=0)
    assert len(proxy.received) == 5


def test_a_byte_damaged_on_the_way_is_fetched_again(server_address, manifest, weights, tmp_path):
    with Proxy(server_address, flip_at=[MIB // 2]) as proxy, Client(proxy.address) as kiln:
        kiln.compile(manifest, output=tmp_path)
        assert proxy.total > 2 * SIZE
        proxy.flip_at = [proxy.total + MIB // 2]
        rows = kiln.read_tensors(manifest, {"second.weight": slice(100, 900)})
        assert not proxy.flip_at
    assert_saved(tmp_path, manifest)
    assert torch.equal(rows["second.weight"], weights["second.weight"][100:900])


def test_lasting_damage_is_an_error_and_the_old_files_stay(kiln, server_address, manifest, tmp_path):
    old = kiln.compile(MISH, ["safetensors", "python"], output=tmp_path).manifest
    flips = range(MIB // 2, 3 * SIZE, 4 * MIB)
    with Proxy(server_address, flip_at=flips) as proxy, Client(proxy.address) as unlucky:
        with pytest.raises(IntegrityError, match=r"model\.safetensors does not have the digest"):
            unlucky.compile(manifest, output=tmp_path)
        proxy.flip_at = [proxy.total + each * MIB // 4 for each in range(1, 40)]
        with pytest.raises(IntegrityError, match="the tensors that the server sent fail their check at byte 0"):
            unlucky.read_tensors(manifest, {"second.weight": slice(200)})
    assert_saved(tmp_path, old)


def test_a_stalled_download_ends_at_the_deadline_and_leaves_nothing(server_address, manifest, tmp_path):
    with (
        Proxy(server_address, stall_at=SIZE // 2) as proxy,
        Client(proxy.address) as kiln,
        pytest.raises(DeadlineError, match=r"did not finish within the timeout of 0\.5 s"),
    ):
        kiln.compile(manifest, output=tmp_path, timeout=0.5)
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_is_named_and_leaves_nothing(server_address, manifest, tmp_path):
    command = (
        f"ulimit -f 4096 && exec {sys.executable} -m modelkiln compile {manifest.digest} --server {server_address}"
    )
    done = run("bash", "-c", command, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "error: cannot write out/model.safetensors: file too large\n")
    assert not list(tmp_path.iterdir())


def test_an_absent_server_is_named_and_retries_leave_the_random_state_alone():
    state = random.getstate()
    with closed_port() as address, Client(address, retries=2) as kiln, pytest.raises(UnavailableError) as raised:
        kiln.validate(MISH)
    assert str(raised.value).startswith(f"cannot reach the server at {address}: ")
    assert "refused" in str(raised.value)
    assert random.getstate() == state


@pytest.mark.parametrize("exceptions", ["", "example.com,.0.0.10", "127.0.0.0/8", "example.com, 127.0.0.1"])
def test_an_error_names_the_proxy_if_it_was_used_and_never_its_password(monkeypatch, exceptions):
    for name in ("grpc_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with closed_port() as address, closed_port() as nowhere, Proxy(nowhere) as proxy:
        monkeypatch.setenv("https_proxy", f"http://user:secret@{proxy.address}")
        monkeypatch.setenv("no_proxy", exceptions)
        with Client(address, retries=0) as kiln, pytest.raises(UnavailableError) as raised:
            kiln.validate(MISH)
    hint = (
        f"hint: the call went through the proxy {proxy.address}, which https_proxy names; to go directly, add 127.0.0.1"
    )
    assert (hint in str(raised.value)) == bool(proxy.received) == ("127" not in exceptions)
    assert "secret" not in str(raised.value)


def test_a_call_is_retried_until_a_connection_holds(server_address):
    with Proxy(server_address, cut_at=[0]) as proxy, Client(proxy.address) as kiln:
        assert kiln.validate(MISH).valid
    assert len(proxy.received) == 2


def test_calls_are_spread_over_every_address(server_address):
    with Proxy(server_address) as one, Proxy(server_address) as other:
        with Client(f"ipv4:{one.address},{other.address}") as kiln:
            kiln.server_info()
            wait_until(lambda: one.total and other.total)
            before = one.sent, other.sent
            for _ in range(20):
                kiln.validate(MISH)
        assert min(one.sent - before[0], other.sent - before[1]) > 5 * MISH.stat().st_size


def test_a_busy_server_is_asked_again_and_a_lost_blob_is_rebuilt(tmp_path):
    with serving(tmp_path / "server", "--max-concurrent-calls=1") as server, Client(server["address"]) as kiln:
        result = kiln.compile(LARGE)
        with Client(server["address"]) as slow, ThreadPoolExecutor() as pool:
            (worker,) = psutil.Process(server["pid"]).children()
            worker.suspend()
            queued = threading.Event()
            holder = pool.submit(slow.compile, MISH, progress=lambda progress: queued.set())
            queued.wait()
            with (
                Client(server["address"], retries=0) as impatient,
                pytest.raises(UnavailableError, match="cannot take"),
            ):
                impatient.validate(MISH)
            threading.Timer(0.2, worker.resume).start()
            assert kiln.validate(MISH).valid
            holder.result()

        (blob,) = (path for path in (tmp_path / "server").rglob("*") if path.stat().st_size > SIZE)
        blob.unlink()
        result.save(tmp_path / "out")
    assert_saved(tmp_path / "out", result.manifest)


def test_ranks_on_one_host_download_once(server_address, manifest, weights, tmp_path):
    def load(_):
        with Client(proxy.address, local_cache=tmp_path) as rank:
            return rank.load(manifest).state_dict()

    with Proxy(server_address) as proxy, ThreadPoolExecutor(4) as pool:
        for state in pool.map(load, range(4)):
            torch.testing.assert_close(state, weights, rtol=0, atol=0)
    assert SIZE < proxy.total < 1.1 * SIZE


@pytest.mark.parametrize(
    "damage", [lambda data: data[:MIB], lambda data: data[: 8 * MIB] + data[:7] + data[8 * MIB + 7 :]]
)
def test_a_damaged_file_in_the_local_cache_is_never_used(server_address, manifest, weights, tmp_path, damage):
    with Client(server_address, local_cache=tmp_path / "cache") as kiln:
        for use in (
            lambda: assert_saved(kiln.compile(manifest, output=tmp_path / "out").paths[0].parent, manifest),
            lambda: torch.testing.assert_close(kiln.load(manifest).state_dict(), weights),
            lambda: torch.testing.assert_close(
                kiln.read_tensors(manifest, ["second.weight"])["second.weight"], weights["second.weight"]
            ),
        ):
            kiln.load(manifest)
            (cached,) = (path for path in (tmp_path / "cache").rglob("*") if path.stat().st_size > SIZE)
            cached.write_bytes(damage(cached.read_bytes()))
            use()
