"""ONNX Runtime's builds report to their makers unless told not to, and keep a device id and a queue for it."""

import pytest

from modelkiln import Client
from tests.support import EXAMPLES


@pytest.mark.integration
def test_a_server_that_builds_onnx_starts_no_telemetry(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MODELKILN_CACHE_DIR", str(tmp_path / "kiln"))
    for name in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI", "GITHUB_ACTIONS"):
        monkeypatch.delenv(name, raising=False)
    with Client("") as kiln:
        assert not kiln.compile(EXAMPLES / "mish.yaml", ["onnx"]).cache_hit
    assert not list(tmp_path.rglob("*onnxruntime*"))
