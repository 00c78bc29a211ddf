"""A file as people really save it reads like a clean one, and a broken one gets its line."""

import codecs
import gzip
import json
import math

import pytest
import yaml

from modelkiln_service.spec.findings import SpecTooLargeError
from modelkiln_service.spec.writing import write_spec
from tests.spec.helpers import SEEDS, read, refused, shown
from tests.support import EXAMPLES, analysed, planned

CLEAN = {
    "yaml": (EXAMPLES / "llama.yaml").read_text().replace("o_proj", "entrée"),
    "json": (SEEDS / "everything.mlnode.json").read_text().replace('embed"', 'entrée"'),
}
WAYS_TO_SAVE = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("  ", "\t").encode(),
    "a tab for four spaces": lambda text: text.replace("    ", "\t").encode(),
    "tabs after colons": lambda text: text.replace(": ", ":\t").encode(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0").encode(),
    "no-break spaces after colons": lambda text: text.replace(": ", ":\xa0").encode(),
    "trailing space": lambda text: text.replace("\n", " \t\n").encode(),
    "end-of-file mark": lambda text: text.encode() + b"\x1a",
}
MODEL = "modelkiln: 1\ninputs: {x: [B, 4]}\nnodes:\n  - {type: ReLU}\n"


def meaning(reading):
    return write_spec(reading.spec, "json"), [node.origin.line for node in reading.spec.nodes]


@pytest.mark.parametrize("syntax", CLEAN)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_reads_like_the_clean_file(syntax, way):
    reading = read(WAYS_TO_SAVE[way](CLEAN[syntax]))
    assert reading.diagnostics == ()
    assert meaning(reading) == meaning(read(CLEAN[syntax]))


def test_windows_1252_is_read_with_a_warning():
    reading = read(CLEAN["json"].encode("cp1252"))
    assert meaning(reading) == meaning(read(CLEAN["json"]))
    assert shown(reading.diagnostics) == [
        "28: guessed-syntax: the file is not UTF-8, and was read as Windows-1252 (save it as UTF-8)"
    ]


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_windows_1252_that_starts_as_valid_utf_8_is_read_whole(start):
    reading = read(start + f"{MODEL}doc: Maß“\nname: é".encode("cp1252"))
    assert (reading.spec.doc, reading.spec.name) == ("Maß“", "é")
    assert [(each.line, each.code) for each in reading.diagnostics] == [(6, "guessed-syntax")]


def test_json_comments_and_trailing_commas_are_read_with_a_warning():
    text = '// a\n{"modelkiln": 1, "doc": "// kept, ]", /* b\n*/ "nodes": [\n{"type": "ReLU"},\n]}'
    reading = read(text)
    assert (reading.spec.doc, reading.spec.nodes[0].origin.line) == ("// kept, ]", 4)
    assert shown(reading.diagnostics) == [
        "1: guessed-syntax: JSON has no comments; they were skipped",
        "4: guessed-syntax: JSON has no trailing commas; they were skipped",
    ]


@pytest.mark.parametrize("syntax", CLEAN)
def test_a_markdown_fence_is_skipped(syntax):
    assert meaning(read(f"```{syntax}\n{CLEAN[syntax]}```\n")) == meaning(read(f"\n{CLEAN[syntax]}".encode()))


def test_yaml_that_starts_like_json():
    assert read("{modelkiln: 1, nodes: [{type: ReLU}]}  # flow style").spec.nodes[0].type == "ReLU"


def test_scalars_follow_yaml_1_2():
    text = "[1e-5, on, no, 010, 0o10, 0x10, 1:30, 2001-01-01, ~, TRUE, -.inf, '7', !!str 7, !!float 7, 1_000]"
    expected = [1e-5, "on", "no", 10, 8, 16, "1:30", "2001-01-01", None, True, -math.inf, "7", "7", 7.0, "1_000"]
    assert repr(read(f"{MODEL}metadata: {{a: {text}}}").spec.metadata["a"]) == repr(expected)


