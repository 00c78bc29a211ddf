import json
import os
from functools import cache

from modelkiln.builder.reader import read_model
from modelkiln.v1 import compiler_pb2
from modelkiln_service.limits import Limits
from modelkiln_service.server.config.settings import read_settings
from modelkiln_service.server.jobs import queries
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.spec.protobuf import read_source
from tests.support import REGISTRY, document


def chain(tensor, *layers):
    for layer in layers:
        tensor = layer(tensor)
    return tensor


def spec_of(model):
    reading = read_source(compiler_pb2.ModelSource(spec=model.to_proto()), Limits(), REGISTRY.preset)
    assert reading.diagnostics == ()
    return reading.spec


@cache
def _context():
    return JobContext(read_settings(["--private"], os.environ))


def opened(spec, libraries=()):
    """What open_model gives, without a server process."""
    model, *others = (compiler_pb2.Document(content=document(each).content) for each in (spec, *libraries))
    source = compiler_pb2.ModelSource(document=model, libraries=others)
    request = compiler_pb2.ConvertRequest(source=source, notation="json", include_wiring=True)
    reply = compiler_pb2.ConvertResponse.FromString(queries.convert(request.SerializeToString(), _context()))
    assert reply.HasField("document"), reply.diagnostics
    return read_model(json.loads(reply.document.content), reply.wiring)
