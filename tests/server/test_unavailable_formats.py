"""A server whose torch cannot make a format says so, and blames no model."""

import json
import os
import sys

import psutil
import pytest

from modelkiln import BuildError, Client
from tests.client.helpers import MISH, succeed
from tests.server.harness import wait_for

pytestmark = pytest.mark.integration

# As a later torch might be: one more private name is gone.
LOSE_A_NAME = """
import sys
if "modelkiln_service.server.workers.main" in sys.orig_argv:
    import torch.jit._script
    del torch.jit._script.call_prepare_scriptable_func
"""


def test_a_format_that_torch_cannot_make_is_left_out_with_its_reason(start, tmp_path):
    server = start("--prewarm", PYTORCH_JIT="0")
    (line,) = wait_for(lambda: server.logged("a format is unavailable"))
    with Client(server.address) as kiln:
        info = kiln.server_info()
        assert info.formats == ["safetensors", "python", "pt2", "onnx", "recipe", "sharded_safetensors", "huggingface"]
        assert info.unavailable_formats == {line["format"]: line["reason"]}
        assert line["reason"].startswith(f"this server cannot write torchscript with torch {info.versions['torch']}: ")
        assert "scripting is switched off by PYTORCH_JIT" in line["reason"]
        with pytest.raises(BuildError) as caught:
            kiln.compile(MISH, ["torchscript"], output=tmp_path / "out")
    (error,) = caught.value.diagnostics
    assert (error.code, error.node, f"{error.message}; {error.hint}") == ("format-unavailable", "", line["reason"])
    assert not [each for each in psutil.Process(server.process.pid).memory_maps() if "libtorch" in each.path]

    restarted = start(PYTORCH_JIT="0")
    command = [sys.executable, "-m", "modelkiln", "info", "--server", restarted.address]
    assert f"  not torchscript: {line['reason']}\n" in succeed(*command)
    assert json.loads(succeed(*command, "--json"))["unavailable_formats"] == info.unavailable_formats
    assert not restarted.workers(), "the answer is kept on disk"


def test_a_private_name_that_is_gone_costs_only_its_format(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LOSE_A_NAME)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with Client(start(PYTHONPATH=path).address) as kiln:
        ((name, reason),) = kiln.server_info().unavailable_formats.items()
        assert name == "torchscript"
        assert "call_prepare_scriptable_func" in reason
        assert kiln.compile(MISH, ["pt2"], output=tmp_path / "out").paths
