import pytest

from modelkiln.v1 import compiler_pb2, spec_pb2
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.spec.protobuf import read_source, write_value
from tests.spec import helpers
from tests.support import REGISTRY

RELU = {"component": {"type": "ReLU"}}


def read(limits=Limits(), **source):  # noqa: B008
    return read_source(compiler_pb2.ModelSource(**source), limits, REGISTRY.preset).spec


def refused(limits=Limits(), **source):  # noqa: B008
    try:
        found = read_source(compiler_pb2.ModelSource(**source), limits, REGISTRY.preset).diagnostics
    except DiagnosticError as error:
        found = error.diagnostics
    return [f"{each.field_path}: {each.code}: {each.message}" for each in found if each.is_error]


def test_values_keep_their_kinds_and_order():
    value = {"z": [64, 64.0, True, None, "", 2**63 - 1], "a": {}, "m": []}
    spec = read(spec={"model": {"nodes": [RELU]}}, overrides=[{"key": "k", "value": write_value(value)}])
    assert repr(spec.overrides[0].value) == repr(value)


def test_a_preset_takes_libraries_and_overrides_in_yaml():
    overrides = [{"key": "a", "text": text} for text in ("1e-5", "null", "{name: gat, heads: 8}", "on")]
    library = {"name": "mine.yaml", "content": b"blocks: {A: {nodes: [{expr: x}]}}"}
    spec = read(preset="tiny_gpt", overrides=overrides, libraries=[library])
    assert [override.value for override in spec.overrides] == [1e-5, None, {"name": "gat", "heads": 8}, "on"]
    assert spec.libraries[-1].blocks[0].name == "A"
    assert REGISTRY.preset("tiny_gpt").overrides == ()


def test_mistakes_name_their_protobuf_fields():
    params = [{"name": "p"}, {"name": "p"}]
    model = {
        "inputs": [{"name": "x", "contract": {"shape": {"dims": [{}]}}}, {"name": "y"}, {"name": "y"}],
        "nodes": [{"id": "a"}, {"component": {"type": "Dropout", "params": params}}],
    }
    assert refused(spec={"model": model}) == [
        "spec.model.inputs[2]: duplicate-key: the name y is given twice",
        "spec.model.inputs[0].shape.dims[0]: invalid-value: dims[0] must be a size or a size name, and is null",
        "spec.model.nodes[0]: missing-key: node a has neither a type nor an expr",
        "spec.model.nodes[1].component.params[1]: duplicate-key: the name p is given twice",
    ]


def test_requests_that_hold_no_model():
    assert refused() == [": not-a-spec: the request has no spec, document or preset"]
    assert refused(spec=spec_pb2.ModelSpec()) == ["spec.model.nodes: missing-key: the model has no nodes"]
    assert refused(spec={"version": 4}) == [
        "spec.version: unknown-version: the spec is in version 4 of the spec language, and this server reads 1"
    ]


def test_limits_hold_for_typed_specs():
    spec = {"model": {"nodes": [RELU, RELU], "metadata": [{"name": "a", "value": write_value([[[1]]])}]}}
    for name in ("max_spec_bytes", "max_nodes", "max_nesting"):
        assert name in refused(spec=spec, limits=Limits(**{name: 1}))[0]


def test_a_type_loses_its_surrounding_space_as_in_a_file():
    assert read(spec={"model": {"nodes": [{"component": {"type": "\tReLU "}}]}}).nodes[0].type == "ReLU"


@pytest.mark.parametrize(
    ("typed", "written", "field"),
    [
        ({"inputs": [{"ref": ""}]}, {"inputs": [""]}, "inputs[0].ref"),
        ({"inputs": [{"ref": "x", "port": " "}]}, {"inputs": {" ": "x"}}, "inputs[0].port"),
        ({"outputs": [""]}, {"outputs": [""]}, "outputs[0]"),
        ({"share": " "}, {"share": " "}, "share"),
        ({"ties": [{"target": "a"}]}, {"tie": {"": "a"}}, "ties[0].parameter"),
        ({"expect": {"dtype": " "}}, {"expect": {"dtype": " "}}, "expect.dtype"),
    ],
)
def test_a_blank_name_is_refused_as_in_a_file(typed, written, field):
    source = compiler_pb2.ModelSource(spec={"model": {"nodes": [RELU | typed]}})
    (found,) = read_source(source, Limits(), REGISTRY.preset).diagnostics
    (in_a_file,) = helpers.read({"modelkiln": 1, "nodes": [{"type": "ReLU", **written}]}).diagnostics
    assert (found.field_path, found.code) == (f"spec.model.nodes[0].{field}", in_a_file.code)


def test_a_null_condition_is_none_as_in_a_file():
    assert read(spec={"model": {"nodes": [RELU | {"when": {}}]}}).nodes[0].when is True
