"""Entry points for reading a file. Any bytes give a Reading or a DiagnosticError; the notation is detected."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from modelkiln.collector import collector_paused
from modelkiln.syntax import CAPTURE_KEY
from modelkiln_service.diagnostics import Code, DiagnosticError, Origin, closest
from modelkiln_service.limits import Limits
from modelkiln_service.spec.document import Document, Reading
from modelkiln_service.spec.fields import Fields, Mapping, describe
from modelkiln_service.spec.mlnode.reader import MlnodeReader, is_mlnode, is_mlnode_library, is_mlnode_model
from modelkiln_service.spec.model import Block, ModelSpec, Override
from modelkiln_service.spec.native import read_native_library, read_native_model
from modelkiln_service.spec.syntax import parse

__all__ = ["Document", "Reading", "read_library", "read_model"]

ParsedFile: TypeAlias = tuple[Mapping, Origin]


class OuterReaders(NamedTuple):
    """The readers of the notations that take analysis to read, which is above this package."""

    config: Callable[[ParsedFile, Sequence[ParsedFile], Sequence[Override], Fields], ModelSpec]
    """Takes a config.json, the request's family files and its overrides."""
    capture: Callable[[Mapping, Origin, Fields], ModelSpec]


def read_model(document: Document, limits: Limits, libraries: Sequence[Document] = ()) -> Reading:
    fields = Fields(limits)
    with collector_paused():
        return Reading(read_document(document, libraries, fields), fields.finish())


def read_library(document: Document, limits: Limits) -> Block:
    """A library has no reply to carry errors in, so every error is raised."""
    fields = Fields(limits)
    (library,) = _read_libraries([document], fields) or [Block()]
    if errors := [diagnostic for diagnostic in fields.finish() if diagnostic.is_error]:
        raise DiagnosticError(*errors)
    return library


def read_document(
    document: Document,
    libraries: Sequence[Document],
    fields: Fields,
    overrides: Sequence[Override] = (),
    outer: OuterReaders | None = None,
) -> ModelSpec:
    data, origin = parse_mapping(document, fields)
    if outer and CAPTURE_KEY in data:
        return with_overrides(with_libraries(outer.capture(data, origin, fields), libraries, fields), overrides)
    if outer and "model_type" in data and not ({"modelkiln", "pipeline"} & data.keys() or is_mlnode(data)):
        files = [parse_mapping(library, fields) for library in libraries]
        spec = outer.config((data, origin), list(filter(_is_family, files)), overrides, fields)
        return spec.model_copy(update={"libraries": _libraries_in(files, fields)})
    return with_overrides(_read_spec(data, origin, libraries, fields), overrides)


def _read_spec(data: Mapping, origin: Origin, libraries: Sequence[Document], fields: Fields) -> ModelSpec:
    if _is_family((data, origin)):
        hint = "give a config.json as the spec, and pass this file with --library"
        raise fields.fatal(origin, Code.NOT_A_SPEC, "the file is a family, and holds no model", hint=hint)
    if "modelkiln" in data:
        return with_libraries(read_native_model(data, origin, fields), libraries, fields)
    if is_mlnode(data) and is_mlnode_model(data):
        files = [parse_mapping(library, fields) for library in libraries]
        ours = _libraries_in([file for file in files if not is_mlnode_library(file[0])], fields)
        theirs = [file for file in files if is_mlnode_library(file[0])]
        spec = MlnodeReader([(data, origin), *theirs], ours, fields).read_model(data, origin)
        return spec.model_copy(update={"libraries": ours})
    if "pipeline" in data:
        from modelkiln_service.spec.nexuml.reader import read_nexuml_model  # Its pydantic classes are slow to define.

        return with_libraries(read_nexuml_model(data, origin, fields), libraries, fields)
    raise _not_a_spec(data, origin, fields)


def with_libraries(spec: ModelSpec, documents: Sequence[Document], fields: Fields) -> ModelSpec:
    return spec.model_copy(update={"libraries": spec.libraries + _read_libraries(documents, fields)})


def with_overrides(spec: ModelSpec, overrides: Sequence[Override]) -> ModelSpec:
    return spec.model_copy(update={"overrides": (*spec.overrides, *overrides)})


def _read_libraries(documents: Sequence[Document], fields: Fields) -> tuple[Block, ...]:
    return _libraries_in([parse_mapping(document, fields) for document in documents], fields)


def _is_family(file: ParsedFile) -> bool:
    return {"modelkiln", "family"} <= file[0].keys()


def _libraries_in(files: Sequence[ParsedFile], fields: Fields) -> tuple[Block, ...]:
    """A family's blocks read its fields, so they serve only its configs."""
    theirs = [file for file in files if is_mlnode_library(file[0])]
    return tuple(
        MlnodeReader([file, *theirs], (), fields).read_library(*file)
        if is_mlnode_library(file[0])
        else _native_library(*file, fields)
        for file in files
        if not _is_family(file)
    )


def _native_library(data: Mapping, origin: Origin, fields: Fields) -> Block:
    if "blocks" not in data:
        hint = "a library has blocks, or is an MLnode file of custom_layers, or one MLnode layer or block"
        raise fields.fatal(origin, Code.NOT_A_SPEC, "the file is not a library", hint=hint)
    return read_native_library(data, origin, fields)


def parse_mapping(document: Document, fields: Fields) -> ParsedFile:
    data, origin = parse(document, fields)
    if data is None or data == {}:
        raise fields.fatal(origin, Code.NOT_A_SPEC, "the file is empty")
    if not isinstance(data, dict):
        kind = "plain text" if isinstance(data, str) else describe(data)
        hint = "a spec is a YAML or JSON mapping that starts with modelkiln: 1"
        raise fields.fatal(origin, Code.NOT_A_SPEC, f"the file is not a spec: it holds {kind}", hint=hint)
    return data, origin


def _not_a_spec(data: Mapping, origin: Origin, fields: Fields) -> DiagnosticError:
    if is_mlnode(data) or ("blocks" in data and "nodes" not in data):
        message = "the file is a library, and holds no model"
        return fields.fatal(origin, Code.NOT_A_SPEC, message, hint="pass it with --library")
    if "nodes" in data and "inputs" in data:
        slip = closest("modelkiln", data)
        hint = f"did you mean modelkiln, where it says {slip}?" if slip else "start it with the line modelkiln: 1"
        return fields.fatal(origin, Code.NOT_A_SPEC, "the file does not say that it is a modelkiln spec", hint=hint)
    hint = "a spec has the key modelkiln, mlnode_schema_version or pipeline, and a config.json has model_type"
    return fields.fatal(origin, Code.NOT_A_SPEC, "the file is not a modelkiln, MLnode or NexuML spec", hint=hint)
