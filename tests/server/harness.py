"""A real server in a process of its own, and the barest client that can check what it sends."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub

COMMAND = [sys.executable, "-m", "modelkiln_service.server"]
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
PATIENCE_SECONDS = 120
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment(**variables):
    """Without the settings and cloud credentials of whoever runs the tests."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("MODELKILN_", "AWS_"))} | variables


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def http_get(url):
    with _NO_PROXY.open(url, timeout=PATIENCE_SECONDS) as reply:
        return reply.read().decode()


def document(text, name="model.yaml"):
    return pb.ModelSource(document=pb.Document(name=name, content=text.encode()))


def linear(inputs=8, outputs=4):
    return document(
        f"modelkiln: 1\ninputs: {{x: {{shape: [B, {inputs}]}}}}\n"
        f"nodes: [{{id: fc, type: Linear, params: {{out_features: {outputs}}}}}]\n"
    )


def of_megabytes(count):
    return linear(512, 512 * count)


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@contextmanager
def refused(code, message=None):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code() is code, caught.value.details()
    assert message is None or caught.value.details() == message


def pushback_ms(error):
    return dict(error.trailing_metadata()).get("grpc-retry-pushback-ms")


@dataclass
class Compiled:
    events: list = field(default_factory=list)
    starts: list = field(default_factory=list)
    files: dict = field(default_factory=dict)
    result: pb.CompileResult | None = None

    def take(self, stream):
        for event in stream:
            self.events.append(kind := event.WhichOneof("event"))
            if kind == "file":
                self.starts.append(event.file)
                self.files[event.file.name] = bytearray()
            elif kind == "chunk":
                assert event.chunk.offset_bytes == len(self.files[event.chunk.name])
                self.files[event.chunk.name] += event.chunk.data
            elif kind == "result":
                self.result = event.result
        assert digest_of(self.result.manifest_json) == self.result.manifest_digest
        for file in self.result.manifest.files:
            assert file.name not in self.files or digest_of(self.files[file.name]) == file.digest
        return self

    @property
    def digest(self):
        (file,) = self.result.manifest.files
        return file.digest


class Server:
    def __init__(self, folder, *flags, prefix=(), **variables):
        folder.mkdir(exist_ok=True)
        self.cache = folder / "cache"
        self.blobs = self.cache / "store-v1" / "blobs"
        self.log_file = folder / f"log-{time.monotonic_ns()}"
        ours = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", f"--cache-dir={self.cache}", "--no-prewarm"]
        with self.log_file.open("wb") as log:
            variables = environment(XDG_CONFIG_HOME=str(folder), **variables)
            self.process = subprocess.Popen([*prefix, *COMMAND, *ours, *flags], stderr=log, env=variables)
        self._channels = []

    def wait_until_listening(self):
        def listening():
            assert self.process.poll() is None, self.log_file.read_text()
            return '"listening"' in self.log_file.read_text() and self.logged("listening")

        (self.started,) = wait_for(listening)
        self.address = self.started["address"]
        self.channel = self.connect()
        self.stub = ModelCompilerStub(self.channel)
        return self

    def connect(self, credentials=None, address=None, options=()):
        options = [*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1), *options]
        address = address or self.address
        self._channels.append(
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        return self._channels[-1]

    def stop(self):
        for channel in self._channels:
            channel.close()
        self.process.kill()
        self.process.wait()

    def logged(self, message):
        lines = map(json.loads, self.log_file.read_text().split("\n")[:-1])
        return [line for line in lines if line["message"] == message]

    def health(self, service="", channel=None):
        check = health_pb2_grpc.HealthStub(channel or self.channel).Check
        reply = check(health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE_SECONDS)
        return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(http_get(f"http://{self.started['metrics_address']}/metrics"))
        samples = [each for family in families for each in family.samples if each.name == f"modelkiln_{name}"]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def workers(self):
        return [child for child in psutil.Process(self.process.pid).children() if not is_gone(child)]

    def staged_files(self):
        return [os.path.join(top, name) for top, _, names in os.walk(self.cache / "store-v1/staging") for name in names]  # noqa: PTH118

    def blob(self, digest):
        return self.blobs / digest.removeprefix("sha256:")

    def validate(self, source, **fields):
        return self.stub.Validate(pb.ValidateRequest(source=source, **fields), timeout=PATIENCE_SECONDS).report

    def start_compile(self, source=None, timeout=PATIENCE_SECONDS, **fields):
        return self.stub.Compile(pb.CompileRequest(source=source, **fields), timeout=timeout)

    def compile(self, source=None, **fields):
        return Compiled().take(self.start_compile(source, **fields))

    def read(self, digest, *ranges):
        ranges = [pb.ByteRange(offset_bytes=offset, size_bytes=size) for offset, size in ranges]
        replies = self.stub.ReadArtifact(pb.ReadArtifactRequest(digest=digest, ranges=ranges), timeout=PATIENCE_SECONDS)
        return b"".join(reply.data for reply in replies)

    def read_tensors(self, manifest_digest, *boxes, offset_bytes=0):
        """The replies. A box is a name, and then the arguments of `range` for each axis."""
        request = pb.ReadTensorsRequest(manifest_digest=manifest_digest, offset_bytes=offset_bytes)
        for name, *axes in boxes:
            ranges = [pb.AxisRange(**dict(zip(("start", "stop", "step"), axis, strict=False))) for axis in axes]
            request.boxes.add(name=name, ranges=ranges)
        return list(self.stub.ReadTensors(request, timeout=PATIENCE_SECONDS))

    def upload(self, data, digest=""):
        parts = [data[start : start + (1 << 20)] for start in range(0, len(data), 1 << 20)]
        messages = (pb.WriteArtifactRequest(data=part, digest=digest) for part in parts)
        return self.stub.WriteArtifact(messages, timeout=PATIENCE_SECONDS)

    @contextmanager
    def stalled_upload(self, opening):
        def messages():
            yield pb.WriteArtifactRequest(data=opening)
            ended.wait()

        ended = threading.Event()
        try:
            yield self.stub.WriteArtifact.future(messages(), timeout=PATIENCE_SECONDS)
        finally:
            ended.set()

    def freeze_a_build(self, megabytes=2000, **fields):
        """Starts a long build, and stops its worker in mid-write. Returns the call and that worker."""
        call = self.start_compile(of_megabytes(megabytes), **{"omit_chunks": True, **fields})
        next(event for event in call if event.progress.stage == "building")

        def writer():
            return next((w for w in self.workers() if any("staging" in file.path for file in w.open_files())), None)

        worker = wait_for(writer)
        worker.suspend()
        return call, worker


def flip_a_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 1]))
