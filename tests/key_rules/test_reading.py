"""The reader of key rules, and its messages."""

import pytest

from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.key_rules import ignore_rules, read_key_rules_file
from tests.key_rules.support import errors, rules_of

NO_BRACKET = "has a bracket that is not an index such as {e}, or a range such as {0..12} or [a-c]"


def from_file(text):
    return read_key_rules_file(Document("rules.yaml", text.encode()), Limits())


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("a", 'a key rule must be a mapping, such as {from: old.*, to: new.*}, and is "a"'),
        ("{to: b}", "a key rule needs one of from, ignore, allow_unused, optional_prefix, block_size"),
        ("{form: a, to: b}", "form is not a key of a key rule | did you mean from?"),
        ("{ignore: a, to: b}", "to is not a key of a key rule with ignore | choose from ignore, when"),
        ("{from: a}", "a key rule with from needs to, or steps"),
        ("{from: 1, to: b}", "from must be a pattern, or a list of 1 to 64, and is 1 | put each pattern in quotes"),
        ("{ignore: a..b}", 'the pattern "a..b" has an empty part'),
        ("{ignore: a**}", 'the pattern "a**" has a ** that is not a whole part'),
        ("{ignore: 'a.{0-3}'}", f'the pattern "a.{{0-3}}" {NO_BRACKET}'),
        ("{ignore: 'a[3-1]'}", 'the pattern "a[3-1]" has the empty range [3-1]'),
        ("{ignore: '{3..1}'}", 'the pattern "{3..1}" has the empty range 3..1'),
        ("{ignore: '{e}.{e}'}", 'the pattern "{e}.{e}" has the index {e} twice'),
        ("{from: a.*, to: b}", "'b' and 'a.*' have different wildcards | each is carried over, in order"),
        ("{from: 'a.{e}', to: b}", "'b' lacks the index {e} | add it, or stack over it"),
        ("{from: a, to: 'b.{e}'}", "nothing gives the index {e} of 'b.{e}' | add it to from, or unstack it"),
        ("{from: [a, a], to: [b, c]}", "a key rule has one pattern twice"),
        (
            "{from: [a, b], to: c}",
            "a key rule makes 2 tensors, and its to has 1 pattern | concatenate and split change the number",
        ),
        ("{block_size: [0, 1]}", "block_size[0] must be an integer of 1 or more, and is 0"),
        ("{block_size: [1, 2, 3]}", "this list may have 2 integers, and has 3"),
    ],
)
def test_a_wrong_rule(rule, message):
    assert errors(from_file, f"- {rule}") == [message]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("split", 'steps[0] must be one step, such as {split: 0}, and is "split"'),
        ("{permut: [0]}", "permut is not a step of a key rule | did you mean permute?"),
        ("{stack: e}", 'stack must be the name of an index in from, such as e for {e}, and is "e"'),
        ("{split: 1.5}", "split must be an axis, and is 1.5"),
        ("{concatenate: {sizes: [1, 2]}}", "concatenate has 2 sizes for 1 tensor"),
        ("{reshape: [-1, -1]}", "a shape may have only one -1"),
        ("{permute: [1, 1]}", "permute must name each axis from 0 to 1 once, and is [1, 1]"),
        ("{reshape: [2]}, {permute: [1, 0]}", "permute names 2 axes, and the reshape before it gives 1"),
        ("{scale: 0}", "a scale of 0 would erase the tensor"),
        ("{add: .inf}", "add must be a finite number, and is Infinity"),
        ("{dequantise: fp8}", "dequantise takes two tensors, values and scales, and is given 1"),
        (", ".join(["{add: 1}"] * 17), "a key rule may have 16 steps"),
    ],
)
def test_a_wrong_step(step, message):
    assert errors(from_file, f"- {{from: a, to: b, steps: [{step}]}}") == [message]


def test_every_mistake_is_given_with_its_line():
    with pytest.raises(DiagnosticError) as raised:
        from_file("key_rules:\n- ignore: a\n- from: b\n- from: c\n  steps:\n  - scale: 0\n")
    assert [(each.file, each.line) for each in raised.value.diagnostics] == [("rules.yaml", 3), ("rules.yaml", 6)]


def test_a_file_is_a_list_or_has_one_in_yaml_or_json():
    forms = ["- ignore: [a, b]", "key_rules: [{ignore: a}, {ignore: b}]", '[{"ignore": ["a", "b"]}]']
    assert {from_file(each) for each in forms} == {ignore_rules(["a", "b"])}


def test_a_rule_whose_when_is_false_is_left_out():
    assert rules_of("[{ignore: a, when: false}, {ignore: b, when: true}, {block_size: null}]") == ignore_rules(["b"])


def test_a_whole_number_may_have_a_point():
    rule = "[{from: a, to: [b, c], steps: [{split: {axis: 1.0, sizes: [2.0, 3.0]}}]}]"
    assert repr(from_file(rule)) == repr(from_file(rule.replace(".0", "")))


def test_the_limits():
    assert errors(ignore_rules, ["a"] * 1025) == ["a list of key rules may have 1,024 rules, and 2,048 patterns"]
    assert errors(rules_of, [{"ignore": ["a"] * 64}] * 33) == errors(ignore_rules, ["a"] * 1025)
    assert errors(ignore_rules, ["?" * 17]) == [f'the pattern "{"?" * 17}" has more than 16 wildcards and indices']
    assert errors(ignore_rules, ["a" * 257])[0].endswith(" has 257 characters, and a pattern may have 256")
