"""Names and words change a spec's meaning only as they appear to, or with a warning."""

import json

import pytest
import yaml

from modelkiln import Document
from modelkiln.requests import YamlText
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.registry import Registry, RegistrySettings
from tests.registry.helpers import write
from tests.spec.helpers import shown
from tests.support import analysed, planned

HEAD = "modelkiln: 1\ninputs: {x: [B, 4]}\n"
PLACES = {
    "default": HEAD + "params: {flag: WORD}\nnodes: [{expr: x * 2 if flag else x}]",
    "long default": HEAD + "params: {flag: {default: WORD, doc: a}}\nnodes: [{type: ReLU, when: $(not flag)}]",
    "any": HEAD + "params: {flag: {type: any, default: WORD}}\nnodes: [{expr: x if flag is None else -x}]",
    "override": HEAD + "params: {flag: null}\noverrides: {flag: WORD}\nnodes: [{expr: x * 2 if flag else x}]",
    "block": HEAD
    + "blocks: {A: {params: {flag: null}, nodes: [{expr: x * 2 if flag else x}]}}\n"
    + "nodes: [{id: a, type: A, params: {flag: WORD}}]",
    "path override": HEAD
    + "blocks: {A: {params: {flag: null}, nodes: [{expr: x * 2 if flag else x}]}}\n"
    + "nodes: [{id: a, type: A}]\noverrides: {a.flag: WORD}",
}
SPELLINGS = {"None": "null", "none": "null", "no": "false", "OFF": "false", "yes": "true", "On": "true"}


def digest(spec, **options):
    return plan_digest(planned(spec, **options))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("word", "spelling"), SPELLINGS.items())
def test_a_word_is_warned_of_unless_it_is_quoted(place, word, spelling):
    (found,) = analysed(PLACES[place].replace("WORD", word)).diagnostics
    assert (found.code, found.hint.partition(";")[0]) == ("suspicious-value", f"write {spelling}")
    for fixed in (spelling, f'"{word}"', f"!!str {word}"):
        assert analysed(PLACES[place].replace("WORD", fixed)).diagnostics == ()


def test_the_whole_warning():
    assert shown(analysed(HEAD + "params:\n  deep:\n  - 1\n  - off\nnodes: [{type: ReLU}]").diagnostics) == [
        "6: suspicious-value: the param deep has off, which is read as text"
        " (write false; if text is meant, quote it in YAML, or declare the param as str)"
    ]


@pytest.mark.parametrize("word", ["false", "null", "None"])
def test_json_cannot_show_that_text_is_meant(word):
    spec = yaml.safe_load(PLACES["default"]) | {"params": {"flag": word}}
    assert [each.code for each in analysed(spec).diagnostics] == ["suspicious-value"]
    assert analysed(spec | {"params": {"flag": {"type": "str", "default": word}}}).diagnostics == ()


def test_none_is_also_a_word_of_torchs():
    nodes = "nodes: [{type: MSELoss, inputs: [x, x], params: {reduction: $how}, when: $(how == 'none')}]"
    assert analysed(HEAD + "params: {how: none}\n" + nodes).diagnostics == ()


@pytest.mark.parametrize("word", ["None", "none", "no", "off", "yes"])
def test_none_as_people_type_it_is_not_silently_a_name(word):
    def model(share):
        layers = (f"- {{id: {id}, type: Linear, params: {{out_features: 4}}, share: {share}}}\n" for id in "ab")
        return analysed(HEAD + "nodes:\n" + "".join(layers))

    assert [(each.code, each.line) for each in model(word).diagnostics] == [("suspicious-value", n) for n in (4, 5)]
    assert (model(f"'{word}'").diagnostics, model(f"'{word}'").plan.parameter_count) == ((), 20)
    assert (model("null").diagnostics, model("null").plan.parameter_count) == ((), 40)


