"""The generated source: what a request can and cannot do to it."""

import ast
import io
import keyword

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from modelkiln import torch_compat
from modelkiln_service import code
from modelkiln_service.backends.source import lower
from modelkiln_service.backends.source.names import Namer
from tests.support import EXAMPLES, analysed, built, module_of, planned

AWKWARD = ["class", "training", "forward", "self", "nn", "torch", "x'); import os #", 'a"b', "a\nb", "entrée", "编码"]
AWKWARD += ["0", "_", "__class__", "_modules", "a.b", "a b", "Model", "{0}", "\\", "F", "None", "layer", "Tensor"]
texts = st.sampled_from(AWKWARD) | st.text(min_size=1, max_size=12).map(str.strip).filter(
    lambda t: t and not set(t) & set("/$")
)


def reloaded(module):
    saved = io.BytesIO()
    torch_compat.save(torch_compat.script(module), saved)
    return torch_compat.load(io.BytesIO(saved.getvalue()))


def spec_with(model_input, output, block, param, first, second, inner, prose):
    """Every place where a request chooses a name or a string."""
    linear = {"type": "Linear", "params": {"out_features": 2}}
    return {
        "modelkiln": 1,
        "name": prose,
        "doc": prose,
        "inputs": {model_input: {"shape": ["B", 2]}},
        "blocks": {
            block: {
                "doc": prose,
                "params": {param: {"type": "str", "default": prose}},
                "nodes": [{"id": inner, **linear, "doc": prose, "share": prose}],
            }
        },
        "nodes": [
            {"id": first, "type": block},
            {"id": second, **linear},
            {"type": "Add", "inputs": [first, second, model_input]},
        ],
        "outputs": {output: "Add_0"},
    }


def skeleton(source):
    """The tree without its names and strings, with `getattr` and `setattr` read as the attributes that they are."""

    def shape(node):
        match node:
            case ast.Expr(ast.Call(ast.Name("setattr"), [owner, ast.Constant(), value])):
                return "Assign", ("Attribute", shape(owner)), shape(value)
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant()]):
                return "Attribute", shape(owner)
        children = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr_context)]
        return type(node).__name__, *map(shape, children)

    return shape(ast.parse(source))


PLAIN = skeleton(lower(planned(spec_with("i", "o", "Unit", "p", "a", "b", "c", "prose"), check_inputs=True)))


def test_no_id_name_or_string_changes_the_structure():
    accepted = []

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.lists(texts, min_size=8, max_size=8, unique=True))
    def check(names):
        analysis = analysed(spec_with(*names), check_inputs=True)
        if not analysis.valid:
            assert {each.code for each in analysis.diagnostics} <= {"duplicate-id", "invalid-value"}
            return
        source = lower(analysis.plan)
        assert source.isascii()
        assert skeleton(source) == PLAIN
        assert module_of(analysis.plan)(torch.ones(3, 2)).shape == (3, 2)
        accepted.append(names)

    check()
    assert len(accepted) >= 50


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=6
    )
)
def test_a_literal_is_the_value_and_nothing_more(value):
    assert eval(ast.unparse(code.literal(value)), {"__builtins__": {"float": float}}) == value


def test_any_id_scripts_saves_and_loads():
    scripted = torch_compat.script(nn.Linear(1, 1))
    ids = [name for name in dir(scripted) + dir(type(scripted)) if not name.startswith("_")]
    ids = [name for name in ids if name != "smart_apply"]  # transformers adds it to nn.Module, if it has run.
    ids = list(dict.fromkeys([*ids, *AWKWARD, *keyword.kwlist, "Ellipsis", "NoneType", "inf", "ops", "int", "input"]))
    nodes = [{"id": name, "type": "PReLU"} for name in ids]
    # Reading every node at the end makes each id a variable's name as well.
    nodes.append({"type": "Add", "inputs": ids})
    plan = planned({"modelkiln": 1, "inputs": {"lambda x": {"shape": [2]}}, "nodes": nodes})
    module = module_of(plan)
    loaded = reloaded(module)
    assert list(loaded.state_dict()) == list(module.state_dict()) == [tensor.name for tensor in plan.tensors]
    assert torch.equal(loaded(torch.ones(2)), module(**{Namer().new(*plan.inputs): torch.ones(2)}))
    assert {name: plan.renamed[name] for name in ("training", "entrée", "编码", "a.b")} == {
        "training": "training_",
        "entrée": "entree",
        "编码": "u7f16u7801",
        "a.b": "a_b_4",
    }
    assert "0" not in plan.renamed


