"""`attribute`, judged by torch modules that have those names and call one layer twice."""

import inspect

import pytest
import torch
from torch import nn

from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.plan.attribute_names import attribute_fault
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from modelkiln_service.plan.outline import outline
from tests.backends.support import LOADERS, assert_agrees, build, eager
from tests.builder.helpers import opened, spec_of
from tests.support import analysed, module_of, planned

LINEAR = {"type": "Linear", "params": {"out_features": 4}}
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
SCRIPTABLE = ["_conv", "__private", "0", "q-proj", "_stem/conv"]
UNSCRIPTABLE = ["code", "graph", "save", "class", "None", "entrée", "a b", "x'\"); exit() #\\"]
TWICE = """
    modelkiln: 1
    inputs: {x: {shape: [B, 4]}}
    blocks:
      Cell:
        nodes:
          - {id: fc, attribute: _fc, type: Linear, params: {out_features: 4}}
          - {id: norm, type: BatchNorm1d}
          - {id: norm_2, attribute: norm, type: BatchNorm1d}
    nodes:
      - {id: gain, attribute: _gain, type: Parameter, params: {shape: [4]}, init: 2, trainable: false}
      - {id: first, attribute: _cells, type: Cell, repeat: 2, init: {fc.bias: ones}}
      - {id: _cells, expr: tanh(h) * gain, inputs: {h: first}}
      - {id: second, attribute: _cells, type: Cell, repeat: 2}
      - {id: head, attribute: _head, type: Linear, params: {out_features: 4}, tie: {weight: second.1.fc.weight}}
"""
VARIED = """
    modelkiln: 1
    inputs: {x: {shape: [B, 4]}}
    blocks:
      Inner:
        params: {scale: 1}
        inputs: {x: null, bias: {optional: true}}
        nodes:
          - {id: fc, type: Linear, params: {out_features: 4}}
          - expr: "(fc if bias is None else fc + bias) * scale * (3 if size(x, 0) > 3 else 1)"
      Outer:
        params: {scale: 1}
        inputs: {x: null, bias: {optional: true}}
        nodes: [{id: layers, type: Inner, repeat: 2, inputs: [x, bias], params: {scale: $scale}}]
    nodes:
      - {id: stack, type: Outer}
      - {id: again, attribute: stack, type: Outer, inputs: [stack, x], params: {scale: 2}}
      - {id: other, type: Outer}
"""


def model_of(*nodes):
    return {"modelkiln": 1, "inputs": {"x": ["B", 4]}, "nodes": list(nodes)}


def named(attributes):
    return model_of(*({"id": f"n{n}", "attribute": name, **LINEAR} for n, name in enumerate(attributes)))


def checked(spec):
    """The module, once its plan and its flat form have agreed with it."""
    plan = planned(spec)
    module, flat = module_of(plan), planned(flatten(plan))
    for each in plan, flat:
        assert sorted(key for t in each.tensors for key in (t.name, *t.aliases)) == sorted(module.state_dict())
        assert each.parameter_count == sum(parameter.numel() for parameter in module.parameters())
        assert each.parameter_count == sum(row.parameter_count for row in outline(each) if not row.parent)
    assert plan_digest(flat) == plan_digest(plan) == plan_digest(planned(spec_of(opened(spec))))
    return module


def test_names_are_kept_exactly():
    names = SCRIPTABLE + UNSCRIPTABLE
    module = checked(named(names))
    keys = [name.replace("/", ".") for name in names]
    assert list(module.state_dict()) == [f"{key}.{own}" for key in keys for own in ("weight", "bias")]
    torch.testing.assert_close(module(X), nn.Sequential(*map(module.get_submodule, keys))(X))


def test_nodes_with_one_attribute_call_one_module():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self._fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

        def forward(self, x):
            return self.norm(self.norm(self._fc(x)))

    original = nn.Module()
    original._gain, original._cells, original._head = (
        nn.Parameter(torch.empty(4)),
        nn.Sequential(Cell(), Cell()),
        nn.Linear(4, 4),
    )
    module = checked(TWICE)
    original.load_state_dict(module.state_dict())
    torch.testing.assert_close(module(X), original._head(original._cells(original._cells(X).tanh() * 2)))
    torch.testing.assert_close(module.state_dict(), original.state_dict())
    assert module._head.weight is module._cells[1]._fc.weight
    assert module._cells[0]._fc.bias.tolist() == [1] * 4
    assert not module._gain.requires_grad


