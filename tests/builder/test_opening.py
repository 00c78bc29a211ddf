"""A spec that is opened must be the same model, and an edit of it the same as that edit of its text."""

from pathlib import Path

import pytest

from modelkiln.builder import Layer
from modelkiln_service.plan.digest import plan_digest
from tests.builder.helpers import opened, spec_of
from tests.support import EXAMPLES, ROOT, planned

PRESETS = sorted((ROOT / "service/modelkiln_service/catalog/library/presets").glob("*.yaml"))
ARCHITECTURES = sorted((ROOT / "tests/analysis/architectures").glob("*.yaml"))
RESIDUAL = """
modelkiln: 1
params: {drop: 0.5}
inputs: {x: {shape: [B, 4]}}
blocks:
  Residual:
    nodes:
      - {id: gain, type: Parameter, params: {shape: [4]}}
      - {id: relu, type: Linear, params: {out_features: 4}}
      - {id: scaled, expr: gain * relu}
      - {id: out, expr: "x + relu(scaled) * drop"}
nodes:
  - {id: layers, type: Residual, repeat: 2}
  - {type: Linear, params: {out_features: 2}}
"""


def assert_same(model, spec, **options):
    assert plan_digest(planned(spec_of(model))) == plan_digest(planned(spec, **options))


@pytest.mark.parametrize("path", [*PRESETS, *ARCHITECTURES, EXAMPLES / "slots.yaml"], ids=lambda path: Path(path).stem)
def test_opening_keeps_the_model(path):
    assert_same(opened(path), path)


def test_opening_keeps_libraries_and_overrides():
    text = (EXAMPLES / "slots.yaml").read_text().replace("relu2:", "unused:") + "overrides: {ffn: relu2, depth: 1}"
    libraries = [EXAMPLES / "libraries" / "relu2.yaml"]
    assert_same(opened(text, libraries), text, libraries=libraries)


def test_a_formula_follows_a_removal():
    expected = RESIDUAL.replace("      - {id: scaled, expr: gain * relu}\n", "").replace("relu(scaled)", "relu(relu)")
    assert_same(opened(RESIDUAL).select("layers.scaled").remove(), expected)


def test_a_formula_follows_an_insertion_whose_id_hides_no_param():
    expected = RESIDUAL.replace(
        "{id: scaled, expr: gain * relu}", "{id: t, type: Tanh}\n      - {id: scaled, expr: gain * t}"
    )
    assert_same(opened(RESIDUAL).select("layers.relu").insert_after(Layer("Tanh", "drop")), expected)


def test_a_layer_that_replaces_a_formula_reads_what_it_named():
    expected = RESIDUAL.replace("expr: gain * relu", "type: Add, inputs: [gain, relu]")
    assert_same(opened(RESIDUAL).select("layers.scaled").replace(Layer("Add")), expected)


def test_an_id_that_a_formula_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="the formula of scaled reads relu, and cannot name a-b in its place"):
        opened(RESIDUAL).select("layers.relu").insert_after(Layer("Tanh", "a-b"))
