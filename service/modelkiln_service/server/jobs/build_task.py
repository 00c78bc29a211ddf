"""`BuildTask`, which the prepare job hands to the build job, and the cache key that both compute from a request."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.analysis import Options
from modelkiln_service.backends import FORMATS
from modelkiln_service.backends.job import BuildJob
from modelkiln_service.plan.model import Plan
from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.jobs.checkpoints import read_checkpoint
from modelkiln_service.server.jobs.queries import read_dtype


@dataclass(frozen=True, slots=True)
class BuildTask:
    """One format of one request. A Plan cannot be pickled, so the worker analyses the request again."""

    request: bytes
    format: str
    key: str
    plan_digest: str
    uploads: Mapping[str, str]
    """The checkpoint's files that it reads from the store: their names, by digest."""
    size_bytes: int
    """What its files will have at least."""


def analysis_options(request: pb.CompileRequest) -> Options:
    return Options(dtype=read_dtype(request.dtype), check_inputs=request.check_inputs)


def build_job(request: pb.CompileRequest, plan: Plan, settings: Settings, uploads: Mapping[str, Path]) -> BuildJob:
    """`uploads` has the paths of the checkpoint's files, by digest. It may be empty where only the key is wanted."""
    has_checkpoint = request.HasField("checkpoint")
    return BuildJob(
        plan,
        settings.limits,
        seed=request.seed,
        mode=cast(Literal["train", "eval"] | None, request.mode or None),
        checkpoint=read_checkpoint(request.checkpoint, uploads, settings.limits) if has_checkpoint else None,
        threads=settings.worker_threads,
        omit_constructed=request.omit_constructed,
        max_shard_bytes=request.max_shard_bytes,
    )


def cache_key(format_name: str, job: BuildJob) -> str:
    return hashlib.sha256(json.dumps(FORMATS[format_name].key(job), sort_keys=True).encode()).hexdigest()
