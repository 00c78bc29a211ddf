"""The page in a real browser that has no network."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from modelkiln.drawing import to_html
from tests.drawing.specs import BROKEN, MARKUP, chain, with_markup
from tests.support import EXAMPLES

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.fail("chromium is not installed: run .ci/install.d/deploy.sh")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Opens markup as a file. The test fails if the page asks for anything else, or if the browser complains."""
    path, requests, complaints = tmp_path / "model.html", [], []
    with browser.new_context(offline=True, viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", complaints.append)
        page.on("console", complaints.append)

        def open_file(markup):
            path.write_text(markup, encoding="utf-8")
            page.goto(path.as_uri())
            return page

        yield open_file
    assert (requests, complaints) == ([path.as_uri()], [])


def box(page, path):
    return page.locator("main").get_by_label(path, exact=True)


def test_blocks_fold_and_unfold(kiln, visit):
    page = visit(to_html(kiln.validate(EXAMPLES / "llama.yaml")))
    inner = box(page, "model.layers.0.self_attn.q_proj")
    expect(inner).to_be_visible()
    box(page, "model.layers").locator(".toggle").click()
    expect(inner).to_have_count(0)
    expect(box(page, "model.layers")).to_have_attribute("aria-expanded", "false")
    box(page, "model.layers").click()
    expect(inner).to_be_visible()

    page.get_by_role("button", name="Fold all").click()
    expect(page.locator(".node")).to_have_count(2)
    box(page, "model").press("Enter")
    expect(page.locator(".node")).to_have_count(5)
    page.keyboard.press("Enter")
    expect(page.locator(".node")).to_have_count(2)


def test_a_click_shows_params_and_contracts(kiln, visit):
    page = visit(to_html(kiln.validate(EXAMPLES / "llama.yaml")))
    box(page, "model.layers.0.self_attn").locator(".name").click()
    expect(page.locator("section", has_text="Contracts").locator("td")).to_have_text(["x: [B, T, D]", "y: [B, T, D]"])
    box(page, "model.layers.0.self_attn.k_proj").click()
    expect(page.locator("h2")).to_have_text("model.layers.0.self_attn.k_proj")
    for name, value in {"in_features": "576", "out_features": "192", "bias": "false", "parameters": "110,592"}.items():
        expect(page.locator("tr", has_text=name).locator("td")).to_have_text([name, value])


def test_unfolded_panels_come_into_view_and_never_overlap(kiln, visit):
    page = visit(to_html(kiln.validate(EXAMPLES / "resnet50.yaml")))
    for path in ["layer4", "layer2", "layer4.0", "layer2.1..3"]:
        box(page, path).click()
        expect(page.locator(".title", has_text=f"{path}:")).to_be_in_viewport()
    panels = [each.bounding_box() for each in page.locator(".panel").all()]
    assert len(panels) == 9
    panels.sort(key=lambda each: (each["x"], each["y"]))
    for index, a in enumerate(panels):
        assert all(a["x"] + a["width"] < b["x"] or a["y"] + a["height"] < b["y"] for b in panels[index + 1 :])


def test_text_fits_its_box(kiln, visit):
    page = visit(to_html(kiln.validate("unet")))
    margins = page.locator(".node text").evaluate_all(
        """texts => texts.map((text) => {
            const [own, face] = [text, text.parentNode.querySelector(".face")].map((each) => each.getBBox());
            return face.width - own.x - own.width;
        })"""
    )
    assert min(margins) > 5


def test_failed_nodes_are_marked_and_give_their_diagnostics(kiln, visit):
    report = kiln.validate(BROKEN)
    page = visit(to_html(report))
    expect(page.locator(".node.error .name")).to_have_text(["side", "conv2"])
    page.locator("button.diagnostic", has_text="shape-mismatch").click()
    expect(page.locator(".node.selected .name")).to_have_text("conv2")
    expect(page.locator(".diagnostic")).to_have_text(str(report.errors[0]))


def test_markup_shows_as_text(kiln, visit):
    page = visit(to_html(kiln.validate(with_markup())))
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("aside")).to_contain_text("<i>type</i>")
    box(page, "<b>id</b>").click()
    expect(page.locator("h2")).to_have_text("<b>id</b>")
    expect(page.locator("aside > p").last).to_have_text(MARKUP)
    expect(page.locator("td").nth(1)).to_have_text(f'"{MARKUP}"')
    expect(box(page, "<b>id</b>.<u>inner</u>").locator(".name")).to_have_text("<u>inner</u>")
    expect(page.locator("img, b, i, u, s")).to_have_count(0)
    expect(page).to_have_title(MARKUP)


def test_among_ten_thousand_nodes_any_can_be_found_and_few_are_drawn(kiln, visit):
    page = visit(to_html(kiln.validate(chain(10_000))))
    page.get_by_role("searchbox").fill("n7654")
    page.keyboard.press("Enter")
    expect(box(page, "n7654")).to_be_in_viewport()
    expect(page.locator("h2")).to_have_text("n7654")
    assert page.locator(".node").count() < 150


def test_reports_in_one_notebook_keep_apart(kiln, visit):
    cell = kiln.validate(EXAMPLES / "llama.yaml")._repr_html_()
    last_cell = kiln.validate(with_markup())._repr_html_()
    page = visit(
        f'<!doctype html><meta charset="utf-8"><style>.node {{ display: none }}</style>{cell}{cell}{last_cell}'
    )
    first, second, last = (page.locator("iframe").nth(index).content_frame for index in range(3))
    box(second, "model").locator(".toggle").click()
    expect(box(second, "model.layers")).to_have_count(0)
    expect(box(first, "model.layers")).to_be_visible()
    expect(last.locator("h1")).to_have_text(MARKUP)


def test_an_estimate_has_a_legend_and_bytes_in_the_details(kiln, visit):
    page = visit(to_html(kiln.estimate(chain(2), sizes={"B": 2}, nodes=True)))
    expect(page.locator("header .legend")).to_contain_text("from 50%")
    expect(page.locator("aside")).to_contain_text("peak")
    box(page, "n1").click()
    expect(page.locator("aside tr", has_text="activations")).to_contain_text("(32 bytes)")
