"""The soak test: a long, mixed load with faults. Run `python -m benchmarks.soak [--seconds 600]`.

Two replicas stand behind nginx, on a SeaweedFS that throttles, stalls and goes down, and one of them is killed now and
then. It passes if no user's call fails, no call ends in a fault of the server, every build of weights can be read on
both replicas, and the surviving one keeps its memory and descriptors flat and its health's p99 under 100 ms.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from benchmarks import graphs
from benchmarks.bystander import stalled_readers
from benchmarks.harness import EXAMPLES, free_address
from benchmarks.ranks import burst, experts
from benchmarks.watching import Sample, Watched, watching
from modelkiln import Client, errors
from modelkiln.v1 import compiler_pb2 as pb
from tests.server.harness import Server, wait_for
from tests.server.nginx import nginx
from tests.server.seaweed import Seaweed
from tests.server.store_proxy import StoreProxy

HEALTH_P99_SECONDS = 0.1
FLAT = 1.15
FLAGS = ("--prewarm", "--max-cache-bytes=600MiB", "--lease-seconds=10", "--max-stall-seconds=5")
FAULT_CODES = ("INTERNAL", "UNKNOWN", "DATA_LOSS")
EXPECTED_WARNINGS = ("the object store failed; going on from disk", "a request to the object store failed")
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
        self.handed_out: list[str] = []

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

    def validate_costly(self) -> None:
        with suppress(errors.DeadlineError):
            assert self.kiln.validate(self.random.choice(graphs.COSTLY)(self.random.getrandbits(32)), timeout=1).valid

    def download_cached(self) -> None:
        self.kiln.compile(perceptron(1024, 4), output=self.folder / str(self.random.randrange(2)))
        for file in self.folder.glob("*/model.safetensors"):
            file.unlink()

    def build_weights(self) -> None:
        result = self.kiln.compile(perceptron(1024, 3), seed=self.random.getrandbits(64), output=self.folder)
        self.handed_out.append(result.manifest.digest)

    def build_torchscript(self) -> None:
        spec = perceptron(self.random.randrange(1, 300), 3)
        assert not self.kiln.compile(spec, ["torchscript", "python"], output=self.folder).failures

    def build_with_checkpoint(self) -> None:
        self.kiln.compile(perceptron(256, 2), seed=self.random.getrandbits(64), output=self.folder)
        self.kiln.compile(perceptron(256, 2), dtype="bfloat16", weights=self.folder / "model.safetensors")

    def give_up(self) -> None:
        with suppress(errors.DeadlineError):
            self.kiln.compile(perceptron(4096, 3), seed=self.random.getrandbits(64), timeout=0.05)
            raise AssertionError("200 MB cannot have been built and published so soon")


MIX = {
    User.validate_new: 400,
    User.validate_again: 300,
    User.download_cached: 150,
    User.build_weights: 30,
    User.validate_bomb: 40,
    User.build_torchscript: 20,
    User.build_with_checkpoint: 20,
    User.validate_large: 15,
    User.validate_costly: 10,
    User.give_up: 2,
}


class Cluster:
    """Each of its FAULTS is one thing that goes wrong. The first replica lives to the end."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        (folder / "seaweed").mkdir()
        seaweed = Seaweed(folder / "seaweed")
        stack.callback(seaweed.stop)
        self.proxy = stack.enter_context(StoreProxy(seaweed.wait_until_writable().variables["AWS_ENDPOINT_URL"]))
        self._variables = seaweed.variables | {"AWS_ENDPOINT_URL": self.proxy.endpoint}
        self._folder, self._stack, self._random = folder, stack, random.Random(0)
        self.replicas = [self._replica(name, free_address()) for name in ("first", "second")]
        self.address = stack.enter_context(nginx(folder / "nginx", [each.address for each in self.replicas]))
        self.proxy.fault = self._stumble

    def _replica(self, name: str, address: str) -> Server:
        flags = (*FLAGS, f"--store={Seaweed.url}", f"--listen={address}")
        self._stack.callback((server := Server(self._folder / name, *flags, **self._variables)).stop)
        return server.wait_until_listening()

    def _stumble(self, method: str, path: str) -> float | None:
        return self._random.choices([None, 503, 7.0], [945, 50, 5])[0]

    def stall_readers(self) -> None:
        with Client(self.replicas[0].address) as kiln:
            digest = kiln.compile(perceptron(1024, 4)).manifest.files[0].digest
        with stalled_readers(self.replicas[0].address, digest, 512):
            time.sleep(8)

    def start_ranks(self) -> None:
        async def rank(stub: Any, _: int) -> None:
            assert [event async for event in stub.Compile(request)][-1].result.manifest_digest == digest

        with Client(self.replicas[0].address) as kiln:
            digest = kiln.compile(experts(8), ["python", "recipe"]).manifest.digest
        request = pb.CompileRequest(manifest_digest=digest, omit_chunks=True, accept_gzip_manifest=True)
        asyncio.run(burst(self.replicas[0].address, rank, 1000))

    def take_the_store_down(self) -> None:
        self.proxy.fault = lambda method, path: 503
        time.sleep(12)
        self.proxy.fault = self._stumble

    def kill_a_replica(self) -> None:
        self.replicas[1].stop()
        self.replicas[1] = self._replica("second", self.replicas[1].address)

    def unreadable(self, digests: list[str]) -> int:
        self.proxy.fault = lambda method, path: None
        with suppress(AssertionError):  # What stays unpublished is counted below.
            wait_for(lambda: all(each.metric("store_up") > each.metric("store_unpublished") for each in self.replicas))
        failures = 0
        for replica in self.replicas:
            with Client(replica.address) as kiln:
                for digest in digests:
                    try:
                        kiln.compile(digest, output=self._folder / "read")
                    except errors.ModelkilnError:
                        failures += 1
        return failures


