"""An architecture's way to a spec, to YAML and back to a module, in one process, and the comparison of the two."""

from dataclasses import dataclass, field

import modelkiln
from modelkiln.capturing.comparison import compare
from modelkiln.capturing.comparison.sizes import evaluate, meets
from modelkiln.report import Report
from modelkiln.requests import Document, model_source
from modelkiln_service.analysis import Options
from modelkiln_service.server.config.settings import read_settings
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.jobs.reports import write_report
from modelkiln_service.spec.writing import write_spec
from tests.support import module_of

CAPTURED = "captured"
_CONTEXT = JobContext(read_settings(["--private"], {}))


@dataclass
class RoundTrip:
    outcome: str
    details: list = field(default_factory=list)
    text: str = ""
    constraints: list = field(default_factory=list)
    notes: list = field(default_factory=list)
    sizes: list = field(default_factory=list)


def round_trip(architecture):
    try:
        captured = modelkiln.capture(architecture.model, architecture.inputs, sizes=architecture.sizes)
    except modelkiln.ModelkilnError as error:
        return RoundTrip("refused by the client", list(map(str, error.diagnostics)) or [error.message])
    analysed, report = analysed_with_report(captured)
    if not report.valid:
        return RoundTrip("refused by the server", list(map(str, report.errors)))
    pins = [str(each) for each in report.warnings if " == " in each.message]
    text = write_spec(analysed.spec, "yaml").content.decode()
    analysed, report = analysed_with_report(Document(text, "captured.yaml"))
    if not report.valid:
        return RoundTrip("invalid as YAML", list(map(str, report.errors)), text)
    found = compare(architecture.model, module_of(analysed.plan), report, captured.sizes)
    details = {
        "different": found.differences,
        "not compared": [note for note in found.notes if not found.sizes or "NaN" in note],
        "pinned": (refused := list(_pinned(architecture, report))) and [*pins, *refused],
    }
    outcome = next((name for name, each in details.items() if each), CAPTURED)
    return RoundTrip(outcome, details.get(outcome, []), text, report.constraints, found.notes, found.sizes)


def analysed_with_report(document):
    analysed = _CONTEXT.analyse_source(model_source(document), Options())
    return analysed, Report.from_proto(write_report(analysed))


def _pinned(architecture, report):
    """The sizes that the original is known to run at, and that the spec refuses."""
    for sizes in architecture.runs_at:
        for tensor in report.inputs:
            declared = architecture.inputs[tensor.name]["shape"]
            if [evaluate(size, sizes) for size in tensor.shape] != [evaluate(size, sizes) for size in declared]:
                yield f"{tensor.name} is {tensor}"
        yield from (f"it needs {each}" for each in report.constraints if not meets([each], sizes))
