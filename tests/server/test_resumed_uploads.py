"""Uploads that are cut short go on from where the server's copy ends."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from grpc import StatusCode

from modelkiln import Client, FileError, UnavailableError
from modelkiln.checkpoints.state_dict import StateDictFile
from modelkiln.transport.call_context import CallContext
from modelkiln.transport.uploads import upload
from modelkiln.v1 import compiler_pb2 as pb
from tests.client.helpers import Proxy, run
from tests.server.harness import digest_of, flip_a_byte, refused, wait_for

MIB = 1 << 20


def checkpoint(seed, mebibytes=4):
    return StateDictFile({"fc.weight": np.random.default_rng(seed).random((512 * mebibytes, 512), np.float32)})


def content(file):
    return b"".join(file.chunks())


def send(address, file, **options):
    with Client(address, **options) as client, client._connection.in_use():
        return upload(CallContext(client._connection, None, None), [file])


def messages(data, start, stop):
    yield pb.WriteArtifactRequest(digest=digest_of(data), size_bytes=len(data), offset_bytes=start)
    for offset in range(start, stop, MIB):
        yield pb.WriteArtifactRequest(data=data[offset : min(offset + MIB, stop)])


def received(server, data):
    return server.stub.QueryUpload(pb.QueryUploadRequest(digest=digest_of(data))).received_bytes


def leave_unfinished(server, data, stop):
    with refused(StatusCode.INVALID_ARGUMENT, f"the upload ended after {stop:,} of its {len(data):,} bytes"):
        server.stub.WriteArtifact(messages(data, 0, stop))
    return server.cache / "store-v1/partial" / digest_of(data).removeprefix("sha256:")


@contextmanager
def stalled(server, data, stop):
    def opening():
        yield from messages(data, 0, stop)
        goes_on.wait()
        yield from list(messages(data, stop, len(data)))[1:]

    goes_on, call = threading.Event(), None
    try:
        call = server.stub.WriteArtifact.future(opening())
        wait_for(lambda: received(server, data) == stop)
        yield call
    finally:
        goes_on.set()


def bytes_taken(server, file):
    before = server.metric("received_bytes_total")
    send(server.address, file)
    assert server.read(file.digest) == content(file)
    return server.metric("received_bytes_total") - before


def test_each_cut_of_the_connection_costs_only_what_was_in_flight(server):
    file = checkpoint(0, 48)
    with Proxy(server.address, cut_sending_at=[15 * MIB, 30 * MIB, 45 * MIB]) as proxy:
        send(proxy.address, file, retries=2)  # Fewer than the cuts: progress earns them back.
    assert not proxy.cut_sending_at
    assert proxy.sent < file.size_bytes + 3 * 10 * MIB
    assert server.read(file.digest) == content(file)
    assert not list((server.cache / "store-v1/partial").glob(f"*{file.digest[-20:]}"))


def test_a_file_that_the_server_has_is_not_sent_again(server):
    file = checkpoint(1)
    assert bytes_taken(server, file) == file.size_bytes
    with Proxy(server.address) as proxy:
        send(proxy.address, file)
    assert proxy.sent < 4096


def test_a_call_that_gave_up_is_taken_up_by_the_next(server):
    file = checkpoint(2, 24)
    with Proxy(server.address, cut_sending_at=[20 * MIB]) as proxy, pytest.raises(UnavailableError):
        send(proxy.address, file, retries=0)
    wait_for(lambda: not server.staged_files())
    assert (kept := received(server, content(file))) > 0
    assert bytes_taken(server, file) == file.size_bytes - kept


@pytest.mark.integration
def test_a_new_process_goes_on_from_where_one_was_killed(server, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(data := content(checkpoint(3, 64)))
    script = (
        "import os, sys, modelkiln\n"
        "from tests.client.helpers import chain, linear\n"
        "def watch(event):\n"
        "    if event.stage == 'uploading' and event.done_bytes > int(sys.argv[3]): os._exit(9)\n"
        "spec = chain(linear('fc', 512 * 64, bias=False), shape=('B', 512))\n"
        "modelkiln.Client(sys.argv[1]).compile(spec, weights=sys.argv[2], progress=watch)"
    )
    command = [sys.executable, "-c", script, server.address, path]
    assert run(*command, 48 * MIB).returncode == 9
    wait_for(lambda: not server.staged_files())
    assert (kept := received(server, data)) > 16 * MIB
    before = server.metric("received_bytes_total")
    assert run(*command, len(data)).returncode == 0
    assert server.metric("received_bytes_total") - before == len(data) - kept


def test_a_connection_that_is_dead_but_open_holds_nobody_up(server):
    data = content(file := checkpoint(4))
    with stalled(server, data, 3 * MIB) as first:
        assert bytes_taken(server, file) == len(data) - 3 * MIB
    assert first.result().digest == file.digest
    assert server.read(file.digest) == data


def test_ranks_may_upload_one_file_at_once(server):
    leave_unfinished(server, data := content(checkpoint(5)), MIB)
    with ThreadPoolExecutor(4) as ranks:
        assert all(ranks.map(lambda rank: send(server.address, checkpoint(5)), range(4)))
    assert server.read(digest_of(data)) == data


def test_damaged_bytes_are_sent_again(server):
    data = content(file := checkpoint(6))
    flip_a_byte(leave_unfinished(server, data, 3 * MIB), MIB)
    assert bytes_taken(server, file) == 2 * len(data) - 3 * MIB


def test_an_offset_may_be_before_the_end_of_what_is_kept_and_not_after(server):
    leave_unfinished(server, data := content(checkpoint(7)), 2 * MIB)
    with refused(
        StatusCode.OUT_OF_RANGE, "this server has 2,097,152 bytes of the upload, and cannot resume at 2,097,153"
    ):
        server.stub.WriteArtifact(messages(data, 2 * MIB + 1, len(data)))
    with refused(StatusCode.INVALID_ARGUMENT, "offset_bytes needs a digest, and a size_bytes that is no smaller"):
        server.stub.WriteArtifact(iter([pb.WriteArtifactRequest(offset_bytes=1)]))
    assert server.read(server.stub.WriteArtifact(messages(data, 5, len(data))).digest) == data


def test_tensors_that_change_after_hashing_are_named_and_leave_nothing(server):
    file = StateDictFile({"w": (weight := np.zeros(8))})
    digest, weight[0] = file.hash(), 1
    with pytest.raises(FileError, match=r"^cannot upload state_dict.safetensors: it has changed since it was hashed$"):
        send(server.address, file)
    assert not server.stub.QueryUpload(pb.QueryUploadRequest(digest=digest)).received_bytes


@pytest.mark.integration
def test_an_upload_outlives_its_server_for_a_day(start):
    server, recent, old = start(), checkpoint(8), content(checkpoint(9))
    os.utime(expired := leave_unfinished(server, old, MIB), (0, time.time() - 25 * 3600))
    with stalled(server, content(recent), 3 * MIB):
        server.stop()
    server = start()
    wait_for(lambda: not expired.exists())
    assert bytes_taken(server, recent) == recent.size_bytes - 3 * MIB


@pytest.mark.integration
def test_unfinished_uploads_count_against_the_cache_once_and_are_evicted(start):
    server, files = start(f"--max-cache-bytes={10 * MIB}"), [checkpoint(seed) for seed in range(4)]
    kept = [leave_unfinished(server, content(file), 4 * MIB) for file in files]
    assert [path.exists() for path in kept] == [False, False, True, True]
    assert bytes_taken(server, files[3]) == files[3].size_bytes - 4 * MIB
    assert kept[2].exists()


@pytest.mark.integration
def test_a_file_in_the_object_store_is_not_sent_to_another_replica(start, tmp_path):
    (store := tmp_path / "store").mkdir()
    first, second = (start(f"--store={store.as_uri()}", name=name) for name in "ab")
    assert send(first.address, file := checkpoint(0))
    assert bytes_taken(second, file) == 0
