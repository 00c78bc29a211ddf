"""The `safetensors` format: the header, which the Plan alone decides, and then the weights as they are made."""

from collections.abc import Sequence

from modelkiln_service.backends.job import BuildJob, BuildOutput
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.weights.layout import layout
from modelkiln_service.weights.sources import Sources
from modelkiln_service.weights.stream import stream


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    sources = Sources(job.plan, job.seed, job.checkpoint)
    file = layout(job.plan)
    with output.stream("model.safetensors", file.size_bytes) as sink:
        sink.write(file.header)
        for data in stream((slot.tensor for slot in file.slots), sources, job.threads):
            sink.write(data)
    return sources.warnings
