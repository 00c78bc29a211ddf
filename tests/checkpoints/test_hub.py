"""hf:// names, through the real huggingface_hub: against a small hub on loopback, and against a public model."""

import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file

from modelkiln.checkpoints import hub
from modelkiln.errors import AuthenticationError, InvalidRequestError, NotFoundError, UnavailableError

FIRST, SECOND = "1" * 40, "2" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})}
CLUTTER = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/tokenizer.json"]


def files(*names, **more):
    return {"config.json": "{}"} | {name: f"the file {name}" for name in names} | more


class Hub(BaseHTTPRequestHandler):
    """Serves one model, acme/tiny."""

    def do_GET(self):
        state, path = self.server, urlsplit(self.path).path
        found = re.fullmatch(r"(?:/api/models)?/(\w+/\w+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        repo, kind, revision, name = found.groups()
        commit = state.branches.get(revision := unquote(revision or "main"), revision)
        if repo != "acme/tiny":
            return self.send(401, "", {"X-Error-Code": "GatedRepo" if repo == "acme/gated" else "RepoNotFound"})
        if commit not in state.commits:
            return self.send(404, "", {"X-Error-Code": "RevisionNotFound"})
        held = state.commits[commit]
        ids = {name: hashlib.sha1(content.encode()).hexdigest() for name, content in held.items()}
        if kind == "resolve":
            if self.command == "GET":
                state.sent.append(name)
                state.branches |= state.pushed
            return self.send(200, held[name], {"X-Repo-Commit": commit, "ETag": f'"{ids[name]}"'})
        tree = [{"type": "file", "path": name, "oid": ids[name], "size": len(held[name])} for name in held]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in held]}
        return self.send(200, json.dumps(tree if kind == "tree" else info), {})

    do_HEAD = do_GET

    def send(self, status, body, headers):
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))


@pytest.fixture
def server(own_cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches, server.pushed, server.sent = {"main": FIRST, "refs/pr/1": SECOND, "a/b": SECOND}, {}, []
        server.commits = {
            FIRST: files(*CLUTTER, *SHARDS, "tokenizer.json", "generation_config.json", **INDEX),
            SECOND: files("model.safetensors", "text/config.json", "text/model.safetensors", "text/vocab.txt"),
        }
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "needs", "fetched"),
    [
        ("", {}, ["config.json"]),
        ("@main/", {"weights": True}, ["config.json", *SHARDS, *INDEX]),
        ("/config.json", {"extras": True}, ["config.json", "generation_config.json", "tokenizer.json"]),
        ("/model.safetensors.index.json", {"weights": True}, [*SHARDS, *INDEX]),
        ("/consolidated.safetensors@main", {"weights": True}, ["consolidated.safetensors"]),
        ("@refs/pr/1", {"weights": True}, ["config.json", "model.safetensors"]),
        ("@a%2Fb/text", {"weights": True}, ["text/config.json", "text/model.safetensors"]),
        (f"@{SECOND}/text", {"extras": True}, ["text/config.json", "text/vocab.txt"]),
    ],
)
def test_only_what_is_needed_is_fetched_and_only_once(server, name, needs, fetched, capsys, caplog):
    path = hub.fetch(f"hf://acme/tiny{name}", **needs)
    assert path.exists()
    assert hub.fetch(hub.name_of(path), **needs) == path
    assert sorted(server.sent) == fetched
    assert (*capsys.readouterr(), caplog.text) == ("", "", "")


def test_every_file_is_of_one_commit_even_if_the_branch_moves(server):
    server.pushed = {"main": SECOND}
    folder = hub.fetch("hf://acme/tiny", weights=True)
    assert hub.name_of(folder) == f"hf://acme/tiny@{FIRST}"
    assert {path.name for path in folder.iterdir()} == {"config.json", *SHARDS, *INDEX}


