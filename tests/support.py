"""The pipeline in one process, for tests that need no server."""

import json
import textwrap
from functools import partial
from pathlib import Path

from modelkiln_service.analysis import Analysis, Options, analyse
from modelkiln_service.backends.source import lower
from modelkiln_service.capture import read_capture
from modelkiln_service.families.reader import config_spec
from modelkiln_service.limits import Limits
from modelkiln_service.registry import Registry
from modelkiln_service.shapes import DType
from modelkiln_service.spec.fields import Fields
from modelkiln_service.spec.model import ModelSpec, Override
from modelkiln_service.spec.reading import Document, OuterReaders, read_document, with_overrides

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
CORPUS = ROOT.parent / "shared" / "corpus"
REGISTRY = Registry()


def document(spec, name="model.yaml"):
    """From a Path, a dict, or the text of a file."""
    if isinstance(spec, Path):
        return Document(spec.name, spec.read_bytes())
    text = json.dumps(spec) if isinstance(spec, dict) else textwrap.dedent(spec).lstrip("\n")
    return Document(name, text.encode())


def read(spec, *, overrides=(), libraries=(), limits=None, registry=REGISTRY):
    """The ModelSpec, and the reader's diagnostics."""
    fields, files = Fields(limits or Limits()), [document(each, "library.yaml") for each in libraries]
    outer = OuterReaders(partial(config_spec, registry.families), partial(read_capture, registry=registry))
    return read_document(document(spec), files, fields, overrides, outer), fields.finish()


def analysed(spec, *, overrides=None, libraries=(), dtype="float32", limits=None, registry=REGISTRY, **options):
    """The Analysis, with the reader's diagnostics first. `spec` may also be a ModelSpec, such as a preset."""
    limits, found = limits or Limits(), ()
    more = [Override(key=key, value=value) for key, value in (overrides or {}).items()]
    if not isinstance(spec, ModelSpec):
        spec, found = read(spec, overrides=more, libraries=libraries, limits=limits, registry=registry)
    else:
        spec = with_overrides(spec, more)
    analysis = analyse(spec, registry, limits, Options(DType(dtype), **options))
    return Analysis((*found, *analysis.diagnostics), analysis.plan)


def planned(spec, **options):
    """The Plan of a spec that must be valid."""
    analysis = analysed(spec, **options)
    assert analysis.valid, [diagnostic.message for diagnostic in analysis.diagnostics]
    return analysis.plan


def module_of(plan):
    """`Model()` from the plan's source, with weights from torch's own generator. It can be scripted."""
    from modelkiln.loading.source import import_source  # It imports torch, which not every test needs.

    return import_source(lower(plan).encode()).Model()


def built(spec, **options):
    return module_of(planned(spec, **options))
