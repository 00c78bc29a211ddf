"""The `python` format, model.py: the generated source as it is."""

from collections.abc import Sequence

from modelkiln_service.backends.job import BuildJob, BuildOutput
from modelkiln_service.backends.source import lower
from modelkiln_service.diagnostics import Code, Diagnostic


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    source = lower(job.plan).encode()
    with output.stream("model.py", len(source)) as sink:
        sink.write(source)
    if any(plugin.module.partition(".")[0] == "model" for plugin in job.plan.plugins):
        message = "model.py imports a plugin that is also called model, and under its own name would import itself"
        return [Diagnostic(Code.FORMAT_CAVEAT, message, hint="rename one of the two files")]
    return ()
