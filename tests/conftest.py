import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

CORPUS = Path(__file__).parents[2] / "shared" / "corpus"


def pytest_configure():
    gc.set_threshold(50_000, 10, 10)  # As in a server. With torch imported, collections took a sixth of the time.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before any test imports ONNX Runtime, which would call its makers.
    # A suite that is started in the background ignores Ctrl-C, and so would every process that its tests interrupt.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    for marker, is_available in {"corpus": CORPUS.is_dir, "cuda": has_cuda}.items():
        if (marked := [item for item in items if item.get_closest_marker(marker)]) and not is_available():
            config.hook.pytest_deselected(items=marked)
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or extension modules report leaks at exit.


def has_cuda():
    import torch

    return torch.cuda.is_available()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """No test sees, or changes, the user's own cache and settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MODELKILN_") and "_TEST_" not in name]:
            patch.delenv(name)
        patch.setenv("MODELKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def server_address(tmp_path_factory):
    """A real server, shared by the session."""
    cache = tmp_path_factory.mktemp("server-cache")
    command = [sys.executable, "-m", "modelkiln_service.server", "--private", "--cache-dir", str(cache)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().strip()
        assert address, "the server did not start"
        yield address


@pytest.fixture(scope="session")
def kiln(server_address):
    from modelkiln import Client

    with Client(server_address) as client:
        yield client