def test_calls_of_one_block_may_compute_otherwise():
    module = checked(VARIED)
    a, b, c, d = (layer.fc for layer in [*module.stack.layers, *module.other.layers])
    torch.testing.assert_close(module(X), d(c((b((a(b(a(X))) + X) * 2) + X) * 2)))


def test_overrides_go_by_id_and_a_skipped_owner_leaves_the_module_to_the_next():
    spec = model_of({"id": "a", "attribute": "fc", **LINEAR}, {"id": "b", "attribute": "fc", **LINEAR})
    plan = planned(spec, overrides={"a.when": False, "b.bias": False})
    assert list(module_of(plan).state_dict()) == [tensor.name for tensor in plan.tensors] == ["fc.weight"]


def test_a_renamed_id_gives_way_to_an_attribute():
    module = checked(model_of({"id": "class", **LINEAR}, {"id": "b", "attribute": "class_", **LINEAR}))
    assert [name for name, _ in module.named_children()] == ["class__2", "class_"]


def test_every_name_that_a_module_has_is_refused():
    source = inspect.getsource(nn.Module)  # Libraries add names of their own to the class.
    names = [name for name in dir(nn.Module()) if name in source or name in dir(object)]
    assert [name for name in names if not attribute_fault(name)] == []


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            {"attribute": "forward"},
            "has the attribute 'forward', which has forward, a name that nn.Module keeps for itself",
        ),
        ({"attribute": "b.c"}, "has the attribute 'b.c', which has a dot, where a / nests"),
        ({"attribute": "b//c"}, "has the attribute 'b//c', which has a part that is empty, or is not printable"),
        ({"attribute": "s"}, "has the attribute 's', which is also the container of s/a"),
        (
            {"attribute": "s/a", "type": "ReLU", "params": {}},
            "shares the attribute s/a with a, and they differ in type or params",
        ),
        ({"attribute": "s/a", "share": "x"}, "has a share, and shares the attribute s/a with a"),
        (
            {"attribute": "s/a", "init": {"bias": "ones"}},
            "has an init, and shares the attribute s/a with a, whose first values it takes",
        ),
    ],
)
def test_a_bad_attribute_gets_one_diagnostic(second, message):
    spec = model_of({"id": "a", "attribute": "s/a", **LINEAR}, {"id": "b", **LINEAR, **second})
    assert [each.message for each in analysed(spec).diagnostics] == [f"node b {message}"]


def test_settings_that_reach_only_a_later_call_are_reported():
    spec = model_of({"id": "a", **LINEAR}, {"id": "b", "attribute": "a", **LINEAR})
    (frozen,) = analysed(spec | {"trainable": {"b.bias": False}}).diagnostics
    assert (
        frozen.message
        == "trainable: {b.bias: false} freezes b.bias, which is one tensor with a.bias, and that is trained"
    )
    (ignored,) = analysed(spec | {"init": {"b.bias": "ones"}}).diagnostics
    assert ignored.message == "the init of b.bias passes over b.bias, which is a.bias and starts as that does"


@pytest.mark.integration
@pytest.mark.parametrize("format_name", LOADERS)
def test_a_format_refuses_the_names_that_it_cannot_have(format_name, tmp_path):
    with pytest.raises(DiagnosticError) as refusal:
        build(planned(named(SCRIPTABLE + UNSCRIPTABLE)), format_name, tmp_path)
    assert len(refusal.value.diagnostics) == len(UNSCRIPTABLE) - (format_name != "torchscript")
    assert "has 'code' in its key, a name that this format's module cannot have" in refusal.value.diagnostics[0].message


@pytest.mark.integration
@pytest.mark.parametrize("format_name", LOADERS)
def test_every_format_keeps_the_names(format_name, tmp_path):
    for spec in TWICE, VARIED, named(SCRIPTABLE if format_name == "torchscript" else [*SCRIPTABLE, "save", "in_/code"]):
        plan = planned(spec)
        loaded, module = LOADERS[format_name](build(plan, format_name, tmp_path).path), eager(plan, tmp_path)
        assert_agrees(loaded, module, [X])
        assert_agrees(loaded, module, [X.repeat(2, 1)])
        assert format_name == "onnx" or loaded.state_dict().keys() == module.state_dict().keys()


@pytest.mark.integration
def test_fill_finds_tensors_by_their_attributes(kiln, tmp_path):
    plan = planned(TWICE)
    with torch.device("meta"):
        module = module_of(plan)
    kiln.fill(module.to_empty(device="cpu"), kiln.compile(opened(TWICE), formats=["recipe"]).manifest)
    torch.testing.assert_close(module.state_dict(), eager(plan, tmp_path).state_dict())