def test_anchors_and_merges_agree_with_pyyaml():
    text = "a: &a {p: 1, q: [2]}\nb: &b {p: 3, r: 4}\nc: {q: 5, <<: [*a, *b], r: 6}\nd: *a\n"
    reading = read(MODEL + "metadata:\n" + "".join(f"  {line}\n" for line in text.splitlines()))
    assert (reading.spec.metadata, reading.diagnostics) == (yaml.safe_load(text), ())


def test_what_pyyaml_dumps_is_read():
    data = {"modelkiln": 1, "inputs": {"x": {"shape": ("B", 4)}}, "nodes": [{"type": "ReLU"}]}
    assert read(yaml.dump(data, explicit_start=True, explicit_end=True)).spec.inputs[0].shape == ("B", 4)


def test_whole_floats_non_ascii_ids_and_letter_case():
    text = "modelkiln: 1.0\ninputs: {x: [B, 8.0]}\nnodes:\n- {id: 层, type: LINEAR, params: {out_features: 64.0}}"
    assert [diagnostic.code for diagnostic in analysed(text).diagnostics] == ["type-case"]
    assert planned(text).parameter_count == 8 * 64 + 64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            MODEL + "  - type: ReLU\n    type: GELU",
            "6: duplicate-key: the key type is given twice (it is first given on line 5)",
        ),
        (
            '{"modelkiln": 1, "doc": "{\\"type\\":", "nodes": [\n{"type": "a",\n"typ\\u0065": "b"}]}',
            "3: duplicate-key: the key type is given twice (it is first given on line 2)",
        ),
    ],
)
def test_a_duplicate_key_names_both_lines(text, message):
    assert shown(read(text).diagnostics) == [message]


