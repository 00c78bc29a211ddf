"""An HTTP proxy on loopback, in front of an S3 server, that can throttle, stall and refuse requests."""

import http.client
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_ERRORS = {503: "SlowDown", 403: "AccessDenied"}


class StoreProxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None to forward a request, 503 or 403 to refuse it, or a float of seconds to wait."""

    request_queue_size = 256

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(endpoint).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.missing_status = 404
        self.requests = []
        """The method, path, headers and size of the reply, of each that was forwarded."""
        self.faults = 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has timed out has closed its end."""

    def bytes_read(self, digest):
        wanted = f"blobs/{digest.removeprefix('sha256:')}"
        return sum(size for method, path, _, size in self.requests if method == "GET" and wanted in path)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.fault(self.command, self.path)
        proxy.faults += fault is not None
        if isinstance(fault, int):
            return self.refuse(fault)
        if fault and proxy.closing.wait(fault):
            return None
        with closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            content = reply.read()
        proxy.requests.append((self.command, self.path, self.headers, len(content)))
        if reply.status == 404 != proxy.missing_status:
            return self.refuse(proxy.missing_status)
        headers = {name: value for name, value in reply.getheaders() if name.lower() != "transfer-encoding"}
        return self.answer(reply.status, {"Content-Length": len(content)} | headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def refuse(self, status):
        content = f"<Error><Code>{_ERRORS[status]}</Code></Error>".encode()
        self.answer(status, {"Content-Length": len(content)}, content)

    def answer(self, status, headers, content):
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *arguments):
        pass