def test_a_word_on_the_command_line(kiln):
    spec = Document(PLACES["default"].replace("WORD", "null"))

    def codes(value):
        return [each.code for each in kiln.validate(spec, overrides={"flag": value}).diagnostics]

    assert codes(YamlText("off")) == codes(YamlText("[1, None]")) == codes("False") == ["suspicious-value"]
    assert codes(YamlText("'off'")) == codes(YamlText("[1, 'None']")) == codes(YamlText("false")) == []


def test_written_yaml_quotes_such_words(kiln):
    spec = Document(PLACES["default"].replace("WORD", "'None'"))
    assert not kiln.validate(Document(kiln.convert(spec, "yaml").text)).diagnostics


def repeated(when, **params):
    nodes = [{"id": "r", "type": "ReLU", "repeat": 3, "when": when}, {"type": "Concat", "inputs": ["x", "r[:]"]}]
    return {"modelkiln": 1, "params": params, "inputs": {"x": ["B", 4, 8]}, "nodes": nodes}


@pytest.mark.parametrize("when", ["$reindex", "$(index_of or reindex)", "$(kind == 'index')"])
def test_the_name_of_a_param_changes_nothing(when):
    assert digest(repeated(when, reindex=False, index_of=0, kind="a")) == digest(repeated(False))


@pytest.mark.parametrize(("written", "override"), [(True, "$(index > 0)"), ("$(index > 0)", False)])
def test_an_overridden_condition_is_read_like_a_written_one(written, override):
    assert digest(repeated(written), overrides={"r.when": override}) == digest(repeated(override))


def test_an_id_that_a_formula_reads_as_arithmetic_is_warned_of():
    nodes = [{"id": name, "type": kind} for name, kind in (("a", "Tanh"), ("b", "Sigmoid"), ("a/b", "ReLU"))]
    spec = {"modelkiln": 1, "inputs": {"x": ["B", 4]}, "nodes": [*nodes, {"id": "y", "expr": "relu(a/b)"}]}
    spec["outputs"] = {"y": "y", "z": "a/b"}
    assert [each.code for each in analysed(spec).diagnostics] == ["suspicious-value"]
    assert analysed(json.dumps(spec).replace("(a/b)", "(a / b)")).diagnostics == ()


def test_a_tie_keeps_a_node_with_a_dot_in_its_id_in_use():
    linear = {"type": "Linear", "inputs": "x", "params": {"out_features": 4}}
    nodes = [{"id": "enc.fc", **linear}, {"id": "b", **linear, "tie": {"weight": "enc.fc.weight"}}]
    assert analysed({"modelkiln": 1, "inputs": {"x": ["B", 4]}, "nodes": nodes}).diagnostics == ()


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("{type: ReLU, when: null}", "when is null, which is read as left out, so the node runs"),
        (
            "{id: p, type: Parameter, params: {shape: [1,024]}}",
            "024 is read on its own, since a comma ends the value before it",
        ),
    ],
)
def test_other_values_that_are_read_as_another(node, message):
    (found,) = analysed(f"{HEAD}nodes: [{node}]").diagnostics
    assert (found.code, found.message) == ("suspicious-value", message)


@pytest.mark.integration
def test_a_word_among_a_plugins_arguments(tmp_path):
    source = "from torch import nn\ndef biased(bias):\n    return nn.Linear(4, 4, bias=bias)\n"
    folder = write(tmp_path / "library" / "worded.py", source)
    registry = Registry(RegistrySettings(tmp_path, (folder,), allowed_factories=("worded:biased",)), may_import=True)
    spec = HEAD + "nodes: [{id: a, type: NnModule, params: {factory: 'worded:biased', kwargs: {bias: WORD}}}]"
    (found,) = analysed(spec.replace("WORD", "no"), registry=registry).diagnostics
    assert (found.code, found.field_path) == ("suspicious-value", "nodes[0].params.kwargs.bias")
    assert analysed(spec.replace("WORD", "false"), registry=registry).diagnostics == ()
