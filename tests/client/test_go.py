"""The .proto files generate Go with no options. buf stands in for protoc, and runs the same plugin."""

import json
import sys
from pathlib import Path

import pytest

from tests.client.helpers import ROOT, succeed
from tests.deploy.programs import program


@pytest.mark.integration
def test_every_file_goes_into_one_go_package(tmp_path):
    template = {"version": "v2", "plugins": [{"local": program("protoc-gen-go"), "out": str(tmp_path)}]}
    succeed(Path(sys.executable).with_name("buf"), "generate", "--template", json.dumps(template), cwd=ROOT)
    written = list(tmp_path.glob("modelkiln/v1/*.pb.go"))
    assert len(written) == len(list(ROOT.glob("proto/modelkiln/v1/*.proto")))
    assert all("\npackage modelkilnv1\n" in path.read_text() for path in written)
