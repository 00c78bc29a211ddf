"""Entry point for writing a spec. What is written reads back as a model with the same cache key."""

from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.mlnode.writer import write_mlnode_model
from modelkiln_service.spec.model import ModelSpec
from modelkiln_service.spec.native_writer import write_native_model
from modelkiln_service.spec.syntax.dumping import dump_json, dump_yaml

_FILE_NAMES = {"yaml": "model.yaml", "json": "model.json", "mlnode": "model.mlnode.json"}
NOTATIONS = tuple(_FILE_NAMES)


def write_spec(spec: ModelSpec, notation: str, *, regroup: bool = False) -> Document:
    """MLnode has no params to work out and no repeats, so for that notation `spec` must be flat, with its shapes.

    `regroup` then turns the nodes under one path back into a JSON layer, wherever MLnode can say that.
    """
    if spec.weights_only and notation == "mlnode":
        message = "the model holds weights only, and MLnode has no model without inputs"
        raise DiagnosticError(Diagnostic(Code.FORMAT_UNSUPPORTED, message, hint="convert it to yaml or json"))
    data = write_mlnode_model(spec, regroup) if notation == "mlnode" else write_native_model(spec)
    text = dump_yaml(data) if notation == "yaml" else dump_json(data)
    return Document(_FILE_NAMES[notation], text.encode())
