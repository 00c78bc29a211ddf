"""The `sharded_safetensors` format: the weights in numbered files of a bounded size, and their index."""

import json
from collections.abc import Mapping, Sequence

from modelkiln_service.backends.job import BuildJob, BuildOutput
from modelkiln_service.backends.safetensors import write_file
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.weights.saving import SavedTensor, saved_tensors
from modelkiln_service.weights.sources import Sources

DEFAULT_SHARD_BYTES = 5_000_000_000


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    aliases = {alias: tensor.name for tensor in job.plan.tensors for alias in tensor.aliases}
    return write_shards(job, output, saved_tensors((), job.plan.tensors), aliases)


def write_shards(
    job: BuildJob, output: BuildOutput, tensors: Sequence[SavedTensor], aliases: Mapping[str, str]
) -> Sequence[Diagnostic]:
    shards = _shards(tensors, job.max_shard_bytes or DEFAULT_SHARD_BYTES)
    if len(shards) > (allowed := job.limits.max_checkpoint_files):
        message = f"the weights would take {len(shards):,} shards, and max_checkpoint_files is {allowed:,}"
        raise DiagnosticError(Diagnostic(Code.LIMIT_EXCEEDED, message, hint="ask for larger shards"))
    sources, weight_map = Sources(job.plan, job.seed, job.checkpoint), dict[str, str]()
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(output, name, shard, sources, job.threads, aliases=aliases)
        weight_map |= {tensor.name: name for tensor in shard}
    metadata = {"total_parameters": job.plan.parameter_count, "total_size": sum(each.size_bytes for each in tensors)}
    write_json(output, "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})
    return sources.warnings


def write_json(output: BuildOutput, name: str, data: object) -> None:
    content = json.dumps(data, indent=2, sort_keys=True).encode() + b"\n"
    with output.stream(name, len(content)) as sink:
        sink.write(content)


def _shards(tensors: Sequence[SavedTensor], max_bytes: int) -> list[list[SavedTensor]]:
    """In order, so that a pipeline's stage needs few files. A tensor that is too large has one to itself."""
    shards: list[list[SavedTensor]] = [[]]
    size_bytes = 0
    for tensor in tensors:
        if shards[-1] and size_bytes + tensor.size_bytes > max_bytes:
            shards.append([])
            size_bytes = 0
        shards[-1].append(tensor)
        size_bytes += tensor.size_bytes
    return shards
