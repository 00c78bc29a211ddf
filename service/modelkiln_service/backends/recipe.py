"""The `recipe` format: the source of each tensor, and beside it recipe.data, for what only a worker can make."""

from collections.abc import Iterator, Sequence

from modelkiln.weights.recipe import SourceFile, Stored, write_recipe
from modelkiln_service.backends.job import BuildJob, BuildOutput
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.plan.model import Tensor
from modelkiln_service.weights.layout import in_file_order
from modelkiln_service.weights.sources import Sources
from modelkiln_service.weights.stream import stream

_DATA_NAME = "recipe.data"


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    sources, tensors = Sources(job.plan, job.seed, job.checkpoint), in_file_order(job.plan.tensors)
    constructed = [tensor for tensor in tensors if sources.source(tensor) is None]
    stored = dict(_store(constructed, sources, job, output)) if constructed and not job.omit_constructed else {}
    # The only pass over a checkpoint's values, for the warning that they would otherwise overflow in silence.
    for _ in stream((each for each in tensors if sources.may_overflow(each)), sources, job.threads):
        pass
    described = (
        sources.describe(tensor, source)
        for tensor in tensors
        if (source := sources.source(tensor) or stored.get(tensor.name))
    )
    content = write_recipe(described, job.seed)
    with output.stream("recipe.binpb", len(content)) as sink:
        sink.write(content)
    return sources.warnings


def _store(tensors: list[Tensor], sources: Sources, job: BuildJob, output: BuildOutput) -> Iterator[tuple[str, Stored]]:
    size_bytes = sum(tensor.size_bytes for tensor in tensors)
    with output.stream(_DATA_NAME, size_bytes) as sink:
        for data in stream(tensors, sources, job.threads):
            sink.write(data)
    file, offset_bytes = SourceFile(_DATA_NAME, output.digest(_DATA_NAME), size_bytes), 0
    for tensor in tensors:
        yield tensor.name, Stored(file, offset_bytes, tensor.dtype)
        offset_bytes += tensor.size_bytes
