import json

import psutil
import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from modelkiln.v1 import compiler_pb2 as pb
from tests.server.harness import document, linear, refused, wait_for

DOUBLING = """
import torch
from modelkiln.plugins import layer

@layer("Doubling")
class Doubling(torch.nn.Module):
    def forward(self, x):
        return torch.cat([x, x], -1)
"""


def chain(count):
    nodes = [{"id": f"n{n}", "type": "Linear", "params": {"out_features": 4}} for n in range(count)]
    return document(json.dumps({"modelkiln": 1, "inputs": {"x": {"shape": ["B", 4]}}, "nodes": nodes}))


def test_validate_gives_shapes_counts_and_on_request_nodes(server):
    report = server.validate(linear(8, 4))
    assert (report.valid, report.parameter_count, report.weight_bytes, list(report.nodes)) == (True, 36, 144, [])
    assert [size.expression or size.value for size in report.outputs[0].shape] == ["B", 4]

    sized = server.validate(linear(8, 4), sizes={"B": 3}, include_nodes=True, dtype="float16")
    assert [size.value for size in sized.outputs[0].shape] == [3, 4]
    assert (sized.macs.value, sized.weight_bytes) == (96, 72)
    assert [(node.path, node.type, node.parameter_count) for node in sized.nodes] == [("fc", "Linear", 36)]


@pytest.mark.parametrize("source", [pb.ModelSource(), document(""), document("a: ["), pb.ModelSource(preset="none")])
def test_what_is_no_spec_is_an_ok_reply_that_says_so(server, source):
    report = server.validate(source, include_nodes=True)
    assert not report.valid
    assert len(report.diagnostics) == 1


def test_bytes_that_are_no_message_are_an_invalid_argument(server):
    with refused(StatusCode.INVALID_ARGUMENT):
        server.channel.unary_unary("/modelkiln.v1.ModelCompiler/Validate")(b"\xff\xff\xff")


@pytest.mark.parametrize("count", [1600, 3000], ids=["small and costly", "large"])
def test_a_big_spec_goes_to_a_worker_once_and_neither_process_loads_torch(server, count):
    def jobs():
        return server.metric("queue_duration_seconds_count", pool="analysis")

    source = chain(count)
    source.document.content = source.document.content.replace(b" ", b"")
    before = jobs()
    assert [server.validate(source).parameter_count for _ in range(2)] == [20 * count] * 2
    assert jobs() == before + 1
    for process in [psutil.Process(server.process.pid), *server.workers()]:
        assert not any("libtorch" in mapped.path for mapped in process.memory_maps())


def test_a_costly_estimate_goes_straight_to_a_build_worker_and_once(start):
    server = start("--no-prewarm")
    request = pb.EstimateRequest(source=pb.ModelSource(preset="llama"), sizes={"B": 1, "T": 8})
    request.source.overrides.add(key="depth", text="100")
    first, second = (server.stub.Estimate(request) for _ in range(2))
    assert first == second
    assert first.estimate.training.gradient_bytes == 4 * first.report.parameter_count > 0
    assert [server.metric("queue_duration_seconds_count", pool=pool) for pool in ("analysis", "build")] == [0, 1]


def test_a_spec_that_must_be_probed_goes_on_to_a_build_worker(start, tmp_path):
    def validate(count, width):
        """The result's width, and the jobs that each pool has had so far."""
        spec = json.loads(chain(count).document.content)
        spec["nodes"] += [{"type": "Linear", "params": {"out_features": width}}, {"type": "Doubling"}]
        (output,) = server.validate(document(json.dumps(spec))).outputs
        jobs = [server.metric("queue_duration_seconds_count", pool=pool) for pool in ("analysis", "build")]
        return output.shape[-1].value, jobs

    (library := tmp_path / "library").mkdir()
    (library / "doubling.py").write_text(DOUBLING)
    server = start("--no-prewarm", f"--library-folder={library}")
    assert validate(1, 5) == (10, [0, 1])
    assert validate(3000, 6) == (12, [1, 2])
    assert validate(2, 5) == (10, [1, 2])  # The probe is cached, so the front process answers.


