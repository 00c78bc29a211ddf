"""Hub downloads stay within their bound in the server's cache folder, and the user's own cache is never pruned."""

import hashlib
import itertools
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import close_session, constants, hf_api

from modelkiln_service.registry import Registry, RegistrySettings
from modelkiln_service.registry.python.integrations import hf_hub

FILES = {"config.json": b"{}", "model.safetensors": bytes(100_000)}


class Hub(BaseHTTPRequestHandler):
    """Every model has the same files, at one commit."""

    def do_HEAD(self):
        content = FILES.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
        self.send_header("Content-Length", len(content or b""))
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "theirs"))
    settings = RegistrySettings(tmp_path / "ours", allowed_models=("owner/*",), max_hub_cache_bytes=250_000)
    registry, clock = Registry(settings, may_import=True), itertools.count(1)

    def fetch(name):
        for folder in sorted(tmp_path.glob("ours/hub-v1/*"), key=lambda path: path.stat().st_mtime_ns):
            os.utime(folder, (0, next(clock)))  # So that the order does not rest on the file system's resolution.
        return hf_hub.fetched_weights(registry, hf_hub.resolve(registry, f"owner/{name}", "model"))

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        close_session()
        yield fetch
        close_session()
        hub.shutdown()


def use(fetch, names):
    for name in names:
        with fetch(name) as folder:
            assert (folder / "model.safetensors").read_bytes() == FILES["model.safetensors"]


def models_in(folder):
    return "".join(sorted(path.parents[2].name[-1] for path in folder.rglob("snapshots/*/model.safetensors")))


def test_the_model_used_longest_ago_goes_first(fetch, tmp_path):
    use(fetch, "abac")
    assert models_in(tmp_path / "ours") == "ac"
    use(fetch, "b")
    assert models_in(tmp_path / "ours") == "bc"
    assert not (tmp_path / "theirs").exists()


def test_one_in_use_stays_and_its_download_goes_once_abandoned(fetch, tmp_path):
    with fetch("a") as folder:
        (download := folder.parents[1] / "blobs/0.incomplete").touch()
        use(fetch, "bcd")
        assert models_in(tmp_path / "ours") == "ad" and download.exists()
    use(fetch, "a")
    assert not download.exists()


def test_the_users_own_cache_is_used_and_never_pruned(fetch, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path))
        use(fetch, "abc")
    use(fetch, "adef")
    assert (models_in(tmp_path / "theirs"), models_in(tmp_path / "ours")) == ("abc", "ef")
