import itertools
import sys
from xml.etree import ElementTree

import pytest

from modelkiln import Document
from modelkiln.drawing import layout, page, to_html, to_svg
from modelkiln.drawing.outline import Outline
from modelkiln.drawing.panels import Panels
from modelkiln.drawing.svg import render_panel
from modelkiln.errors import LoadError
from tests.drawing.specs import BROKEN, MARKUP, linear, model, with_markup
from tests.support import EXAMPLES, ROOT


def elements(svg):
    return [(each.tag.partition("}")[2], each.get("class"), each.text) for each in ElementTree.fromstring(svg).iter()]


def texts(svg, style):
    return [text for tag, each, text in elements(svg) if tag == "text" and each == style]


def test_the_readmes_picture_is_fresh(kiln):
    """Coordinates are left out, since they may move with Graphviz's version."""
    committed = (ROOT / "docs/model.svg").read_text(encoding="utf-8")
    drawn = to_svg(kiln.validate(EXAMPLES / "encoder.yaml"))
    assert elements(committed) == elements(drawn), "run: modelkiln show examples/encoder.yaml -o docs/model.svg"


def test_each_kind_of_block_is_unfolded_once(kiln):
    assert texts(to_svg(kiln.validate(EXAMPLES / "resnet50.yaml")), "title") == [
        "layer1: Bottleneck \N{MULTIPLICATION SIGN}3",
        "layer1.0: Bottleneck",
        "layer1.1..2: Bottleneck, one of 2",
        "downsample: Projection",
    ]


def test_every_level_of_a_block_that_contains_itself_is_unfolded(kiln):
    report = kiln.validate("unet")
    levels = sum(node.type == "Level" for node in report.nodes)
    assert sum(title.endswith(": Level") for title in texts(to_svg(report), "title")) == levels > 2


@pytest.mark.parametrize("spec", [EXAMPLES / "llama.yaml", EXAMPLES / "resnet50.yaml", "unet", BROKEN])
def test_boxes_stay_apart_and_within_their_panel(kiln, spec):
    panels = Panels(Outline(kiln.validate(spec)))
    for item in [None, *(item for top in panels.top for item in top.walk() if item.children)]:
        _, size, frames = render_panel(panels.of(item))
        assert all(0 < a.x < size.x - a.width and 0 < a.y < size.y - a.height for a in frames.values())
        for a, b in itertools.combinations(frames.values(), 2):
            assert a.x + a.width < b.x or b.x + b.width < a.x or a.y + a.height < b.y or b.y + b.height < a.y


def test_a_tangle_keeps_its_boxes_and_counts_the_wires_left_out(kiln):
    nodes = [{"id": f"n{last}", "expr": " + ".join(["x", *(f"n{each}" for each in range(last))])} for last in range(40)]
    svg = to_svg(kiln.validate(model(nodes)))
    drawn = sum(style == "wire" for _, style, _ in elements(svg))
    assert texts(svg, "title") == [f"({40 * 41 // 2 + 1 - drawn} long wires left out)"]
    assert len(texts(svg, "name")) == 42
    assert len(texts(svg, "shape")) == 41


def test_errors_are_written_in_their_boxes(kiln):
    report = kiln.validate(BROKEN)
    written = " ".join(texts(to_svg(report), "problem"))
    assert [error.message in written for error in report.errors] == [True, True]


@pytest.mark.parametrize(
    "spec",
    [
        Document(b"", "empty.yaml"),
        Document(b"modelkiln: 1\nnodes: [", "cut.yaml"),
        model([]),
        model([linear("a", inputs="b"), linear("b", inputs="a")]),
        model([linear("a"), linear("a")]),
        model([linear("a", inputs="nowhere")]),
        model([linear("a")], outputs={"y": "nowhere"}),
        model([linear("a", repeat=10**9)]),
        model([{"id": "a", "type": "Loop"}], blocks={"Loop": {"nodes": [{"id": "b", "type": "Loop"}]}}),
    ],
)
def test_any_invalid_spec_is_drawn_with_its_error(kiln, spec):
    report = kiln.validate(spec)
    assert report.errors[0].message.split()[0] in " ".join(texts(to_svg(report), "problem"))
    assert f"error[{report.errors[0].code}]" in to_html(report)


def test_a_full_page_leaves_deep_blocks_folded_but_not_those_with_errors(kiln, monkeypatch):
    monkeypatch.setattr(page, "_MAX_ITEMS", 2)
    markup = to_html(kiln.validate(EXAMPLES / "llama.yaml"))
    assert "Its contents are left out" in markup and "q_proj" not in markup
    assert '"body.0.conv2"' in to_html(kiln.validate(BROKEN))


def test_markup_stays_text(kiln):
    svg = to_svg(kiln.validate(with_markup()))
    assert {tag for tag, _, _ in elements(svg)} == {"svg", "title", "style", "g", "rect", "circle", "path", "text"}
    assert texts(svg, "heading") == [MARKUP]
    assert {"<b>id</b>", "<s>out</s>"} <= set(texts(svg, "name"))


def test_characters_that_xml_forbids_are_spelt_out(kiln):
    assert texts(to_svg(kiln.validate(model([linear("a")], name="a\x1b[31m\uffff\n模型"))), "heading") == [
        r"a\x1b[31m\uffff 模型"
    ]


def test_without_the_extra_it_is_named_and_a_notebook_falls_back(kiln, monkeypatch):
    report = kiln.validate(model([linear("a")]))
    layout.lay_out.cache_clear()
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(LoadError, match=r"the extra \[draw\]"):
        to_svg(report)
    assert report._repr_html_() is None
