"""The soak test: a long, mixed load on one real server. Run `python -m benchmarks.soak [--seconds 600]`.

It passes if no call ends in a way that it should not, the server's memory and descriptors stay flat, and health
answers within 100 ms at the 99th percentile. The client's retries are off, so that they hide nothing.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.harness import EXAMPLES, server
from modelkiln import Client, errors

HEALTH_P99_SECONDS = 0.1
FLAT = 1.15
CACHE_BYTES = 400 << 20
RESNET = EXAMPLES / "resnet50.yaml"


def perceptron(width: int, depth: int, **last: Any) -> dict[str, Any]:
    nodes = [{"id": f"fc{n}", "type": "Linear", "params": {"out_features": width}} for n in range(depth)]
    return {"modelkiln": 1, "inputs": {"x": {"shape": ["B", width]}}, "nodes": [*nodes, {"type": "ReLU", **last}]}


class User:
    """Each method is one kind of work, and raises if the answer is wrong."""

    def __init__(self, kiln: Client, folder: Path, number: int) -> None:
        self.kiln = kiln
        self.folder = folder / f"user{number}"
        self.random = random.Random(number)

    def validate_new(self) -> None:
        width = self.random.randrange(1, 10_000)
        assert self.kiln.validate(perceptron(width, 20)).parameter_count == 20 * (width + 1) * width

    def validate_again(self) -> None:
        assert self.kiln.validate(RESNET).valid

    def validate_large(self) -> None:
        assert self.kiln.validate(perceptron(self.random.randrange(1, 500), 5000)).valid

    def validate_bomb(self) -> None:
        report = self.kiln.validate(perceptron(self.random.randrange(1, 10_000), 1, repeat=10**9))
        assert [each.code for each in report.diagnostics] == ["limit-exceeded"]

    def download_cached(self) -> None:
        self.kiln.compile(perceptron(1024, 4), output=self.folder / str(self.random.randrange(2)))
        for file in self.folder.glob("*/model.safetensors"):
            file.unlink()

    def build_weights(self) -> None:
        self.kiln.compile(perceptron(1024, 8), seed=self.random.getrandbits(64), output=self.folder)

    def build_torchscript(self) -> None:
        spec = perceptron(self.random.randrange(1, 300), 3)
        assert not self.kiln.compile(spec, ["torchscript", "python"], output=self.folder).failures

    def build_with_checkpoint(self) -> None:
        self.kiln.compile(perceptron(256, 2), seed=self.random.getrandbits(64), output=self.folder)
        self.kiln.compile(perceptron(256, 2), dtype="bfloat16", weights=self.folder / "model.safetensors")

    def give_up(self) -> None:
        with suppress(errors.DeadlineError):
            self.kiln.compile(perceptron(8192, 30), seed=self.random.getrandbits(64), timeout=0.3)
            raise AssertionError("8 GB cannot have been built so soon")


MIX = {
    User.validate_new: 400,
    User.validate_again: 300,
    User.download_cached: 150,
    User.build_weights: 50,
    User.validate_bomb: 40,
    User.build_torchscript: 20,
    User.build_with_checkpoint: 20,
    User.validate_large: 15,
    User.give_up: 2,
}


class Sample(NamedTuple):
    front_mebibytes: int
    largest_worker_mebibytes: int
    descriptors: int
    workers: int


def work(address: str, folder: Path, number: int, until: float) -> tuple[Counter[str], Counter[str]]:
    done: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    with Client(address, retries=0) as kiln:
        user = User(kiln, folder, number)
        while time.time() < until:
            (task,) = user.random.choices(list(MIX), list(MIX.values()))
            try:
                task(user)
                done[task.__name__] += 1
            except Exception as error:
                failed[f"{task.__name__}: {error!r:.200}"] += 1
    return done, failed


def watch(address: str, pid: int, until: float) -> tuple[list[float], list[Sample]]:
    """Runs in a process of its own, so that the users' threads add nothing to the times of health."""
    latencies, samples, front = [], [], psutil.Process(pid)
    with grpc.insecure_channel(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        while time.time() < until:
            started = time.perf_counter()
            assert check(health_pb2.HealthCheckRequest(), timeout=30).status == health_pb2.HealthCheckResponse.SERVING
            latencies.append(time.perf_counter() - started)
            if len(latencies) % 10 == 0:
                with suppress(psutil.NoSuchProcess):
                    workers = [child.memory_info().rss >> 20 for child in front.children()]
                    mebibytes = front.memory_info().rss >> 20
                    samples.append(Sample(mebibytes, max(workers, default=0), front.num_fds(), len(workers)))
            time.sleep(0.05)
    return latencies, samples


def judge(failed: Counter[str], latencies: list[float], samples: list[Sample]) -> dict[str, bool]:
    p99 = statistics.quantiles(latencies, n=100)[-1]
    verdicts = {
        f"unexpected errors: {failed.total()}": not failed,
        f"health p99: {p99 * 1000:.1f} ms, of {len(latencies)} checks": p99 < HEALTH_P99_SECONDS,
    }
    # The first third is for caches to fill. The last is held against the second.
    third = len(samples) // 3
    for name, values in zip(Sample._fields, zip(*samples, strict=True), strict=True):
        before, after = statistics.median_low(values[third : 2 * third]), statistics.median_low(values[2 * third :])
        verdicts[f"{name}: {before}, then {after}"] = after <= before * FLAT + 1
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--users", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            (folder / "log").open("wb") as log,
            server(folder / "cache", f"--max-cache-bytes={CACHE_BYTES}", log=log) as (address, pid),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as watcher,
            ThreadPoolExecutor(options.users) as users,
        ):
            until = time.time() + options.seconds
            watching = watcher.submit(watch, address, pid, until)
            results = list(users.map(lambda number: work(address, folder, number, until), range(options.users)))
        done, failed = (sum(counters, Counter[str]()) for counters in zip(*results, strict=True))
        logged = map(json.loads, (folder / "log").read_text().splitlines())
        failed.update(f"log: {line['message']}" for line in logged if line["level"] != "info")
    for what, count in [*done.most_common(), *failed.most_common()]:
        print(f"{count:8} {what}")
    verdicts = judge(failed, *watching.result())
    for what, passed in verdicts.items():
        print(f"{'ok' if passed else 'FAILED':>8} {what}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
