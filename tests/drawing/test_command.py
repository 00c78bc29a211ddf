import json

import pytest
from rich.cells import cell_len
from rich.text import Text
from typer.testing import CliRunner

from modelkiln.cli import app
from modelkiln.drawing.labels import count_text
from modelkiln.drawing.terminal import tree_lines
from modelkiln.errors import FileError
from modelkiln.text import TIMES
from tests.drawing.specs import BROKEN, linear, model
from tests.support import EXAMPLES


@pytest.fixture
def show(server_address):
    def run(*arguments, **options):
        return CliRunner().invoke(app, ["show", *map(str, arguments), "--server", server_address], **options)

    return run


def test_the_tree_folds_repeats_and_gives_totals(show):
    result = show(EXAMPLES / "llama.yaml", "--depth=2", "--size=B=1,T=128")
    assert result.exit_code == 0
    assert result.stdout.replace(TIMES, "x").splitlines() == [
        "node            type       output                params     bytes  MACs",
        "model           Decoder    [1, 128, 576]    134,515,008  538.1 MB  14.2G",
        "├ embed_tokens  Embedding  [1, 128, 576]     28,311,552  113.2 MB",
        "├ layers x30    Layer      [1, 128, 576]    106,202,880  424.8 MB  14.2G",
        "└ norm          RMSNorm    [1, 128, 576]            576    2.3 kB",
        "lm_head         Linear     [1, 128, 49152]                         3.62G",
        "",
        "llama: 134,515,008 parameters, 538.1 MB, 17.8G multiply-accumulates",
        "  input  tokens: int64[1, 128]",
        "  output logits: float32[1, 128, 49152]",
    ]


def test_work_is_symbolic_without_sizes(show):
    lines = show("-", input=json.dumps(model([linear("fc")]))).stdout.splitlines()
    assert lines[1] == "fc    Linear  [B, 4]      20   80 B  16 * B"
    assert "  MACs   16 * B" in lines


def test_an_invalid_spec_is_shown_and_fails(show):
    result = show(BROKEN)
    assert result.exit_code == 1
    assert [line.split()[-3:] for line in result.stdout.splitlines() if "failed" in line] == [
        ["conv2", "Conv2d", "failed"],
        ["side", "Lienar", "failed"],
    ]
    assert result.stdout.endswith("broken: 2 errors\n")
    assert result.stderr.count("error[") == 2


@pytest.mark.parametrize(("name", "start"), [("a.svg", "<svg "), ("a.HTML", "<!doctype html>")])
@pytest.mark.parametrize(("spec", "exit_code"), [(EXAMPLES / "llama.yaml", 0), (BROKEN, 1)])
def test_the_suffix_chooses_the_drawing(show, tmp_path, name, start, spec, exit_code):
    assert show(spec, "-o", tmp_path / name).exit_code == exit_code
    assert [path.read_text(encoding="utf-8")[: len(start)] for path in tmp_path.iterdir()] == [start]


def test_another_suffix_is_wrong_usage(show, tmp_path):
    result = show(BROKEN, "-o", tmp_path / "a.png")
    assert result.exit_code == 2
    assert "'a.png' must end with" in result.stderr


def test_a_file_that_cannot_be_written_is_named(show, tmp_path):
    (tmp_path / "a.svg").mkdir()
    with pytest.raises(FileError, match=r"cannot write .*a\.svg"):
        show(BROKEN, "-o", tmp_path / "a.svg", catch_exceptions=False)
    assert [path.name for path in tmp_path.iterdir()] == ["a.svg"]


def test_a_users_text_cannot_steer_the_terminal(show):
    result = show("-", input=json.dumps(model([linear("[red]\x1b[2Ja")], name="\x1b]0;title\x07")), color=True)
    assert r"[red]\x1b[2Ja" in result.stdout
    assert r"\x1b]0;title\x07" in result.stdout


@pytest.mark.parametrize("name", ["llama.yaml", "resnet50.yaml"])
def test_rows_fit_a_narrow_terminal(kiln, name):
    lines = [Text.from_ansi(line).plain for line in tree_lines(kiln.validate(EXAMPLES / name), width=80)]
    assert max(map(cell_len, lines[: lines.index("")])) in (79, 80)


def test_counts_have_three_digits():
    counts = [7, 999, 1000, 999_499, 999_500, 134_515_008, 10**30]
    assert list(map(count_text, counts)) == ["7", "999", "1K", "999K", "1M", "135M", f"{10**30:,}"]