FAULTS = (Cluster.stall_readers, Cluster.start_ranks, Cluster.take_the_store_down, Cluster.kill_a_replica)


class Tally:
    def __init__(self) -> None:
        self.done: list[str] = []
        self.failed: list[str] = []

    def run(self, task: Callable[[Any], None], subject: object) -> None:
        try:
            task(subject)
            self.done.append(task.__name__)
        except Exception as error:
            self.failed.append(f"{task.__name__}: {error!r:.200}")

    def read_logs(self, folder: Path) -> None:
        for log in folder.glob("*/log-*"):
            for line in map(json.loads, log.read_text().split("\n")[:-1]):
                is_alarm = line["level"] != "info" and line["message"] not in EXPECTED_WARNINGS
                if is_alarm or line.get("code") in FAULT_CODES:
                    self.failed.append(f"log: {line['message']}: {line.get('error')}")


def work(cluster: Cluster, folder: Path, number: int, until: float, tally: Tally) -> list[str]:
    with Client(cluster.address) as kiln:
        user = User(kiln, folder, number)
        while time.time() < until:
            tally.run(user.random.choices(list(MIX), list(MIX.values()))[0], user)
    return user.handed_out


def cause_faults(cluster: Cluster, until: float, tally: Tally) -> None:
    while time.time() < until:
        for fault in FAULTS:
            tally.run(fault, cluster)
            time.sleep(max(min(10, until - time.time()), 0))


def judge(tally: Tally, watched: Watched) -> dict[str, bool]:
    p99, samples = watched.health_p99, watched.samples
    verdicts = {
        f"unexpected errors: {len(tally.failed)}": not tally.failed,
        f"health p99: {p99 * 1000:.1f} ms, of {len(watched.latencies)} checks": p99 < HEALTH_P99_SECONDS,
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
    options, tally = parser.parse_args(), Tally()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = Cluster(folder, stack)
        first = cluster.replicas[0]
        with watching(first.address, first.process.pid) as watched, ThreadPoolExecutor(options.users) as threads:
            until = time.time() + options.seconds
            users = threads.map(lambda number: work(cluster, folder, number, until, tally), range(options.users))
            cause_faults(cluster, until, tally)
            digests = [digest for user in users for digest in user]
        unreadable = cluster.unreadable(digests)
        tally.read_logs(folder)
        damaged = sum(each.metric("damaged_blobs_total") for each in cluster.replicas)
    for what, count in [*Counter(tally.done).most_common(), *Counter(tally.failed).most_common()]:
        print(f"{count:8} {what}")
    print(f"{cluster.proxy.faults:8} faults of the store\n{watched.peak_mebibytes:8} MiB in the front at the peak")
    verdicts = judge(tally, watched) | {f"unreadable: {unreadable} of {2 * len(digests)}": not unreadable}
    verdicts[f"blobs taken for damaged: {damaged:.0f}"] = not damaged
    for what, passed in verdicts.items():
        print(f"{'ok' if passed else 'FAILED':>8} {what}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
