"""Specs, a real server with chosen flags, and a TCP proxy that can cut, damage and count what a server sends."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
MISH = EXAMPLES / "mish.yaml"
LLAMA = EXAMPLES / "llama.yaml"
TINY_LLAMA = {"vocab": 64, "width": 32, "hidden": 48, "depth": 2, "heads": 4, "kv_heads": 2}


def chain(*nodes, shape=("B", 8), **more):
    return {"modelkiln": 1, "inputs": {"x": {"shape": list(shape)}}, "nodes": list(nodes), **more}


def linear(id, out_features, **params):
    return {"id": id, "type": "Linear", "params": {"out_features": out_features, **params}}


# 12 MiB, so that it takes several chunks.
LARGE = chain(linear("first", 1024), linear("second", 2048), shape=("B", 1024))
BROKEN = chain(linear("first", 4), linear("second", 2, in_features=5))


def run(*command, env=None, stdin="", cwd=None, timeout=300):
    return subprocess.run(
        [str(part) for part in command],
        env=os.environ | (env or {}),
        input=stdin,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(*arguments, server, ranks=2):
    launcher = Path(__file__).with_name("loopback_torchrun.py")
    environment = {"MODELKILN_SERVER": server, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return succeed(sys.executable, launcher, f"--nproc-per-node={ranks}", *arguments, env=environment)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextmanager
def closed_port():
    """An address that is ours, and refuses every connection."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextmanager
def serving(folder, *flags, python=sys.executable):
    """Runs `modelkiln serve`, and yields the fields of its "listening" line."""
    folder.mkdir(exist_ok=True)
    log = folder / "server.log"
    command = [python, "-m", "modelkiln", "serve", "--listen=127.0.0.1:0", "--no-prewarm", *map(str, flags)]
    with log.open("w") as stderr:
        server = subprocess.Popen([*command, f"--cache-dir={folder}"], stderr=stderr)
    try:
        wait_until(lambda: '"listening"' in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        yield next(json.loads(line) for line in log.read_text().splitlines() if '"listening"' in line)
    finally:
        server.terminate()
        server.wait(60)


class Proxy:
    """Forwards to a server. Each fault is used once, when that many bytes in all have come from the server.

    `cut_sending_at` counts the client's bytes instead.
    """

    def __init__(self, target, cut_at=(), flip_at=(), stall_at=None, cut_sending_at=()):
        host, _, rest = target.partition(":")
        self._family, self._target = (socket.AF_UNIX, rest) if host == "unix" else (socket.AF_INET, (host, int(rest)))
        self.cut_at, self.flip_at, self.stall_at = list(cut_at), list(flip_at), stall_at
        self.cut_sending_at = list(cut_sending_at)
        self.received = []
        """Bytes from the server, for each connection."""
        self.sent = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._accept)]

    @property
    def total(self):
        return sum(self.received)

    @property
    def stalled(self):
        return self.stall_at is not None and self.total >= self.stall_at

    def cut_where_stalled(self):
        if self.stall_at is not None:
            self.cut_at, self.stall_at = [self.stall_at], None

    def __enter__(self):
        self._threads[0].start()
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _accept(self):
        while not self._stopping.is_set():
            if select.select([self._listener], [], [], 0.02)[0]:
                client, _ = self._listener.accept()
                self.received.append(0)
                self._threads.append(threading.Thread(target=self._forward, args=(client, len(self.received) - 1)))
                self._threads[-1].start()

    def _forward(self, client, index):
        with suppress(OSError), client, socket.socket(self._family) as server:
            server.connect(self._target)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._stopping.is_set():
                for source in select.select([client] if self.stalled else [client, server], [], [], 0.02)[0]:
                    if not (data := bytearray(source.recv(1 << 16))):
                        return
                    if source is client:
                        self.sent += len(data)
                        if self.cut_sending_at and self.cut_sending_at[0] < self.sent:
                            self.cut_sending_at.pop(0)
                            return
                        server.sendall(data)
                        continue
                    before = self.total
                    self.received[index] += len(data)
                    if self.flip_at and self.flip_at[0] < self.total:
                        data[self.flip_at.pop(0) - before] ^= 0xFF
                    if self.cut_at and self.cut_at[0] < self.total:
                        client.sendall(data[: max(self.cut_at.pop(0) - before, 0)])
                        return
                    client.sendall(data)
