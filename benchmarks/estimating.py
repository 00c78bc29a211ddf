"""Benchmarks of memory estimates, beside a training step of transformers' model on fake tensors."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.folders import llama_config
from benchmarks.harness import COMMAND, ENVIRONMENT, Bench, Line, compared, duration, require
from modelkiln.torch_compat import FakeTensorMode

_SIZES = {"B": 1, "T": 4096}
_JOB = {"mesh": "dp=8,tp=8,pp=2", "mixed_precision": "bfloat16", "memory": "80GiB"}


def estimate(bench: Bench) -> Iterator[Line]:
    config = llama_config(128256, 8192, 28672, 2 if bench.small else 80, 64)

    def write(folder: Path, serial: int) -> Path:
        """Its layers have a width that no worker has profiled."""
        (path := folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 28672 + 64 * serial}))
        return path

    def ask(path: Path, **job: Any) -> None:
        require(bench.kiln.estimate(path, sizes=_SIZES, **job).peak_bytes > 0, "there is no estimate")

    def run_command(path: Path) -> None:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in _JOB.items()]
        command = [*COMMAND, "estimate", str(path), "--size=B=1,T=4096", *flags]
        environment = ENVIRONMENT | {"MODELKILN_CACHE_DIR": str(bench.scratch / "private")}
        subprocess.run(command, env=environment, check=True, capture_output=True)

    def repeated() -> Callable[[], None]:
        ask(path := write(bench.scratch, 0), **_JOB)
        return partial(ask, path, **_JOB)

    alone, tracked, searched, command, again = bench.medians(
        bench.on_new_file(write, ask),
        lambda: partial(_step_on_fakes, config),
        bench.on_new_file(write, partial(ask, **_JOB)),
        bench.on_new_file(write, run_command),
        repeated,
    )
    line = compared("Estimate Llama 70B on one rank, cold", alone, tracked, "a step of transformers on fake tensors")
    yield line._replace(target="under 5 s", met=alone < 5)
    work = "The same on a mesh of 128, with the largest batch"
    yield Line(work, duration(searched), target="under 5 s", met=searched < 5)
    work = "That by `modelkiln estimate`, whole process, private server"
    yield Line(work, duration(command), target="under 5 s", met=command < 5)
    yield Line("That request, repeated", duration(again), target="under 50 ms", met=again < 0.05)


def _step_on_fakes(config: dict[str, Any]) -> None:
    """What any tracker must run. torch's `MemTracker` adds minutes to it at this depth."""
    with FakeTensorMode():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
        model(torch.zeros(*_SIZES.values(), dtype=torch.int64), use_cache=False).logits.sum().backward()
        torch.optim.AdamW(model.parameters()).step()
