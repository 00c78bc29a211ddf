"""The outside programs that judge deploy/, and real servers for them to look at."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
SEARCH_PATH = os.pathsep.join([str(ROOT / ".tools/conda/bin"), os.environ["PATH"]])
DEPLOY = ROOT / "deploy"
KUSTOMIZATIONS = ["base", *(f"overlays/{each.name}" for each in sorted((DEPLOY / "overlays").iterdir()))]

SMALL_SPEC = {
    "modelkiln": 1,
    "inputs": {"x": {"shape": ["B", 4]}},
    "nodes": [{"id": "fc", "type": "Linear", "params": {"out_features": 3}}],
}
ON_LOOPBACK = dict.fromkeys(["MODELKILN_LISTEN", "MODELKILN_HEALTH_LISTEN", "MODELKILN_METRICS_LISTEN"], "127.0.0.1:0")


def program(name):
    found = shutil.which(name, path=SEARCH_PATH)
    return found or pytest.fail(f"{name} is not installed: run .ci/install.d/deploy.sh")


def run(name, *arguments, check=True, **options):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0 or not check, f"{name} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def render(kustomization):
    return list(yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY / kustomization).stdout))


def only(resources, kind):
    (found,) = (each for each in resources if each["kind"] == kind)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, log, is_ready, **options):
    """Yields the process, and the first true answer of `is_ready`."""
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            deadline = time.monotonic() + 300
            while not (answer := is_ready()):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.2)
            yield process, answer
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def serving(command, environment, folder):
    """Yields a modelkiln server's process, and the line of its log that gives its addresses."""
    log = folder / "server.log"

    def listening():
        lines = (json.loads(line) for line in log.read_text().split("\n")[:-1] if line.startswith("{"))
        return next((line for line in lines if line["message"] == "listening"), None)

    return running(command, log, listening, env=environment | ON_LOOPBACK)
