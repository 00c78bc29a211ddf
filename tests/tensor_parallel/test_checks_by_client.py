"""A mesh in `validate`, and a plan's way through the notations."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from modelkiln import Client, Document
from modelkiln.builder import Block, Input, Layer, Model, open_model
from modelkiln.errors import InvalidRequestError, ServerError
from modelkiln.v1 import compiler_pb2, compiler_pb2_grpc, report_pb2
from tests.client.helpers import run, succeed
from tests.support import planned
from tests.tensor_parallel.test_checks import ATTENTION, EXPERTS, linear, mlp, styles


def codes(report):
    return [each.code for each in report.diagnostics]


def test_validate_checks_the_degree(kiln):
    spec = Document(ATTENTION)
    assert kiln.validate(spec, mesh={"dp": 3, "tp": 2}).valid
    assert codes(kiln.validate(spec, mesh="tp=4")) == ["indivisible"]
    assert kiln.validate(spec, mesh={"dp": 4}).valid


@pytest.mark.integration
def test_the_command_line_takes_a_mesh(server_address):
    command = (sys.executable, "-m", "modelkiln", "validate", "llama", "--server", server_address, "--mesh")
    assert "splits among 3 ranks" in succeed(*command, "tp=3")
    refused = run(*command, "dp=4,tp=2")
    assert refused.returncode == 1
    assert "9 heads do not divide among 2 ranks" in refused.stdout


@pytest.mark.parametrize("mesh", [{"tp": 0}, {"ep": 2}])
def test_the_server_refuses_a_wrong_mesh(kiln, mesh):
    request = compiler_pb2.ValidateRequest(source=compiler_pb2.ModelSource(preset="llama"), mesh=mesh)
    with pytest.raises(InvalidRequestError, match="mesh"):
        kiln._call(lambda stub: stub.Validate, request, None)


def test_a_server_that_skips_the_mesh_is_not_taken_for_a_yes():
    class Older(compiler_pb2_grpc.ModelCompilerServicer):
        def Validate(self, request, context):
            return compiler_pb2.ValidateResponse(report=report_pb2.Report(valid=True))

    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        compiler_pb2_grpc.add_ModelCompilerServicer_to_server(Older(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with Client(f"127.0.0.1:{port}") as older:
                assert older.validate("llama", mesh={"dp": 2}).valid
                with pytest.raises(ServerError, match="too old to check tensor parallelism"):
                    older.validate("llama", mesh={"tp": 2})
        finally:
            server.stop(None).wait()


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("spec", [ATTENTION, EXPERTS], ids=["attention", "experts"])
def test_convert_keeps_the_plan(kiln, spec, expanded):
    converted = kiln.convert(Document(spec), expanded=expanded)
    assert not converted.warnings
    assert styles(converted.text) == styles(spec)


def test_convert_says_when_it_leaves_the_plan_out(kiln):
    norm = {"Norm": {"nodes": [{"expr": "softmax(x, -1)"}]}}
    gathered = mlp({"id": "norm", "type": "Norm"}, plan={"norm": "gathered"}, blocks=norm)
    assert kiln.validate(gathered, mesh={"tp": 2}).valid
    for converted in (kiln.convert(gathered, expanded=True), kiln.convert(mlp(), "mlnode")):
        assert [each.code for each in converted.warnings] == ["left-out"]
        assert not planned(converted.text).has_tensor_parallel


def test_a_flat_plan_names_each_use_of_a_shared_layer(kiln):
    spec = mlp(linear("twin", 12, inputs="x", share="one"), {"expr": "up * twin"}, plan={"twin": "columns"})
    spec["nodes"][0]["share"] = "one"
    assert styles(kiln.convert(spec, expanded=True).text) == styles(spec)


def test_the_builder_writes_and_keeps_a_plan(kiln):
    x = Input("x", ["B", 8])
    y = Layer("Linear", "down", out_features=8)(Layer("Linear", "up", out_features=6)(x))
    block = Block("MLP", x, y, tensor_parallel={"up": "columns", "down": "rows"})
    built = Model(x, Layer(block, "mlp")(x))
    assert built.to_proto().version == 3
    for model in (built, open_model(kiln, built)):
        assert kiln.validate(model, mesh={"tp": 3}).valid
        assert "indivisible" in codes(kiln.validate(model, mesh={"tp": 4}))
    assert codes(kiln.validate(Model(x, Layer(block, "mlp")(x), tensor_parallel={"mlp": None}), mesh="tp=3")) == [
        "invalid-plan"
    ]


@pytest.mark.integration
def test_a_manifest_holds_the_plan(kiln):
    manifest = kiln.compile(mlp(), ["recipe"]).manifest
    assert json.loads(manifest.spec_json)["tensor_parallel"] == {"up": "columns", "down": "rows"}
