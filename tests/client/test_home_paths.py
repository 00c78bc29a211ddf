"""Every path argument expands `~`, which a shell leaves alone in `--output=~/o`, and Python always."""

import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from modelkiln import FileError, LoadError, Manifest, load_torchscript
from modelkiln.cli import app
from tests.client.helpers import EXAMPLES, MISH


@pytest.fixture
def home(tmp_path, monkeypatch):
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    shutil.copy(MISH, home / "a.yaml")
    shutil.copy(EXAMPLES / "libraries/relu2.yaml", home / "blocks.yaml")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(work)
    return home


@pytest.fixture
def command(server_address):
    return lambda line: CliRunner().invoke(app, [*line.split(), f"--server={server_address}"], catch_exceptions=False)


def test_in_python(kiln, home):
    first = kiln.compile("~/a.yaml", libraries=[Path("~/blocks.yaml")], output="~/o")
    assert Manifest.read("~/o/manifest.json") == first.manifest
    second = kiln.compile("~/a.yaml", weights="~/o/model.safetensors")
    assert second.save(Path("~/p"))[0] == home / "p/model.safetensors"
    with pytest.raises(FileError, match="it is the checkpoint"):
        second.save("~/o")
    with pytest.raises(LoadError, match="as TorchScript"):
        load_torchscript("~/a.yaml")
    assert not list(Path().iterdir())


def test_on_the_command_line(command, home):
    assert command("compile ~/a.yaml --library=~/blocks.yaml --output=~/o").exit_code == 0
    assert command("compile ~/a.yaml --weights=~/o/model.safetensors --output=~/p").exit_code == 0
    assert command("convert ~/a.yaml --output=~/a.json").exit_code == 0
    assert command("show ~/a.yaml --output=~/a.svg").exit_code == 0
    assert {path.name for path in home.iterdir()} == {"a.yaml", "blocks.yaml", "o", "p", "a.json", "a.svg"}
    for line in (
        "convert ~/a.yaml --output=~/a.yaml",
        "convert ~/a.yaml --library=~/blocks.yaml --output=~/blocks.yaml",
    ):
        with pytest.raises(FileError, match="choose another output"):
            command(line)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("output", ["./~/o", "~no-such-user/o"])
def test_what_a_shell_would_not_expand_stays(command, home, output):
    assert command(f"compile ~/a.yaml --output={output}").exit_code == 0
    assert Path(output, "manifest.json").is_file()
