"""Private servers, forks and event loops."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from modelkiln import AsyncClient, Client, InvalidRequestError, InvalidSpecError, UnavailableError
from tests.client.helpers import BROKEN, LARGE, MISH, Proxy, chain, linear, run, succeed, wait_until
from tests.server.harness import is_gone


def private_servers(cache_dir):
    return [
        child
        for child in psutil.Process().children()
        if not is_gone(child) and f"--cache-dir={cache_dir}" in child.cmdline()
    ]


def test_a_private_server_comes_and_goes_with_its_client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grpc.py").write_text("raise SystemExit('the working directory is on the path')")
    with Client("", cache_dir=tmp_path) as kiln:
        assert kiln.validate(MISH).valid
        (server,) = private_servers(tmp_path)
        server.kill()
        wait_until(lambda: is_gone(server))
        result = kiln.compile(MISH)
        (server,) = private_servers(tmp_path)
        family = [server, *server.children(recursive=True)]
    wait_until(lambda: all(map(is_gone, family)))
    assert [path.name for path in result.save("out")] == ["model.safetensors", "manifest.json"]
    assert not private_servers(tmp_path)


def test_clients_that_are_never_closed_end_quietly(tmp_path):
    use = f"Client(cache_dir={str(tmp_path)!r})"
    script = f"from modelkiln import Client; {use}.server_info(); kept = {use}; kept.server_info()"
    done = run(sys.executable, "-W", "error", "-c", script)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_private_server_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setenv("MODELKILN_BUILD_WORKERS", "many")
    with Client("") as kiln, pytest.raises(UnavailableError, match=r"did not start(.|\n)*MODELKILN_BUILD_WORKERS"):
        kiln.validate(MISH)


def test_a_private_server_dies_with_a_killed_owner_though_a_forked_child_lives(tmp_path):
    script = f"""
        import os, sys
        from modelkiln import Client
        kiln = Client(cache_dir={str(tmp_path)!r})
        kiln.validate({str(MISH)!r})
        if os.fork() == 0:
            print(os.getpid(), kiln.validate({str(MISH)!r}).parameter_count, flush=True)
        sys.stdin.read()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        child, count = map(int, owner.stdout.readline().split())
        (server,) = [each for each in psutil.Process(owner.pid).children() if each.pid != child]
        os.kill(owner.pid, signal.SIGKILL)
        wait_until(lambda: is_gone(server))
        assert count == 178
        assert not is_gone(psutil.Process(child))


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "with a call in flight"])
def test_a_client_works_on_both_sides_of_a_fork(server_address, tmp_path, busy):
    script = f"""
        import multiprocessing, threading
        from modelkiln import Client
        kiln = Client({server_address!r}, timeout=60)
        def count(_):
            return kiln.validate({str(MISH)!r}).parameter_count
        count(0)
        started, go_on = threading.Event(), threading.Event()
        def pause(event):
            if event.stage == "downloading":
                started.set()
                go_on.wait()
        other = threading.Thread(target=lambda: print(len(kiln.compile({LARGE}, output="out", progress=pause).paths)))
        if {busy}:
            other.start()
            started.wait()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(count, range(4)).get(60), count(0))
        go_on.set()
    """
    printed = succeed(sys.executable, "-c", textwrap.dedent(script), cwd=tmp_path)
    assert printed == "[178, 178, 178, 178] 178\n" + "2\n" * busy


def test_a_client_can_be_sent_to_a_spawned_process(kiln):
    with pickle.loads(pickle.dumps(kiln)) as copy:
        assert repr(copy) == repr(kiln)
        assert copy.validate(MISH).valid


def test_settings_come_from_variables_and_are_checked(server_address, monkeypatch):
    monkeypatch.setenv("MODELKILN_SERVER", server_address)
    with Client() as kiln:
        assert repr(kiln) == f"<Client of the server at {server_address}>"
    with pytest.raises(InvalidRequestError, match="for a private server only"):
        Client(allow_factories=["mine:Layer"])
    monkeypatch.setenv("MODELKILN_TIMEOUT", "soon")
    with pytest.raises(InvalidRequestError, match=r"^MODELKILN_TIMEOUT must be a number of seconds above 0$"):
        Client()


def test_a_sweep_runs_concurrently_under_asyncio(server_address, tmp_path):
    async def sweep():
        async with AsyncClient(server_address, concurrency=8) as kiln:
            reports = await asyncio.gather(*(kiln.validate(chain(linear("fc", width))) for width in range(1, 41)))
            with pytest.raises(InvalidSpecError):
                await kiln.compile(BROKEN)
            return reports, await kiln.save(await kiln.compile(MISH), tmp_path)

    reports, paths = asyncio.run(sweep())
    assert [report.parameter_count for report in reports] == [9 * width for width in range(1, 41)]
    assert sorted(paths) == sorted(tmp_path.iterdir())


def test_cancelling_a_task_stops_its_download_and_leaves_nothing(server_address, tmp_path):
    async def cancel(proxy):
        async with AsyncClient(proxy.address) as kiln:
            task = asyncio.create_task(kiln.compile(LARGE, output=tmp_path))
            await asyncio.to_thread(wait_until, lambda: proxy.stalled and list(tmp_path.iterdir()))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert not list(tmp_path.iterdir())

    with Proxy(server_address, stall_at=6 << 20) as proxy:
        asyncio.run(cancel(proxy))


@pytest.mark.parametrize("name", ["#?%41 é\n\udcff", "a,b"], ids=["escaped", "comma"])
def test_a_private_server_takes_any_temporary_folder(name, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        (folder := Path(short, name)).mkdir()
        monkeypatch.setenv("TMPDIR", f"/{folder}")
        with Client("", retries=0) as kiln:
            assert kiln.validate(MISH).valid
        assert list(Path(short).rglob("*")) == [folder]
