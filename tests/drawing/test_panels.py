"""What is wired to what, before any of it has a place."""

from modelkiln.drawing.outline import Outline
from modelkiln.drawing.panels import Panels
from tests.drawing.specs import BROKEN, chain, linear, model
from tests.support import EXAMPLES


def panels_of(kiln, spec, **options):
    return Panels(Outline(kiln.validate(spec, nodes=True, **options)))


def find(panels, path):
    return next(item for top in panels.top for item in top.walk() if item.node.path == path)


def wires(panel):
    names = [box.item.name if box.item else box.lines[0][1] for box in panel.boxes]
    return {(names[wire.source], names[wire.target]): wire.label for wire in panel.wires}


def test_a_value_says_its_shape_once_and_reaches_every_reader(kiln):
    panels = panels_of(kiln, EXAMPLES / "llama.yaml")
    assert wires(panels.of(find(panels, "model.layers.0.mlp"))) == {
        ("x", "gate_proj"): "[B, T, 576]",
        ("x", "up_proj"): "",
        ("gate_proj", "expr_0"): "[B, T, 1536]",
        ("up_proj", "expr_0"): "[B, T, 1536]",
        ("expr_0", "down_proj"): "[B, T, 1536]",
        ("down_proj", "output"): "[B, T, 576]",
    }
    assert wires(panels.of(None))["tokens", "model"] == "int64[B, T]"


def test_equal_copies_fold_and_others_do_not(kiln):
    panels = panels_of(kiln, EXAMPLES / "resnet50.yaml", sizes={"B": 1, "H": 224, "W": 224})
    layer = find(panels, "layer3")
    assert wires(panels.of(layer)) == {
        ("x", "0"): "[1, 512, 28, 28]",
        ("0", "1..5"): "[1, 1024, 14, 14]",
        ("1..5", "output"): "[1, 1024, 14, 14]",
    }
    assert [child.copies for child in layer.children] == [1, 5]
    for figure in ("parameter_count", "weight_bytes", "macs"):
        assert sum(getattr(child.node, figure) for child in layer.children) == getattr(layer.node, figure)


def test_the_symbolic_work_of_folded_copies_adds_up(kiln):
    layer = find(panels_of(kiln, EXAMPLES / "resnet50.yaml"), "layer3")
    sizes = {"B": 3, "H": 97, "W": 130}
    assert sum(eval(child.node.macs, sizes) for child in layer.children) == eval(layer.node.macs, sizes)


def test_wires_name_their_ports_where_a_node_has_several(kiln):
    spec = {
        "modelkiln": 1,
        "inputs": {"x": {"shape": ["T", "B", 4]}},
        "nodes": [
            {"id": "rnn", "type": "GRU", "params": {"hidden_size": 8}},
            {"id": "sum", "expr": "rnn.output + rnn.h_n"},
        ],
        "outputs": {"all": "rnn.output", "last": "rnn.h_n", "both": "sum"},
    }
    assert wires(panels_of(kiln, spec).of(None)) == {
        ("x", "rnn"): "[T, B, 4]",
        ("rnn", "sum"): "output: [T, B, 8] and 1 more",
        ("sum", "both"): "[T, B, 8]",
        ("rnn", "all"): "output: [T, B, 8]",
        ("rnn", "last"): "h_n: [1, B, 8]",
    }


def test_a_long_list_is_cut_into_sections_that_keep_its_wires(kiln):
    spec = chain(60)
    spec["nodes"].append({"id": "skip", "expr": "n59 + n3"})
    panels = panels_of(kiln, spec)
    assert set(wires(panels.of(None))) == {
        ("x", "n0 .. n24"),
        ("n0 .. n24", "n25 .. n49"),
        ("n25 .. n49", "n50 .. skip"),
        ("n0 .. n24", "n50 .. skip"),
        ("n50 .. skip", "output"),
    }
    assert {("n49", "n50"), ("n3", "skip")} <= set(wires(panels.of(panels.top[-1])))
    assert [section.node.parameter_count for section in panels.top] == [500, 500, 200]


def test_no_panel_is_crowded_however_wide_the_model(kiln):
    names = [f"n{index}" for index in range(300)]
    spec = model([linear(name, inputs="x") for name in names], outputs={f"out_{name}": name for name in names})
    panels = panels_of(kiln, spec)
    every = [panels.of(None), *(panels.of(item) for top in panels.top for item in top.walk() if item.children)]
    assert max(len(panel.boxes) for panel in every) == 25 + 1 + 8
    assert ("n275 .. n299", "293 more") in wires(every[0])


def test_an_invalid_spec_keeps_its_wires_and_says_where_it_failed(kiln):
    panels = panels_of(kiln, BROKEN)
    top = panels.of(None)
    assert set(wires(top)) == {
        ("image", "stem"),
        ("stem", "body"),
        ("body", "flat"),
        ("flat", "head"),
        ("stem", "side"),
    }
    assert {box.item.name: box.style.split()[1] for box in top.boxes if box.item} == {
        "stem": "fine",
        "body": "holds-error",
        "flat": "unchecked",
        "head": "unchecked",
        "side": "error",
    }
    assert ("conv2", "sum") in wires(panels.of(find(panels, "body")))
    assert [each.code for each in find(panels, "body.0.conv2").diagnostics] == ["shape-mismatch"]
