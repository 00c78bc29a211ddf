"""Text in quotes, or in a block scalar, is read as written, however the file around it is laid out."""

import json
import random

import pytest
import yaml

from modelkiln import Document
from modelkiln_service.spec.writing import write_spec
from tests.spec.helpers import read

TEXTS = [
    "a,\xa0b",
    "\xa0a:\xa0b -\xa0\xa0c\xa0",
    "\u201ca\u201d \u2018b\u2019",
    "a\tb -\tc",
    "a \u2028 b\x85c\u2029",
    "// a, ] /* b */ # c",
]
LAYOUTS = {
    "spaces": ("  ", " "),
    "tabs": ("\t", " "),
    "no-break spaces": ("\xa0\xa0", "\xa0"),
    "tabs and no-break spaces": ("\t", "\xa0"),
}


def model(metadata, indent, gap):
    lines = ["modelkiln:~1", "metadata:", *metadata, "nodes:", ">-~type:~ReLU"]
    return "".join(line.replace(">", indent).replace("~", gap) + "\n" for line in lines).encode()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("text", TEXTS[:4], ids=ascii)
def test_yaml_in_any_layout(text, layout):
    entries = [f'>a:~"{text}"', f">b:~['{text}',~1,~'{text}']", f">'{text}':~2"]
    entries += [">c:~|", f">>x{text}", f">>\t{text}", f">>-\t{text}", f'>d:~"x{text}x', f'>>-\t{text}"']
    expected = {"a": text, "b": [text, 1, text], text: 2}
    expected |= {"c": f"x{text}\n\t{text}\n-\t{text}\n", "d": f"x{text}x -\t{text}"}
    assert read(model(entries, *LAYOUTS[layout])).spec.metadata == expected


@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_good_yaml_is_not_repaired(text):
    entries = [f">a: '{text}'", ">b: |-", f">>{text}", ">>y"]
    assert read(model(entries, "  ", " ")).spec.metadata == {"a": text, "b": f"{text}\ny"}


@pytest.mark.parametrize("gap", [" ", "\xa0"])
@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_json(text, gap):
    data = {"modelkiln": 1, "doc": text, "nodes": [{"type": "ReLU"}]}
    written = json.dumps(data, ensure_ascii=False, indent=gap, separators=(",", f":{gap}"))
    assert read(written.encode()).spec.doc == text


def test_unicode_line_ends_still_end_lines():
    assert read("# a\u2028modelkiln: 1\u2028nodes:\u2028- type: ReLU".encode()).spec.nodes[0].type == "ReLU"


def test_a_fence_within_quotes_is_kept():
    text = '```yaml\nmodelkiln: 1\ndoc: "a\n```\nb"\nnodes: [{type: ReLU}]\n```\n'
    assert read(text.encode()).spec.doc == "a ``` b"


def test_any_text_survives_being_written_and_read():
    rng = random.Random(0)
    pieces = [*"\xa0\t\n\r ,:-#'\"\\([{$a1\x85\u2028\u201c\ufeff\x1a", "None", "no", "```", "1_0", "<<"]
    spec = read("modelkiln: 1\nnodes: [{type: ReLU}]").spec
    for _ in range(300):
        key, text = ("".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(2))
        metadata = {key: text, "list": [text, {key: None}]}
        for notation in ("yaml", "json"):
            content = write_spec(spec.model_copy(update={"doc": text, "metadata": metadata}), notation).content
            again = read(content).spec
            assert (again.doc, again.metadata) == (text, metadata), content
            assert (yaml.safe_load if notation == "yaml" else json.loads)(content)["metadata"] == metadata


def test_quoted_text_is_kept(kiln):
    text = 'modelkiln: 1\ndoc: "a,\xa0b"\ninputs: {x: {shape: [B]}}\nnodes: [{type: ReLU}]'
    assert json.loads(kiln.convert(Document(text, "m.yaml"), "json").text)["doc"] == "a,\xa0b"
