"""The `safetensors` format: the header, which the Plan alone decides, and then the weights as they are made."""

from collections.abc import Iterable, Mapping, Sequence

from modelkiln_service.backends.job import BuildJob, BuildOutput
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.weights.layout import AnyTensor, file_header, in_file_order
from modelkiln_service.weights.sources import Sources
from modelkiln_service.weights.stream import stream


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    sources = Sources(job.plan, job.seed, job.checkpoint)
    aliases = {alias: tensor.name for tensor in in_file_order(job.plan.tensors) for alias in tensor.aliases}
    write_file(output, "model.safetensors", job.plan.tensors, sources, job.threads, aliases)
    return sources.warnings


def write_file(
    output: BuildOutput,
    name: str,
    tensors: Iterable[AnyTensor],
    sources: Sources,
    threads: int,
    aliases: Mapping[str, str] | None = None,
) -> None:
    """Streams one file. Of `aliases`, which gives the tensor that each one names, it records those of its own."""
    ordered = in_file_order(tensors)
    names = {tensor.name for tensor in ordered}
    header = file_header(ordered, {alias: key for alias, key in (aliases or {}).items() if key in names})
    with output.stream(name, len(header) + sum(tensor.size_bytes for tensor in ordered)) as sink:
        sink.write(header)
        for data in stream(ordered, sources, threads):
            sink.write(data)
