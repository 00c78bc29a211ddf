import fnmatch
import itertools
import random

import pytest

from modelkiln_service.spec.key_patterns import key_pattern


@pytest.mark.parametrize(
    ("pattern", "matched", "others"),
    [
        ("a.b", ["a.b"], ["a.bc", "x.a.b", "aXb", "a.b.", "a.b\n"]),
        ("vision*", ["vision", "vision_tower.0.weight"], ["a.vision"]),
        ("*.bias", ["a.bias", "a.b.bias"], ["bias", "a.q_bias"]),
        ("**.bias", ["bias", "a.b.bias"], ["q_bias", "a.q_bias"]),
        ("a.**", ["a", "a.b.c"], ["ab", "ab.c"]),
        ("a.**.b", ["a.b", "a.x.y.b"], ["a.xb"]),
        ("h.{i}.w", ["h.0.w", "h.120.w"], ["h.01.w", "h.-1.w", "h.x.w", "h..w", "h.\u0663.w"]),
        ("w[1-3x]?", ["w1a", "wxa"], ["w4a", "w1", "w1."]),
        ("w[!1]b", ["w2b"], ["w1b", "w.b"]),
        ("(a+)+$", ["(a+)+$"], ["aa"]),
    ],
)
def test_what_a_pattern_matches(pattern, matched, others):
    assert list(filter(key_pattern(pattern).matches, [*matched, *others])) == matched


def test_a_pattern_matches_as_fnmatch_does_and_its_bindings_give_the_key_back():
    rng = random.Random(0)
    keys = ["".join(each) for size in range(1, 6) for each in itertools.product("ab.", repeat=size)]
    for _ in range(150):
        parts = [rng.choice(["a", "b", "ab", "*", "**", "a*", "*b", "*a*", "[ab]"]) for _ in range(rng.randint(1, 4))]
        choices = [["", "*."] if part == "**" else [f"{part}."] for part in parts]
        globs = ["".join(each) for each in itertools.product(*choices)]
        pattern = key_pattern(".".join(parts))
        found = dict(pattern.bindings(pattern.candidates(keys)))
        assert list(found) == [key for key in keys if any(fnmatch.fnmatchcase(f"{key}.", each) for each in globs)]
        assert [pattern.key(*binding) for binding in found.values()] == list(found)


def test_a_range_matches_exactly_its_numbers():
    rng, numbers = random.Random(0), range(1300)
    for _ in range(40):
        first, last, other = *sorted(rng.randrange(rng.choice([2, 20, 120, 1200])) for _ in "ab"), rng.randrange(50)
        pattern = key_pattern(f"*{{{first}..{last},{other}}}.w")
        assert {each for each in numbers if pattern.matches(f"h.{each}.w")} == {*range(first, last + 1), other}


def test_an_index_is_a_whole_number_and_earlier_wildcards_take_least():
    ((_, binding),) = key_pattern("*{i}.*").bindings(["fc12.3.weight"])
    assert binding == (("fc", "3.weight"), {"i": "12"})


@pytest.mark.parametrize(
    ("pattern", "key"),
    [("*a" * 15 + "*b", "b" + "a" * 200_000), ("**.a." * 15 + "**.b", "b." + "a." * 100_000 + "c")],
    ids=["text", "parts"],
)
def test_a_match_that_would_backtrack_for_ever_ends(pattern, key):
    assert not key_pattern(pattern).matches(key)
