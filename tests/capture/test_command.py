"""`modelkiln capture`: what it writes, what it prints, and how it exits."""

import sys
import textwrap

import pytest
import torch
from typer.testing import CliRunner

from modelkiln import ModelkilnError
from modelkiln.cli import app
from tests.client.helpers import run

MODELS = """
import torch
from torch import nn

print("importing")

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Linear(width, 2)

    def forward(self, image):
        features = self.norm(self.conv(image)).relu().mean((2, 3))
        return {"logits": self.head(features), "features": features}

class TwoFaced(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if "Fake" in x.__class__.__name__ else 2)

class Stuck(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = x + 1
        return torch.linalg.matrix_exp(x)

def build():
    return Net(8)

def huge():
    return nn.Sequential(nn.Linear(8, 1 << 20), nn.Linear(1 << 20, 1 << 20))

def two_faced():
    return TwoFaced(4, 4)

def broken():
    return {}["depth"]

def sevens(model):
    nn.init.constant_(model.head.weight, 7)

net = Net()
"""
IMAGE = "--input", "image=float32[B,3,H,W]"


def line_of(text):
    return next(at for at, line in enumerate(MODELS.splitlines(), 1) if text in line)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my_pkg").mkdir()
    (tmp_path / "my_pkg" / "__init__.py").touch()
    (tmp_path / "my_pkg" / "models.py").write_text(MODELS)
    return tmp_path


@pytest.fixture
def capture(server_address, folder, monkeypatch):
    """The command in this process, which spares each test the import of torch."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda *arguments: CliRunner().invoke(app, ["capture", *arguments, "--server", server_address])
    for name in [name for name in sys.modules if name.startswith(("my_pkg", "loose_"))]:
        del sys.modules[name]


def failure(done, folder):
    assert isinstance(done.exception, ModelkilnError), done.output
    assert not list(folder.glob("*.yaml")) and not list(folder.glob(".*"))
    return done.exception


@pytest.mark.integration
def test_as_a_process_it_prints_only_the_spec(server_address, folder, kiln):
    done = run(
        sys.executable,
        "-P",
        "-m",
        "modelkiln",
        "capture",
        "my_pkg.models:build",
        *IMAGE,
        "--server",
        server_address,
        cwd=folder,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines() == [
        "importing",
        "compared with the module: the same 9 keys, and the same results at B=1, H=48, W=72 and at B=3, H=97, W=145",
    ]
    (folder / "model.yaml").write_text(done.stdout)
    assert [each.name for each in kiln.validate(folder / "model.yaml").outputs] == ["logits", "features"]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["my_pkg.models:Net", "my_pkg.models:net", "my_pkg/models.py:build"])
def test_a_class_an_object_or_a_function(capture, kiln, name):
    done = capture(name, *IMAGE, "--size", "H=8,W=12", "-o", "model.yaml")
    assert (done.exit_code, done.stdout) == (0, ""), done.stderr
    assert "at B=1, H=6, W=9 and at B=3, H=13, W=19" in done.stderr
    assert kiln.load("model.yaml")(torch.randn(2, 3, 5, 7))[0].shape == (2, 2)


@pytest.mark.integration
def test_with_no_inputs_it_captures_weights_and_their_initialisers(capture, kiln):
    done = capture("my_pkg.models:Net", "--init", "my_pkg.models:sevens", "-o", "model.yaml")
    assert done.stderr.splitlines()[-1] == "compared with the module: the same 9 keys"
    assert kiln.load("model.yaml").state_dict()["head.weight"].unique().tolist() == [7]


@pytest.mark.integration
def test_a_model_that_does_not_fit_is_said_to_be_compared_without_values(capture):
    done = capture("my_pkg.models:huge", "--input", "x=[B,8]", "-o", "model.yaml")
    assert done.exit_code == 0, done.exception
    assert "warning[not-compared]: values were not compared: that would take 70.4 TB of memory" in done.stderr
    assert done.stderr.splitlines()[-1] == "compared with the module: the same 4 keys"


@pytest.mark.integration
def test_a_spec_that_differs_is_not_written(capture, folder):
    arguments = "my_pkg.models:two_faced", "--input", "x=float32[B,4]", "-o", "model.yaml"
    (found,) = failure(capture(*arguments), folder).diagnostics
    assert found.code == "capture-mismatch"
    assert found.notes[0].startswith("in eval mode at B=1: output output differs in 4 of 4 elements")
    assert capture(*arguments, "--no-compare").exit_code == 0
    assert (folder / "model.yaml").exists()


@pytest.mark.integration
def test_the_clients_and_the_servers_obstacles_come_together(capture, folder):
    error = failure(capture("my_pkg.models:Stuck", "--input", "x=float32[4,4]", "-o", "model.yaml"), folder)
    assert [(each.code, each.line) for each in error.diagnostics] == [
        ("not-capturable", line_of("x.sum() > 0")),
        ("not-capturable", line_of("matrix_exp")),
    ]


@pytest.mark.integration
def test_a_builder_that_raises_is_named_with_its_line(capture, folder):
    (found,) = failure(capture("my_pkg.models:broken", *IMAGE, "-o", "model.yaml"), folder).diagnostics
    assert (found.file, found.line) == (str(folder / "my_pkg/models.py"), line_of('{}["depth"]'))


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        (
            "loose_a.py:x",
            "\nimport absent",
            "cannot import loose_a.py: {}/loose_a.py:2: ModuleNotFoundError: No module",
        ),
        ("loose_b.py:x", "def (", "cannot import loose_b.py: {}/loose_b.py:1: SyntaxError: invalid syntax"),
        ("loose_c.py:x", "raise SystemExit(2)", "cannot import loose_c.py: {}/loose_c.py:1: SystemExit: 2"),
        ("loose_d.py:x", "y = 1", "loose_d.py has no x"),
        ("loose_e.py:x", None, "cannot read loose_e.py: no such file"),
        ("loose_f:x", None, "cannot import loose_f: ModuleNotFoundError: No module named 'loose_f'"),
    ],
)
def test_a_failed_import_is_one_message(capture, folder, name, source, message):
    if source:
        (folder / name.partition(":")[0]).write_text(textwrap.dedent(source))
    assert failure(capture(name, "-o", "model.yaml"), folder).message.startswith(message.format(folder))


def test_the_source_is_not_replaced(capture, folder):
    (folder / "loose_g.py").write_text("x = 1")
    assert "it is the module" in failure(capture("loose_g.py:x", "-o", "loose_g.py"), folder).message


@pytest.mark.parametrize(
    "arguments",
    [["my_pkg.models"], ["a:b", "--input", "x=float32"], ["a:b", "--input", "x=[B,,3]"], ["a:b", *IMAGE, *IMAGE]],
)
def test_wrong_usage(capture, arguments):
    assert capture(*arguments).exit_code == 2
