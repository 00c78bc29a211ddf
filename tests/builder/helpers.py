from modelkiln.v1 import compiler_pb2
from modelkiln_service.limits import Limits
from modelkiln_service.spec.protobuf import read_source
from tests.support import REGISTRY


def chain(tensor, *layers):
    for layer in layers:
        tensor = layer(tensor)
    return tensor


def spec_of(model):
    reading = read_source(compiler_pb2.ModelSource(spec=model.to_proto()), Limits(), REGISTRY.preset)
    assert reading.diagnostics == ()
    return reading.spec