def test_uses_of_a_block_that_differ_in_constants_share_a_class():
    source = lower(planned(EXAMPLES / "resnet50.yaml"))
    classes = [node.name for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    assert classes == ["Projection", "Bottleneck", "Bottleneck_2", "Model"]
    assert max(map(len, source.splitlines())) <= 120


GUARDED = """
modelkiln: 1
inputs:
  image: {shape: [B, 3, H]}
  mask: {shape: [B, 1, H], dtype: bool, optional: true}
nodes:
  - {id: m, expr: image if mask is None else image * mask}
  - expr: reshape(m, [B, 3, 4, -1])
"""


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.ones(2, 8)], "input image should have the shape [B, 3, H], and its number of axes is 2"),
        ([torch.ones(2, 5, 8)], "input image should have the shape [B, 3, H], and its axis 1 is 5"),
        ([torch.ones(2, 3, 9)], "input image should have H % 4 == 0, and H is 9"),
        ([torch.ones(2, 3, 8).long()], "input image should be floating"),
        (
            [torch.ones(2, 3, 8), torch.ones(4, 1, 8).bool()],
            "input mask should have the shape [B, 1, H], and its axis 0 is 4 where B is 2",
        ),
    ],
)
def test_a_built_in_contract_names_the_input_and_the_size(inputs, message):
    module = built(GUARDED, check_inputs=True)
    for each in (module, reloaded(module)):
        assert each(torch.ones(2, 3, 8)).shape == (2, 3, 4, 2)
        with pytest.raises((ValueError, torch.jit.Error)) as caught:
            each(*inputs)
        assert str(caught.value).strip().endswith(message)


@pytest.mark.parametrize("check_inputs", [False, True])
def test_an_optional_input_before_a_required_one_can_be_left_out(check_inputs):
    row = {"shape": ["B"]}
    inputs = {"x": row, "scale": row | {"optional": True}, "y": row}
    spec = {"modelkiln": 1, "inputs": inputs, "nodes": [{"expr": "(x if scale is None else x * scale) + y"}]}
    module, x = built(spec, check_inputs=check_inputs), torch.tensor([3.0])
    for each in (module, reloaded(module)):
        assert (each(x, y=x).item(), each(x, x, x).item()) == (6, 12)
        with pytest.raises((ValueError, torch.jit.Error), match="input y is required"):
            each(x, x)


def copies_of(*nodes, params="{k: $index}"):
    return f"""
        modelkiln: 1
        inputs: {{x: {{shape: [B, 3, 4]}}}}
        blocks: {{Layer: {{params: {{k: 0, save: 1.0}}, nodes: [{", ".join(nodes)}]}}}}
        nodes: [{{id: layers, type: Layer, repeat: 3, params: {params}}}]
        """


@pytest.mark.parametrize(
    ("spec", "classes", "expected"),
    [
        (copies_of('{expr: "x + x[:, k, None]"}'), 1, lambda x, k: x + x[:, k, None]),
        # The param has the name of a scripted module's method.
        (copies_of("{expr: x * save}", params="{save: $(index + 0.5)}"), 1, lambda x, k: x * (k + 0.5)),
        (copies_of('{expr: "roll(x, k, 1)"}', "{id: act, type: Tanh}"), 1, lambda x, k: x.roll(k, 1).tanh()),
        (copies_of('{expr: "x * k + (7 if k == 1 else 9)"}'), 2, lambda x, k: x * k + (7 if k == 1 else 9)),
        (copies_of('{expr: "x + unbind(x, 1)[k][:, None]"}'), 3, lambda x, k: x + x[:, k, None]),
    ],
)
def test_uses_whose_formulas_differ_by_a_param_share_a_class(spec, classes, expected):
    model, x = built(spec), torch.randn(2, 3, 4)
    assert len({type(layer) for layer in model.layers}) == classes
    for each in (model, torch_compat.script(model)):
        torch.testing.assert_close(each(x), expected(expected(expected(x, 0), 1), 2))
