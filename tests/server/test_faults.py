"""Things that break under a running server. None of them may give a client wrong bytes as a success."""

import resource
import shutil
import signal

import psutil
from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from tests.server.harness import Compiled, flip_a_byte, is_gone, linear, of_megabytes, pushback_ms, refused, wait_for


def test_a_killed_worker_fails_its_own_request_only(server):
    before = server.metric("worker_restarts_total", reason="crash")
    call, worker = server.freeze_a_build()
    assert server.compile(linear(), seed=101).files
    worker.kill()
    with refused(StatusCode.INTERNAL, "a worker died during this job (signal 9), and has been replaced"):
        list(call)
    assert server.compile(linear(), seed=102).files
    assert server.metric("worker_restarts_total", reason="crash") == before + 1
    wait_for(lambda: not server.staged_files())


def test_a_worker_that_died_while_idle_fails_nothing(server):
    server.compile(linear(), seed=103)
    for worker in server.workers():
        worker.kill()
    assert server.compile(linear(), seed=104).files


def test_workers_that_cannot_start_give_an_error_and_not_a_hang(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'modelkiln_service.server.workers.main' in sys.orig_argv:\n    os._exit(3)\n"
    )
    server = start("--prewarm", PYTHONPATH=str(tmp_path))
    with refused(StatusCode.INTERNAL, "no worker could be started; the server's log says why"):
        server.compile(linear())
    assert wait_for(lambda: server.logged("a worker could not start"))[0]["cause"] == "exit code 3"
    assert server.validate(linear()).valid


def test_a_server_killed_in_mid_write_takes_its_workers_and_a_restart_clears_up(start):
    first = start()
    kept = first.compile(linear())
    call, worker = first.freeze_a_build()

    neighbour = start()
    assert neighbour.compile(linear()).result.cache_hit
    assert first.staged_files(), "a live server's files must survive the start of another"

    first.process.kill()
    with refused(StatusCode.UNAVAILABLE):
        list(call)
    wait_for(lambda: is_gone(worker))
    restarted = start()
    assert not restarted.staged_files()
    assert restarted.compile(linear()).files == kept.files


def test_a_full_disk_is_told_and_passes(start):
    server = start()
    server.compile(linear())
    (worker,) = server.workers()
    worker.rlimit(psutil.RLIMIT_FSIZE, (6 << 20, resource.RLIM_INFINITY))
    with refused(StatusCode.RESOURCE_EXHAUSTED, "the server's disk is full") as caught:
        server.compile(of_megabytes(8))
    assert pushback_ms(caught.value)
    wait_for(lambda: not server.staged_files())
    assert server.compile(linear()).result.cache_hit

    worker.rlimit(psutil.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert not server.compile(of_megabytes(8)).result.cache_hit


def test_a_flipped_byte_is_noticed_and_rebuilt_within_the_call(server):
    sound = server.compile(of_megabytes(4), seed=105)
    before = server.metric("damaged_blobs_total")
    flip_a_byte(server.blob(sound.digest), 3_500_000)
    mended = server.compile(of_megabytes(4), seed=105)
    assert (mended.files, len(mended.starts), mended.result.cache_hit) == (sound.files, 2, False)
    assert server.metric("damaged_blobs_total") == before + 1


def test_a_flipped_byte_fails_a_ranged_read_and_the_next_compile_mends_it(server):
    sound = server.compile(of_megabytes(1), seed=106)
    flip_a_byte(server.blob(sound.digest), 5000)
    assert server.read(sound.digest, (0, 100)) == sound.files["model.safetensors"][:100]
    with refused(StatusCode.DATA_LOSS):
        server.read(sound.digest, (5000, 1))
    assert not server.compile(of_megabytes(1), seed=106, omit_chunks=True).result.cache_hit
    assert server.read(sound.digest) == sound.files["model.safetensors"]


def test_a_damaged_checkpoint_never_reaches_a_build(server):
    digest = server.compile(linear(64, 64), seed=107).digest
    flip_a_byte(server.blob(digest), 9000)
    with refused(StatusCode.DATA_LOSS):
        server.compile(linear(64, 64), checkpoint=pb.Checkpoint(digest=digest))


def test_a_cache_that_is_deleted_under_the_server_is_made_again(server):
    before = server.compile(linear(), seed=108)
    shutil.rmtree(server.cache)
    after = server.compile(linear(), seed=108)
    assert (after.files, after.result.cache_hit) == (before.files, False)


def test_sigterm_is_not_ready_then_drains_then_exits(start):
    server = start("--drain-seconds=100")
    call, worker = server.freeze_a_build(400)
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: server.health() == "NOT_SERVING")
    assert server.health("liveness") == "SERVING"
    with refused(StatusCode.UNAVAILABLE, "the server is stopping"):
        wait_for(lambda: not server.validate(linear()))
    worker.resume()
    assert Compiled().take(call).result.manifest.files
    assert server.process.wait() == 0
    wait_for(lambda: is_gone(worker))
    assert not list((server.cache / "store-v1/staging").iterdir())
