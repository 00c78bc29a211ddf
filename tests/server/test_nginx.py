"""The real client and real servers, with a real nginx between them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from modelkiln import Client, ServerError
from modelkiln.requests import Document
from tests.server.harness import digest_of, document, linear, of_megabytes, wait_for
from tests.server.nginx import nginx

pytestmark = pytest.mark.integration


def spec(source):
    return Document(source.document.content.decode())


@pytest.mark.parametrize("call", ["compile", "save", "read_tensors"])
def test_a_download_resumes_when_nginx_loses_its_upstream(start, tmp_path, call):
    servers = [start(), start()]
    with Client(servers[0].address) as direct:
        checkpoint = direct.compile(spec(of_megabytes(80)), output=tmp_path / "checkpoint").paths[0]
        manifest = direct.compile(spec(of_megabytes(80)), weights=checkpoint).manifest
        expected = direct.read_tensors(manifest, ["fc.weight"])["fc.weight"]
    killed = []

    def kill_the_sender(progress):
        if progress.stage == "downloading" and progress.done_bytes > 10e6 and not killed:
            killed.append(next(each for each in servers if each.metric("requests_in_flight")))
            killed[0].process.kill()

    with nginx(tmp_path / "nginx", [each.address for each in servers]) as address, Client(address) as kiln:
        if call == "read_tensors":
            read = kiln.read_tensors(manifest, ["fc.weight"], progress=kill_the_sender)
            assert torch.equal(read["fc.weight"], expected)
        else:
            if call == "compile":
                paths = kiln.compile(manifest, output=tmp_path / "out", progress=kill_the_sender).paths
            else:
                paths = kiln.compile(manifest).save(tmp_path / "out", progress=kill_the_sender)
            assert digest_of(paths[0].read_bytes()) == manifest.files[0].digest
    assert killed


def test_silences_longer_than_the_read_timeout_are_bridged_before_and_after_the_report(start, tmp_path):
    server = start("--analysis-workers=1", "--build-workers=1")
    layers = "".join(f"  - {{id: layer{number}, type: ReLU}}\n" for number in range(5000))
    large = document(f"modelkiln: 1\ninputs: {{x: {{shape: [B, 4]}}}}\nnodes:\n{layers}")
    server.validate(large)
    server.compile(linear())
    workers = server.workers()
    assert len(workers) == 2
    for worker in workers:
        worker.suspend()
        threading.Timer(8, worker.resume).start()
    with (
        nginx(tmp_path / "nginx", [server.address], read_timeout="4s") as address,
        Client(address, retries=0) as kiln,
        ThreadPoolExecutor() as threads,
    ):
        results = threads.map(lambda source: kiln.compile(spec(source), seed=1), [large, linear()])
        assert all(result.manifest.files for result in results)


def test_a_checkpoint_is_uploaded_and_a_crash_is_not_taken_for_a_lost_upstream(start, tmp_path):
    server = start()
    with nginx(tmp_path / "nginx", [server.address]) as address, Client(address) as kiln:
        checkpoint = kiln.compile(spec(of_megabytes(20)), dtype="float16", output=tmp_path / "out").paths[0]
        server.blob(digest_of(checkpoint.read_bytes())).unlink()
        assert kiln.compile(spec(of_megabytes(20)), weights=checkpoint).manifest.checkpoint
        assert server.metric("received_bytes_total") == checkpoint.stat().st_size

        def crash(progress):
            if progress.stage == "building":
                for worker in wait_for(server.workers):
                    worker.kill()

        with pytest.raises(ServerError, match="a worker died during this job"):
            kiln.compile(spec(of_megabytes(2000)), progress=crash)
