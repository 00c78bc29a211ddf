"""A dead writer's partial file is removed by the next writer to that folder, and a live writer's never is."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from modelkiln import partial_names
from modelkiln.files import PartialFile, write_file
from modelkiln.transport.output_folder import OutputFolder

WRITER = """
import pathlib, sys
from modelkiln.files import PartialFile
PartialFile(pathlib.Path(sys.argv[1])).finish()
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    "write",
    [lambda folder: OutputFolder(folder, {}), lambda folder: write_file(folder / "a.svg", b"")],
    ids=["build", "file"],
)
def test_a_writer_on_this_host_is_judged_by_its_process(tmp_path, write):
    command = [sys.executable, "-c", WRITER, tmp_path / "model.pt"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (partial,) = tmp_path.iterdir()
        os.utime(partial, (0, 0))
        write(tmp_path)
        assert partial.exists()
        writer.kill()
    write(tmp_path)
    assert not partial.exists()


def test_one_elsewhere_by_its_age(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(partial_names, "_host", lambda: "a" * 12)
        patch.setattr("os.getpid", lambda: 999_999_999)
        recent, old = (partial_names.partial_path(tmp_path / "model.pt") for _ in range(2))
    older_clients, strangers = tmp_path / ".model.pt.0123456789ab.partial", tmp_path / ".video.mp4.partial"
    recent.touch()
    for path in (old, older_clients, strangers):
        path.touch()
        os.utime(path, (0, 0))
    OutputFolder(tmp_path, {})
    assert set(tmp_path.iterdir()) == {recent, strangers}


@pytest.mark.parametrize("publishes", [False, True])
def test_no_open_file_is_removed_or_renamed_which_windows_refuses(tmp_path, monkeypatch, publishes):
    def refusing_open_files(real):
        def checked(path, *arguments, **options):
            assert str(path) not in [file.path for file in psutil.Process().open_files()]
            return real(path, *arguments, **options)

        return checked

    for name in ("unlink", "replace"):
        monkeypatch.setattr(Path, name, refusing_open_files(getattr(Path, name)))
    with closing(PartialFile(tmp_path / ("n" * 255))) as file:
        file.append(b"data")
        if publishes:
            file.publish()
    assert list(tmp_path.iterdir()) == [file.path] * publishes
