"""`$name` and `$(...)`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import resolve_value
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import symbol

T = symbol("T")
NAMES = {"width": 64, "dims": [8, 16, 32], "head": None, "kind": "gat", "T": T, "lambda": 0.5, "µ": 2, "slot": {"k": 3}}


def lookup(name):
    if name not in NAMES:
        raise Problem(Code.UNKNOWN_NAME, f"uses {name}")
    return NAMES[name]


def resolve(value, **limits):
    return resolve_value(value, lookup, Limits(**limits))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("$width", 64),
        ("$head", None),
        ("width", "width"),
        ("a $width", "a $width"),
        ("$$width", "$width"),
        ({"a": ["$width", {"b": "$(width // 3)"}], "$c": 1}, {"a": [64, {"b": 21}], "$c": 1}),
        ("$(width / 128)", 0.5),
        ("$(2 if kind == 'gat' else missing)", 2),
        ("$(head is not None and missing)", False),
        ("$(head or width)", 64),
        ("$(head == null and true)", True),
        ("$(8 <= dims[0] < dims[-1])", True),
        ("$(dims[::-1][:2] + [width] * 2)", [32, 16, 64, 64]),
        ("$((1, 2))", [1, 2]),
        ("$(16 in dims)", True),
        (
            "$([len(dims), min(dims), max(1, 2), sum(dims), abs(-1), int(2.9), round(2.26, 1)])",
            [3, 8, 2, 56, 1, 2, 2.3],
        ),
        ("$(1 / sqrt(width))", 0.125),
        ("$(lambda * µ)", 1.0),
        ("$(slot['k'])", 3),
        ("$(width\n  + 1)", 65),
        ("$((T + 1) // 2 * width % 1)", 0),
        ("$(2 * T - 1)", 2 * T - 1),
    ],
)
def test_values(value, expected):
    result = resolve(value)
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("$(9**9**9)", "makes a number that does not fit in 64 bits, in `9 ** 9 ** 9`"),
        ("$(2.0**9999)", "makes a number that does not fit in 64 bits, in `2.0 ** 9999`"),
        ("$([0]*10**9)", "makes a value of more than 100000 items (max_value_items), in `[0] * 10 ** 9`"),
        ("$([[0]*999]*999)", "makes a value of more than 100000 items (max_value_items), in `[[0] * 999] * 999`"),
        ("$('a'*10**12)", "makes a value of more than 100000 items (max_value_items), in `'a' * 10 ** 12`"),
        (f"$({'(' * 999}1{')' * 999})", "has an expression that nests more than 64 deep (max_formula_depth)"),
        (f"$({'-' * 4000}1)", "has an expression that nests more than 64 deep (max_formula_depth)"),
        (f"$({'1+' * 2000}1)", "has an expression that nests more than 64 deep (max_formula_depth)"),
        (f"$({'1+' * 3000}1)", "has an expression of more than 4096 characters (max_formula_chars)"),
        (f"$({'[' * 40}1{']' * 40})", "has a value that nests more than 32 deep (max_nesting)"),
    ],
    ids=lambda text: text[:20],
)
def test_costly_values_are_refused_with_their_limit(value, message):
    with pytest.raises(Problem) as caught:
        resolve(value)
    assert (caught.value.code, caught.value.message) == (Code.LIMIT_EXCEEDED, message)


def test_lists_of_names_share_one_budget():
    assert resolve(["$dims"] * 3, max_value_items=9) == [NAMES["dims"]] * 3
    with pytest.raises(Problem, match="max_value_items"):
        resolve(["$dims"] * 4, max_value_items=9)


def test_an_item_of_a_named_list_costs_only_itself():
    assert resolve(["$(dims[0])"] * 4, max_value_items=9) == [NAMES["dims"][0]] * 4
    with pytest.raises(Problem, match="max_value_items"):
        resolve(["$(dims[:])"] * 4, max_value_items=9)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("$width * 2", "cannot read `$width * 2`"),
        ("$(width", "cannot read `(width`: '(' was never closed"),
        ("$(width // 0)", "divides by zero, in `width // 0`"),
        ("$(dims[3])", "has no item 3 among the 3 of [8, 16, 32], in `dims[3]`"),
        ("$(head + 1)", "cannot work with None and 1, in `head + 1`"),
        ("$('%999999999d' % 1)", "cannot work with '%999999999d' and 1, in `'%999999999d' % 1`"),
        ("$((-1) ** 0.5)", "gives a complex number, in `(-1) ** 0.5`"),
        ("$(T / 2)", "cannot work with the size T and 2, in `T / 2`"),
        ("$(min(T, 0.5))", "cannot work with the size T and 0.5, in `min(T, 0.5)`"),
        ("$(1 if T == 2 else 0)", "depends on the size T, which is not known until the model runs, in `T == 2`"),
        ("$(kind.__class__)", "has `kind.__class__`, and only a formula's nodes have ports"),
        ("$([d for d in dims])", "has a comprehension, which an expression may not have"),
        ("$(open('x'))", "calls open, which is not a known function, in `open('x')`"),
    ],
)
def test_mistakes(value, message):
    with pytest.raises(Problem) as caught:
        resolve(value)
    assert caught.value.message == message


SIGNS = "+ - * / // % < == and or"
ARITHMETIC = st.recursive(
    st.sampled_from(["0", "1", "3", "2.5", "width", "True"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(SIGNS.split()), inner),
        st.builds("({} if {} else {})".format, inner, inner, inner),
        st.builds("{}({})".format, st.sampled_from(["-", "abs", "int", "round", "float"]), inner),
    ),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(ARITHMETIC)
def test_arithmetic_is_pythons(text):
    try:
        expected = eval(text, {"width": 64})
    except ZeroDivisionError:
        with pytest.raises(Problem, match="divides by zero"):
            resolve(f"$({text})")
    else:
        assert repr(resolve(f"$({text})")) == repr(expected)
