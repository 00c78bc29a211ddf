"""Released names and proto fields stay. If one of these fails, mend the code and leave the lists as they are."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.names import RELEASED_NAMES, breaks, current_names
from tests.support import ROOT


def test_every_released_name_is_kept():
    assert breaks(RELEASED_NAMES.read_text().splitlines(), current_names()) == []


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        ("a, b=1", "a, b=1, c=2, *more, d=3, **rest", None),
        ("a, *, b=1, c=2", "a=0, c=2, *, b=1", None),
        ("a, /", "a", None),
        ("a, b", "a", "the argument b is gone"),
        ("a, b=1", "a, c=2, b=1", "b is no longer argument 2"),
        ("a, b=1", "a, *, b=1", "b is no longer argument 2"),
        ("a", "a, /", "a can no longer be given by name"),
        ("a=1", "a", "a is now required"),
        ("a", "a, *, b", "the new argument b is required"),
        ("a='yaml'", "a='json'", "the default of a was 'yaml', and is 'json'"),
        ("a, **rest", "a", "**rest is gone"),
        ("a, *more", "a, b=1, *more", "b takes the first of *more"),
    ],
)
def test_a_signature_may_only_gain_what_no_call_needs(before, after, why):
    assert breaks([f"f({before})"], [f"f({after})"]) == ([f"f: {why}"] if why else [])


@pytest.fixture
def checkout(tmp_path):
    for part in ("client", "service", "proto", "scripts", "tests/release"):
        shutil.copytree(ROOT / part, tmp_path / part)
    for part in ("buf.yaml", "tests/__init__.py", "tests/server/metrics.py"):
        (tmp_path / part).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / part, tmp_path / part)
    return tmp_path


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def record_release(checkout):
    variables = {
        "PYTHONPATH": os.pathsep.join(str(checkout / part) for part in ("client", "service")),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    command = checkout / "scripts/record-release"
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.integration
def test_a_break_of_each_kind_is_found_and_not_recorded(checkout):
    client, service = checkout / "client/modelkiln", checkout / "service/modelkiln_service"
    edit(client / "client.py", "def server_info(self, *, ", "def server_info(self, detail, *, ")
    edit(client / "requests.py", "    check_inputs: bool\n", "")
    edit(client / "errors.py", "(ModelkilnError, LookupError)", "(ModelkilnError)")
    edit(client / "cli/convert.py", '"--expanded"', '"--flat"')
    edit(client / "cli/options.py", '"MODELKILN_RETRIES"', '"MODELKILN_TRIES"')
    edit(client / "cli/__init__.py", 'command("show"', 'command("draw"')
    edit(service / "server/config/settings.py", "    drain_seconds:", "    grace_seconds:")
    edit(service / "diagnostics.py", '"duplicate-key"', '"repeated-key"')
    edit(service / "server/telemetry/metrics.py", '"queue_length"', '"queue_size"')
    done = record_release(checkout)
    assert done.returncode == 1
    assert {
        "python modelkiln.Client.server_info: the new argument detail is required",
        "python modelkiln.AsyncClient.load: the argument check_inputs is gone",
        "python modelkiln.NotFoundError is caught as LookupError is gone",
        "flag modelkiln convert --expanded is gone",
        "flag modelkiln compile --retries reads MODELKILN_RETRIES is gone",
        "command modelkiln show is gone",
        "flag modelkiln serve --drain-seconds VALUE is gone",
        "variable server MODELKILN_DRAIN_SECONDS is gone",
        "diagnostic duplicate-key is gone",
        "metric modelkiln_queue_length is a gauge is gone",
    } <= set(done.stderr.splitlines())
    assert (checkout / "tests/release/names.txt").read_text() == RELEASED_NAMES.read_text()


@pytest.mark.integration
def test_additions_pass_and_are_guarded_once_recorded(checkout):
    proto = checkout / "proto/modelkiln/v1/report.proto"
    edit(proto, "message Report {", "message Report {\n  string colour = 900;")
    edit(checkout / "client/modelkiln/client.py", "def close(self)", "def close(self, wait=True)")
    done = record_release(checkout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "python modelkiln.Client.close(self, wait=True)\n" in (checkout / "tests/release/names.txt").read_text()

    edit(proto, "string colour = 900;", "")
    done = record_release(checkout)
    assert done.returncode != 0
    assert 'field "900" with name "colour" on message "Report" was deleted' in done.stdout
