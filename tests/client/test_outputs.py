"""No output replaces an input of the same call, no repeated option drops a file, and no folder mixes builds unsaid."""

import asyncio
import json
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from modelkiln import AsyncClient, Client, FileError
from modelkiln.cli.compile import Format
from modelkiln.compile_calls import SHARDED_FORMATS
from modelkiln.files import write_file
from modelkiln.transport.output_folder import FILE_NAMES
from modelkiln_service.backends import FORMATS
from modelkiln_service.server.config.settings import SettingsError, read_settings
from tests.client.folders import CONFIG
from tests.client.helpers import EXAMPLES, MISH, chain, closed_port, run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def out(kiln, tmp_path, monkeypatch):
    """A folder that holds a build, within the working directory."""
    monkeypatch.chdir(tmp_path)
    kiln.compile(MISH, output="out", seed=3)
    return tmp_path / "out"


@pytest.fixture
def offline():
    """Whatever this client refuses, it refused before any call."""
    with closed_port() as address, Client(address, retries=0) as client:
        yield client


@pytest.mark.parametrize(
    ("weights", "output"),
    [
        ("out/model.safetensors", "out"),
        ("out/../out/model.safetensors", "./out/"),
        ("out/model.safetensors", "new/../out"),
        ("symbolic", "out"),
        ("hard", "out"),
        ("out/model.safetensors", "alias"),
    ],
)
def test_compiling_never_overwrites_its_own_checkpoint(offline, out, weights, output):
    Path("symbolic").symlink_to("out/model.safetensors")
    Path("hard").hardlink_to("out/model.safetensors")
    Path("alias").symlink_to("out")
    before = contents(out)
    with pytest.raises(FileError, match=r"model\.safetensors: it is the checkpoint .*\n  hint: choose another output"):
        offline.compile(MISH, ["python", "safetensors"], weights=weights, dtype="bfloat16", output=output)
    assert contents(out) == before
    assert not Path("new").exists()


def test_nor_does_saving_later_from_another_directory(kiln, out, monkeypatch):
    result, before = kiln.compile(MISH, weights="out/model.safetensors", dtype="bfloat16"), contents(out)
    monkeypatch.chdir(out)
    with pytest.raises(FileError, match="it is the checkpoint"):
        result.save(".")
    assert contents(out) == before


def test_nor_does_the_async_client(server_address, out):
    async def try_both_ways():
        async with AsyncClient(server_address) as kiln:
            options = {"weights": out / "model.safetensors", "dtype": "float16"}
            with pytest.raises(FileError, match="it is the checkpoint"):
                await kiln.compile(MISH, output=out, **options)
            result = await kiln.compile(MISH, **options)
            with pytest.raises(FileError, match="it is the checkpoint"):
                await kiln.save(result, out)

    before = contents(out)
    asyncio.run(try_both_ways())
    assert contents(out) == before


def test_other_formats_may_go_beside_the_checkpoint(kiln, out):
    before = (out / "model.safetensors").read_bytes()
    result = kiln.compile(MISH, ["python"], weights=out / "model.safetensors", output=out)
    assert ([path.name for path in result.paths], result.warnings) == (["model.py", "manifest.json"], [])
    assert (out / "model.safetensors").read_bytes() == before


def test_a_spec_or_a_library_is_not_replaced_by_the_manifest(offline, tmp_path):
    path = tmp_path / "manifest.json"
    path.write_text(text := json.dumps(chain({"type": "ReLU"})))
    with pytest.raises(FileError, match="it is the spec"):
        offline.compile(path, output=tmp_path)
    for libraries in (path, iter([str(path)])):
        with pytest.raises(FileError, match="it is the library"):
            offline.compile(MISH, libraries=libraries, output=tmp_path)
    assert path.read_text() == text


@pytest.mark.integration
def test_the_table_of_names_is_what_the_server_writes(kiln):
    assert FILE_NAMES.keys() == FORMATS.keys() == set(Format)
    whole = [format for format in FORMATS if format not in SHARDED_FORMATS]
    written = {file.format: file.name for file in kiln.compile(MISH, whole).manifest.files}
    assert written == {format: FILE_NAMES[format][0] for format in whole}
    for format in SHARDED_FORMATS:
        names = {file.name for file in kiln.compile(CONFIG, [format]).manifest.files}
        assert names == {*FILE_NAMES[format], "model-00001-of-00001.safetensors"}


@pytest.mark.integration
def test_what_a_private_server_reads_is_not_replaced(out):
    Path("model.py").write_text("from torch import nn\n\n\nclass Net(nn.ReLU):\n    pass\n")
    spec, before = chain({"type": "NnModule", "params": {"factory": "model:Net"}}), contents(out.parent)
    with Client("", allow_factories=["model:Net"], allow_models=["out"]) as kiln:
        with pytest.raises(FileError, match=r"cannot write model\.py: it is the plugin"):
            kiln.compile(spec, ["python"], output=".")
        with pytest.raises(FileError, match="it is the pretrained model"):
            kiln.compile(chain({"type": "hf_model", "params": {"model": "out"}}), output=out)
    assert {path: data for path, data in contents(out.parent).items() if path.suffix != ".pyc"} == before


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("compile a.yaml --weights out/model.safetensors", 1, "it is the checkpoint"),
        ("convert a.yaml -o ./a.yaml --expanded", 1, "cannot write a.yaml: it is the spec a.yaml"),
        ("convert - -o a.yaml < a.yaml", 1, "it is the spec /dev/stdin"),
        ("convert a.yaml --library blocks.yaml -o blocks.yaml", 1, "it is the library blocks.yaml"),
        ("show a.yaml -o link.svg", 1, "cannot write link.svg: it is the spec a.yaml"),
        ("compile a.yaml --weights w --key-rules one --key-rules=two", 2, "it takes one, and was given one and two"),
        ("compile a.yaml --weights one --rename a=b --rename a=c", 2, "was given a=b and a=c"),
        ("compile a.yaml -o one --output two", 2, "was given one and two"),
        ("convert a.yaml -o b.json -o c.yaml", 2, "was given b.json and c.yaml"),
        ("show a.yaml -o b.svg -o c.html", 2, "was given b.svg and c.html"),
    ],
)
def test_a_command_refuses_before_it_calls_a_server(out, arguments, status, message):
    shutil.copy(MISH, "a.yaml")
    shutil.copy(EXAMPLES / "libraries/relu2.yaml", "blocks.yaml")
    Path("link.svg").symlink_to("a.yaml")
    before = contents(out.parent)
    with closed_port() as address:
        variables = {"MODELKILN_SERVER": address, "MODELKILN_RETRIES": "0", "COLUMNS": "200"}
        done = run("sh", "-c", f'"$0" -m modelkiln {arguments}', sys.executable, env=variables)
    assert done.returncode == status
    assert message in done.stderr
    assert contents(out.parent) == before


