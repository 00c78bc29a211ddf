"""Fuzz targets. Any bytes must give a spec or a diagnostic, and a spec must survive writing and rereading."""

import ast
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from fuzz.key_rules import check_key_rules
from fuzz.trace_mutations import mutate_trace
from fuzz.trees import LIMITS, mutate_tree
from modelkiln.builder import Block, Input, Layer, Model, Output, Param, formula
from modelkiln.v1 import compiler_pb2
from modelkiln_service.analysis import Options, analyse
from modelkiln_service.backends.source import lower
from modelkiln_service.capture import read_capture
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.families.reader import config_spec
from modelkiln_service.limits import Limits
from modelkiln_service.registry import Registry
from modelkiln_service.spec.protobuf import read_source, write_value
from modelkiln_service.spec.reading import Document, OuterReaders, read_library, read_model
from modelkiln_service.spec.writing import write_spec

SEEDS = Path(__file__).parent / "seeds"
OUTER_READERS = OuterReaders(partial(config_spec, dict), read_capture)


def check_file(content: bytes) -> bool:
    """As a model, half of the time with itself for a library; and as a library."""
    document = Document("fuzzed.json", content)
    accepted = _check(lambda: read_model(document, LIMITS, [document] if len(content) % 2 else []))
    with suppress(DiagnosticError):
        read_library(document, LIMITS)
    return accepted


def check_request(content: bytes) -> bool:
    try:
        source = compiler_pb2.ModelSource.FromString(content)
    except DecodeError:
        return False
    return _check(lambda: read_source(source, LIMITS, _find_preset))


def check_config(content: bytes, family: bytes = b"") -> bool:
    libraries = [compiler_pb2.Document(name="family.yaml", content=family)] if family else []
    source = compiler_pb2.ModelSource(document={"name": "config.json", "content": content}, libraries=libraries)
    return _check(lambda: read_source(source, LIMITS, _find_preset, OUTER_READERS))


def check_capture(content: bytes) -> bool:
    """Its spec has passed none of the native reader's checks, so it must also get through analysis and into Python."""

    def read():
        source = compiler_pb2.ModelSource(document={"name": "capture.json", "content": content})
        reading = read_source(source, LIMITS, _find_preset, OUTER_READERS)
        if (analysis := analyse(reading.spec, Registry(), LIMITS, Options())).valid:
            ast.parse(lower(analysis.plan))
        return reading

    return _check(read)


def _find_preset(name):
    return read_model(Document(name, (SEEDS / "everything.yaml").read_bytes()), LIMITS).spec


def _check(read) -> bool:
    try:
        reading = read()
    except DiagnosticError as error:
        assert any(diagnostic.is_error for diagnostic in error.diagnostics)
        repr(error.diagnostics).encode()
        return False
    for node in reading.spec.nodes:
        assert node.origin.at("params", "any").line >= 0
        write_value(node.params)
    if any(diagnostic.is_error for diagnostic in reading.diagnostics):
        return False
    again = read_model(write_spec(reading.spec, "yaml"), Limits())
    assert not any(diagnostic.is_error for diagnostic in again.diagnostics), again.diagnostics
    assert write_spec(again.spec, "json") == write_spec(reading.spec, "json")
    return True


def _requests() -> list[bytes]:
    x = Input("x", [..., "D"], "floating", optional=True)
    layer = Layer("Linear", "fc", out_features="$D", odd=[1.5, {"a": None}]).init(weight="ones").tie(bias="b.bias")
    block = Block("Inner", x, {"y": Output(formula("2 * x")(layer(x)), "$shape")}, params={"n": Param("int", 2)})
    x = Input("x", ["B", 8])
    model = Model(x, Layer(block, "a").repeat(2, chain=False).when(True).share("s").expect([1]).outputs("y")(x))
    overrides = [compiler_pb2.Override(key="a.n", text="{a: [1]}"), compiler_pb2.Override(value=write_value([1]))]
    library = compiler_pb2.Document(name="library.yaml", content=b"blocks: {A: {nodes: [{expr: x}]}}")
    sources = [{"spec": model.to_proto()}, {"preset": "a"}, {"document": library}]
    return [
        compiler_pb2.ModelSource(**s, overrides=overrides, libraries=[library]).SerializeToString() for s in sources
    ]


class Target(NamedTuple):
    check: Callable[[bytes], bool]
    """Whether the bytes were read without errors."""
    seeds: Callable[[], list[bytes]]
    mutate: Callable[[bytes, random.Random], bytes] | None = mutate_tree
    """None leaves it to changes of bytes."""


TARGETS = {
    "native": Target(check_file, lambda: [(SEEDS / "everything.yaml").read_bytes()]),
    "mlnode": Target(check_file, lambda: [(SEEDS / "everything.mlnode.json").read_bytes()]),
    "nexuml": Target(check_file, lambda: [(SEEDS / "everything.nexuml.yaml").read_bytes()]),
    "protobuf": Target(check_request, _requests, mutate=None),
    "key_rules": Target(check_key_rules, lambda: [(SEEDS / "key_rules.yaml").read_bytes()]),
    "config": Target(check_config, lambda: [(SEEDS / "config.json").read_bytes()]),
    "capture": Target(
        check_capture, lambda: [seed.read_bytes() for seed in sorted(SEEDS.glob("captures/*.json"))], mutate_trace
    ),
    "family": Target(
        partial(check_config, b'{"model_type": "seed", "scale": 3, "options": {"kind": "a"}, "flavour": "plain"}'),
        lambda: [(SEEDS / "family.yaml").read_bytes()],
    ),
}