QUOTE = "(inside {...} and [...], a formula or ref that has commas, colons or brackets needs quotes)"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0: not-a-spec: the file is empty"),
        (b"# nothing\n", "0: not-a-spec: the file is empty"),
        (b"Dear reader", "1: not-a-spec: the file is not a spec: it holds plain text"),
        (b"[1]", "1: not-a-spec: the file is not a spec: it holds a list"),
        (b"kind: Pod", "1: not-a-spec: the file is not a modelkiln, MLnode or NexuML spec"),
        (b"inputs: {}\nnodes: []", "1: not-a-spec: the file does not say that it is a modelkiln spec (start it with"),
        (b"modelkiln: 2", "1: unknown-version: the file is in version 2 of the spec language, and this server reads 1"),
        (gzip.compress(b"a", mtime=0), "0: encoding: the file is a gzip archive, and a spec is YAML or JSON"),
        (b"ab\n\x81\xff\x00a", "0: encoding: the file is binary data, and a spec is YAML or JSON"),
        (b"ab\n\x81\xffa", "2: encoding: the file is not UTF-8, UTF-16 or UTF-32 text (save it as UTF-8)"),
        (b"a: 1\nb: \x07", "2: encoding: the file is not plain text: it has the control character U+0007"),
        (b'{"a":\n"\\ud800"}', "2: encoding: the escape \\ud800 is half of a character"),
        (b'{"a": 1\n"b": 2}', "2: syntax: the JSON is malformed: expecting ',' delimiter at column 1"),
        (b'{"a": [1 2]}', "1: syntax: the JSON is malformed: expecting ',' delimiter at column 10"),
        (b'{"a":\nNone}', "2: syntax: the JSON is malformed: expecting value at column 1 (JSON spells it null)"),
        (b'{"a":\n[1\n\n', "2: syntax: the JSON is malformed: it ends before every bracket is closed"),
        (b'{"a":\n' + b"9" * 5000 + b"}", "2: invalid-value: an integer does not fit in 64 bits"),
        (b"a: {b: 1\nc: 2", "1: syntax: the YAML is malformed: did not find expected ',' or '}' while parsing a flow"),
        (b"a:\n  b: 1\n c: 2", "3: syntax: the YAML is malformed: did not find expected key while parsing a block"),
        (b"a: 1\nb: {c: $(min(d, e))}", f"2: syntax: the value $(min(d is cut short at a comma or a bracket {QUOTE}"),
        (
            b"a: {b: c[0], expr: d}",
            f"1: syntax: the YAML is malformed: did not find expected ',' or '}}' while parsing a flow mapping {QUOTE}",
        ),
        (b"a: 1\n---\nb: 2", "3: syntax: a second YAML document starts here (keep one model in each file)"),
        (b"a: &a [*a]", "1: syntax: the alias *a has no anchor"),
        (b"a: !!python/object/apply:os.system [ls]", "1: syntax: the tag !!python/object/apply:os.system is not"),
        (b"a: {{ width }}", "1: syntax: a key is a list or a mapping (if this is a template, fill it in first)"),
        (b"a:\n    b:\n\tc: 1", "3: syntax: tabs and spaces are mixed so that the meaning depends on the width"),
        (b"a:\n    b:\n      - c: 1\n\t- d: 2\n      - e: 3", "4: syntax: this line is indented with a tab"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_gets_one_message(content, message):
    (found,) = refused(content)
    assert found.startswith(message)


INDENT = "(check the indentation, and quote text that has ': ' in it or starts with @, * or %)"


@pytest.mark.parametrize(
    ("text", "line", "ending"),
    [
        ("a: [1, , 2]", 1, "while parsing a flow node"),
        ("a: ]", 1, f"while parsing a block node {INDENT}"),
        ("a: [expr: b, x:]", 1, f"while scanning a plain scalar {QUOTE}"),
        ('a: "b\nc: 1', 1, "while scanning a quoted scalar; it is still open on line 2"),
        ('a: 1\n"b"\nc: 2', 2, f"while scanning a simple key; it is still open on line 3 {INDENT}"),
        ("a: |0\n b", 1, f"while scanning a block scalar {INDENT}"),
    ],
)
def test_the_hint_for_malformed_yaml_suits_what_was_being_read(text, line, ending):
    (found,) = refused(text)
    assert found.startswith(f"{line}: syntax: the YAML is malformed")
    assert found.endswith(ending)


@pytest.mark.parametrize("start", ["", "a: ", '{"a": '])
@pytest.mark.parametrize("opening", ["[", '{"a": ', "- "])
def test_deep_nesting_is_refused(start, opening):
    (found,) = refused(start + opening * 100_000)
    assert "max_nesting allows (32)" in found or (start and opening == "- " and "malformed" in found)


def test_a_value_may_nest_as_deep_as_the_limit_and_no_deeper():
    assert read(MODEL + "metadata: {a: [[[1]]]}", max_nesting=3).spec.metadata == {"a": [[[1]]]}
    assert refused(MODEL + "metadata: {a: [[[[1]]]]}", max_nesting=3) == [
        "5: limit-exceeded: lists and mappings nest deeper than max_nesting allows (3)"
    ]


def test_aliases_cannot_nest_a_value_past_the_limit():
    chain = "x-0: &a0 []\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 1500))
    (found,) = refused(chain + MODEL + "metadata: {a: *a1499}")
    assert "max_nesting" in found


def test_an_alias_bomb_is_refused():
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))
    assert refused(bomb) == [
        "8: limit-exceeded: with its aliases written out, the file is larger than max_spec_bytes allows (33,554,432)"
    ]


def test_size_limits_are_named():
    assert refused(MODEL, max_spec_bytes=10) == [
        "0: limit-exceeded: the file has 57 bytes, and max_spec_bytes allows 10"
    ]
    assert refused(MODEL + "  - {type: ReLU}", max_nodes=1) == [
        "3: limit-exceeded: there are 2 nodes, and max_nodes allows 1"
    ]


@pytest.mark.parametrize(
    "text", [MODEL * 9, f"x-a: &a {'a' * 50}\nx-b: [*a, *a, *a]\n{MODEL}"], ids=["long", "aliases"]
)
def test_passing_max_spec_bytes_has_its_own_error_type(text):
    with pytest.raises(SpecTooLargeError):
        read(text, max_spec_bytes=200)


def test_a_flood_of_errors_stops_early():
    found = refused(json.dumps({"modelkiln": 1, "nodes": [1] * 50_000}))
    assert found[200:] == ["0: left-out: reading stopped after 200 errors"]
