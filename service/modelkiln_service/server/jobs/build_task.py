"""`BuildTask`, which the prepare job hands to the build job, and the cache key that both compute from a request."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.analysis import Options
from modelkiln_service.backends import FORMATS
from modelkiln_service.backends.job import BuildJob, Checkpoint
from modelkiln_service.plan.model import Plan
from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.jobs.queries import read_dtype


@dataclass(frozen=True, slots=True)
class BuildTask:
    """One format of one request. A Plan cannot be pickled, so the worker analyses the request again."""

    request: bytes
    format: str
    key: str
    plan_digest: str
    checkpoint: str
    size_bytes: int
    """What its files will have at least."""


def analysis_options(request: pb.CompileRequest) -> Options:
    return Options(dtype=read_dtype(request.dtype), check_inputs=request.check_inputs)


def build_job(request: pb.CompileRequest, plan: Plan, settings: Settings, checkpoint_path: Path = Path()) -> BuildJob:
    """`checkpoint_path` may be left out where only the cache key is wanted."""
    checkpoint = None
    if request.HasField("checkpoint"):
        renames = tuple((each.from_prefix, each.to_prefix) for each in request.checkpoint.renames)
        checkpoint = Checkpoint(request.checkpoint.digest, checkpoint_path, renames, request.checkpoint.partial)
    mode = cast(Literal["train", "eval"] | None, request.mode or None)
    return BuildJob(
        plan, settings.limits, request.seed, mode, checkpoint, settings.worker_threads, request.omit_constructed
    )


def cache_key(format_name: str, job: BuildJob) -> str:
    return hashlib.sha256(json.dumps(FORMATS[format_name].key(job), sort_keys=True).encode()).hexdigest()