def test_a_converted_spec_has_the_same_cache_key(server):
    digest = server.compile(linear(), omit_chunks=True).result.manifest.plan_digest
    for notation, expanded in [("json", False), ("yaml", True)]:
        reply = server.stub.Convert(pb.ConvertRequest(source=linear(), notation=notation, expanded=expanded))
        result = server.compile(pb.ModelSource(document=reply.document), omit_chunks=True).result
        assert (result.cache_hit, result.manifest.plan_digest) == (True, digest)


def test_convert_explains_instead_of_writing(server):
    reply = server.stub.Convert(pb.ConvertRequest(source=document("modelkiln: 2"), notation="json"))
    assert not reply.HasField("document")
    assert [each.code for each in reply.diagnostics] == ["unknown-version"]
    with refused(StatusCode.INVALID_ARGUMENT, "there is no notation 'xml': choose from yaml, json, mlnode"):
        server.stub.Convert(pb.ConvertRequest(source=linear(), notation="xml"))


def test_the_registry_is_listed_and_described(server):
    norms = server.stub.ListComponents(pb.ListComponentsRequest(role="norm")).components
    assert {each.role for each in norms} == {"norm"}
    assert "rmsnorm" in [each.name for each in norms]
    component = server.stub.GetComponent(pb.GetComponentRequest(name="Linear")).component
    assert "out_features" in json.loads(component.params_schema_json)["required"]
    with refused(StatusCode.NOT_FOUND, "there is no component named 'Conv2dd'; did you mean Conv2d?"):
        server.stub.GetComponent(pb.GetComponentRequest(name="Conv2dd"))
    with refused(StatusCode.NOT_FOUND):
        server.stub.GetComponent(pb.GetComponentRequest(name="Linear@2"))
    with refused(StatusCode.INVALID_ARGUMENT):
        server.stub.ListComponents(pb.ListComponentsRequest(role="hero"))
    assert wait_for(lambda: server.metric("registry_components")) > len(norms)


def test_server_info_has_the_versions_and_the_limits(server):
    info = server.stub.GetServerInfo(pb.GetServerInfoRequest())
    assert {"modelkiln", "torch", "numpy"} <= set(info.versions)
    assert {"safetensors", "torchscript", "python"} <= set(info.formats)
    expected = {"max_spec_bytes": 32 << 20, "max_nodes": 200_000, "max_nesting": 32, "max_build_seconds": 600}
    assert expected.items() <= dict(info.limits).items()


def test_health_and_reflection_are_the_standard_ones(server):
    assert [server.health(name) for name in ("", "modelkiln.v1.ModelCompiler", "liveness")] == ["SERVING"] * 3
    database = ProtoReflectionDescriptorDatabase(server.channel)
    assert "modelkiln.v1.ModelCompiler" in database.get_services()
    assert database.FindFileContainingSymbol("modelkiln.v1.ModelCompiler").name == "modelkiln/v1/compiler.proto"


def test_a_call_is_logged_and_counted_under_its_request_id(server):
    def call_with(request_id):
        _, call = server.stub.GetServerInfo.with_call(
            pb.GetServerInfoRequest(), metadata=[("x-request-id", request_id)]
        )
        return dict(call.trailing_metadata())["x-request-id"]

    before = server.metric("requests_total", method="GetServerInfo", code="OK")
    assert call_with("job-7/rank-0") == "job-7/rank-0"
    assert call_with('"}, {"forged": "').isalnum()
    (line,) = wait_for(lambda: [each for each in server.logged("call ended") if each["request_id"] == "job-7/rank-0"])
    assert (line["method"], line["code"], line["level"]) == ("GetServerInfo", "OK", "info")
    assert server.metric("requests_total", method="GetServerInfo", code="OK") == before + 2
