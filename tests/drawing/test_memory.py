"""Trees and pictures that are coloured by memory."""

import json
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from modelkiln import InvalidRequestError
from modelkiln.cli import app
from modelkiln.drawing import to_svg
from modelkiln.drawing.heat import STEPS, heat_style
from modelkiln.text import TIMES
from tests.drawing.specs import BROKEN, linear, model

STACK = model([linear("layers", repeat=4), {"id": "flipped", "expr": "-layers"}, linear("head")])
"""With plain SGD at B=2, a layer has 80 bytes of weights and as many of gradients, and saves 32."""
SETTINGS = {"sizes": {"B": 2}, "optimizer": "sgd"}


@pytest.fixture
def show(server_address):
    def run(*arguments):
        return CliRunner().invoke(app, ["show", *map(str, arguments), "--server", server_address], json.dumps(STACK))

    return run


def test_each_share_has_the_step_that_the_legend_gives_it():
    labels = [dict(STEPS)[heat_style(held, 100)] for held in (0, 1, 2, 9, 10, 49, 50, 100)]
    assert labels == ["none", "under 2%", "from 2%", "from 2%", "from 10%", "from 25%", "from 50%", "from 50%"]
    assert heat_style(0, 0) == "heat-0"


def test_an_estimates_options_are_not_ignored(show):
    result = show("-", "--recompute=layers.*")
    assert result.exit_code == 2
    assert "--color" in result.stderr


def test_an_invalid_spec_is_shown_without_memory(show):
    coloured, plain = show(BROKEN, "--color=memory"), show(BROKEN)
    assert (coloured.exit_code, coloured.output) == (1, plain.output)


@pytest.mark.integration
def test_the_tree_has_a_column_and_parts_copies_that_differ_in_memory(show):
    flags = "--size=B=2", "--optimizer=sgd", "--color=memory", "--set=layers.3.trainable=false"
    lines = show("-", *flags).stdout.replace(TIMES, "x").splitlines()
    assert [(line[:10].strip(), line[-6:].strip()) for line in lines[:6]] == [
        ("node", "memory"),
        ("layers x4", "656 B"),
        ("├ 0..2 x3", "576 B"),
        ("└ 3", "80 B"),
        ("flipped", "[2, 4]"),
        ("head", "192 B"),
    ]
    assert lines[7].endswith(" in training")


@pytest.mark.integration
def test_a_box_has_its_bytes_and_its_heat(kiln):
    picture = ElementTree.fromstring(to_svg(kiln.estimate(STACK, nodes=True, **SETTINGS)))
    boxes = {
        box.findtext("{*}text[@class='name']"): (box.get("class").split()[3], box.findtext("{*}text[@class='figure']"))
        for box in picture.iterfind(".//{*}g")
        if box.get("class", "").startswith("node")
    }
    assert boxes == {"layers": ("heat-5", "768 B"), "flipped": ("heat-0", None), "head": ("heat-3", "192 B")}
    assert len(picture.find("{*}g[@class='legend']").findall("{*}g")) == len(STEPS)


@pytest.mark.integration
def test_drawing_needs_every_node(kiln):
    with pytest.raises(InvalidRequestError, match="nodes=True"):
        to_svg(kiln.estimate(STACK, **SETTINGS))