@pytest.mark.parametrize(
    ("held", "taken"),
    [
        (files("model.safetensors", *SHARDS, **INDEX), "model.safetensors"),
        (files("only.safetensors", "pytorch_model.bin"), "only.safetensors"),
        (
            files("model.safetensors", "w.safetensors", **{"config.json": '{"transformers_weights": "w.safetensors"}'}),
            "w.safetensors",
        ),
    ],
)
def test_one_checkpoint_is_chosen(server, held, taken):
    server.commits[FIRST] = held
    hub.fetch("hf://acme/tiny", weights=True)
    assert server.sent == ["config.json", taken]


def test_offline_the_cache_serves_what_it_has(server, monkeypatch):
    folder = hub.fetch("hf://acme/tiny", weights=True)
    hub.fetch("hf://acme/tiny@refs/pr/1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.fetch("hf://acme/tiny", weights=True) == folder
    for name in ("hf://acme/other", "hf://acme/tiny@refs/pr/1"):
        with pytest.raises(UnavailableError, match=f"^{name} is not all in the cache, and the hub is offline"):
            hub.fetch(name, weights=True)


@pytest.mark.parametrize(
    ("name", "held", "kind", "message"),
    [
        ("acme/absent", {}, NotFoundError, "the hub has no model acme/absent\n  hint: if it is private"),
        ("acme/gated", {}, AuthenticationError, "acme/gated is gated"),
        ("acme/tiny@v9", {}, NotFoundError, "acme/tiny has no revision 'v9' on the hub$"),
        ("acme/tiny", files("pytorch_model.bin"), InvalidRequestError, "only as a pickle, pytorch_model.bin"),
        ("acme/tiny/model.pt", {}, InvalidRequestError, "is a pickle"),
        ("acme/tiny", files(), NotFoundError, "holds no weights\n  hint: for seeded weights"),
        ("acme/tiny", files("a.safetensors", "b.safetensors"), InvalidRequestError, "holds several checkpoints"),
        *[(name, {}, InvalidRequestError, "is not the name") for name in ("", "gpt2", "a/b@", "a/b/../c", "a/b--c")],
    ],
)
def test_each_failure_has_one_message_and_fetches_no_weights(server, name, held, kind, message):
    server.commits[FIRST] = held
    with pytest.raises(kind, match=message):
        hub.fetch(f"hf://{name}", weights=True)
    assert server.sent in ([], ["config.json"])


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InvalidRequestError, match=r"needs huggingface_hub.*\n  hint: pip install 'modelkiln\[hub\]'"):
        hub.fetch("hf://acme/tiny")


@pytest.mark.integration
def test_a_public_model(own_cache):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    folder = hub.fetch(f"hf://{repo}")
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    assert hub.name_of(folder) == f"hf://{repo}@{huggingface_hub.HfApi().model_info(repo).sha}"
    assert hub.fetch(hub.name_of(folder), weights=True, extras=True) == folder
    assert {"model.safetensors", "tokenizer.json", "vocab.txt"} < {path.name for path in folder.iterdir()}
    assert not (folder / "README.md").exists()
    with pytest.raises(NotFoundError, match="revision 'no-such-branch'"):
        hub.fetch(f"hf://{repo}@no-such-branch")


@pytest.mark.integration
def test_a_public_model_is_a_spec_and_its_weights(kiln, own_cache, tmp_path):
    name = "hf://sentence-transformers/all-MiniLM-L6-v2@main"
    assert kiln.validate(name).valid
    assert not list(tmp_path.rglob("*.safetensors"))
    key, loaded = "encoder.layer.5.output.dense.weight", kiln.load(name).state_dict()
    assert loaded[key].equal(load_file(hub.fetch(name) / "model.safetensors")[key])
    kiln.compile(f"{name}/config.json", ["huggingface"], weights=loaded, output=tmp_path / "out")
    assert {"config.json", "tokenizer.json", "vocab.txt"} < {path.name for path in (tmp_path / "out").iterdir()}