@pytest.mark.integration
def test_a_setting_may_be_overridden_and_a_file_named_twice(server_address, out):
    twice = ["--weights", "out/model.safetensors"] * 2
    command = "-m", "modelkiln", "compile", MISH, *twice, "--dtype=float16", "--dtype=float64", "-o", "wide"
    assert run(sys.executable, *command, "--server", server_address).returncode == 0
    expected = {key: value.double() for key, value in load_file(out / "model.safetensors").items()}
    torch.testing.assert_close(load_file("wide/model.safetensors"), expected, rtol=0, atol=0)


def test_the_server_drops_no_file_of_tokens():
    with pytest.raises(SettingsError, match=r"^--tokens-file takes one file, and was given a and b$"):
        read_settings(["--tokens-file=a", "--tokens-file=b"], {})
    assert read_settings(["--tokens-file=/a", "--tokens-file=/a"], {}).network.tokens_file == Path("/a")


def test_a_failed_write_through_a_link_leaves_the_old_file_whole(tmp_path):
    target, link = tmp_path / "target.yaml", tmp_path / "link.yaml"
    target.write_text("old")
    link.symlink_to(target)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(FileError, match="file too large"):
            write_file(link, bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path) == {target: b"old", link: b"old"}
    write_file(link, b"new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")


def stale(result):
    return [warning.message for warning in result.warnings if warning.code == "stale-file"]


def test_files_of_one_model_may_be_gathered_in_a_folder(kiln, out):
    assert stale(kiln.compile(MISH, ["python"], seed=3, output=out)) == []
    assert stale(kiln.compile(MISH, seed=4, output=out)) == []


def test_what_a_different_build_left_is_kept_and_named(kiln, out):
    result = kiln.compile(MISH, ["python"], overrides={"head.out_features": 5}, output="out")
    assert stale(result) == ["out/model.safetensors is left from a different build"]
    assert (out / "model.safetensors").exists()
    result.save("elsewhere")
    assert stale(result) == []


def test_so_is_a_second_file_that_a_format_no_longer_has(kiln, out):
    """As model.onnx.data is, when a small model follows a large one."""
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["files"].append(manifest["files"][0] | {"name": "model.data"})
    (out / "manifest.json").write_text(json.dumps(manifest))
    (out / "model.data").touch()
    assert stale(kiln.compile(MISH, seed=3, output="out")) == ["out/model.data is left from a different build"]


@pytest.mark.parametrize("text", ["", "[]", '{"name": "a web app"}', '{"manifest_version": 99}'])
def test_a_manifest_that_cannot_be_read_does_not_stop_a_build(kiln, out, text):
    (out / "manifest.json").write_text(text)
    result = kiln.compile(MISH, output=out)
    assert (out / "manifest.json").read_bytes() == result.manifest.content


def test_a_file_is_followed_through_any_number_of_builds(kiln, out):
    for format in ("python", "recipe", "python"):
        assert stale(kiln.compile(MISH, [format], seed=3, output="out")) == []
    for _ in range(2):
        assert stale(kiln.compile(MISH, overrides={"head.out_features": 5}, output="out")) == [
            "out/model.py is left from a different build",
            "out/recipe.binpb is left from a different build",
        ]
    assert stale(kiln.compile(MISH, ["python", "recipe", "safetensors"], output="out")) == []
    assert not list(out.glob(".*"))


def test_a_manifest_does_not_vouch_for_a_file_that_was_not_saved_with_it(kiln, out):
    pinned = kiln.compile(MISH, ["python", "safetensors"], seed=4).manifest
    for _ in range(2):
        result = kiln.compile(pinned, ["python"], output="out")
        assert stale(result) == ["out/model.safetensors is left from a different build"]


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("{")], ids=["missing", "unreadable"])
def test_a_file_of_unknown_origin_is_named_too(kiln, out, spoil):
    kiln.compile(MISH, ["python"], output="out")
    spoil(out / "manifest.json")
    assert stale(kiln.compile(MISH, output="out")) == ["out/model.py may be left from a different build"]
    (out / "model.py").write_text("# The user's own.")
    assert stale(kiln.compile(MISH, output="out")) == []


def test_the_command_shows_the_warning(server_address, out):
    done = run(
        sys.executable,
        "-m",
        "modelkiln",
        "compile",
        MISH,
        "-f",
        "python",
        "--dtype=float16",
        "--server",
        server_address,
    )
    assert done.returncode == 0
    assert "warning[stale-file]: out/model.safetensors is left from a different build" in done.stderr
