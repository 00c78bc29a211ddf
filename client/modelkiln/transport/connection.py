"""The gRPC channel, opened lazily by each process that uses it.

That is what makes a client safe across fork: a child leaves its parent's channel alone, and opens its own. The parent's
must stay open meanwhile. Closing the last channel starts gRPC's shutdown on another thread, and a child that is forked
during it hangs.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from modelkiln.errors import FileError
from modelkiln.files import read_file
from modelkiln.private_server import PrivateServer
from modelkiln.settings import Settings
from modelkiln.transport.proxies import proxy_hint
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub

_OPTIONS = {
    # Reports and manifests grow with the model.
    "grpc.max_receive_message_length": -1,
    # Spread calls over every address of a name, or one pod would get them all.
    "grpc.lb_policy_name": "round_robin",
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # Notice a server that vanished in a long, silent build. Servers accept a ping every 10 seconds.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    # Retries are ours, since they resume streams. A short backoff keeps them from failing while the channel waits.
    "grpc.enable_retries": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Despite its name, the connect timeout.
    "grpc.min_reconnect_backoff_ms": 10_000,
    "grpc.use_local_subchannel_pool": 1,
}


class _Channel:
    def __init__(self, address: str, channel: grpc.Channel) -> None:
        self.address = address
        self.stub = ModelCompilerStub(channel)
        # For a client that is never closed. This runs before a private server is stopped, or gRPC would log the loss.
        self.close = weakref.finalize(self, channel.close)


class Connection:
    def __init__(self, settings: Settings, server: str | PrivateServer) -> None:
        self.settings = settings
        self.metadata = (("authorization", f"Bearer {settings.token}"),) if settings.token else ()
        self.server_inputs = {} if isinstance(server, str) else server.inputs
        self._lock = threading.Lock()
        self._users = 0
        self._closed = False
        self._channel: _Channel | None = None
        self._server = server  # After the channel, so that it is also collected after it.
        _CONNECTIONS.add(self)

    def __str__(self) -> str:
        return f"the server at {self._server}" if isinstance(self._server, str) else "the private server"

    def log_tail(self) -> str:
        return "" if isinstance(self._server, str) else self._server.log_tail()

    def proxy_hint(self) -> str:
        return proxy_hint(self._server) if isinstance(self._server, str) else ""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Holds the connection open. A closed one is reopened, and closed again afterwards."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                self._release_if_done()

    def stub(self) -> ModelCompilerStub:
        with self._lock:
            address = self._server if isinstance(self._server, str) else self._server.address()
            if self._channel is None or self._channel.address != address:
                self._close_channel()
                self._channel = _Channel(address, self._new_channel(address))
            return self._channel.stub

    def close(self) -> None:
        """Takes effect once the calls in flight have ended."""
        with self._lock:
            self._closed = True
            self._release_if_done()

    def _release_if_done(self) -> None:
        if self._closed and not self._users:
            self._close_channel()
            if isinstance(self._server, PrivateServer):
                self._server.stop()

    def _new_channel(self, address: str) -> grpc.Channel:
        settings, options = self.settings, list(_OPTIONS.items())
        if isinstance(self._server, PrivateServer):
            return grpc.insecure_channel(address, [*options, ("grpc.enable_http_proxy", 0)])
        if not settings.uses_tls:
            return grpc.insecure_channel(address, options)
        # Read each time, so that a channel opened later gets renewed certificates.
        paths = settings.ca_cert, settings.client_key, settings.client_cert
        pems = [_read_pem(path) if path else None for path in paths]
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options)

    def _close_channel(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def after_fork_in_child(self) -> None:
        # The channel is the parent's: closing it here would cut the parent's calls.
        if self._channel is not None:
            _ABANDONED.append(self._channel.close.detach())
        self._lock, self._users, self._channel = threading.Lock(), 0, None


def _read_pem(path: Path) -> bytes:
    """gRPC takes an empty file for none, and would then trust its default roots in place of the one authority."""
    if b"-----BEGIN " not in (content := read_file(path)):
        raise FileError(f"cannot read {path}: it holds no PEM certificate or key")
    return content


def _after_fork_in_child() -> None:
    for connection in list(_CONNECTIONS):
        connection.after_fork_in_child()


_CONNECTIONS: weakref.WeakSet[Connection] = weakref.WeakSet()
_ABANDONED: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
